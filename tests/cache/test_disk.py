"""The cache keeps to its limit, and carries on when the disk fills or the folder goes."""

import contextlib
import errno
import os
import random
import shlex
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load

from mdsfs.cache import placement
from tests.rig.command import MDSFS
from tests.rig.corpus import Corpus
from tests.rig.environment import wait_until
from tests.rig.needs import need
from tests.rig.usage import disk_use
from tests.shards.client import Data, cached, fetched, litter


@pytest.fixture
def data(tmp_path):
    """Sixteen shards of about 200 KB."""
    return Data(Corpus(16, 500, 100), tmp_path / "data")


@pytest.fixture
def small_disk(tmp_path):
    """One megabyte."""
    need("root")
    disk = tmp_path / "disk"
    disk.mkdir()
    done = subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", disk])
    need(done.returncode == 0, "leave to mount a tmpfs")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def check(mounted, data, indexes):
    for index in indexes:
        assert mounted.value("input_ids", index).read_bytes() == data.corpus.tokens(index).tobytes()


def fill(path):
    with contextlib.suppress(OSError), path.open("ab", buffering=0) as file:
        while True:
            file.write(bytes(4096))


def test_a_disk_smaller_than_the_limit_makes_room_by_evicting(small_disk, data, store, mount):
    mounted = mount(store, cache_dir=small_disk / "cache", cache_size="1G")
    check(mounted, data, range(0, 8_000, 100))
    fill(small_disk / "someone else's")
    check(mounted, data, range(1, 8_000, 500))
    assert mounted.status()["failed_requests"] == 0


@pytest.mark.parametrize("is_watched", [True, False])
def test_the_cache_leaves_free_what_kubelet_wants(
    is_watched, small_disk, data, store, client, monkeypatch
):
    def free_share():
        return shutil.disk_usage(small_disk).free / shutil.disk_usage(small_disk).total

    subprocess.run(["mount", "-o", "remount,size=3m", small_disk], check=True)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "unused")
    if is_watched:
        monkeypatch.setattr(placement, "_WATCHED_BY_KUBELET", [small_disk])
    reader = client(store, cache_dir=small_disk / "cache", cache_size=100 << 30)
    shares = []
    for number, raw in enumerate(data.raw):
        assert reader.read(number) == raw
        shares.append(free_share())
    assert (min(shares) > 0.15) == is_watched and min(shares) < 0.3
    if is_watched:
        (small_disk / "checkpoint").write_bytes(bytes(400_000))
        wait_until(lambda: free_share() > 0.15, "the idle cache to give room back")


def test_a_disk_that_stays_full_is_eio_until_there_is_room(small_disk, data, store, mount):
    mounted = mount(store, cache_dir=small_disk / "cache", fetch_timeout=2)
    fill(small_disk / "someone else's")
    with pytest.raises(OSError) as caught:
        check(mounted, data, [0])
    assert caught.value.errno == errno.EIO
    assert "is full" in mounted.log
    assert litter(mounted.cache_dir) == []
    (small_disk / "someone else's").unlink()
    check(mounted, data, [500])


@pytest.mark.parametrize("daemon_dies", [False, True])
def test_a_reader_waits_while_the_disk_is_full(daemon_dies, small_disk, data, store, mount):
    mounted = mount(store, cache_dir=small_disk / "cache", cache_size="1G")
    if daemon_dies:
        shutil.rmtree(mounted.cache_dir)
    fill(small_disk / "someone else's")
    if daemon_dies:
        mounted.kill_daemon()
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(check, mounted, data, [0])
        wait_until(lambda: reading.done() or mounted.status()["retries"] > 1, "two tries")
        assert not reading.done() and "Trying shard 0 again" in mounted.log
        (small_disk / "someone else's").unlink()
    reading.result()


def with_open_files(limit, folder):
    """The mdsfs program, under a hard `ulimit -n`."""
    program = folder / "limited"
    program.write_text(f'#!/bin/sh\nulimit -n {limit} && exec {shlex.quote(str(MDSFS))} "$@"\n')
    program.chmod(0o755)
    return program


def test_wide_batches_keep_within_128_descriptors(faulty, mount, cache_dir, tmp_path):
    corpus = Corpus(150, 8, 20)
    store, program = faulty(corpus.write(tmp_path / "wide")), with_open_files(128, tmp_path)
    for _ in "cold", "cached":
        with mount(store, cache_dir=cache_dir, program=program) as mounted:
            paths = sorted((mounted / "shuffled/seed=1,window=150/batches/300").glob("*/*"))
            with ThreadPoolExecutor(4) as pool:
                batches = list(pool.map(lambda path: load(path.read_bytes()), paths))
            assert (len(batches), mounted.status()["retries"]) == (4, 0)
        for batch in batches:
            truth = np.concatenate([corpus.tokens(index) for index in batch["__index__"]])
            assert np.array_equal(batch["input_ids"], truth)


def test_too_few_descriptors_are_refused_at_the_start(data, mount, tmp_path):
    with pytest.raises(AssertionError, match=r"needs at least 80\. Raise `ulimit -n`"):
        mount(data.folder, program=with_open_files(64, tmp_path))


def test_a_mount_carries_on_when_its_cache_is_deleted(data, store, mount, mdsfs):
    limit = data.room_for(4)
    mounted = mount(store, cache_size=limit, prefetch_shards=0)
    check(mounted, data, range(0, 2_000, 500))
    shutil.rmtree(mounted.cache_dir)
    for index in [*range(2_000, 4_000, 500), *range(1, 2_000, 500)]:
        check(mounted, data, [index])
        assert disk_use(mounted.cache_dir, [mounted.pid]) <= limit
    mdsfs("cache", "clear", cache_dir=mounted.cache_dir)
    assert cached(mounted.cache_dir) == {}
    check(mounted, data, range(2, 2_000, 500))


def test_an_idle_mount_lets_go_of_deleted_files(data, store, client, cache_dir):
    client(store).read(0)
    shutil.rmtree(cache_dir)
    wait_until(lambda: disk_use(cache_dir, [os.getpid()]) == 0, "the disk to be freed")


@pytest.mark.parametrize("doomed", [".", "v1", "v1/shards"])
def test_deleting_the_cache_in_mid_download_costs_one_more(doomed, data, store, client, cache_dir):
    reader = client(store)
    with store.hold(halfway=True):
        reading = reader.start(0)
        wait_until(store.gets)
        shutil.rmtree(cache_dir / doomed)
    assert reading.result(30) == data.raw[0]
    assert (len(store.gets()), litter(cache_dir)) == (2, [])


def test_two_mounts_and_six_readers_keep_to_a_quarter_of_the_dataset(data, store, mount, cache_dir):
    limit = sum(map(len, data.raw)) // 4
    mounts = [mount(store, cache_dir=cache_dir, cache_size=limit) for _ in range(2)]

    def read(number):
        dice = random.Random(number)
        if number < 2:
            check(mounts[number], data, range(number * 4_000, number * 4_000 + 1_500))
        else:
            check(mounts[number % 2], data, dice.sample(range(8_000), 100))

    uses = []
    with ThreadPoolExecutor(6) as pool:
        readers = [pool.submit(read, number) for number in range(6)]
        while wait(readers, 0.01).not_done:
            uses.append(disk_use(cache_dir, [mounted.pid for mounted in mounts]))
    for reader in readers:
        reader.result()
    assert limit / 2 < max(uses) <= limit
    assert len(store.gets()) > 50
    wait_until(lambda: "shuffled/" in mounts[0].log + mounts[1].log, "the thrashing warning")


def test_warm_fills_exactly_the_room_that_it_asks_for(data, store, mdsfs, cache_dir):
    refused = mdsfs("warm", store, cache_dir=cache_dir, cache_size="1M", check=False)
    assert (refused.returncode, store.gets()) == (1, [])
    enough = refused.stderr.split("--cache-size ")[1].split()[0]
    mdsfs("warm", store, cache_dir=cache_dir, cache_size=enough)
    assert len(cached(cache_dir)) == len(store.gets()) == 16


def test_a_file_altered_just_after_it_was_published_is_not_trusted(
    data, store, client, monkeypatch
):
    rename, altered = Path.rename, []

    def rename_and_alter(source, target):
        rename(source, target)
        if target.suffix == ".shard" and not altered:
            time.sleep(0.02)  # Older kernels date a file by a clock that ticks every 10 ms.
            with target.open("r+b") as file:
                altered.append(file.write(bytes(50_000)))

    monkeypatch.setattr(Path, "rename", rename_and_alter)
    assert client(store).read(3) == data.raw[3]
    assert fetched(store) == [3, 3]
