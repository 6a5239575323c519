"""The signals that stop a command or a mount, and dying of one."""

import os
import signal
import threading
from typing import NoReturn

GRACE_SECONDS = 2.0
"""How long a clean-up may take. The cache survives kill -9, so cutting it short is safe."""


def stop_signals() -> list[signal.Signals]:
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, *([] if under_nohup else [signal.SIGHUP])]


def die_of(signum: int) -> NoReturn:
    """A shell ends its script after Ctrl-C only if the command really died of the signal."""
    if threading.current_thread() is threading.main_thread():
        if signum != signal.SIGKILL:
            signal.signal(signum, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signum])
        signal.raise_signal(signum)
    os._exit(128 + signum)
