"""Makes the mount, and gives the descriptor on which the kernel sends its requests."""

import errno
import os
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

from mdsfs.errors import MdsfsError
from mdsfs.mounting.kernel_calls import call
from mdsfs.mounting.table import FSTYPE, Mount

_READ_AHEAD_KB = 1024
_LONGEST_NAME = 2048
_READ_ONLY_NOSUID_NODEV = 7


def mount(path: Path, source: str, *, allow_other: bool) -> int:
    name = os.fsencode(source)[:_LONGEST_NAME]
    options = "default_permissions" + ",allow_other" * allow_other
    # Root too may need fusermount3: in an unprivileged pod, it asks a helper on the node to mount.
    with suppress(OSError):
        return _mount(path, name, options)
    try:
        return _ask_fusermount(path, name, options)
    except OSError as error:
        _check_device()
        raise MdsfsError(
            f"cannot mount on {path} ({error.filename or 'it was refused'}: {error.strerror}). "
            "A user needs fusermount3, and write permission on the mount point. A container needs "
            "CAP_SYS_ADMIN, and no AppArmor profile that forbids mounts."
        ) from None


def _check_device() -> None:
    try:
        os.close(os.open("/dev/fuse", os.O_RDWR))
    except OSError as error:
        containers = (
            "A Kubernetes pod needs `privileged: true` or a device plugin, since a hostPath volume "
            "gives no right to a device. Docker needs --device /dev/fuse --cap-add SYS_ADMIN."
        )
        if error.errno == errno.EACCES:
            problem = "you may not open the FUSE device /dev/fuse; its mode should be 0666"
        elif error.errno == errno.EPERM:
            problem = f"this container may not use the FUSE device /dev/fuse. {containers}"
        else:
            problem = f"there is no FUSE device at /dev/fuse; run `modprobe fuse`. {containers}"
        raise MdsfsError(problem) from None


def _mount(path: Path, name: bytes, options: str) -> int:
    fd = os.open("/dev/fuse", os.O_RDWR)
    data = f"{options},fd={fd},rootmode=40000,user_id={os.getuid()},group_id={os.getgid()}"
    try:
        call("mount", name, bytes(path), FSTYPE.encode(), _READ_ONLY_NOSUID_NODEV, data.encode())
    except OSError:
        os.close(fd)
        raise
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
    with suppress(OSError):  # Only root may change this setting.
        Path(f"/sys/class/bdi/{mounted.device}/read_ahead_kb").write_text(str(_READ_AHEAD_KB))
