"""Damage in transit to shards whose index has no hash."""

import hashlib

import pytest

from tests.rig import faulty_http
from tests.rig.corpus import Corpus
from tests.shards.client import Data, cached, fetched


@pytest.fixture
def data(tmp_path):
    """Raw shards, in which a changed token breaks no structure."""
    return Data(Corpus(8, 4, 5000), tmp_path / "data", compression=None, hashes=[])


def etags(monkeypatch, make):
    tag = faulty_http._tag
    monkeypatch.setattr(faulty_http, "_tag", lambda *file: make(tag(*file)))


@pytest.mark.parametrize("scheme", ["s3", "http"])
def test_a_changed_byte_in_a_shard_or_the_index_is_fetched_again(scheme, data, store, client):
    store.inject("flip", "index.json")
    store.inject("flip")
    assert client(store if scheme == "s3" else store.http_url).read(0) == data.raw[0]
    assert (fetched(store), len(store.gets("index.json"))) == ([0, 0], 2)


def test_a_download_that_went_on_after_a_cut_is_checked_whole(data, store, client):
    store.inject("cut")
    store.inject("flip")
    assert client(store).read(0) == data.raw[0]
    assert ["range" in get.headers for get in store.gets()] == [False, True, False]


def test_an_etag_that_is_no_md5_costs_only_a_few_downloads(data, store, client, monkeypatch):
    etags(monkeypatch, lambda tag: hashlib.md5(tag.encode()).hexdigest())
    reader = client(store)
    store.inject("flip")
    assert [reader.read(number) for number in range(8)] == data.raw
    assert fetched(store) == [0, 0, 0, 1, 1, 2, 3, 4, 5, 6, 7]


@pytest.mark.parametrize("damaged", ["the cached copy", "verify's download"])
def test_verify_mends_only_a_damaged_copy(
    damaged, data, store, client, mdsfs, cache_dir, monkeypatch
):
    etags(monkeypatch, lambda tag: f"no-md5-{tag}")
    is_copy = damaged == "the cached copy"
    store.inject("flip", times=is_copy)
    with client(store) as first:
        assert (first.read(3) != data.raw[3]) == is_copy
    store.inject("flip", "shard.00003*", times=not is_copy)
    said = mdsfs("verify", store, cache_dir=cache_dir).stdout
    assert ("replaced the cached copy of shard 3" in said) == is_copy
    assert cached(cache_dir).keys() == {3}
    assert client(store, offline=True).read(3) == data.raw[3]


def test_a_copy_is_not_trusted_where_nothing_names_its_version(
    data, store, client, monkeypatch, tmp_path
):
    begin = faulty_http.Handler._begin
    monkeypatch.setattr(faulty_http.Handler, "_begin", lambda *args: begin(*args[:3], {}))
    with client(store.http_url) as first:
        assert first.read(0) == data.raw[0]
    replaced = data.raw[0][:-2] + b"\1\1"
    data.files[0].write_bytes(replaced)
    assert client(store.http_url).read(0) == replaced
