"""Going into the background: the command returns once its child serves, or fails as it did."""

import os
import signal
import sys
from collections.abc import Callable
from typing import NoReturn

from mdsfs.daemon.stopping import die_of, stop_signals
from mdsfs.errors import MdsfsError


def fork_daemon() -> Callable[[], None]:
    """Returns only in the child, with the function that lets the parent go.

    Call it before any thread starts. Until it lets go, the child keeps the parent's standard
    error, for its own failures, and the parent's process group: under x-systemd.automount, any
    other group that touched the mount point would wait for this very mount.
    """
    from_child, to_parent = os.pipe()
    sys.stdout.flush()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, stop_signals())
    if child := os.fork():
        os.close(to_parent)
        _await_child(child, from_child)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    os.close(from_child)

    def detach() -> None:
        os.setsid()
        os.chdir("/")
        nowhere = os.open(os.devnull, os.O_RDWR)
        for stream in range(3):
            os.dup2(nowhere, stream)
        os.close(nowhere)
        try:
            os.write(to_parent, b"!")
        except BrokenPipeError:  # The command was killed, so nobody expects this mount.
            signal.raise_signal(signal.SIGTERM)
        os.close(to_parent)

    return detach


def _await_child(child: int, from_child: int) -> NoReturn:
    received: list[int] = []

    def pass_on(signum: int, frame: object) -> None:
        received.append(signum)
        os.kill(child, signal.SIGTERM)

    signals = stop_signals()
    for signum in signals:
        signal.signal(signum, pass_on)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, signals)
    serving = os.read(from_child, 1)
    signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    if serving and not received:
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if received:
        die_of(received[0])
    if status < 0:
        raise MdsfsError(f"the daemon died before it served: {signal.strsignal(-status)}")
    if status == 0:  # Said here, since the child cannot tell Ctrl-C from a signal to it alone.
        raise MdsfsError("the daemon was stopped by a signal; nothing was mounted")
    os._exit(status)
