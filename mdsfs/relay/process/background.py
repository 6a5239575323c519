"""Going into the background: the command returns once its child serves, or fails as it did."""

import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress

from mdsfs.errors import MdsfsError
from mdsfs.relay.process.signals import die_of, stop_signals


def fork_to_background() -> int | Callable[[], None]:
    """Gives the child a function that lets the parent go, and then the parent the child's pid.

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
        return child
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
    """Leaves the caller's session and closes its descriptors, which may hold a pipe or a lock."""
    os.setsid()
    os.chdir("/")
    for fd in inherited_descriptors():
        os.close(fd)
    nowhere = os.open(os.devnull, os.O_RDWR)
    for stream in range(3):
        os.dup2(nowhere, stream)
    os.close(nowhere)


def inherited_descriptors() -> list[int]:
    """Lists the inherited descriptors above 2. An option may name one, as `<(command)` does."""
    inherited = []
    for fd in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):
            if fd > 2 and os.get_inheritable(fd):  # Python opens none as inheritable.
                inherited.append(fd)
    return inherited


def _await_child(child: int, from_child: int) -> None:
    """The signals that stop a command stay blocked: it is too late to call the mount off."""
    received: list[int] = []

    def pass_on(signum: int, frame: object) -> None:
        received.append(signum)
        os.kill(child, signal.SIGTERM)

    signals = stop_signals()
    handlers = {signum: signal.signal(signum, pass_on) for signum in signals}
    signal.pthread_sigmask(signal.SIG_UNBLOCK, signals)
    serving = os.read(from_child, 1)
    signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    for signum, handler in handlers.items():
        signal.signal(signum, handler)
    os.close(from_child)
    if serving and not received:
        return
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if received:
        die_of(received[0])
    if status < 0:
        raise MdsfsError(f"the daemon died before it served: {signal.strsignal(-status)}")
    if status == 0:  # The child says nothing, since it cannot tell this case from Ctrl-C.
        raise MdsfsError("the daemon was stopped by a signal; nothing was mounted")
    os._exit(status)
