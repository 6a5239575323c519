"""`mdsfs install`, its unit under systemd-analyze, and its helper under the real mount(8)."""

import pytest

from tests.rig.command import MDSFS
from tests.rig.needs import need
from tests.service.node import SAMPLE, SAMPLE_BYTES

UNIT = "/etc/systemd/system/mdsfs@.service"
WRITTEN = [UNIT, "/etc/mdsfs/example.env", "/sbin/mount.mdsfs"]


@pytest.fixture
def installed(node):
    if not node.path(UNIT).exists():
        node.run(MDSFS, "install")
    return node


def test_install_says_what_it_wrote_and_is_undone(node):
    said = node.run(MDSFS, "install").stdout.decode()
    assert all(f"wrote {path}" in said for path in WRITTEN)
    assert f'ExecStart="{MDSFS}" mount' in node.path(UNIT).read_text()
    assert node.path("/etc/mdsfs/example.env").stat().st_mode & 0o777 == 0o600
    node.append("/etc/mdsfs/mine.env", "MDSFS_SOURCE=/data")
    node.run(MDSFS, "install")

    need("systemctl")
    node.run("systemctl", "enable", "mdsfs@mine")
    refused = node.run(MDSFS, "install", "--undo", check=False)
    assert "systemctl disable --now mdsfs@mine.service" in refused.stderr
    node.run("systemctl", "disable", "mdsfs@mine")

    node.run(MDSFS, "install", "--undo")
    assert node.run("ls", "-d", *WRITTEN, check=False).stdout == b""
    assert node.path("/etc/mdsfs/mine.env").exists()


def test_install_spares_a_unit_that_it_did_not_write(node):
    node.path(UNIT).write_text("[Unit]\n")
    try:
        for undo in ([], ["--undo"]):
            assert node.run(MDSFS, "install", *undo, check=False).returncode == 1
        assert node.path(UNIT).read_text() == "[Unit]\n"
    finally:
        node.path(UNIT).unlink()


def test_systemd_finds_no_fault_in_the_unit(installed):
    need("systemd-analyze")
    done = installed.run("systemd-analyze", "verify", "--recursive-errors=no", "mdsfs@a.service")
    assert "mdsfs" not in done.stderr


def test_a_user_installs_a_unit_of_their_own(node):
    need("systemd-analyze")
    assert "--user" in node.run(MDSFS, "install", user="owner", check=False).stderr
    node.run(MDSFS, "install", "--user", user="owner")
    unit = node.folder / "owner/.config/systemd/user/mdsfs@.service"
    assert "WantedBy=default.target" in unit.read_text()
    assert "NoNewPrivileges" not in unit.read_text()
    runtime = {"XDG_RUNTIME_DIR": node.new_folder("runtime", "owner")}
    done = node.run(
        "systemd-analyze", "--user", "verify", "mdsfs@a.service", user="owner", env=runtime
    )
    assert "mdsfs" not in done.stderr
    node.run(MDSFS, "install", "--user", "--undo", user="owner")
    assert not unit.exists()


def test_mount_and_umount_work_with_an_empty_environment(installed):
    node, point = installed, installed.new_folder("point")
    options = f"rw,dev,suid,noatime,_netdev,cache_size=50G,allow_other,log_file={node.folder}/log"
    node.run("env", "-i", "/bin/mount", "-t", "mdsfs", node.data, point, "-o", options)
    assert node.run("cat", point / SAMPLE, user="guest").stdout == SAMPLE_BYTES
    assert b'"cache_budget": 53687091200' in node.run("cat", point / "status.json").stdout
    assert b".shard" in node.run("find", "/var/cache/mdsfs").stdout
    node.run("umount", point)
    assert node.mounts() == []


def test_mount_all_twice_mounts_each_line_once(installed):
    node = installed
    odd = node.folder / "dätä, set"
    odd.symlink_to(node.data)
    points = [node.new_folder(name) for name in ("plain", "joined")]
    sources = [node.data, f"{odd}/ {node.data}/index.json".replace(" ", r"\040")]
    for source, point in zip(sources, points, strict=True):
        node.append("/etc/fstab", f"{source} {point} mdsfs defaults,nofail,x-systemd.automount 0 0")
    node.run("mount", "-a")
    node.run("mount", "-a")
    assert node.mounts() == points
    assert b'"num_samples": 20' in node.run("cat", points[1] / "dataset.json").stdout


def test_the_helper_takes_the_flags_of_mount(installed):
    node, point = installed, installed.new_folder("point")
    mount = ("mount", "-t", "mdsfs", node.data, point, "-o", "cache_sise=1G")
    refused = node.run(*mount, check=False)
    assert refused.returncode == 2
    assert "'cache_sise'; the nearest known one is cache_size" in refused.stderr
    assert b"mounting" in node.run(*mount, "-sfnv").stdout
    assert node.mounts() == []


def test_a_password_in_fstab_is_refused(installed):
    node, point = installed, installed.new_folder("point")
    source = "http://me:hunter2@127.0.0.1:1/corpus"
    node.run("mount", "-f", "-t", "mdsfs", source, point)
    node.append("/etc/fstab", f"{source} {point} mdsfs noauto 0 0")
    refused = node.run("mount", "-f", point, check=False)
    assert refused.returncode == 2 and "other users can read" in refused.stderr
