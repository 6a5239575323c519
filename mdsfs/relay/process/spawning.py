"""Starts the relay's child processes, without the relay's right to mount.

A daemon parses remote data, and has no use for CAP_SYS_ADMIN. Capabilities and blocked signals
belong to a thread, and a child inherits those of the thread that starts it. So one thread gives up
the capability for good and starts every child, while the main thread keeps it for the unmount.
"""

import ctypes
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from typing import Any

_CAPABILITY_VERSION_3 = 0x20080522
_CAP_SYS_ADMIN = 1 << 21
_PR_SET_NO_NEW_PRIVS = 38
_TERMINAL_SIGNALS = {signal.SIGINT, signal.SIGHUP}
"""These reach the whole process group, and are for the relay to act on."""

_libc = ctypes.CDLL(None, use_errno=True)


def _restrict_this_thread() -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, _TERMINAL_SIGNALS)
    header = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3, 0)
    sets = (ctypes.c_uint32 * 6)()  # Effective, permitted and inheritable, in two halves.
    if _libc.capget(header, sets) or not sets[1] & _CAP_SYS_ADMIN:
        return
    sets[:3] = [low_half & ~_CAP_SYS_ADMIN for low_half in sets[:3]]
    # Without NO_NEW_PRIVS, a program that root runs would get the capability back.
    no_new_privs = map(ctypes.c_ulong, (1, 0, 0, 0))
    if _libc.capset(header, sets) or _libc.prctl(_PR_SET_NO_NEW_PRIVS, *no_new_privs):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


_spawner = ThreadPoolExecutor(1)
"""Its thread lasts as long as the relay, and must: a daemon is killed when that thread ends."""


def spawn(command: list[str], **settings: Any) -> "subprocess.Popen[bytes]":
    def start() -> "subprocess.Popen[bytes]":
        _restrict_this_thread()
        return subprocess.Popen(command, **settings)

    try:
        return _spawner.submit(start).result()
    except RuntimeError as error:  # No thread can be started.
        raise OSError(str(error)) from None
