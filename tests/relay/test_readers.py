"""Signals to readers, and kernels that offer less."""

import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from mdsfs.relay.kernel import handshake
from tests.relay.probes import patched_relay
from tests.rig import patches
from tests.rig.corpus import Corpus
from tests.rig.environment import wait_until
from tests.rig.patching import constant

CORPUS = Corpus(shards=4, per_shard=100)
WAITS = {
    "stat": "os.stat(path)",
    "read": "os.read(fd, 99)",
    "direct read": "fcntl.fcntl(fd, fcntl.F_SETFL, os.O_DIRECT); os.read(fd, 4096)",
    "page fault": "mmap.mmap(fd, 0, prot=mmap.PROT_READ)[0]",
}
READER = """import fcntl, mmap, os, signal, sys
signal.signal(signal.SIGALRM, lambda *_: None)
fd, path = os.open(sys.argv[1], os.O_RDONLY), sys.argv[2]
os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
print(flush=True); input()
"""


either_way = pytest.mark.parametrize(
    "patch", [[], [patches.read_synchronously]], ids=["as it comes", "synchronous reads"]
)


def state_of(process):
    return Path(f"/proc/{process.pid}/stat").read_text().rpartition(") ")[2][0]


@either_way
def test_in_any_call_a_handled_signal_ends_no_wait_and_a_fatal_one_does(
    mount, mdsfs, faulty, tmp_path, patch
):
    store = faulty(CORPUS.write(tmp_path / "data"))
    m = mount(store, prefetch_shards=0, program=patched_relay(tmp_path, *patch))
    cases = [(call, end) for call in WAITS.values() for end in (signal.SIGKILL, signal.SIGTERM, 0)]
    readers = [
        subprocess.Popen(
            [
                sys.executable,
                "-Sc",
                READER + call,
                m.value("input_ids", n),
                m.value("input_ids", 300 + n),
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        for n, (call, _) in enumerate(cases)
    ]
    assert all(reader.stdout.readline() for reader in readers)
    mdsfs("cache", "clear", cache_dir=m.cache_dir)
    with store.hold():
        for reader in readers:
            os.write(reader.stdin.fileno(), b"\n")
        wait_until(lambda: m.status()["waiting_readers"] >= len(readers))
        alarmed = []
        for reader, (call, end) in zip(readers, cases, strict=True):
            # In a wait for a page, on any filesystem, only SIGKILL gets past a pending signal.
            if end != signal.SIGTERM or call in (WAITS["stat"], WAITS["direct read"]):
                reader.send_signal(signal.SIGALRM)
                alarmed.append(reader)
        # After a signal, a reader queues its interrupt and then waits in the state D.
        wait_until(lambda: all(state_of(reader) in "DZ" for reader in alarmed))
        os.statvfs(m)  # The relay reads interrupts before other requests.
        assert [reader.poll() for reader in readers] == [None] * len(readers)
        for reader, (_, end) in zip(readers, cases, strict=True):
            if end:
                reader.send_signal(end)
                assert reader.wait(10) == -end
    assert [reader.wait(20) for reader in readers] == [-end for _, end in cases]


@either_way
def test_a_reader_that_is_killed_in_its_first_read_stops_waiting(mount, faulty, tmp_path, patch):
    """A shard's size is in the index, so nothing waits before the read."""
    store = faulty(CORPUS.write(tmp_path / "data"))
    m = mount(store, prefetch_shards=0, program=patched_relay(tmp_path, *patch))
    with store.hold():
        reader = subprocess.Popen(["cat", m / "mds/shard.000001.mds"], stdout=subprocess.DEVNULL)
        wait_until(lambda: m.status()["waiting_readers"])
        reader.kill()
        assert reader.wait(10) == -signal.SIGKILL
        wait_until(lambda: not m.status()["waiting_readers"])


def test_killing_readers_never_disturbs_others(mount, tmp_path):
    m = mount(CORPUS.write(tmp_path / "data"))
    rng, paths = random.Random(2), [m.value("input_ids", i) for i in range(len(CORPUS))]
    for i in range(300):
        victim = subprocess.Popen(["cat", *rng.sample(paths, 60)], stdout=subprocess.DEVNULL)
        time.sleep(rng.uniform(0, 0.003))
        victim.kill()
        assert paths[i].read_bytes() == CORPUS.tokens(i).tobytes()
        victim.wait(10)
    assert m.status()["restarts"] == 0


def test_a_listing_into_a_large_buffer_is_answered(mount, tmp_path):
    m = mount(Corpus(shards=1, per_shard=5000, mean_tokens=2).write(tmp_path / "data"))
    script = """import ctypes, os, sys
fd, buffer, total = os.open(sys.argv[1], os.O_RDONLY), ctypes.create_string_buffer(1 << 20), 0
while (size := ctypes.CDLL(None).getdents64(fd, buffer, len(buffer))) > 0:
    total += buffer.raw[:size].count(b".json")
print(total)
"""
    assert subprocess.check_output([sys.executable, "-c", script, m / "rows/000000"]) == b"5000\n"


@pytest.mark.parametrize(
    "feature", ["NO_OPEN_SUPPORT", "PARALLEL_DIROPS", "MAX_PAGES", "CACHE_SYMLINKS"]
)
def test_it_serves_without_a_feature_that_the_kernel_may_lack(mount, tmp_path, feature):
    bit = getattr(handshake, feature)
    switch_off = constant(handshake, "_WANTED", handshake._WANTED & ~bit)
    data = CORPUS.write(tmp_path / "data", compression=None)
    m = mount(data, program=patched_relay(tmp_path, switch_off))
    assert len(os.listdir(m / "rows/000000")) == len(CORPUS)
    assert (m / "mds/shard.000001.mds").read_bytes() == (data / "shard.00001.mds").read_bytes()
    assert m.value("input_ids", 399).read_bytes() == CORPUS.tokens(399).tobytes()
