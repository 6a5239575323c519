"""Mounting in the background, mounting again, signals, and unmounting."""

import json
import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest

from mdsfs.errors import MdsfsError
from mdsfs.mounting import version_guard
from mdsfs.mounting.lock import MountLock, runtime_file
from tests.cli.life_cycle import SAMPLE, has_ended
from tests.relay.probes import patched_relay
from tests.rig.command import MDSFS, arguments
from tests.rig.corpus import Corpus
from tests.rig.environment import SECRET_KEY, wait_until
from tests.rig.mounts import is_mounted, mount_points
from tests.rig.patching import constant


def status(point):
    return json.loads((point / "status.json").read_bytes())


def relay_of(command):
    return Path(f"/proc/{command.pid}/task/{command.pid}/children").read_text()


def start(*args, **options):
    """In a process group of its own, as a shell starts a command."""
    command = [MDSFS, *arguments(*args, **options)]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=os.setpgrp)


def test_a_background_mount_from_start_to_end(mdsfs, corpus, data, point):
    (data / "shard.00005.mds.zstd").unlink()
    done = mdsfs("mount", "data/", "point/", cwd=point.parent, cache_dir="cache")
    assert (done.stdout, done.stderr) == ("", "")
    assert (point / SAMPLE).read_bytes() == corpus.tokens(30).tobytes()
    pid, log = status(point)["pid"], Path(status(point)["log"])
    assert (os.getsid(pid), os.readlink(f"/proc/{pid}/cwd")) == (pid, "/")

    for _ in range(30):
        with pytest.raises(OSError, match="Input/output"):
            (point / "values/input_ids/000000/0000000119.bin").read_bytes()
    assert 1 <= log.read_text().count("shard.00005") <= 3
    shown = mdsfs("status", point).stdout
    assert str(log) in shown
    assert "shard.00005.mds.zstd" in shown

    assert "already" in mdsfs("mount", data / "index.json", point).stderr
    other = mdsfs("mount", data, point, expect_fingerprint="00", check=False)
    assert other.returncode == 1
    assert status(point)["fingerprint"] in other.stderr

    with (point / SAMPLE).open("rb") as held:
        busy = mdsfs("unmount", point, check=False)
        assert busy.returncode == 1
        assert "--lazy" in busy.stderr
        mdsfs("unmount", point, lazy=True)
        assert not is_mounted(point)
        assert held.read() == corpus.tokens(30).tobytes()
    wait_until(lambda: has_ended(pid), "the daemon to end")
    assert "more like this" in log.read_text()
    assert "not an mdsfs mount" in mdsfs("unmount", point, check=False).stderr


def test_a_dead_mount_is_named_and_cleared(mdsfs, mount, corpus, data, point):
    mount(data, mountpoint=point).kill()
    assert "is dead" in mdsfs("status", point, check=False).stderr
    mdsfs("mount", data, point)
    assert mount_points().count(point) == 1
    assert (point / SAMPLE).read_bytes() == corpus.tokens(30).tobytes()
    pid = status(point)["pid"]
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: has_ended(pid))
    mdsfs("unmount", point)
    assert not is_mounted(point)


STATUS_OF_A_STOPPED_RELAY = """
import os, signal, sys
from pathlib import Path
from mdsfs.errors import MdsfsError
from mdsfs.mounting import mountpoint

path, relay, moment = Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3]

def stop(now):
    if now == moment:
        os.kill(relay, signal.SIGSTOP)
        threads = list(Path(f"/proc/{relay}/task").glob("*/stat"))
        while not all(") T " in thread.read_text() for thread in threads):
            pass

def open_and_stop(*arguments, real=os.open):
    fd = real(*arguments)
    stop("after the open")
    return fd

os.open, mountpoint.ANSWER_SECONDS = open_and_stop, 1
stop("at once")
try:
    mountpoint.read_status(path)
except MdsfsError as error:
    print(error, flush=True)
os._exit(0)
"""


@pytest.mark.parametrize("moment", ["at once", "after the open"])
def test_a_relay_that_stands_still_does_not_hang_the_status(moment, mount, data):
    mounted = mount(data)
    command = [sys.executable, "-c", STATUS_OF_A_STOPPED_RELAY, mounted.path, str(mounted.pid)]
    try:
        done = subprocess.run([*command, moment], capture_output=True, text=True, timeout=30)
    finally:
        mounted.process.send_signal(signal.SIGCONT)
    assert "has not answered" in done.stdout, done.stderr


def test_ranks_that_mount_at_once_get_one_mount(data, point):
    ranks = [start("mount", data, point) for _ in range(4)]
    said = [rank.communicate(timeout=60)[1] for rank in ranks]
    assert [rank.returncode for rank in ranks] == [0] * 4
    assert sum("already" in words for words in said) == 3
    assert mount_points().count(point) == 1


@pytest.mark.parametrize("signum", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_ends_the_mount_under_waiting_readers(signum, mount, faulty, data):
    store = faulty(data)
    mounted = mount(store)
    with store.hold(halfway=True):
        readers = [subprocess.Popen(["cat", mounted.value("id", 20 * n)]) for n in range(3)]
        wait_until(lambda: mounted.status()["waiting_readers"] >= 3)
        mounted.process.send_signal(signum)
        assert mounted.process.wait(10) == 0
        assert [reader.wait(10) for reader in readers] == [1] * 3
    assert not is_mounted(mounted.path)


def test_ctrl_c_at_any_moment_leaves_nothing_mounted(mdsfs, data, point):
    began = time.monotonic()
    mdsfs("mount", data, point)
    takes = time.monotonic() - began
    mdsfs("unmount", point)
    for share in (0, 0.2, 0.4, 0.6, 0.7, 0.8):
        command = start("mount", data, point)
        wait_until(partial(relay_of, command))
        time.sleep(takes * share)
        os.killpg(command.pid, signal.SIGINT)
        assert command.communicate(timeout=20)[1] == ""
        assert command.returncode in (0, -signal.SIGINT)
        assert is_mounted(point) == (command.returncode == 0)
        if is_mounted(point):
            mdsfs("unmount", point)


def test_ctrl_c_is_silent_when_the_daemon_stops_first(faulty, data, point):
    store = faulty(data)
    with store.hold("index.json"):
        command = start("mount", store, point)
        wait_until(lambda: store.gets("index.json"))
        daemon = int(relay_of(command))
        command.send_signal(signal.SIGSTOP)
        os.killpg(command.pid, signal.SIGINT)
    try:
        wait_until(lambda: has_ended(daemon), "the daemon to end")
    finally:
        command.send_signal(signal.SIGCONT)
    assert command.communicate(timeout=20)[1] == ""
    assert command.returncode == -signal.SIGINT
    assert not is_mounted(point)


def test_the_command_says_when_only_its_daemon_was_stopped(faulty, data, point):
    store = faulty(data)
    with store.hold("index.json"):
        command = start("mount", store, point)
        wait_until(lambda: store.gets("index.json"))
        os.kill(int(relay_of(command)), signal.SIGTERM)
        assert "nothing was mounted" in command.communicate(timeout=20)[1]
    assert command.returncode == 1
    assert not is_mounted(point)


@pytest.mark.parametrize("signum", [signal.SIGTERM, signal.SIGKILL])
def test_the_daemon_goes_with_a_command_that_is_killed(signum, faulty, data, point):
    store = faulty(data)
    with store.hold("index.json"):
        command = start("mount", store, point)
        wait_until(lambda: store.gets("index.json"))
        daemon = int(relay_of(command))
        command.send_signal(signum)
        assert command.wait(10) == -signum
    wait_until(lambda: has_ended(daemon), "the daemon to end")
    assert not is_mounted(point)


def test_a_mount_point_that_would_hide_something_is_refused(mdsfs, data, point):
    inside = mdsfs("mount", data, point, cache_dir=point / "cache", check=False)
    assert "inside the mount" in inside.stderr
    assert "not empty" in mdsfs("mount", data, data.parent, check=False).stderr
    assert "Not a directory" in mdsfs("mount", data, data / "index.json", check=False).stderr
    assert not is_mounted(point)


def test_a_debug_log_holds_no_secret(mount, faulty, data):
    store = faulty(data)
    store.inject("503")
    mounted = mount(store, log_level="debug", env={"AWS_SESSION_TOKEN": "session-token"})
    (mounted / SAMPLE).read_bytes()
    mounted.close()
    signature = store.gets()[0].headers["authorization"].rpartition("=")[2]
    assert "serves s3://bucket" in mounted.log
    assert not any(secret in mounted.log for secret in (SECRET_KEY, "session-token", signature))


def test_a_changed_dataset_is_refused_while_the_dead_mount_stays(mdsfs, mount, data, point):
    mount(data, mountpoint=point).kill()
    newer = Corpus(shards=2, per_shard=40, mean_tokens=20, seed=77)
    newer.write(data)
    for _ in range(2):
        refused = mdsfs("mount", data, point, check=False)
        assert refused.returncode == 1
        assert "has changed" in refused.stderr and "mdsfs unmount" in refused.stderr
    mdsfs("unmount", point)
    mdsfs("mount", data, point)
    assert (point / SAMPLE).read_bytes() == newer.tokens(30).tobytes()


def test_the_same_url_at_another_endpoint_is_another_dataset(mdsfs, mount, faulty, data):
    first, second = faulty(data), faulty(data)
    mounted = mount(first)
    assert "already" in mdsfs("mount", first, mounted).stderr
    refused = mdsfs("mount", second, mounted, check=False)
    assert refused.returncode == 1
    assert f"another endpoint, {first.endpoint}" in refused.stderr


def test_a_live_mount_is_refused_for_other_modes_or_types(mdsfs, mount, data, tmp_path):
    own = {"allow_other": True, "column_dtype": "input_ids=int64"}
    own |= {"range_reads": True, "keep_decrypted": True}
    mounted = mount(data, **own)
    for change, named in [
        ({"file_mode": "440"}, "--file-mode is not given there, and 440 here"),
        ({"allow_other": False}, "--allow-other is on there, and not given here"),
        ({"column_dtype": "input_ids=uint64"}, "input_ids=int64 there, and input_ids=uint64 here"),
        ({"range_reads": False}, "--range-reads is on there"),
        ({"keep_decrypted": False}, "--keep-decrypted is on there"),
    ]:
        refused = mdsfs("mount", data, mounted, check=False, **own | change)
        assert refused.returncode == 1 and named in refused.stderr
    same = mdsfs("mount", data, mounted, file_mode="0444", cache_size="1G", **own)
    assert "keeps its own --cache-size until" in same.stderr


def test_a_live_mount_is_refused_after_an_append_unless_it_is_named(mdsfs, mount, data, tmp_path):
    mounted = mount(data)
    served = mounted.status()["fingerprint"]
    Corpus(shards=7, per_shard=20, mean_tokens=20).write(data)
    for words in ["mount", data, mounted], ["run", data, mounted, "--", "touch", tmp_path / "ran"]:
        refused = mdsfs(*words, check=False)
        assert refused.returncode == 1 and "has changed since" in refused.stderr
        assert f"--expect-fingerprint {served}" in refused.stderr
    assert not (tmp_path / "ran").exists()
    assert "warning" not in mdsfs("mount", data, mounted, expect_fingerprint=served).stderr


def test_a_background_mount_lets_go_of_what_it_inherited_however_many(mdsfs, corpus, data, point):
    reading, writing = os.pipe()
    fill = 'ulimit -n 4096; for n in {20..1100}; do eval "exec $n<&0"; done; exec "$@"'
    command = ["bash", "-c", fill, "-", MDSFS, "mount", data, point]
    subprocess.run(command, stdin=writing, check=True, timeout=60)
    os.close(writing)
    with open(reading, "rb") as pipe:
        assert pipe.read() == b""
    assert mdsfs("restart", point).stderr == ""
    assert (point / SAMPLE).read_bytes() == corpus.tokens(30).tobytes()


def test_unmount_is_silent_after_a_look_at_a_file(mdsfs, data, point):
    mdsfs("mount", data, point)
    (point / SAMPLE).read_bytes()
    mdsfs("status", point)
    assert mdsfs("unmount", point).stderr == ""


@pytest.mark.parametrize(("pause", "is_job"), [(60, True), (0, False)])
def test_unmount_warns_of_reading_that_went_on_with_no_pause(
    mdsfs, mount, data, tmp_path, pause, is_job
):
    limits = {"_JOB_SECONDS": 0.001, "_PAUSE_SECONDS": pause}
    patches = [constant(version_guard, *limit) for limit in limits.items()]
    m = mount(data, program=patched_relay(tmp_path, *patches))
    for sample in range(4):
        m.value("input_ids", sample).read_bytes()
        mdsfs("status", m)
    assert ("a job was reading" in mdsfs("unmount", m).stderr) == is_job


def test_the_wait_for_another_mount_command_has_a_deadline(point):
    held = MountLock(point, 1)
    assert runtime_file(point, ".lock").parent.stat().st_mode & 0o077 == 0
    with pytest.raises(MdsfsError, match="has not finished"):
        MountLock(point, 0.1)
    held.release()
    MountLock(point, 0).release()
