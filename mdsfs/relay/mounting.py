"""Makes the mount, and agrees with the kernel on how it works."""

import ctypes
import os
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

from mdsfs.errors import MdsfsError
from mdsfs.mounts import FSTYPE, Mount
from mdsfs.relay import wire

REQUEST_BYTES = 16 << 10
"""Room for any request to a read-only filesystem."""

ASYNC_READ, READDIRPLUS, PARALLEL_DIROPS, MAX_PAGES, CACHE_SYMLINKS = (
    1 << bit for bit in (0, 13, 18, 22, 23)
)
# Not ASYNC_DIO: the kernel sends no interrupt for such a read, and its reader could not be killed.
_WANTED = ASYNC_READ | READDIRPLUS | PARALLEL_DIROPS | MAX_PAGES | CACHE_SYMLINKS
_MINOR = 31
_BACKGROUND_REQUESTS = 4096
"""By default, twelve reads that wait for a cold shard would hold up the reads of every file."""
_READ_PAGES = 256
_READ_AHEAD_KB = 1024
_LONGEST_NAME = 2048
_READ_ONLY_NOSUID_NODEV = 7


def mount(path: Path, source: str, *, allow_other: bool) -> wire.Device:
    name = os.fsencode(source)[:_LONGEST_NAME]
    options = "default_permissions" + ",allow_other" * allow_other
    by_root = os.geteuid() == 0
    try:
        return wire.Device((_mount if by_root else _ask_fusermount)(path, name, options))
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


def answer_init(device: wire.Device) -> None:
    request = os.read(device.fd, REQUEST_BYTES)
    major, minor, read_ahead, offered = wire.INIT_IN.unpack_from(request, wire.BODY)
    limits = _BACKGROUND_REQUESTS, _BACKGROUND_REQUESTS, 4096, 1, _READ_PAGES
    terms = wire.INIT_OUT.pack(major, min(minor, _MINOR), read_ahead, offered & _WANTED, *limits)
    device.reply(wire.REQUEST.unpack_from(request)[2], terms)


def raise_read_ahead(mounted: Mount) -> None:
    with suppress(OSError):  # Only root may.
        Path(f"/sys/class/bdi/{mounted.device}/read_ahead_kb").write_text(str(_READ_AHEAD_KB))
