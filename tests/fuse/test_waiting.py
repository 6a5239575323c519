"""What a reader sees while a shard is on its way, and what the others see."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.rig.corpus import Corpus
from tests.rig.environment import wait_until

CORPUS = Corpus(shards=3, per_shard=200)


@pytest.fixture
def store(faulty, tmp_path):
    return faulty(CORPUS.write(tmp_path / "data"))


def test_mounting_and_listing_ask_for_no_shard(mount, store):
    m = mount(store)
    subprocess.run(["find", m.path], check=True, stdout=subprocess.DEVNULL)
    assert not store.gets() and not store.heads()


def test_a_listing_that_overtakes_a_waiting_reader_cuts_nothing_short(mount, store, tmp_path):
    m = mount(store, prefetch_shards=0)
    path = m.value("input_ids", 5)

    def send():
        with path.open("rb") as file, (tmp_path / "sent").open("wb") as sent:
            os.listdir(path.parent)
            os.sendfile(sent.fileno(), file.fileno(), 0, 1 << 30)
            return os.fstat(file.fileno()).st_size

    with ThreadPoolExecutor(1) as pool:
        with store.hold():
            size = pool.submit(send)
            wait_until(store.gets)
            assert len(os.listdir(path.parent)) == len(CORPUS)
        assert size.result() == CORPUS.tokens(5).nbytes
    assert (tmp_path / "sent").read_bytes() == CORPUS.tokens(5).tobytes()


def test_reads_that_wait_in_open_files_hold_up_no_other_read(mount, store, mdsfs, tmp_path):
    """The kernel sends these as read-ahead, of which it allows twelve at once by default."""
    m = mount(store, prefetch_shards=0)
    cold = [os.open(m.value("input_ids", i), os.O_RDONLY) for i in range(40)]
    try:
        mdsfs("cache", "clear", cache_dir=m.cache_dir)
        for fd in cold:
            os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
        warm = m.value("input_ids", 300)
        with warm.open("rb") as file, ThreadPoolExecutor(41) as pool:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            with store.hold("*00000*"):
                reads = [pool.submit(os.pread, fd, 1 << 20, 0) for fd in cold]
                wait_until(lambda: len(store.gets("*00000*")) == 2)
                assert pool.submit(file.read).result(20) == CORPUS.tokens(300).tobytes()
                assert not any(read.done() for read in reads)
            assert [r.result() for r in reads] == [CORPUS.tokens(i).tobytes() for i in range(40)]
    finally:
        for fd in cold:
            os.close(fd)


def test_a_waiting_reader_can_be_killed_or_interrupted(mount, store):
    m = mount(store)
    script = "import sys; open(sys.argv[1], 'rb').read()"
    with store.hold():
        for shard, signum in enumerate([signal.SIGKILL, signal.SIGINT]):
            reader = subprocess.Popen(
                [sys.executable, "-c", script, m.value("id", 200 * shard)],
                stderr=subprocess.DEVNULL,
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )
            wait_until(lambda shard=shard: store.gets(f"*0000{shard}*"))
            reader.send_signal(signum)
            assert reader.wait(20) != 0
    assert m.value("id", 0).read_text() == CORPUS.name(0)


def test_many_readers_of_the_same_files_never_deadlock(mount, store):
    m = mount(store)

    def read(turn):
        with m.sample("input_ids", turn % 4).open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            return np.array_equal(np.load(file), CORPUS.tokens(turn % 4))

    with ThreadPoolExecutor(16) as pool:
        assert all(pool.map(read, range(2000)))


@pytest.mark.parametrize(("depth", "expected"), [(0, 1), (1, 2), (4, 3)])
def test_reading_in_order_prefetches(mount, store, depth, expected):
    m = mount(store, prefetch_shards=depth)
    for index in range(100):
        assert m.value("id", index).read_text() == CORPUS.name(index)
    wait_until(lambda: len(list(m.cache_dir.rglob("*.shard"))) == expected)
    m.close()
    assert len(store.gets()) == expected


def test_the_status_advises_a_scan_when_shards_are_fetched_only_for_sizes(mount, store):
    m = mount(store, prefetch_shards=0)
    for index in range(200):
        m.value("input_ids", index).read_bytes()
    assert m.status()["advice"] == []
    subprocess.run(
        ["ls", "--color=always", m / "values/id/000000"], check=True, capture_output=True
    )
    assert "mdsfs scan" in m.status()["advice"][0]
