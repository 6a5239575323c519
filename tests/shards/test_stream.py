"""A download goes on after a cut, and a large one is split, and neither gives a wrong byte."""

import math
import zipfile

import pytest

from mdsfs.errors import ChangedError, DamagedError, TryAgainError
from mdsfs.shards.fetch import stream
from mdsfs.shards.fetch.slots import DownloadSlots
from tests.rig.corpus import Corpus
from tests.rig.environment import wait_until
from tests.shards.client import Data, cached, litter, replace, send_up_to, trickle

RANGE = 64 << 10


@pytest.fixture
def data(tmp_path):
    """Raw shards of about 2 MB, with no hashes to catch a misplaced range."""
    return Data(Corpus(3, 400), tmp_path / "data", compression=None)


@pytest.fixture
def split(monkeypatch):
    """Makes these shards count as large."""
    monkeypatch.setattr("mdsfs.stores.chunks.CHUNK_BYTES", 256 << 10)
    monkeypatch.setattr(stream, "RANGE_BYTES", RANGE)
    monkeypatch.setattr(stream, "SMALLEST_SPLIT", 4 * RANGE)


def starts(store):
    """The first byte that each GET asked for."""
    return [int(r.headers.get("range", "=0-").split("=")[1].split("-")[0]) for r in store.gets()]


@pytest.mark.parametrize("compression", [None, "zstd"])
@pytest.mark.parametrize("protocol", ["s3", "http"])
def test_a_link_that_cuts_every_connection_still_brings_the_shard(
    protocol, compression, faulty, client, tmp_path
):
    data = Data(Corpus(1, 100), tmp_path / "data", compression=compression, hashes=["sha1"])
    store = faulty(data.folder)
    reader = client(store if protocol == "s3" else store.http_url, fetch_timeout=10)
    step = store.cut_after = data.files[0].stat().st_size // 5 + 1
    assert reader.read(0) == data.raw[0]
    assert starts(store) == [step * n for n in range(5)]
    assert protocol == "http" or all("if-match" in r.headers for r in store.gets()[1:])


def test_a_download_outlasts_an_outage_without_starting_again(data, store, client):
    reader = client(store, fetch_timeout=4)
    store.inject("cut")
    store.inject("reset", times=7)
    assert reader.read(0) == data.raw[0]
    assert starts(store).count(0) == 1


@pytest.fixture
def yielding(monkeypatch):
    """Makes a download give its slot up at the first failure."""
    monkeypatch.setattr(stream, "_FAILURES_BEFORE_YIELDING", 1)
    monkeypatch.setattr(DownloadSlots, "has_waiting_reader", lambda _: True)


def test_a_slow_download_that_gave_way_has_time_to_start_again(yielding, data, store, client):
    reader, size = client(store), len(data.raw[0])
    reader.stop_clock()
    store.cut_after = size * 9 // 10
    reading = reader.start(0)
    wait_until(lambda: reader.counters.retries)
    store.cut_after = math.inf
    store.limit_bodies(0)
    trickle(store, size, reader)
    assert reading.result(30) == data.raw[0]
    assert starts(store)[:2] == [0, 0]


def test_giving_way_again_and_again_is_no_progress(yielding, data, store, client):
    store.cut_after = len(data.raw[0]) // 2
    with pytest.raises(TryAgainError, match="--fetch-timeout"):
        client(store, fetch_timeout=1).read(0)


def test_a_small_shard_takes_one_request(data, store, client):
    assert client(store).read(0) == data.raw[0]
    assert (starts(store), store.heads()) == ([0], [])


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_a_large_shard_is_split_within_max_downloads(compression, split, faulty, client, tmp_path):
    data = Data(Corpus(1, 2_000), tmp_path / "data", compression=compression, hashes=["xxh64"])
    store = faulty(data.folder)
    reader = client(store.http_url, max_downloads=5)
    store.latency, store.rate = 0.02, 2e6
    assert reader.read(0) == data.raw[0]
    # The server counts the first request until it notices that we have hung up.
    assert 3 <= store.most_at_once <= 5
    assert sum(r.sent for r in store.gets()[1:]) <= data.files[0].stat().st_size


def test_a_prefetch_is_split_only_once_a_reader_waits(split, data, store, client):
    reader = client(store.http_url)
    store.limit_bodies(0)
    reader.prefetch(0)
    send_up_to(store, 3 * RANGE, reader)
    assert starts(store) == [0]
    reading = reader.start(0)
    wait_until(lambda: reader.counters.waits, "the reader")
    store.limit_bodies(math.inf)
    assert reading.result(30) == data.raw[0]
    assert len(store.gets()) > 5
    assert starts(store).count(0) == 1


def test_stalled_ranges_leave_a_slot_for_another_shard(split, data, store, client):
    reader = client(store.http_url, max_downloads=4)
    with store.hold("shard.00000.*", halfway=True):
        stalled = reader.start(0)
        wait_until(lambda: len(store.gets()) == 4)
        assert reader.start(1).result(20) == data.raw[1]
        assert len(store.gets("shard.00000.*")) == 4
    assert stalled.result(30) == data.raw[0]


def test_ranges_ride_out_random_faults(split, data, store, client, cache_dir):
    reader = client(store, fetch_timeout=8)
    for fault in "cut", "503", "reset":
        store.inject(fault, times=math.inf, chance=0.1)
    assert [future.result(60) for future in list(map(reader.start, range(3)))] == data.raw
    assert len({r.fault for r in store.gets()}) == 4
    assert litter(cache_dir) == []


@pytest.mark.parametrize("ranges", ["ignored", "shifted"])
@pytest.mark.parametrize("protocol", ["s3", "http"])
def test_a_store_with_bad_ranges_is_read_whole(protocol, ranges, split, data, store, client):
    reader = client(store if protocol == "s3" else store.http_url)
    store.ranges = ranges
    assert reader.read(0) == data.raw[0]
    assert starts(store).count(0) == 2
    assert len(store.gets()) <= 9


@pytest.mark.parametrize("ranges", ["ignored", "shifted"])
def test_a_cut_is_survived_with_bad_ranges_too(ranges, data, store, client):
    store.ranges = ranges
    store.inject("cut")
    assert client(store.http_url).read(0) == data.raw[0]


@pytest.mark.parametrize("how", ["resumed", "split"])
@pytest.mark.parametrize("protocol", ["s3", "http"])
def test_two_versions_are_never_joined(protocol, how, data, store, client, cache_dir, request):
    """The replacement claims to be old, so only its ETag gives it away."""
    reader = client(store if protocol == "s3" else store.http_url)
    if how == "split":
        request.getfixturevalue("split")
    else:
        store.inject("cut")
    with store.hold(halfway=True):
        reading = reader.start(0)
        wait_until(lambda: store.gets() and store.gets()[0].sent)
        replace(data.files[0], data.raw[0][:-4] + b"new!", later=-1000)
    with pytest.raises(ChangedError):
        reading.result(30)
    assert (cached(cache_dir), litter(cache_dir)) == ({}, [])


def test_a_split_member_of_a_zip_file_keeps_its_checksum(split, data, client, tmp_path):
    archive = tmp_path / "data.zip"
    with zipfile.ZipFile(archive, "w") as writing:
        for path in data.folder.iterdir():
            writing.write(path, path.name)
    content = bytearray(archive.read_bytes())
    content[content.index(data.raw[1]) + len(data.raw[1]) - 1] ^= 1
    archive.write_bytes(content)
    reader = client(f"zip://::{archive}")
    assert reader.read(0) == data.raw[0]
    with pytest.raises(DamagedError, match="crc32"):
        reader.read(1)


def test_a_mount_splits_a_shard_of_real_size(faulty, mount, tmp_path):
    data = Data(Corpus(1, 9_500), tmp_path / "large", compression=None)
    store = faulty(data.folder)
    assert (mount(store) / "mds/shard.000000.mds").read_bytes() == data.raw[0]
    assert 5 <= len(store.gets()) <= 7
