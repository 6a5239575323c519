"""Mounting as a container must: with few privileges, few writable folders and no home."""

import json
import sys

import pytest

from tests.rig.command import MDSFS
from tests.service.node import SAMPLE, SAMPLE_BYTES, USERS

NO_SYS_ADMIN = ("setpriv", "--bounding-set=-sys_admin")

# As in an unprivileged pod: fusermount3 has a privileged helper do its work.
PROXY = """import os, socket, sys
with socket.socket(socket.AF_UNIX) as helper:
    helper.connect("/run/helper")
    words = "\\0".join(sys.argv[1:]).encode()
    socket.send_fds(helper, [words], [int(os.getenv("_FUSE_COMMFD") or os.open("/", 0))])
    sys.exit(helper.recv(1)[0])
"""
HELPER = """import socket, subprocess, sys, threading
server = socket.create_server("/run/helper", family=socket.AF_UNIX)
def serve():
    while client := server.accept()[0]:
        words, fds, *_ = socket.recv_fds(client, 4096, 1)
        command = ["/usr/bin/fusermount3", *words.split(b"\\0")]
        status = subprocess.call(command, env={"_FUSE_COMMFD": str(fds[0])}, pass_fds=fds)
        client.send(bytes([status]))
threading.Thread(target=serve, daemon=True).start()
sys.exit(subprocess.call(sys.argv[1:]))
"""


@pytest.fixture
def point(node):
    return node.new_folder("point", "owner")


def mounted_status(node, point, *prefix, setup=":", **run):
    """Mounts in a namespace that `setup` has prepared, checks a sample, and unmounts."""
    script = f"""{setup}; {MDSFS} mount {node.data} {point}
        cat {point / SAMPLE} {point}/status.json; {MDSFS} unmount {point}"""
    shown = node.run(*prefix, "sh", "-ec", script, **run).stdout
    assert shown.startswith(SAMPLE_BYTES)
    return json.loads(shown[len(SAMPLE_BYTES) :])


def test_root_with_no_privilege_mounts_and_unmounts_through_fusermount(node, point):
    refused = node.run(*NO_SYS_ADMIN, MDSFS, "mount", node.data, point, check=False)
    assert refused.returncode == 1 and "CAP_SYS_ADMIN" in refused.stderr
    proxy = node.new_folder("proxy") / "fusermount3"
    proxy.write_text(f"#!{sys.executable} -S\n{PROXY}")
    proxy.chmod(0o755)
    helped = (sys.executable, "-Sc", HELPER, *NO_SYS_ADMIN)
    mounted_status(node, point, *helped, setup=f"PATH={proxy.parent}:$PATH")
    assert node.mounts() == []


def test_a_volume_can_be_the_mount_point_if_it_is_empty(node, point):
    volume = node.new_folder("volume")
    bind = f"mount --bind {volume} {point}"
    mounted_status(node, point, "unshare", "--mount", setup=bind)
    (volume / "checkpoint").touch()
    hiding = f"{bind}; {MDSFS} mount {node.data} {point}"
    assert "not empty" in node.run("unshare", "--mount", "sh", "-c", hiding, check=False).stderr


def test_a_mapped_root_gets_the_users_cache(node, point):
    status = mounted_status(node, point, "unshare", "-Urm", user="owner")
    assert status["cache_dir"] == f"{node.folder}/owner/.cache/mdsfs"


def test_a_read_only_root_logs_to_a_cache_in_the_one_writable_folder(node, point):
    setup = f"""for folder in /var/cache /run {node.folder}; do
            mount --rbind $folder $folder; mount -o remount,bind,ro $folder; done
        mount -t tmpfs none /var/tmp; mount -t tmpfs none /dev/shm"""
    status = mounted_status(node, point, "unshare", "--mount", setup=setup)
    assert status["cache_dir"] == "/var/tmp/mdsfs-0"
    assert status["log"].startswith("/var/tmp/mdsfs-0/")


def test_a_uid_with_no_home_or_name_runs_a_job(node, point):
    uid = max(USERS.values()) + 1
    script = f"""mount -t tmpfs none /var/tmp; unset HOME
        setpriv --reuid={uid} --regid={uid} --clear-groups \
            {MDSFS} run {node.data} {point} -- cat {point}/status.json"""
    status = json.loads(node.run("unshare", "--mount", "sh", "-ec", script).stdout)
    assert status["cache_dir"] == f"/var/tmp/mdsfs-{uid}"
    assert status["log"].startswith(status["cache_dir"])
