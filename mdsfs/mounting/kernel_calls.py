"""The system calls for mounts and namespaces, which Python 3.10 does not offer."""

import ctypes
import os
import re
import signal
from pathlib import Path

_CAP_SYS_ADMIN = 21
_PR_SET_PDEATHSIG = 1
_libc = ctypes.CDLL(None, use_errno=True)


def call(name: str, *arguments: bytes | int | None) -> None:
    """Calls a function of the C library, and raises `OSError` if it fails."""
    if getattr(_libc, name)(*(ctypes.c_ulong(a) if isinstance(a, int) else a for a in arguments)):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def has_sys_admin() -> bool:
    """Whether we have CAP_SYS_ADMIN, as root does outside a container."""
    (effective,) = re.findall(rb"(?m)^CapEff:\s*(\w+)", Path("/proc/self/status").read_bytes())
    return bool(int(effective, 16) >> _CAP_SYS_ADMIN & 1)


def die_with(parent: int) -> None:
    """Has the kernel kill this process when its parent ends."""
    call("prctl", _PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)
