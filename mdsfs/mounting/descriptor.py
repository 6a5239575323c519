"""A mount point of the form /dev/fd/N: /dev/fuse, which another program has opened and mounted."""

import os
import re
import select
import stat

from mdsfs.errors import MdsfsError

_FUSE_DEVICE = os.makedev(10, 229)


def take_descriptor(typed: str) -> int | None:
    """Gives a copy that no child inherits, or None if the mount point is an ordinary one."""
    match = re.fullmatch(r"/+(?:dev|proc/self)/fd/(\d{1,9})", os.path.normpath(typed.strip()))
    if not match or os.path.isdir(typed):
        return None
    fd = int(match[1])
    try:
        found = os.fstat(fd)
    except OSError:
        raise MdsfsError(f"{typed} is not open; the program that mounts must pass it on") from None
    if not (stat.S_ISCHR(found.st_mode) and found.st_rdev == _FUSE_DEVICE):
        raise MdsfsError(f"{typed} is not a descriptor of /dev/fuse")
    # The kernel's first request waits there from the moment of the mount.
    poller = select.poll()
    poller.register(fd, select.POLLIN)
    events = dict(poller.poll(1000)).get(fd, 0)
    if events != select.POLLIN:
        problem = "is not mounted" if events else "has been served before"
        raise MdsfsError(f"{typed} {problem}; mdsfs needs the descriptor of a new mount")
    # A daemon that held a copy would keep readers waiting after the relay has died.
    ours, nothing = os.dup(fd), os.open(os.devnull, os.O_RDWR)
    os.dup2(nothing, fd, inheritable=fd <= 2)
    os.close(nothing)
    return ours
