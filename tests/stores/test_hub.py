"""How many requests reach the Hub itself, which limits them, and which ones."""

import io

import pyarrow
import pytest
from pyarrow import parquet

from mdsfs.errors import DeniedError
from mdsfs.stores.model import Precondition
from tests.stores.sites import hugging_face, one_store, read

DATA = bytes(range(250)) * 200
SPANS = [range(start, start + 1000) for start in range(0, len(DATA), 1000)]


@pytest.fixture
def site(isolated, tmp_path):
    with hugging_face(tmp_path) as started:
        started.put({"data/large": DATA, "data/small": DATA[:3000]})
        yield started


def resolves(site):
    return sum("/resolve/" in path for path in site.hub.paths)


@pytest.mark.parametrize("first", [None, SPANS[7]], ids=["whole", "range"])
def test_many_ranges_of_a_file_take_one_redirect(site, first):
    store = site.open()
    with store.get("large", Precondition(), first) as download:
        same = Precondition(tag=download.info.tag)
    assert b"".join(read(store, "large", same, span) for span in SPANS) == DATA
    assert resolves(site) == 1


def test_a_redirect_that_has_expired_is_replaced_without_an_error(site):
    store = site.open()
    same = Precondition(tag=store.stat("large", Precondition()).tag)
    for span in [SPANS[1], None, SPANS[2]]:
        site.hub.signature += "-later"
        assert read(store, "large", same, span) == (DATA[span.start : span.stop] if span else DATA)
    assert resolves(site) == 4


def test_ranges_of_a_file_that_the_hub_serves_itself_keep_the_token(site):
    store = site.open()
    assert b"".join(read(store, "small", span=span) for span in SPANS[:3]) == DATA[:3000]


def test_only_the_commit_and_the_file_are_requested(site, monkeypatch):
    # To build its User-Agent, the Hub's client makes a request unless telemetry is off, as here.
    monkeypatch.delattr("huggingface_hub.utils._headers._http_user_agent")
    assert read(site.open(), "small") == DATA[:3000]
    assert [("/revision/" in path, "/resolve/" in path) for path in site.hub.paths] == [
        (True, False),
        (False, True),
    ]


def test_a_demand_for_payment_is_named(serve):
    server = serve(lambda request: (402, {}, b""))
    with pytest.raises(DeniedError, match=r"payment.*quota"):
        read(one_store("hf://datasets/o/n", store_option={"endpoint": server.url}), "file")


def test_a_later_mount_of_parquet_files_asks_only_for_the_listing(site, mdsfs, tmp_path):
    table = io.BytesIO()
    parquet.write_table(pyarrow.table({"x": range(5000)}), table)
    site.put({f"tables/{number}.parquet": table.getvalue() for number in range(10)})
    source, cache = "hf://datasets/owner/corpus/tables", tmp_path / "cache"
    mdsfs("warm", source, cache_dir=cache)
    site.hub.paths.clear()
    assert "10 shards ready" in mdsfs("warm", source, cache_dir=cache).stdout
    assert resolves(site) == 1, "only the index was looked for"
