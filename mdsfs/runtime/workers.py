"""A worker process, which runs one function and exchanges pickled messages with its parent.

A thread would share the GIL, and would leave a library's memory, or its crash, to the parent.
multiprocessing's pools would outlive a parent that is killed, and have small, slow pipes.
"""

import io
import os
import pickle
import select
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

# The worker gets our own search path, so that no file in the current folder can shadow a module.
_START = """
import sys; sys.path[:] = sys.argv[2:]
import signal; signal.signal(signal.SIGINT, signal.SIG_DFL)
from {module} import {function} as serve
from mdsfs.runtime.workers import run; run(serve, {niceness})
"""
_SOCKET_BYTES = 2 << 20
_PROTOCOL = 5
_POLL_MILLISECONDS = 100
_NICENESS = 5

Waiting = Callable[[float], None]
"""Is told again and again for how many seconds nothing has arrived. It may raise."""


class GoneError(ConnectionError):
    """The process at the other end has ended."""


class Channel:
    """One end of the connection. Its methods block, and are for one thread at a time."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._input = _Input(connection)
        self._reader = io.BufferedReader(self._input)
        self._writer = connection.makefile("wb")

    def send(self, message: object, fd: int | None = None) -> None:
        """A descriptor goes ahead of the message, and only to an end that waits in `receive_fd`."""
        try:
            if fd is not None:
                socket.send_fds(self._socket, [b"\0"], [fd])
            pickle.dump(message, self._writer, _PROTOCOL)
            self._writer.flush()
        except OSError as error:
            raise GoneError from error

    def receive(self, waiting: Waiting | None = None) -> Any:
        self._input.waiting = waiting
        try:
            return pickle.load(self._reader)
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            raise GoneError from error

    def receive_fd(self) -> int:
        for fd in socket.recv_fds(self._socket, 1, 1)[1]:
            return fd
        raise GoneError


class _Input(io.RawIOBase):
    def __init__(self, connection: socket.socket) -> None:
        self.waiting: Waiting | None = None
        self._socket = connection
        self._poll = select.poll()
        self._poll.register(connection, select.POLLIN)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        began = time.monotonic()
        while self.waiting and not self._poll.poll(_POLL_MILLISECONDS):
            self.waiting(time.monotonic() - began)
        return self._socket.recv_into(buffer)


class Worker(Channel):
    def __init__(self, serve: Callable[[Channel], None], *, in_background: bool) -> None:
        """Starts `serve`, which is a function at the top of its module.

        A daemon's workers are `in_background`: they give way to readers, and ignore the terminal.
        """
        niceness = _NICENESS * in_background
        start = _START.format(module=serve.__module__, function=serve.__name__, niceness=niceness)
        one_thread = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"} if in_background else {}
        ours, theirs = socket.socketpair()
        super().__init__(ours)
        with theirs:
            for end in ours, theirs:
                end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BYTES)
            self.process = subprocess.Popen(
                [sys.executable, "-uc", start, str(theirs.fileno()), *sys.path],
                stdin=subprocess.DEVNULL,
                stdout=2,  # What --map prints must not get into the output of --json.
                pass_fds=[theirs.fileno()],
                # Otherwise a set in --map would have another order in each worker.
                env={"PYTHONHASHSEED": "0", **os.environ, **one_thread},
                start_new_session=in_background,
            )

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()
        with suppress(OSError), self._socket:
            self._writer.close()


def run(serve: Callable[[Channel], None], niceness: int) -> None:
    """The main function of a worker."""
    os.nice(niceness)
    connection = socket.socket(fileno=int(sys.argv[1]))
    connection.set_inheritable(False)
    del sys.argv[1:]
    threading.Thread(target=_exit_with_parent, args=[connection], daemon=True).start()
    with suppress(GoneError):
        serve(Channel(connection))


def _exit_with_parent(connection: socket.socket) -> None:
    """Even while the worker is busy with one job for minutes."""
    poll = select.poll()
    poll.register(connection, select.POLLRDHUP)
    poll.poll()
    os._exit(1)
