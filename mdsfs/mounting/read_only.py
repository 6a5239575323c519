"""Makes a read-only mount of the cache that is attached nowhere, for direct reads.

A file's owner can open any descriptor of it again for writing, through /proc, and a container's
root is the owner of root's cache. A file that was opened through a read-only mount stays read-only.
"""

import ctypes
import os
import socket
import struct
from contextlib import suppress
from pathlib import Path

from mdsfs.mounting.table import mount_holding

_OPEN_TREE, _MOUNT_SETATTR = 428, 442
"""System calls, which have these numbers on every architecture that torch runs on."""
_AT_FDCWD, _AT_EMPTY_PATH, _OPEN_TREE_CLONE = -100, 0x1000, 1
_READ_ONLY = struct.pack("4Q", 1, 0, 0, 0)
_NEW_USER_AND_MOUNT_NAMESPACES = 0x1002_0000
_libc = ctypes.CDLL(None)


def read_only_mount(cache_dir: Path) -> tuple[Path, int] | None:
    """Gives a folder that holds the cache, and a descriptor of the mount of that folder.

    It gives None where neither mounts nor user namespaces are allowed. It forks, so call it before
    any thread starts.
    """
    folder = Path(os.path.realpath(cache_dir))
    if (holder := mount_holding(folder)) is None or not holder.is_local_disk:
        return None
    # A folder above the cache is best, since the cache may be deleted and made again.
    above = [path for path in folder.parents if path.is_relative_to(holder.path)]
    choices = [*[path for path in above if os.path.isdir(path)][:1], folder]
    ours, theirs = socket.socketpair()
    with ours, suppress(OSError):
        with theirs:
            if not (child := os.fork()):
                try:
                    if not _send_mount(choices, theirs):
                        _libc.unshare(_NEW_USER_AND_MOUNT_NAMESPACES)
                        _send_mount(choices, theirs)
                finally:
                    os._exit(0)
        os.waitpid(child, 0)
        choice, descriptors, _, _ = socket.recv_fds(ours, 1, 1)
        for fd in descriptors:
            os.set_inheritable(fd, False)
            return choices[choice[0]], fd
    return None


def _send_mount(choices: list[Path], parent: socket.socket) -> bool:
    for number, folder in enumerate(choices):
        fd = _libc.syscall(_OPEN_TREE, _AT_FDCWD, os.fsencode(folder), _OPEN_TREE_CLONE)
        size = ctypes.c_size_t(len(_READ_ONLY))
        if fd >= 0 and not _libc.syscall(_MOUNT_SETATTR, fd, b"", _AT_EMPTY_PATH, _READ_ONLY, size):
            socket.send_fds(parent, [bytes([number])], [fd])
            return True
    return False
