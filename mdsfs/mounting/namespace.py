"""A private mount namespace, whose mounts vanish with the last process in it."""

import errno
import os
import time
from pathlib import Path

from mdsfs.mounting.kernel_calls import call, has_sys_admin

_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000
_MS_REC, _MS_SLAVE = 0x4000, 0x80000


def enter_private_namespace() -> None:
    """Raises `OSError`, and changes nothing, where namespaces are forbidden.

    A child tries it first, because there is no way back, and some systems (Ubuntu's AppArmor
    rules) let a process create a user namespace and then refuse all that it does there.
    """
    if not (child := os.fork()):
        code = 0
        try:
            _enter()
            os.close(os.open("/dev/fuse", os.O_RDWR))
        except OSError as error:
            code = error.errno or 1
        finally:
            os._exit(code)
    if code := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
        is_limit = code == errno.ENOSPC
        raise OSError(code, "this system allows no more" if is_limit else os.strerror(code))
    # The kernel wants a single thread, and a thread that was joined takes a moment to end.
    deadline = time.monotonic() + 5
    while len(os.listdir("/proc/self/task")) > 1 and time.monotonic() < deadline:
        time.sleep(0.001)
    _enter()


def _enter() -> None:
    if has_sys_admin():
        call("unshare", _CLONE_NEWNS)
    else:
        # We and our forks may mount there. A program that a user starts has no such privilege.
        uid, gid = os.geteuid(), os.getegid()
        call("unshare", _CLONE_NEWNS | _CLONE_NEWUSER)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{uid} {uid} 1")
        Path("/proc/self/gid_map").write_text(f"{gid} {gid} 1")
    # Not private: the node's later mounts, such as automounted home folders, must still appear.
    call("mount", None, b"/", None, _MS_REC | _MS_SLAVE, None)
