"""A serving loop reads what is in memory, and leaves the disk to threads."""

import errno
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest

from mdsfs.runtime import quick_reads
from mdsfs.runtime.quick_reads import QuickReads
from tests.rig import patches
from tests.rig.corpus import Corpus
from tests.rig.environment import wait_until

needs_the_flag = pytest.mark.skipif(
    not hasattr(os, "RWF_NOWAIT"), reason="this Python has no RWF_NOWAIT"
)


@pytest.fixture
def file(tmp_path):
    (tmp_path / "file").write_bytes(b"0123456789")
    with (tmp_path / "file").open("rb") as opened:
        yield SimpleNamespace(fd=opened.fileno(), can_ask_not_to_wait=True)


@pytest.mark.parametrize("has_flag", [True, False])
def test_only_a_whole_read_counts(file, has_flag):
    file.can_ask_not_to_wait, reads, buffer = has_flag, QuickReads(), bytearray(4)
    assert reads.fill(buffer, file, 3) and buffer == b"3456"
    assert not reads.fill(buffer, file, 7)


@pytest.mark.parametrize("blocks", [0, 8])
def test_without_the_flag_a_slow_read_of_the_disk_stops_reads_for_a_while(
    file, monkeypatch, blocks
):
    machine, preadv = SimpleNamespace(now=0.0, blocks=0), os.preadv

    def slow_preadv(fd, buffers, offset, flags=0):
        if flags:
            raise OSError(errno.EOPNOTSUPP, "Operation not supported")
        machine.now += 0.05
        machine.blocks += blocks
        return preadv(fd, buffers, offset)

    monkeypatch.setattr(os, "preadv", slow_preadv)
    monkeypatch.setattr(quick_reads, "time", SimpleNamespace(monotonic=lambda: machine.now))
    monkeypatch.setattr(quick_reads, "_blocks_read", lambda: machine.blocks)
    reads, buffer = QuickReads(), bytearray(4)
    assert reads.fill(buffer, file, 0) and buffer == b"0123"
    assert reads.fill(buffer, file, 0) == (not blocks)
    machine.now += 5
    assert reads.fill(buffer, file, 0)


@needs_the_flag
@pytest.mark.parametrize(
    "slow_file",
    ["rows/000000/0000000030.json", "batches/2/000000/0000000015.safetensors"],
)
def test_a_shard_on_a_stalled_disk_holds_up_no_other(mount, tmp_path, slow_file):
    corpus, stalled, waiting = Corpus(shards=2, per_shard=20), tmp_path / "on", tmp_path / "waiting"
    patch = partial(patches.stall_shard_1, stalled, waiting)
    m = mount(corpus.write(tmp_path / "data"), patch=patch)
    for warming in 0, 20:
        (m / f"batches/1/000000/{warming:010d}.safetensors").read_bytes()
    stalled.touch()
    with ThreadPoolExecutor(2) as pool:
        try:
            slow = pool.submit((m / slow_file).read_bytes)
            wait_until(waiting.exists, "a read to wait for the disk")
            other = pool.submit(m.value("input_ids", 5).read_bytes)
            assert other.result(10) == corpus.tokens(5).tobytes()
            assert not slow.done()
        finally:
            stalled.unlink()
    assert corpus.name(30).encode() in slow.result()
