"""A dataset that is replaced never mixes with the old one, and a damaged copy is never served."""

import errno
import os
import subprocess
import time

import pytest

from mdsfs.errors import CacheError, ChangedError, DatasetError, MissingError
from tests.rig.corpus import Corpus
from tests.shards.client import Data, cached, fetched, replace


@pytest.fixture
def data(tmp_path):
    return Data(Corpus(4, 20, 100, seed=1), tmp_path / "old", compression=None)


@pytest.fixture
def new(data, tmp_path):
    """Other tokens, under an identical index."""
    new = Data(Corpus(4, 20, 100, seed=2), tmp_path / "new", compression=None)
    assert (new.folder / "index.json").read_bytes() == (data.folder / "index.json").read_bytes()
    return new


def swap_shards(data, new, later):
    """As a sync tool does, which leaves an identical index alone."""
    for path, content in zip(data.files, new.raw, strict=True):
        replace(path, content, later=later)


@pytest.mark.parametrize("index", ["uploaded again", "untouched"])
def test_a_new_mount_serves_the_new_data_and_the_old_never_does(index, data, new, minio, mount):
    source = minio.upload(data.folder)
    options = {"prefetch_shards": 0}
    running = mount(source, **options)
    assert running.value("input_ids", 0).read_bytes() == data.corpus.tokens(0).tobytes()
    if index == "untouched":
        (new.folder / "index.json").unlink()
    minio.upload(new.folder, to=source)

    later = mount(source, cache_dir=running.cache_dir, **options)
    for number in range(80):
        assert later.value("input_ids", number).read_bytes() == new.corpus.tokens(number).tobytes()
    for number in range(1, 80):
        try:
            got = running.value("input_ids", number).read_bytes()
        except OSError as error:
            assert error.errno == errno.EIO
        else:
            assert got == data.corpus.tokens(number).tobytes()
    assert "changed" in running.log


@pytest.mark.parametrize("protocol", ["s3", "http"])
def test_a_shard_replaced_after_the_start_fails_at_once(protocol, data, new, store, client):
    reader = client(store if protocol == "s3" else store.http_url)
    replace(data.files[1], new.raw[1])
    with pytest.raises(ChangedError):
        reader.read(1)
    assert fetched(store) == [1]


def test_an_evicted_shard_comes_back_only_as_it_was(data, new, store, client, cache_dir):
    """Even if the replacement claims to be old."""
    reader = client(store)
    assert [reader.read(0), reader.read(1)] == data.raw[:2]
    for path in cached(cache_dir).values():
        path.unlink()
    replace(data.files[0], new.raw[0], later=-1000)
    replace(data.files[1], data.raw[1])
    with pytest.raises(ChangedError):
        reader.read(0)
    assert reader.read(1) == data.raw[1]


def test_a_newer_clients_copy_is_not_served_by_an_older_one(data, new, store, client):
    older = client(store)
    assert older.read(0) == data.raw[0]
    swap_shards(data, new, later=2)
    store.clock_ahead = 4
    newer = client(store)
    assert [newer.read(number) for number in range(4)] == new.raw
    for number in 3, 2, 1, 0:
        with pytest.raises(ChangedError):
            older.read(number)


@pytest.mark.parametrize("compression", [None, "zstd:1"])
def test_a_local_folder_that_is_rewritten(compression, client, tmp_path):
    old = Data(Corpus(2, 20, 100, seed=1), tmp_path / "local", compression=compression)
    running = client(old.folder)
    assert running.read(0) == old.raw[0]
    time.sleep(max(0, running.dataset.settled - time.monotonic()))
    new = Data(Corpus(2, 20, 100, seed=2), old.folder, compression=compression)
    with pytest.raises(ChangedError):
        running.read(1)
    if compression:
        assert running.read(0) == old.raw[0]
    else:
        with pytest.raises(ChangedError):
            running.read(0)
    assert [client(new.folder).read(number) for number in range(2)] == new.raw


def test_the_same_url_at_another_endpoint_is_another_dataset(data, new, faulty, client):
    moment = (data.folder / "index.json").stat().st_mtime
    os.utime(new.folder / "index.json", (moment, moment))
    one, other = client(faulty(data.folder)), client(faulty(new.folder))
    assert (one.read(0), other.read(0)) == (data.raw[0], new.raw[0])
    assert one.dataset.fingerprint != other.dataset.fingerprint


def test_a_fingerprint_refuses_any_other_version(data, store, client):
    fingerprint = client(store).dataset.fingerprint
    client(store, expect_fingerprint=fingerprint)
    os.utime(data.folder / "index.json", (0, 1_000_000))
    with pytest.raises(DatasetError, match=fingerprint):
        client(store, expect_fingerprint=fingerprint)


def overwrite(path, offset, content):
    with path.open("r+b") as file:
        file.seek(offset, os.SEEK_SET if offset >= 0 else os.SEEK_END)
        file.write(content)


DAMAGE = {
    "a token": lambda path, other: overwrite(path, -1025, b"\xff"),
    "the offsets": lambda path, other: overwrite(path, 8, b"\xff"),
    "the trailer": lambda path, other: overwrite(path, -1020, b"\xff"),
    "zeros, as after a power loss": lambda path, other: overwrite(path, 4096, bytes(512)),
    "cut": lambda path, other: os.truncate(path, 1000),
    "emptied": lambda path, other: os.truncate(path, 0),
    "longer": lambda path, other: os.truncate(path, path.stat().st_size + 1),
    "another shard": lambda path, other: path.write_bytes(other.read_bytes()),
    "deleted": lambda path, other: path.unlink(),
}


@pytest.mark.parametrize("when", ["between mounts", "under a live one"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_copy_is_fetched_again(damage, when, data, store, client, cache_dir):
    reader = client(store.http_url)
    assert [reader.read(0), reader.read(1)] == data.raw[:2]
    if when == "between mounts":
        reader.close()
        reader = client(store.http_url)
    DAMAGE[damage](cached(cache_dir)[0], cached(cache_dir)[1])
    assert [reader.read(0), reader.read(1)] == data.raw[:2]
    assert fetched(store) == [0, 1, 0]


def test_a_mount_notices_damage_to_a_shard_that_it_has_open(data, store, mount):
    mounted = mount(store, prefetch_shards=0)
    mounted.value("input_ids", 0).read_bytes()
    overwrite(cached(mounted.cache_dir)[0], -1025, b"\xff")
    assert mounted.value("input_ids", 19).read_bytes() == data.corpus.tokens(19).tobytes()
    assert "damaged" in mounted.log


@pytest.mark.parametrize("content", [b"", b"\xff" * 16, bytes(16), b"\x01" * 40], ids=len)
def test_a_damaged_ledger_or_record_does_no_harm(content, data, store, client, cache_dir):
    options = {"cache_size": data.room_for(2)}
    reader = client(store.http_url, **options)
    reader.read(0)
    for path in [cache_dir / "v1/ledger", *cache_dir.glob("v1/sources/*")]:
        path.write_bytes(content)
    assert [reader.read(number) for number in range(4)] == data.raw
    assert 2 <= len(cached(cache_dir)) < 4
    assert client(store.http_url, **options).read(0) == data.raw[0]


def test_offline_serves_what_is_cached_and_asks_nothing(data, store, mdsfs, mount, cache_dir):
    mdsfs("warm", store, shards="0:2", cache_dir=cache_dir)
    store.requests.clear()
    no_keys = {"AWS_ACCESS_KEY_ID": None, "AWS_SECRET_ACCESS_KEY": None}
    mounted = mount(store, offline=True, cache_dir=cache_dir, env=no_keys)
    for index in range(40):
        assert mounted.value("input_ids", index).read_bytes() == data.corpus.tokens(index).tobytes()
    with pytest.raises(OSError) as caught:
        mounted.value("input_ids", 40).read_bytes()
    assert caught.value.errno == errno.EIO
    assert "--offline" in mounted.log
    assert store.requests == []


def test_offline_needs_an_earlier_mount(store, client):
    with pytest.raises(CacheError, match="without --offline"):
        client(store, offline=True)


def test_offline_serves_the_last_version_alone(data, new, store, client):
    with client(store) as first:
        assert [first.read(0), first.read(1)] == data.raw[:2]
    swap_shards(data, new, later=0)
    os.utime(data.folder / "index.json", (0, 1_000_000))
    with client(store) as second:
        assert second.read(0) == new.raw[0]
    offline = client(store, offline=True)
    assert offline.dataset.fingerprint == second.dataset.fingerprint
    assert offline.read(0) == new.raw[0]
    with pytest.raises(MissingError):
        offline.read(1)


def test_offline_does_not_mix_shards_replaced_under_an_untouched_index(data, new, store, client):
    with client(store) as first:
        assert [first.read(number) for number in range(3)] == data.raw[:3]
    for number in 1, 3:
        replace(data.files[number], new.raw[number])
    store.clock_ahead = 4
    with client(store) as second:
        assert [second.read(0), second.read(3), second.read(2)] == [
            data.raw[0],
            new.raw[3],
            data.raw[2],
        ]
    assert fetched(store) == [0, 1, 2, 3]
    offline = client(store, offline=True)
    assert [offline.read(0), offline.read(3), offline.read(2)] == [
        data.raw[0],
        new.raw[3],
        data.raw[2],
    ]
    with pytest.raises(MissingError, match="may be outdated"):
        offline.read(1)


def test_offline_never_serves_a_damaged_copy(data, store, client, cache_dir):
    with client(store) as first:
        first.read(0)
    overwrite(cached(cache_dir)[0], -1025, b"\xff")
    with pytest.raises(MissingError):
        client(store, offline=True).read(0)


@pytest.mark.parametrize("mode", ["700", "u=rwX"])
def test_chmod_on_the_cache_neither_sets_nor_clears_a_mark(
    mode, data, new, store, client, cache_dir
):
    with client(store) as first:
        assert [first.read(0), first.read(1)] == data.raw[:2]
    replace(data.files[3], new.raw[3])
    store.clock_ahead = 4
    with client(store) as second:
        assert [second.read(3), second.read(0)] == [new.raw[3], data.raw[0]]
    for path in cached(cache_dir).values():
        path.chmod(0o600)
    subprocess.run(["chmod", "-R", mode, cache_dir], check=True)
    offline = client(store, offline=True)
    assert [offline.read(0), offline.read(3)] == [data.raw[0], new.raw[3]]
    with pytest.raises(MissingError, match="may be outdated"):
        offline.read(1)


def test_a_mark_that_the_first_release_sets_on_a_new_file_holds(data, store, client, cache_dir):
    with client(store) as first:
        first.read(0)
    cached(cache_dir)[0].chmod(0o700)
    with pytest.raises(MissingError, match="may be outdated"):
        client(store, offline=True).read(0)


@pytest.mark.parametrize("bad", [100, -10], ids=["shard", "trailer"])
def test_a_copy_that_the_disk_cannot_read_is_fetched_again(
    bad, data, store, client, cache_dir, monkeypatch
):
    reader, pread = client(store), os.pread
    reader.read(0)
    failing = cached(cache_dir)[0].stat()
    if bad < 0:
        reader = client(store)

    def failing_pread(fd, size, offset):
        status = os.fstat(fd)
        same = (status.st_ino, status.st_mtime_ns) == (failing.st_ino, failing.st_mtime_ns)
        if same and offset <= bad % failing.st_size < offset + size:
            raise OSError(errno.EIO, "Input/output error")
        return pread(fd, size, offset)

    monkeypatch.setattr(os, "pread", failing_pread)
    assert reader.start(0).result(20) == data.raw[0]
    assert fetched(store) == [0, 0]
