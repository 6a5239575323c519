"""The relay's workers run a limited number of jobs at a time, unless a job stalls."""

import threading
from queue import SimpleQueue

from mdsfs.relay.warm import workers as module
from mdsfs.relay.warm.workers import Workers
from tests.rig.environment import wait_until


def test_quick_jobs_run_in_order_on_one_thread(monkeypatch):
    monkeypatch.setattr(module, "STALL_SECONDS", 60)
    lock, done = threading.Lock(), SimpleQueue()
    workers = Workers(lock, max_threads=8, at_once=1)
    with lock:
        for number in range(20):
            workers.run(lambda number=number: (number, threading.get_ident()), done.put)
    numbers, threads = zip(*(done.get(timeout=30) for _ in range(20)), strict=True)
    assert numbers == tuple(range(20))
    assert len(set(threads)) == 1


def test_jobs_go_past_stalled_ones_up_to_the_limit_on_threads():
    lock, disk, begun, done = threading.Lock(), threading.Event(), [], SimpleQueue()
    workers = Workers(lock, max_threads=3, at_once=1)

    def stall():
        begun.append(threading.get_ident())
        return disk.wait(30)

    def have_begun(count):
        with lock:
            workers.dispatch()
        return len(begun) >= count

    with lock:
        for _ in range(5):
            workers.run(stall, done.put)
    wait_until(lambda: have_begun(3))
    disk.set()
    assert [done.get(timeout=30) for _ in range(5)] == [True] * 5
    assert len(set(begun)) == 3


def test_jobs_run_side_by_side_up_to_the_number_of_spare_cores(monkeypatch):
    monkeypatch.setattr(module, "STALL_SECONDS", 60)
    lock, together, done = threading.Lock(), threading.Barrier(3, timeout=30), SimpleQueue()
    workers = Workers(lock, max_threads=8, at_once=3)
    with lock:
        for _ in range(9):
            workers.run(lambda: (together.wait(), threading.get_ident())[1], done.put)
    assert len({done.get(timeout=30) for _ in range(9)} - {None}) == 3


def test_a_job_that_raises_gives_none_and_the_next_one_runs():
    lock, done = threading.Lock(), SimpleQueue()
    workers = Workers(lock, max_threads=1, at_once=1)
    with lock:
        workers.run(lambda: 1 / 0, done.put)
        workers.run(lambda: "next", done.put)
    assert [done.get(timeout=30), done.get(timeout=30)] == [None, "next"]
