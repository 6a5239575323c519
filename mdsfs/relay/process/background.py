"""Going into the background: the command returns once its child serves, or fails as it did."""

import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from mdsfs.errors import MdsfsError
from mdsfs.relay.process.signals import die_of, stop_signals


def fork_to_background() -> Callable[[], None]:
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
        detach_from_terminal()
        try:
            os.write(to_parent, b"!")
        except BrokenPipeError:  # The command was killed, so nobody expects this mount.
            signal.raise_signal(signal.SIGTERM)
        os.close(to_parent)

    return detach


def detach_from_terminal() -> None:
    """Lets go of all that ties a process to its caller, such as a pipe or a `flock`."""
    os.setsid()
    os.chdir("/")
    for fd in inherited_descriptors():
        os.close(fd)
    nowhere = os.open(os.devnull, os.O_RDWR)
    for stream in range(3):
        os.dup2(nowhere, stream)
    os.close(nowhere)


def inherited_descriptors() -> list[int]:
    """Those past the standard three. An option may name one, as `<(command)` does."""
    inherited = []
    for fd in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):
            if fd > 2 and os.get_inheritable(fd):  # Python's own are not.
                inherited.append(fd)
    return inherited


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
