"""After shards are appended, a new mount fetches only what is new or has changed."""

import os
from concurrent.futures import wait

import pytest

from mdsfs.cache.folder import shard_name
from mdsfs.cache.partial import start_partial
from mdsfs.errors import MissingError
from mdsfs.runtime.journal import MemoryJournal
from tests.rig.corpus import Corpus
from tests.rig.mds import read_index, write_index
from tests.rig.usage import disk_use
from tests.shards.client import Data, cached, fetched, litter, replace


@pytest.fixture
def data(tmp_path):
    return Data(Corpus(6, 100, 100, seed=1), tmp_path / "data", compression=None)


@pytest.fixture
def publish(data, store):
    """`publish(0, 1, 2)` rewrites the index to list those shards, and forgets past requests."""
    entries, times = read_index(data.folder), iter(range(1_000_000, 2_000_000, 10))

    def rewrite(*numbers):
        write_index(data.folder, [entries[number] for number in numbers])
        os.utime(data.folder / "index.json", (0, next(times)))
        store.requests.clear()

    return rewrite


def read_all(reader):
    with reader:
        return [reader.read(number) for number in range(reader.dataset.num_shards)]


def files(cache_dir):
    return len(list(cache_dir.glob("v1/shards/*.shard")))


def test_only_appended_shards_are_fetched_and_offline_has_them_all(
    data, store, publish, mdsfs, mount, cache_dir
):
    publish(0, 1, 2, 3)
    mdsfs("warm", store, cache_dir=cache_dir)
    publish(*range(6))
    mdsfs("warm", store, cache_dir=cache_dir, cache_size=data.room_for(6))
    assert (sorted(fetched(store)), len(store.heads()), files(cache_dir)) == ([4, 5], 4, 6)
    mounted = mount(store, cache_dir=cache_dir, offline=True)
    assert [(mounted / f"mds/shard.{n:06d}.mds").read_bytes() for n in range(6)] == data.raw


def test_shards_that_moved_or_waited_out_a_version_are_reused(data, store, publish, client):
    publish(1, 3)
    read_all(client(store))
    publish(1, 2, 3)
    with client(store) as second:
        assert second.read(0) == data.raw[1]
    client(store).close()
    publish(0, 1, 2, 3)
    journal = MemoryJournal()
    client(store, journal=journal).close()
    assert read_all(client(store, journal=journal)) == data.raw[:4]
    assert fetched(store) == [0, 2]


def test_a_changed_shard_is_never_reused(data, store, publish, client, cache_dir):
    publish(0, 1, 2)
    read_all(client(store))
    changed = data.raw[1][:-4] + b"new!"
    replace(data.files[1], changed, later=-1000)
    with next(cache_dir.glob("v1/shards/*-000002.shard")).open("r+b") as damaged:
        damaged.seek(len(data.raw[2]) - 1)
        damaged.write(b"\xff")
    publish(0, 1, 2, 3)
    client(store).close()
    with pytest.raises(MissingError):
        read_all(client(store, offline=True))
    assert read_all(client(store)) == [data.raw[0], changed, *data.raw[2:4]]
    assert fetched(store) == [1, 2, 3]


def test_a_running_mount_of_the_old_version_keeps_its_shards(data, store, publish, client):
    publish(0, 1, 2)
    running = client(store)
    assert [running.read(number) for number in range(3)] == data.raw[:3]
    publish(0, 1, 2, 3)
    assert read_all(client(store)) == data.raw[:4]
    assert read_all(running) == data.raw[:3]
    assert fetched(store) == [3]


def test_a_shard_that_another_process_is_copying_stays_with_the_old_mount(
    data, store, publish, client, cache_dir
):
    publish(0)
    running = client(store)
    running.read(0)
    old = cached(cache_dir)[0]
    publish(0, 1)
    new = client(store)
    copying = start_partial(new.opened.cache, shard_name(new.dataset, 0), len(data.raw[0]))
    reading = new.start(0)
    assert not wait([reading], 0.5).done
    copying.discard()
    assert reading.result(30) == data.raw[0]
    assert old.exists()


def test_a_full_cache_hands_the_files_over(data, store, publish, client, cache_dir):
    publish(0, 1, 2)
    limit = data.room_for(3)
    running = client(store, cache_size=limit)
    assert [running.read(number) for number in range(3)] == data.raw[:3]
    publish(0, 1, 2, 3)
    newer = client(store)
    assert [newer.read(number) for number in range(3)] == data.raw[:3]
    assert (fetched(store), litter(cache_dir)) == ([], [])
    assert disk_use(cache_dir) <= limit
    assert read_all(running) == data.raw[:3]
