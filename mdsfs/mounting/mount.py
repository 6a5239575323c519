"""Makes the mount, and gives the descriptor on which the kernel sends its requests."""

import ctypes
import os
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

from mdsfs.errors import MdsfsError
from mdsfs.mounts import FSTYPE, Mount

_READ_AHEAD_KB = 1024
_LONGEST_NAME = 2048
_READ_ONLY_NOSUID_NODEV = 7


def mount(path: Path, source: str, *, allow_other: bool) -> int:
    name = os.fsencode(source)[:_LONGEST_NAME]
    options = "default_permissions" + ",allow_other" * allow_other
    by_root = os.geteuid() == 0
    try:
        return (_mount if by_root else _ask_fusermount)(path, name, options)
    except OSError as error:
        raise MdsfsError(
            f"The kernel refused to mount on {path} ({error.strerror}). In a container, FUSE needs "
            "/dev/fuse and CAP_SYS_ADMIN; a user needs fusermount3, and write permission on the "
            "mount point."
        ) from None


def _mount(path: Path, name: bytes, options: str) -> int:
    fd = os.open("/dev/fuse", os.O_RDWR)
    data = f"{options},fd={fd},rootmode=40000,user_id={os.getuid()},group_id={os.getgid()}"
    flags = ctypes.c_ulong(_READ_ONLY_NOSUID_NODEV)
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.mount(name, os.fsencode(path), FSTYPE.encode(), flags, data.encode()):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


def _ask_fusermount(path: Path, name: bytes, options: str) -> int:
    escaped = os.fsdecode(name.replace(b"\\", b"\\\\").replace(b",", b"\\,"))
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            done = subprocess.run(
                ["fusermount3", "-o", f"ro,{options},subtype=mdsfs,fsname={escaped}", "--", path],
                env={**os.environ, "_FUSE_COMMFD": str(theirs.fileno())},
                pass_fds=[theirs.fileno()],
                capture_output=True,
                text=True,
                errors="replace",
            )
        if done.returncode:
            raise OSError(0, done.stderr.strip())
        (fd,) = socket.recv_fds(ours, 1, 1)[1]
    os.set_inheritable(fd, False)
    return fd


def raise_read_ahead(mounted: Mount) -> None:
    with suppress(OSError):  # Only root may.
        Path(f"/sys/class/bdi/{mounted.device}/read_ahead_kb").write_text(str(_READ_AHEAD_KB))
