"""On real mounts: the relay's signals, privileges, limits and failures."""

import errno
import os
import re
import signal
import urllib.request
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path

import pytest
from safetensors.numpy import load

from mdsfs.relay.protocol import STACKS_SIGNAL
from tests.relay.probes import (
    fillers_of,
    patched_relay,
    read_afresh,
    served_by_the_relay,
)
from tests.rig import patches
from tests.rig.corpus import Corpus
from tests.rig.environment import free_port, wait_until
from tests.rig.mds import write_mds
from tests.rig.needs import need
from tests.rig.usage import resources

CORPUS = Corpus(shards=4, per_shard=100, mean_tokens=600)
CAP_SYS_ADMIN = 1 << 21


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return CORPUS.write(tmp_path_factory.mktemp("data"))


def check_batch(m, number, read=Path.read_bytes, size=50):
    batch = load(read(m / f"batches/{size}/000000/{number:010d}.safetensors"))
    samples = range(size * number, size * (number + 1))
    assert batch["input_ids"].tobytes() == b"".join(CORPUS.tokens(i).tobytes() for i in samples)


@pytest.fixture(scope="module")
def serving(module_mount, data):
    m = module_mount(data, patch=patches.count_requests)
    served_by_the_relay(m, lambda: check_batch(m, 0))
    for number in range(100):
        m.value("input_ids", number).read_bytes()
    wait_until(lambda: len(fillers_of(m)) >= 2)
    return m


def test_the_signals_that_ask_a_job_for_a_checkpoint_are_ignored(serving):
    pids, log = serving.pids, serving.log
    for pid in pids:
        ignored = int(re.search(r"SigIgn:\s+(\w+)", Path(f"/proc/{pid}/status").read_text())[1], 16)
        for signum in signal.SIGUSR1, signal.SIGUSR2:
            os.kill(pid, signum)
            assert ignored >> signum - 1 & 1
    check_batch(serving, 7)
    assert (serving.pids, serving.log) == (pids, log)


def test_a_daemon_logs_its_stacks_when_the_relay_asks(serving):
    os.kill(serving.daemon_pid, STACKS_SIGNAL)
    wait_until(lambda: re.search(r"daemon/main\.py.* in main\n.* in <module>\n", serving.log))


def test_only_the_relay_may_mount(serving):
    need("root")

    def may_mount(status):
        permitted = int(re.search(r"CapPrm:\s+(\w+)", status.read_text())[1], 16)
        return bool(permitted & CAP_SYS_ADMIN)

    assert may_mount(Path(f"/proc/{serving.pid}/status"))
    for pid in serving.daemon_pid, *fillers_of(serving):
        assert set(map(may_mount, Path(f"/proc/{pid}/task").glob("*/status"))) == {False}


def test_a_lasting_error_of_the_device_ends_the_relay_as_a_crash_does(mount, data, tmp_path):
    breaking = partial(patches.break_the_device, tmp_path / "broken")
    m = mount(data, program=patched_relay(tmp_path, breaking))
    (tmp_path / "broken").touch()
    with pytest.raises(OSError) as failure:
        wait_until(lambda: not os.statvfs(m))
    assert failure.value.errno in (errno.ENOTCONN, errno.ECONNABORTED)
    assert m.process.wait(30) == 1
    assert "/dev/fuse cannot be read" in m.log


def test_readers_of_large_batches_take_little_of_the_relays_memory(mount, tmp_path):
    def value(index):
        return bytes([index % 251]) * 120_000

    rows = ({"x": value(index)} for index in range(64 * 8))
    program = patched_relay(tmp_path, partial(patches.see_cores, 16))
    m = mount(write_mds(tmp_path / "data", {"x": "bytes"}, rows, per_shard=128), program=program)
    at_rest = peak = resources(m.pid)["memory"]

    def read(seed):
        for number in range(8):
            path = m / f"shuffled/seed={seed}/batches/64/000000/{number:010d}.safetensors"
            batch = load(path.read_bytes())
            assert batch["x"].tobytes() == b"".join(map(value, batch["__index__"].tolist()))

    with ThreadPoolExecutor(4) as pool:
        readers = [pool.submit(read, seed) for seed in range(4)]
        while wait(readers, 0.005).not_done:
            peak = max(peak, resources(m.pid)["memory"])
    assert [reader.result() for reader in readers] == [None] * 4
    assert peak - at_rest < 7, "the relay held a whole batch"
    maps = [Path(f"/proc/{pid}/maps") for pid in fillers_of(m)]
    assert maps
    wait_until(lambda: not any("shard.0" in each.read_text() for each in maps), "an unmapping")
    wait_until(lambda: resources(m.pid)["memory"] - at_rest < 3, "memory to be given back")


def test_the_time_of_the_threads_that_copy_is_counted(mount, data, tmp_path):
    address = f"127.0.0.1:{free_port()}"
    program = patched_relay(tmp_path, patches.copy_slowly, partial(patches.see_cores, 1))
    m = mount(data, program=program, patch=patches.count_requests, metrics_addr=address)
    served_by_the_relay(m, lambda: check_batch(m, 0, read_afresh))

    def copying_seconds():
        with urllib.request.urlopen(f"http://{address}/metrics") as answer:
            return float(re.search(rb"\nmdsfs_copying_seconds_total (\S+)", answer.read())[1])

    wait_until(lambda: copying_seconds() > 0.1, "the copying to be counted")
