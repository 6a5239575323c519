"""Serving /dev/fd/N, which another program has mounted with no `default_permissions` or `ro`."""

import ctypes
import json
import mmap
import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.rig.command import MDSFS, arguments
from tests.rig.corpus import Corpus
from tests.rig.environment import wait_until
from tests.rig.faulty import FaultyStore
from tests.rig.mounts import unmount_lazily
from tests.rig.needs import need

CORPUS = Corpus(shards=6, per_shard=20, mean_tokens=200)
OWNER, GROUP, OTHER = 61011, 61012, 61013


def mount_bare(point):
    fd = os.open("/dev/fuse", os.O_RDWR)
    options = f"fd={fd},rootmode=40000,user_id=0,group_id=0,allow_other".encode()
    assert ctypes.CDLL(None).mount(b"given", bytes(point), b"fuse", 0, options) == 0
    return fd


def serve(fd, source, **options):
    command = [MDSFS, "mount", *arguments(source, f"/dev/fd/{fd}", **options)]
    return subprocess.run(command, pass_fds=[fd], capture_output=True, text=True, timeout=60)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with FaultyStore(CORPUS.write(tmp_path_factory.mktemp("data"))) as store:
        yield store


@pytest.fixture(scope="module")
def given(store):
    need("root")
    need("fuse")
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        point = Path(folder, "point")
        point.mkdir()
        point.parent.chmod(0o755)
        fd = mount_bare(point)
        try:
            modes = {"uid": OWNER, "gid": GROUP, "file_mode": 440, "dir_mode": 550}
            done = serve(fd, store, cache_dir=f"{folder}/cache", prefetch_shards=0, **modes)
            os.close(fd)
            assert (done.returncode, done.stderr) == (0, "")
            yield point
        finally:
            unmount_lazily(point)


def value(point, index):
    return point / f"values/input_ids/000000/{index:010d}.bin"


def read_without_stat(path):
    """`fstat`, which Python's own `open` calls, would put a wrong size right."""
    fd = os.open(path, os.O_RDONLY)
    try:
        return os.read(fd, 1 << 22)
    finally:
        os.close(fd)


def test_a_cold_file_has_its_true_size_also_after_a_listing(given):
    assert read_without_stat(value(given, 3)) == CORPUS.tokens(3).tobytes()
    assert len(os.listdir(value(given, 0).parent)) == 120
    assert read_without_stat(value(given, 30)) == CORPUS.tokens(30).tobytes()
    with value(given, 50).open("rb") as file:
        assert mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)[:] == CORPUS.tokens(50).tobytes()
    assert "status.json" in os.listdir(given)
    assert json.loads(read_without_stat(given / "status.json"))["failed_requests"] == 0


def test_a_named_file_has_its_true_size_after_a_listing(given):
    folder = given / "shuffled/seed=1"
    for name in sorted(entry.name for entry in os.scandir(folder) if entry.is_file()):
        assert len(read_without_stat(folder / name)) == (folder / name).stat().st_size > 0


def test_a_waiting_lookup_outlives_the_daemon_and_holds_up_no_other(given, store, mdsfs):
    daemon = json.loads((given / "status.json").read_bytes())["daemon_pid"]
    with store.hold("shard.00005.*"):
        reader = subprocess.Popen(["cat", value(given, 119)], stdout=subprocess.PIPE)
        wait_until(lambda: store.gets("shard.00005.*"))
        assert read_without_stat(value(given, 70)) == CORPUS.tokens(70).tobytes()
        os.kill(daemon, 9)
    assert reader.communicate(timeout=60)[0] == CORPUS.tokens(119).tobytes()


@pytest.mark.parametrize(
    ("uid", "gid", "groups", "may"),
    [
        (OWNER, OTHER, [], True),
        (OTHER, GROUP, [], True),
        (OTHER, OTHER, [GROUP], True),
        (OTHER, OTHER, [], False),
    ],
)
def test_the_modes_hold_for_files_that_the_kernel_has_cached(uid, gid, groups, may, given):
    for index in range(8):  # The relay now answers for these by itself.
        value(given, index).read_bytes()
    file = value(given, 5)
    commands = [f"cat {file}", f"ls {given}", f"ls {file.parent}", f"test -r {file}"]
    commands += [f"cd {given}/values", f"cat {value(given, 10 + uid % 2 + gid % 2)}"]
    (given / "batches/4/.direct").read_bytes()
    commands.append(f"cat {given}/batches/4/.direct")
    script = "".join(f"{command} >/dev/null; echo $?\n" for command in commands)
    who = {"user": uid, "group": gid, "extra_groups": groups}
    done = subprocess.run(["sh", "-c", script], capture_output=True, text=True, cwd="/", **who)
    assert [status == "0" for status in done.stdout.split()] == [may] * len(commands)
    assert may or done.stderr.count("Permission denied") == 5


def test_nothing_can_be_written_or_run(given):
    file = value(given, 5)
    for change in (
        lambda: os.open(file, os.O_RDWR),
        lambda: os.truncate(file, 0),
        lambda: file.chmod(0o777),
        file.unlink,
        (given / "new").touch,
        (given / "new").mkdir,
    ):
        with pytest.raises(OSError, match="Read-only"):
            change()
    assert not os.access(file, os.W_OK) and not os.access(file, os.X_OK)
    assert os.access(file.parent, os.X_OK)
    assert file.read_bytes() == CORPUS.tokens(5).tobytes()


def test_a_descriptor_that_cannot_be_served_is_refused(store, point, mdsfs):
    need("root")
    assert "is not open" in mdsfs("mount", store, "/dev/fd/99", check=False).stderr
    assert "not a descriptor of" in mdsfs("mount", store, "/dev/fd/0/", check=False).stderr
    with open("/dev/fuse", "r+b", buffering=0) as bare:
        assert "is not mounted" in serve(bare.fileno(), store).stderr
    with open(mount_bare(point), "r+b", buffering=0) as used:
        used.read(1 << 20)
        assert "served before" in serve(used.fileno(), store).stderr


def test_status_and_restart_find_the_mount_whatever_its_type(given, mdsfs):
    before = json.loads(mdsfs("status", given, json=True).stdout)["restarts"]
    mdsfs("restart", given)
    assert json.loads(mdsfs("status", given, json=True).stdout)["restarts"] == before + 1
