"""`mdsfs run` as root and as an ordinary user, where namespaces are allowed and where not."""

import pytest

from tests.rig.command import MDSFS
from tests.service.node import SAMPLE, SAMPLE_BYTES, USERS

# The kernel refuses a user namespace to a process in a chroot, so no sysctl has to be changed.
NO_NAMESPACES = 'mkdir -p /run/jail; mount --rbind / /run/jail; exec chroot /run/jail "$@"'


@pytest.mark.parametrize("user", ["root", "owner"])
def test_a_private_mount_has_the_users_own_uid_and_no_privilege(node, user):
    point, uid = node.new_folder("roots"), USERS.get(user, 0)
    script = f"""id -u; stat -c %u {point / SAMPLE}; grep CapEff /proc/self/status
        grep -c ' {point} ' /proc/{node.pid}/mounts; {MDSFS} status {point} >&2"""
    done = node.run(MDSFS, "run", node.data, point, "--", "sh", "-c", script, user=user)
    plain = node.run("grep", "CapEff", "/proc/self/status", user=user).stdout.decode()
    assert done.stdout.decode() == f"{uid}\n{uid}\n{plain}0\n"
    assert "fingerprint" in done.stderr and "warning" not in done.stderr


def test_a_users_shared_mount_is_seen_from_outside_and_then_unmounted(node):
    point = node.folder / "owner/made/for/the/job"
    seen = ("grep", f" {point} ", f"/proc/{node.pid}/mounts")
    node.run(MDSFS, "run", node.data, point, "--shared", "--", *seen, user="owner")
    assert node.mounts() == []


def test_without_user_namespaces_it_says_so_and_makes_an_ordinary_mount(node):
    point, uid = node.new_folder("point", "owner"), USERS["owner"]
    job = f"{MDSFS} run {node.data} {point} -- cat {point / SAMPLE} && ! grep {point} /proc/mounts"
    done = node.run(
        *("unshare", "--mount", "sh", "-ec", NO_NAMESPACES, "-"),
        *("setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups", "sh", "-c", job),
        env={"HOME": node.folder / "owner"},
    )
    assert done.stdout == SAMPLE_BYTES
    assert "ordinary mount" in done.stderr


@pytest.mark.parametrize(
    "confined",
    [
        ("unshare", "--mount", "sh", "-ec", NO_NAMESPACES, "-"),
        ("setpriv", "--bounding-set=-sys_admin"),
        ("unshare", "--pid", "--fork", "--mount-proc"),
    ],
    ids=["with no user namespaces", "with no CAP_SYS_ADMIN", "as a container's first process"],
)
def test_root_gets_a_private_mount(confined, node):
    point = node.new_folder("roots")
    done = node.run(*confined, MDSFS, "run", node.data, point, "--", "cat", point / SAMPLE)
    assert (done.stdout, done.stderr) == (SAMPLE_BYTES, "")
