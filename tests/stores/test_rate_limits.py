"""A server that asks us to wait."""

import time
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate

import pytest

from mdsfs.errors import TryAgainError
from mdsfs.options import Options
from mdsfs.stores.model import Precondition
from mdsfs.stores.sources import open_source
from tests.rig.corpus import Corpus
from tests.rig.environment import wait_until
from tests.stores.sites import one_store, read


def wait_asked(store):
    with pytest.raises(TryAgainError) as caught:
        read(store, "file")
    return caught.value.retry_after


@pytest.mark.parametrize(
    ("status", "headers", "seconds"),
    [
        (429, {"Retry-After": "120"}, 120),
        (503, {"retry-after": " 90.5 "}, 90.5),
        (429, {"RateLimit": '"resolvers";r=0;t=287'}, 287),
        (429, {"RateLimit": '"day";r=9;t=500, "minute"; t=55; r=0'}, 55),
        (429, {"Retry-After": "86400"}, 600),
        (429, {"Retry-After": "9" * 5000}, 600),
        (429, {"Retry-After": "Wed, 01 Jan 2025 00:00:00 GMT"}, 0),
        (429, {"Retry-After": "-5"}, 0),
        (429, {"Retry-After": "soon"}, 0),
        (429, {}, 0),
        (500, {"Retry-After": "120"}, 0),
    ],
)
def test_the_wait_is_read_from_the_headers_up_to_a_limit(serve, status, headers, seconds):
    store = one_store(serve(lambda request: (status, headers, b"")).url)
    assert seconds - 20 < wait_asked(store) <= seconds


def test_a_date_to_wait_for_is_read_by_the_servers_clock(serve):
    headers = {"Date": formatdate(10**9, usegmt=True)}
    headers["Retry-After"] = formatdate(10**9 + 100, usegmt=True)
    assert 80 < wait_asked(one_store(serve(lambda request: (429, headers, b"")).url)) <= 100


@pytest.mark.parametrize("kind", ["http", "s3", "gs", "hf"])
def test_all_sources_on_a_server_wait_and_other_servers_do_not(serve, kind, caplog):
    busy = serve(lambda request: (429, {"Retry-After": "300"}, b""))
    free = serve(lambda request: (200, {}, b"data"))
    settings = {"gs.endpoint_url": busy.url, "gs.token": "anon", "hf.endpoint": busy.url}
    options = Options(endpoint_url=busy.url, store_option=settings)
    root = {"http": busy.url, "hf": "hf://datasets/o/n"}.get(kind, f"{kind}://bucket")
    first, second = (open_source(f"{root}/{name}", options)[0] for name in "ab")

    assert wait_asked(first) >= wait_asked(second) > 280
    with pytest.raises(TryAgainError, match="rate limit"):
        second.stat("file", Precondition())
    assert len(busy.requests) == 1
    assert caplog.text.count("Waiting 300 s") == 1
    assert read(open_source(free.url, options)[0], "file") == b"data"


def test_requests_go_on_when_the_wait_is_over(serve):
    answers = iter([(429, {"Retry-After": "0.3"}, b""), (200, {}, b"data")])
    store = one_store(serve(lambda request: next(answers)).url)
    time.sleep(wait_asked(store))
    assert read(store, "file") == b"data"


@pytest.mark.parametrize("kind", ["s3", "http"])
def test_a_mounts_readers_sit_out_a_wait_that_is_longer_than_the_fetch_timeout(
    serve, mount, tmp_path, kind
):
    corpus = Corpus(shards=2, per_shard=5, mean_tokens=20)
    corpus.write(tmp_path)
    shard_requests = []

    def answer(request):
        name = request.path.rpartition("/")[2]
        if name.startswith("shard"):
            shard_requests.append(time.monotonic())
            if len(shard_requests) == 1:
                return 429, {"RateLimit": '"resolvers";r=0;t=5'}, b""
        if not (tmp_path / name).is_file():
            return 404, {}, b""
        return 200, {"ETag": '"1"'}, (tmp_path / name).read_bytes()

    url = serve(answer).url
    source = "s3://bucket" if kind == "s3" else url
    mounted = mount(source, endpoint_url=url, fetch_timeout=3, prefetch_shards=0)
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(mounted.value("input_ids", 0).read_bytes)
        wait_until(lambda: "Waiting 5 s" in mounted.log, "the warning")
        second = pool.submit(mounted.value("input_ids", 5).read_bytes)
        assert [first.result(), second.result()] == [corpus.tokens(i).tobytes() for i in (0, 5)]
    refused, *later = shard_requests
    assert len(later) == 2
    assert min(later) >= refused + 5
