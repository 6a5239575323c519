"""--range-reads fetches a raw shard's offset table and the bytes asked for, and no more."""

import errno
import random

import numpy as np
import pytest

from mdsfs.errors import ChangedError, DamagedError
from tests.rig.corpus import Corpus
from tests.shards.client import Data, cached, replace

SPAN = range(500_000, 500_100)


@pytest.fixture
def data(tmp_path):
    """Three raw shards of about 1 MB."""
    return Data(Corpus(3, 200), tmp_path / "data", compression=None)


def test_sparse_reads_need_no_cache_and_little_traffic(data, store, mount):
    mounted = mount(store, range_reads=True, cache_size="64K")
    wanted = random.Random(0).sample(range(600), 20)
    for index in wanted:
        assert np.array_equal(
            np.load(mounted.sample("input_ids", index)), data.corpus.tokens(index)
        )
    assert all(request.status == 206 for request in store.gets())
    assert len(store.gets()) == 3 + len(wanted)
    tokens = sum(data.corpus.tokens(index).nbytes for index in wanted)
    assert sum(request.sent for request in store.gets()) < tokens + 3 * 2_000 + len(wanted) * 50
    assert cached(mounted.cache_dir) == {}

    replace(data.files[0], data.raw[0][:-4] + b"new!")
    with pytest.raises(OSError) as caught:
        mounted.value("input_ids", 199).read_bytes()
    assert caught.value.errno == errno.EIO


def test_minio_serves_the_same_bytes(data, minio, client):
    reader = client(minio.upload(data.folder), range_reads=True)
    dice = random.Random(1)
    for number, raw in enumerate(data.raw):
        starts = [0, len(raw) - 1, *dice.sample(range(len(raw)), 10)]
        for span in (range(len(raw))[start : start + dice.randint(1, 90_000)] for start in starts):
            assert reader.read(number, span) == raw[span.start : span.stop]


def test_compressed_shards_are_still_fetched_whole(faulty, client, cache_dir, tmp_path):
    data = Data(Corpus(1, 200), tmp_path / "packed")
    store = faulty(data.folder)
    assert client(store, range_reads=True).read(0, SPAN) == data.raw[0][SPAN.start : SPAN.stop]
    assert [request.status for request in store.gets()] == [200]
    assert cached(cache_dir).keys() == {0}


def test_a_cached_shard_is_used(data, store, client):
    client(store).read(0)
    assert client(store, range_reads=True).read(0, SPAN) == data.raw[0][SPAN.start : SPAN.stop]
    assert len(store.gets()) == 1


@pytest.mark.parametrize("victim", ["the table", "a sample"])
@pytest.mark.parametrize("fault", ["503", "reset", "cut", "short"])
def test_a_range_is_tried_again(fault, victim, data, store, client):
    reader = client(store, range_reads=True)
    if victim == "a sample":
        reader.read(0, range(4))
    store.inject(fault)
    assert reader.read(0, SPAN) == data.raw[0][SPAN.start : SPAN.stop]
    assert fault in [request.fault for request in store.gets()]


@pytest.mark.parametrize("started", [False, True])
def test_a_replaced_shard_fails(started, data, store, client):
    reader = client(store, range_reads=True)
    if started:
        reader.read(0, range(4))
    # Once the ETag is known, even a replacement that claims to be old is noticed.
    replace(data.files[0], data.raw[0][:-4] + b"new!", later=-1000 if started else 2)
    with pytest.raises(ChangedError):
        reader.read(0, SPAN)


def test_a_shard_of_the_wrong_size_fails(data, store, client):
    data.files[0].write_bytes(data.raw[0][:-1])
    with pytest.raises(DamagedError):
        client(store, range_reads=True).read(0, SPAN)
