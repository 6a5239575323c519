"""After kill -9 at any step, the next user of the cache gets the right bytes and no litter."""

import itertools
import multiprocessing
import shutil
import signal
from functools import partial

import pytest

from tests.cache import crashing
from tests.cache.crashing import read_and_die
from tests.rig.corpus import Corpus
from tests.rig.mounts import is_mounted
from tests.rig.usage import disk_use
from tests.shards.client import Data, cached, litter


@pytest.fixture
def data(tmp_path):
    return Data(Corpus(3, 500, 100), tmp_path / "data")


@pytest.mark.timeout(300)
def test_death_after_each_system_call_of_joining_evicting_fetching_and_publishing(
    data, store, client, cache_dir, tmp_path
):
    limit = data.room_for(2)
    with client(store.http_url, cache_size=limit, cache_dir=tmp_path / "full") as first:
        assert [first.read(0), first.read(1)] == data.raw[:2]
    for record in (tmp_path / "full").glob("v1/sources/*"):
        record.unlink()
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["pytest", "tests.shards.client", "mdsfs.stores.web.http"])

    states = set()
    for step in itertools.count(1):
        shutil.rmtree(cache_dir, ignore_errors=True)
        shutil.copytree(tmp_path / "full", cache_dir)
        options = {"cache_dir": cache_dir, "cache_size": limit}
        victim = processes.Process(target=read_and_die, args=(step, store.http_url, options))
        victim.start()
        victim.join()
        if victim.exitcode == 0:
            break
        assert victim.exitcode == -signal.SIGKILL
        assert disk_use(cache_dir) <= limit, step
        states.add((len(cached(cache_dir)), 2 in cached(cache_dir), bool(litter(cache_dir))))

        with client(store.http_url, cache_size=limit) as heir:
            assert litter(cache_dir) == [], step
            assert [heir.read(number) for number in (2, 1, 0)] == data.raw[::-1], step
        assert len(cached(cache_dir)) == 2, f"room was lost at step {step}"
    # Before the eviction, after it with a download under way, and after publishing.
    assert states >= {(2, False, False), (1, False, True), (2, True, False)}


def test_a_new_daemon_or_mount_takes_over_the_cache_of_a_killed_one(
    data, store, mount, cache_dir, tmp_path
):
    options = {"cache_dir": cache_dir, "cache_size": data.room_for(1), "prefetch_shards": 0}
    options |= {"mountpoint": tmp_path / "point"}
    switch = tmp_path / "armed"

    def check(mounted, shards, rows=(0, 250, 499)):
        for index in (shard * 500 + row for shard in shards for row in rows):
            expected = data.corpus.tokens(index).tobytes()
            assert mounted.value("input_ids", index).read_bytes() == expected
        assert litter(cache_dir) == []

    steps = [("truncate", 2), ("unlink", 1), ("posix_fallocate", 1), ("pwrite", 4), ("rename", 1)]
    for call, count in steps:
        patch = partial(crashing.die_once_armed, call, count, str(switch))
        mounted = mount(store, patch=patch, **options)
        check(mounted, [1, 2, 0])
        switch.touch()
        check(mounted, [1], [1])
        assert mounted.status()["restarts"] == 1
        mounted.kill()
        assert is_mounted(mounted.path)
    check(mount(store, **options), [1, 2, 0])
