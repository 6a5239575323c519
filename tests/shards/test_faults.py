"""Under every fault of the store a reader gets the right bytes, a wait, or a loud error."""

import errno
import math
import os
import signal
import subprocess
import time

import pytest

from mdsfs.errors import DamagedError, DeniedError, MissingError, TryAgainError
from tests.rig.corpus import Corpus
from tests.rig.environment import ACCESS_KEY, wait_until
from tests.rig.mounts import is_mounted
from tests.shards.client import Data, cached, fetched, litter, trickle

PASSING = ["500", "503", "429", "reset", "silence", "stall", "cut", "short", "flip", "expired"]


@pytest.mark.parametrize(
    ("protocol", "fault"),
    [*(("s3", fault) for fault in PASSING), *(("http", f) for f in PASSING if f != "expired")],
)
def test_a_passing_fault_is_tried_again(fault, protocol, data, store, client, cache_dir):
    reader = client(store if protocol == "s3" else store.http_url, fetch_timeout=3)
    store.inject(fault)
    assert reader.read(1) == data.raw[1]
    assert [request.fault for request in store.gets("*.zstd")] == [fault, None]
    assert litter(cache_dir) == []


def test_a_mount_rides_out_every_fault(data, store, mount):
    store.inject("503", "index.json", times=2)
    mounted = mount(store, fetch_timeout=4, prefetch_shards=0)
    for number, fault in enumerate(PASSING):
        store.inject(fault, f"shard.{number % 8:05d}.*.zstd")
    for index in range(len(data.corpus)):
        assert mounted.value("input_ids", index).read_bytes() == data.corpus.tokens(index).tobytes()
    assert sorted(r.fault for r in store.gets() if r.fault) == sorted(PASSING)


@pytest.mark.parametrize(("fault", "error"), [("missing", MissingError), ("denied", DeniedError)])
def test_missing_and_denied_are_not_tried_again(fault, error, data, store, client):
    reader = client(store)
    store.inject(fault, "shard.00001.*", times=math.inf)
    with pytest.raises(error, match=r"s3://bucket/shard\.00001\.mds\.zstd"):
        reader.read(1)
    assert [r.name for r in store.gets()] == ["shard.00001.mds.zstd", "shard.00001.mds"]
    assert reader.read(2) == data.raw[2]


@pytest.mark.parametrize("absent_status", [403, 404])
@pytest.mark.parametrize("absent", ["*.mds", "*.zstd"])
def test_any_one_form_of_a_shard_is_enough(absent, absent_status, faulty, client, tmp_path):
    data = Data(Corpus(2, 20, 100), tmp_path / "both", keep_raw=True, hashes=["sha1"])
    for path in data.folder.glob(absent):
        path.unlink()
    store = faulty(data.folder)
    store.absent_status = absent_status
    for _ in "cold", "cached":
        assert client(store).read(1) == data.raw[1]
    assert [request.status for request in store.gets()].count(200) == 1


@pytest.mark.parametrize("damage", ["cut", "longer", "flipped", "empty", "another shard"])
@pytest.mark.parametrize("compression", [None, "zstd"])
def test_damage_at_the_source_is_loud(damage, compression, faulty, client, cache_dir, tmp_path):
    data = Data(Corpus(2, 20, 100), tmp_path / "data", compression=compression, hashes=["xxh64"])
    sound = data.files[1].read_bytes()
    data.files[1].write_bytes(
        {
            "cut": sound[:-1],
            "longer": sound + b"\0",
            "flipped": sound[:-9] + bytes([sound[-9] ^ 1]) + sound[-8:],
            "empty": b"",
            "another shard": data.files[0].read_bytes(),
        }[damage]
    )
    with pytest.raises(DamagedError, match=r"shard\.00001\.mds"):
        client(faulty(data.folder).http_url, fetch_timeout=20).read(1)
    assert (cached(cache_dir), litter(cache_dir)) == ({}, [])


def test_new_keys_in_the_credentials_file_are_picked_up(data, store, client, tmp_path, monkeypatch):
    def save(key):
        text = f"[default]\naws_access_key_id={key}\naws_secret_access_key=s\n"
        (tmp_path / "new").write_text(text)
        (tmp_path / "new").rename(tmp_path / "credentials")

    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    save("OLDKEY")
    reader = client(store)
    store.expired_keys.add("OLDKEY")
    reading = reader.start(0)
    wait_until(lambda: len(store.gets()) >= 2, "a second try")
    assert not reading.done()
    save("NEWKEY")
    assert reading.result(30) == data.raw[0]
    assert "Credential=NEWKEY/" in store.gets()[-1].headers["authorization"]


def test_keys_that_stay_expired_are_named_as_the_cause(store, client):
    reader = client(store, fetch_timeout=1)
    store.expired_keys.add(ACCESS_KEY)
    with pytest.raises(TryAgainError, match="expired"):
        reader.read(0)


def test_readers_wait_out_an_outage_shorter_than_the_deadline(data, store, client):
    reader = client(store, max_downloads=2)
    with store.outage():
        readings = [reader.start(number) for number in range(8)]
        wait_until(lambda: reader.counters.retries > 8, "some tries")
        assert not any(reading.done() for reading in readings)
    assert [reading.result(30) for reading in readings] == data.raw


def test_a_longer_outage_is_eio_and_then_the_same_mount_works(data, store, mount):
    mounted = mount(store, fetch_timeout=2, prefetch_shards=0)

    def is_right(index):
        return mounted.value("input_ids", index).read_bytes() == data.corpus.tokens(index).tobytes()

    def recovered():
        try:
            return is_right(50)
        except OSError:
            return False

    assert is_right(0)
    with store.outage():
        began = time.monotonic()
        with pytest.raises(OSError) as caught:
            is_right(50)
        assert caught.value.errno == errno.EIO
        assert time.monotonic() - began >= 2
        assert is_right(1)
    assert "shard.00002.mds.zstd" in mounted.log
    assert "--fetch-timeout" in mounted.log
    wait_until(recovered, "the mount to work again")


def test_a_slow_link_may_take_longer_than_the_deadline(data, store, client):
    """Those who wait for a slot, or for another process's download, are as patient."""
    first, second = (client(store, max_downloads=1) for _ in range(2))
    first.stop_clock()
    second.stop_clock()
    store.limit_bodies(0)
    readings = [first.start(0)]
    wait_until(store.gets, "the download")
    readings += [second.start(0), first.start(1)]
    wait_until(lambda: second.waiting_for("another process") and len(first.loads()) == 2)
    trickle(store, data.files[0].stat().st_size, first, second)
    wait_until(lambda: second.can_wait(0) and readings[1].done(), "the second client")
    assert [reading.result(30) for reading in readings] == [data.raw[0], *data.raw[:2]]
    assert fetched(store) == [0, 1]


def test_a_slow_link_also_replaces_a_large_damaged_copy(faulty, client, cache_dir, tmp_path):
    data = Data(Corpus(1, 10_000, 4_000), tmp_path / "large")
    store = faulty(data.folder)
    with client(store) as first:
        first.read(0, range(1))
    with cached(cache_dir)[0].open("r+b") as file:
        file.seek(len(data.raw[0]) - 1)
        file.write(b"\xff")
    second = client(store)
    second.stop_clock()
    store.limit_bodies(0)
    reading = second.start(0)
    trickle(store, data.files[0].stat().st_size, second)
    assert reading.result(60) == data.raw[0]


def test_getting_only_as_far_as_before_is_no_progress(store, client):
    reader = client(store, fetch_timeout=1)
    store.inject("cut", times=math.inf)
    with pytest.raises(TryAgainError, match="--fetch-timeout"):
        reader.read(0)
    assert len(store.gets()) > 2


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_ends_a_mount_whose_readers_wait(number, store, mount):
    mounted = mount(store)
    with store.hold(halfway=True):
        paths = [mounted.value("input_ids", index) for index in (0, 1, 50)]
        readers = [subprocess.Popen(["cat", path], stdout=subprocess.PIPE) for path in paths]
        wait_until(lambda: mounted.status()["waiting_readers"] == 3, "the readers")
        os.kill(mounted.pid, number)
        assert mounted.process.wait(15) == 0
        assert [(r.communicate(timeout=15)[0], r.returncode) for r in readers] == [(b"", 1)] * 3
    assert not is_mounted(mounted.path)


def test_listings_of_a_stalled_store_hold_few_threads(faulty, client, tmp_path):
    data = Data(Corpus(40, 2, 10), tmp_path / "many")
    store = faulty(data.folder)
    with client(store.http_url) as first:
        assert [first.read(number) for number in range(40)] == data.raw
    reader = client(store.http_url)
    store.inject("silence", times=math.inf, method="HEAD")
    for _ in range(10):
        reader.call(reader.shards.open_cached, range(40), 0.05)
    wait_until(lambda: len(store.heads()) >= 8)
    assert len(store.heads()) == 8
    store.heal()
    assert reader.read(39) == data.raw[39]
