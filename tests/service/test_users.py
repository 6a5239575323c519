"""An ordinary user mounts, and other users are let in or kept out as the options say."""

import pytest

from tests.rig.command import MDSFS
from tests.rig.corpus import Corpus
from tests.rig.environment import ROOT
from tests.service.node import SAMPLE, SAMPLE_BYTES, USERS


@pytest.fixture
def point(node):
    return node.new_folder("point", "owner")


def kill_the_relay(point):
    pid = f"$(grep '\"pid\"' {point}/status.json | tr -cd 0-9)"
    return f"kill -9 {pid}; while stat -f {point}; do :; done"


def reads(node, path, user):
    done = node.run("cat", path / SAMPLE, user=user, check=False)
    assert done.stdout == SAMPLE_BYTES or "Permission denied" in done.stderr
    return done.returncode == 0


def test_a_users_mount_and_cache_are_their_own(node, point):
    node.run(MDSFS, "mount", node.data, point, user="owner")
    assert reads(node, point, "owner")
    assert not reads(node, point, "guest")
    assert not reads(node, point, "root")
    cache = node.folder / "owner/.cache/mdsfs"
    assert b".shard" in node.run("find", cache, user="owner").stdout
    assert "Permission denied" in node.run("ls", cache, user="guest", check=False).stderr
    assert "--allow-other" in node.run(MDSFS, "status", point, user="guest", check=False).stderr
    assert "owner or root" in node.run(MDSFS, "unmount", point, user="guest", check=False).stderr
    node.run(MDSFS, "unmount", point, user="owner")
    assert node.mounts() == []


def test_a_user_clears_their_dead_mount(node, point):
    node.run(MDSFS, "mount", node.data, point, user="owner")
    node.run("sh", "-c", kill_the_relay(point), user="owner")
    node.run(MDSFS, "mount", node.data, point, user="owner")
    assert node.mounts() == [point]
    assert reads(node, point, "owner")


def test_the_slurm_epilog_clears_only_the_dead_mounts_of_the_jobs_user(node, point):
    live, foreign = node.new_folder("live", "owner"), node.new_folder("foreign", "guest")
    dead = node.new_folder("dead one", "owner")
    for path, user in ((dead, "owner"), (live, "owner"), (foreign, "guest")):
        node.run(MDSFS, "mount", node.data, path, user=user)
        if path != live:
            node.run("sh", "-c", kill_the_relay(f"'{path}'"), user=user)
    node.run(ROOT / "deploy/slurm-epilog.sh", env={"SLURM_JOB_UID": str(USERS["owner"])})
    assert node.mounts() == [live, foreign]


def test_a_restarted_container_refuses_another_version(node, point):
    data = Corpus(shards=1, per_shard=5, mean_tokens=20).write(node.new_folder("changing"))
    node.run(MDSFS, "mount", data, point)
    node.run("sh", "-c", kill_the_relay(point))
    Corpus(shards=1, per_shard=6, mean_tokens=20).write(data)
    then_unmount = '"$0" mount "$1" "$2" && "$0" unmount "$2"'
    again = node.run(
        "unshare", "--mount", "sh", "-c", then_unmount, MDSFS, data, point, check=False
    )
    assert "the dataset has changed" in again.stderr


def test_a_users_mount_and_a_plain_bind_of_it_outlive_the_daemon(node, point):
    node.run(MDSFS, "mount", node.data, point, user="owner")
    plain = node.new_folder("bound")
    node.run("mount", "--bind", "--no-canonicalize", point, plain)
    kill = f"kill -9 $(grep daemon_pid {point}/status.json | tr -cd 0-9)"
    node.run("sh", "-c", kill, user="owner")
    assert reads(node, plain, "owner")
    node.run(MDSFS, "restart", point, user="owner")
    assert b'"restarts": 2' in node.run("cat", plain / "status.json", user="owner").stdout


def test_only_the_owner_or_root_restarts_a_shared_mount(node, point):
    node.run(MDSFS, "mount", node.data, point, "--allow-other")
    refused = node.run(MDSFS, "restart", point, user="guest", check=False)
    assert refused.returncode == 1 and "owner or root" in refused.stderr


def test_allow_other_says_what_it_needs_and_then_lets_others_in(node, point):
    mount = (MDSFS, "mount", node.data, point, "--allow-other")
    node.append("/etc/fuse.conf", "#user_allow_other")
    refused = node.run(*mount, user="owner", check=False)
    assert (refused.returncode, node.mounts()) == (1, [])
    assert "user_allow_other in /etc/fuse.conf" in refused.stderr
    node.append("/etc/fuse.conf", "user_allow_other")
    node.run(*mount, user="owner")
    assert reads(node, point, "guest")


def test_the_owner_group_and_modes_choose_who_reads(node, point):
    options = "allow_other,uid=4242,gid=guest,file_mode=440,dir_mode=550"
    node.run(MDSFS, "mount", node.data, point, "-o", options)
    shown = node.run("stat", "-c", "%u %g %a", point / "values", point / SAMPLE).stdout.decode()
    assert shown.splitlines() == [f"4242 {USERS['guest']} {mode}" for mode in (550, 440)]
    assert reads(node, point, "guest")
    assert not reads(node, point, "owner")


def test_a_user_is_told_what_they_may_not_use(node, point):
    others = node.run(MDSFS, "mount", node.data, point, user="guest", check=False)
    assert "may not write" in others.stderr
    node.run("chmod", "600", "/run/fuse")
    try:
        closed = node.run(MDSFS, "mount", node.data, point, user="owner", check=False)
    finally:
        node.run("chmod", "666", "/run/fuse")
    assert "/dev/fuse; its mode should be 0666" in closed.stderr
    assert (others.returncode, closed.returncode, node.mounts()) == (1, 1, [])


def test_a_container_sees_a_new_mount_only_if_it_binds_the_parent(node):
    parent = node.new_folder("parent")
    point, by_parent, plain = (node.new_folder(name) for name in ("parent/p", "slave", "plain"))
    script = f"""
        mount --bind {parent} {parent}; mount --make-shared {parent}
        {MDSFS} mount {node.data} {point}
        mount --rbind {parent} {by_parent}; mount --make-rslave {by_parent}
        mount --bind {point} {plain}; mount --make-private {plain}
        {kill_the_relay(point)}
        {MDSFS} mount {node.data} {point}
    """
    node.run("sh", "-ec", script)
    assert reads(node, by_parent / "p", "root")
    assert "not connected" in node.run("cat", plain / SAMPLE, check=False).stderr
