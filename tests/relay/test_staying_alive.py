"""On real mounts, a daemon that dies, hangs or is upgraded costs its readers only a pause."""

import errno
import json
import mmap
import os
import random
import re
import shutil
import signal
import subprocess
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load

import mdsfs as package
from mdsfs.daemon import reporting
from mdsfs.relay import protocol
from tests.relay.probes import read_afresh
from tests.rig import patches
from tests.rig.corpus import Corpus
from tests.rig.environment import free_port, wait_until
from tests.rig.patching import constant

CORPUS = Corpus(shards=6, per_shard=120, mean_tokens=300)
PLAN = "shuffled/seed=3,lanes=2"


@pytest.fixture
def store(faulty, tmp_path):
    return faulty(CORPUS.write(tmp_path / "data"))


def tokens(index):
    return CORPUS.tokens(index).tobytes()


def test_readers_of_every_view_get_right_bytes_under_random_kills(mount, store):
    m = mount(store, cache_size="600K")
    order = np.load(m / PLAN / "order.npy").tolist()
    tar, stop = (m / "tar/000002.tar").read_bytes(), threading.Event()

    def read(seed):
        rng, reads = random.Random(seed), 0
        while not stop.is_set():
            i, view, reads = rng.randrange(len(CORPUS)), rng.randrange(5), reads + 1
            if view == 0:
                assert read_afresh(m.sample("input_ids", i))[128:] == tokens(i)
            elif view == 1:
                path = m / PLAN / f"values/input_ids/000000/{i:010d}.bin"
                assert path.read_bytes() == tokens(order[i])
            elif view == 2:
                batch = load(read_afresh(m / f"batches/60/000000/{i // 60:010d}.safetensors"))
                first = i - i % 60
                assert batch["input_ids"].tobytes() == b"".join(
                    map(tokens, range(first, first + 60))
                )
            elif view == 3:
                assert read_afresh(m / "tar/000002.tar") == tar
            else:
                assert len(os.listdir(m / "rows/000000")) == len(CORPUS)
        return reads

    rng = random.Random(11)
    with ThreadPoolExecutor(4) as pool:
        readers = [pool.submit(read, seed) for seed in range(4)]
        try:
            for kill in range(6):
                time.sleep(rng.uniform(0, 0.4))
                os.kill(killed := m.daemon_pid, signal.SIGKILL)
                if kill % 3 == 2:  # Kill its successor too, as it starts.
                    (successor,) = wait_until(lambda killed=killed: set(m.daemons()) - {killed})
                    time.sleep(rng.uniform(0, 0.2))
                    os.kill(successor, signal.SIGKILL)
            m.status()
        finally:
            stop.set()
        assert all(reader.result() for reader in readers)
    status = m.status()
    assert status["restarts"] >= 6 and status["failed_requests"] == 0
    m.close()
    assert {path.suffix for path in (m.cache_dir / "v1/shards").iterdir()} == {".shard"}


def test_all_that_is_open_goes_on_with_the_store_down_and_the_dataset_replaced(mount, store):
    m = mount(store, prefetch_shards=0, metrics_addr=(address := f"127.0.0.1:{free_port()}"))
    order = np.load(m / PLAN / "order.npy").tolist()
    place = order.index(7)
    folder = os.open(m / PLAN / "values/input_ids/000000", os.O_RDONLY)
    file = m.value("input_ids", 8).open("rb", buffering=0)
    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    mapped = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
    listing = os.scandir(m / "samples/id/000000")
    names = [next(listing).name]
    snapshot = (m / "status.json").open("rb", buffering=0)
    start, before = snapshot.read(9), m.status()

    Corpus(shards=2, per_shard=5, seed=9).write(store.folder)
    with store.outage(), file, mapped, snapshot:
        m.kill_daemon()
        assert mapped[:] == file.read() == tokens(8)
        with open(os.open(f"{place:010d}.bin", os.O_RDONLY, dir_fd=folder), "rb") as below:
            assert below.read() == tokens(7)
        names += [entry.name for entry in listing]
        assert json.loads(start + snapshot.read())["daemon_pid"] == before["daemon_pid"]
        shutil.rmtree(m.cache_dir)
        m.kill_daemon()
        after = m.status()
    os.close(folder)
    assert names == [f"{i:010d}.txt" for i in range(len(CORPUS))]
    with pytest.raises(OSError, match="Input/output"):
        m.value("input_ids", 130).read_bytes()
    assert (after["restarts"], after["pid"]) == (2, m.pid)
    assert after["fingerprint"] == before["fingerprint"]
    for total in ("opens", "served_bytes", "downloads", "downloaded_bytes", "uptime_seconds"):
        assert after[total] >= before[total] > 0
    assert "Replacing the daemon" in json.dumps(after["last_errors"])
    with urllib.request.urlopen(f"http://{address}/metrics") as answer:
        assert b"mdsfs_restarts_total 2" in answer.read()
    relay = Path(f"/proc/{m.pid}/status").read_text()
    assert int(re.search(r"VmHWM:\s+(\d+)", relay)[1]) < 30 << 10


def test_a_stopped_daemon_is_replaced_and_one_that_waits_for_the_store_is_not(mount, store):
    stopped, waiting = mount(store), mount(store)
    with ThreadPoolExecutor(1) as pool:
        with store.hold("*00001*"):
            cold = pool.submit(waiting.value("input_ids", 130).read_bytes)
            wait_until(lambda: store.gets("*00001*"))
            stopped.kill_daemon(signal.SIGSTOP)
            assert stopped.value("input_ids", 0).read_bytes() == tokens(0)
        assert cold.result() == tokens(130)
    assert (stopped.status()["restarts"], waiting.status()["restarts"]) == (1, 0)
    assert "was silent" in stopped.log


def test_a_request_that_crashes_daemons_gets_eio_and_no_other_does(mount, store):
    m = mount(store, patch=patches.crash_on_poison)
    with ThreadPoolExecutor(2) as pool:
        with store.hold():
            cold = pool.submit(m.value("input_ids", 0).read_bytes)
            wait_until(store.gets)
            with pytest.raises(OSError) as failure:
                (m / "poison").stat()
        assert (failure.value.errno, cold.result()) == (errno.EIO, tokens(0))
    assert "crashed three daemons" in m.log


def test_restart_replaces_a_suspended_daemon_once(mount, mdsfs, store):
    m = mount(store)
    m.kill_daemon(signal.SIGSTOP)
    mdsfs("restart", m)
    assert read_afresh(m.value("input_ids", 5)) == tokens(5)
    assert m.daemons() == [m.daemon_pid]
    assert m.status()["restarts"] == 1
    assert "as asked" in m.log and "silent" not in m.log


def test_restart_moves_to_new_code_or_leaves_the_old_daemon_serving(mount, mdsfs, store):
    m = mount(store, patch=[], fetch_timeout=2)
    first = m.daemon_pid
    too_new = constant(protocol, "VERSION", 99)
    for patch, cause in [(patches.lack_trio, "trio"), (too_new, "and mount again")]:
        m.patch_daemons(patch)
        refused = mdsfs("restart", m, check=False)
        assert refused.returncode == 1
        assert "old one goes on serving" in refused.stderr and cause in refused.stderr
    assert m.daemon_pid == first

    with m.value("input_ids", 5).open("rb") as held:
        os.posix_fadvise(held.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        m.patch_daemons(constant(package, "__version__", "99.0"))
        assert mdsfs("restart", m).stderr == ""
        assert held.read() == tokens(5)
    assert (m.status()["version"], m.status()["restarts"]) == ("99.0", 1)

    m.patch_daemons(patches.lack_trio)
    m.kill_daemon()
    with pytest.raises(OSError, match="Input/output"):
        m.value("input_ids", 500).read_bytes()
    assert re.search("no daemon can start.*trio", m.log)
    assert "no daemon can start" in mdsfs("status", m, check=False).stderr
    m.patch_daemons([])
    wait_until(lambda: m.log.count("A new daemon serves") == 2)
    assert m.value("input_ids", 500).read_bytes() == tokens(500)


def test_a_log_or_a_trace_that_cannot_be_written_stops_no_later_daemon(
    mount, mdsfs, store, tmp_path
):
    folder = tmp_path / "watching"
    folder.mkdir()
    m = mount(store, log_file=folder / "log", trace=folder / "trace", fetch_timeout=20)
    shutil.rmtree(folder)
    folder.touch()
    mdsfs("restart", m)
    assert m.value("input_ids", 3).read_bytes() == tokens(3)
    assert "cannot write the trace" in json.dumps(m.status()["last_errors"])


def test_the_daemon_ends_with_its_relay(mount, store):
    m = mount(store)
    daemon = m.daemon_pid
    score = int(Path(f"/proc/{daemon}/oom_score_adj").read_text())
    assert score > int(Path(f"/proc/{m.pid}/oom_score_adj").read_text())
    m.kill()
    wait_until(lambda: subprocess.getoutput(f"cat /proc/{daemon}/cmdline 2>/dev/null") == "")


def test_the_status_says_when_the_store_has_a_newer_version(mount, store):
    m = mount(store, patch=constant(reporting, "VERSION_CHECK_SECONDS", 0.1))
    asked = len(store.heads("index.json"))
    wait_until(lambda: len(store.heads("index.json")) > asked + 1)
    assert m.status()["advice"] == []
    Corpus(shards=2, per_shard=5, seed=9).write(store.folder)
    assert "newer version" in wait_until(lambda: m.status()["advice"])[0]
