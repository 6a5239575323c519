"""A download that waits for room, or for another process, gets its turn."""

import fcntl
import os
import signal
import subprocess
import threading
from types import SimpleNamespace

import pytest

from mdsfs.cache.folder import CacheFolder
from mdsfs.watch.counters import Counters
from tests.rig.command import MDSFS, arguments
from tests.rig.corpus import Corpus
from tests.rig.environment import wait_until
from tests.rig.mds import read_index, write_index
from tests.shards.client import Data, fetched, litter


def waits_for_room(reader, number):
    return any(
        load.number == number and "no room" in load.deadline.cause for load in reader.loads()
    )


@pytest.mark.parametrize("others", ["this mount", "another mount"])
def test_a_large_shard_gets_room_among_a_stream_of_small_ones(others, faulty, client, tmp_path):
    small = Data(Corpus(40, 100, 250), tmp_path / "data", compression=None)
    large = Data(Corpus(1, 330, 250), small.folder / "large", compression=None)
    (entry,) = read_index(large.folder)
    entry["raw_data"]["basename"] = f"large/{large.files[0].name}"
    write_index(small.folder, [*read_index(small.folder), entry])
    store = faulty(small.folder)
    store.rate = 1e6
    reader = client(store.http_url, cache_size=len(large.raw[0]) * 5 // 4)
    crowd = reader if others == "this mount" else client(store.http_url)
    done, wrong = threading.Event(), []

    def keep_reading(number):
        while not done.is_set():
            wrong.extend([number] * (crowd.read(number) != small.raw[number]))
            number = (number + 6) % 40

    threads = [threading.Thread(target=keep_reading, args=(n,)) for n in range(6)]
    for thread in threads:
        thread.start()
    try:
        wait_until(lambda: len(store.gets()) > 10)
        with store.hold():
            reading = reader.start(40)
            wait_until(lambda: store.gets("large/*") or waits_for_room(reader, 40), "its turn")
            before = len(store.gets())
        assert reading.result(30) == large.raw[0]
    finally:
        done.set()
        for thread in threads:
            thread.join()
    names = [request.name for request in store.gets()]
    assert names.index(entry["raw_data"]["basename"]) - before < 20
    assert wrong == []


def test_a_mount_does_not_wait_behind_a_stopped_warm(faulty, client, cache_dir, tmp_path):
    """It takes over the shard that `warm` was fetching, and the room of another."""
    data = Data(Corpus(3, 1_000, 100), tmp_path / "even")
    store, limit = faulty(data.folder), data.room_for(2)
    command = arguments("warm", store, shards="0:2", cache_dir=cache_dir, cache_size=limit)
    with store.hold(halfway=True):
        # In a group of its own, as a shell starts it. An orphaned group would ignore Ctrl-Z.
        warm = subprocess.Popen([MDSFS, *command], preexec_fn=os.setpgrp)
        wait_until(lambda: len(store.gets()) == 2)
        warm.send_signal(signal.SIGTSTP)
        assert os.WIFSTOPPED(os.waitpid(warm.pid, os.WUNTRACED)[1])
    try:
        reader = client(store, fetch_timeout=60)
        assert [reader.start(number).result(30) for number in (2, 0, 1)] == [
            data.raw[number] for number in (2, 0, 1)
        ]
        reader.close()
    finally:
        warm.send_signal(signal.SIGCONT)
    assert warm.wait(30) == 0
    assert litter(cache_dir) == []


def test_a_mount_does_not_wait_behind_a_process_that_stopped_with_the_ledger_locked(
    data, store, client, cache_dir
):
    limit, grown = data.room_for(2), []
    reader = client(store, cache_size=limit, fetch_timeout=20)
    stopped = CacheFolder(cache_dir, Counters())
    with stopped.ledger() as ledger:
        assert [reader.read(number) for number in range(3)] == data.raw[:3]
        # When it is continued, it takes no room by its outdated figures.
        assert not stopped.make_room(ledger, 4096, lambda: grown.append(True), None)
    assert grown == []
    with stopped.ledger() as ledger:
        assert ledger.budget == limit
        assert stopped.make_room(ledger, 4096, lambda: grown.append(True), None)
    stopped.leave()
    assert litter(cache_dir) == []


def test_the_ledger_is_not_taken_from_a_process_that_is_at_work(cache_dir, monkeypatch):
    """The waiter's clock gains a second at each look, and the holder writes between two looks."""
    holder, waiter = CacheFolder(cache_dir, Counters()), CacheFolder(cache_dir, Counters())
    with holder.ledger() as ledger:
        looks = []

        def work(_):
            looks.append(len(looks))
            os.utime(ledger.file.fileno(), (len(looks),) * 2)
            if len(looks) == 20:
                fcntl.flock(ledger.file, fcntl.LOCK_UN)

        clock = SimpleNamespace(monotonic=lambda: len(looks), sleep=work)
        monkeypatch.setattr("mdsfs.cache.ledger.time", clock)
        with waiter.ledger():
            assert len(looks) == 20
            assert ledger.is_current()
    holder.leave()
    waiter.leave()


def test_a_running_download_is_not_taken_over_while_its_store_is_silent(
    data, store, client, cache_dir
):
    first, second = client(store), client(store)
    with store.hold():
        readings = [first.start(0)]
        wait_until(store.gets)
        (partial,) = cache_dir.glob("v1/shards/*.part")
        for _ in range(2):
            os.utime(partial, (1, 1))
            wait_until(lambda: partial.stat().st_mtime > 1, "the download's sign of life")
        readings.append(second.start(0))
        wait_until(lambda: second.waiting_for("another process"), "the second client to wait")
    assert [reading.result(30) for reading in readings] == [data.raw[0]] * 2
    assert fetched(store) == [0]
