"""The worker processes, each of which serves calls of its `Converter` over a socket.

multiprocessing's pools would outlive a conversion that is killed, and have small, slow pipes.
"""

import os
import pickle
import select
import socket
import subprocess
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from mdsfs.convert.recipe import Converter, Recipe
from mdsfs.errors import MdsfsError

# The worker gets our own search path, so that no file in the current folder can shadow a module.
_START = """
import sys; sys.path[:] = sys.argv[2:]
import signal; signal.signal(signal.SIGINT, signal.SIG_DFL)
from mdsfs.convert.workers import serve; serve()
"""
_SOCKET_BYTES = 2 << 20
_PROTOCOL = 5


class Workers:
    """A context manager. Any thread may submit calls."""

    def __init__(self, count: int, recipe: Recipe) -> None:
        self.count = count
        self._recipe = recipe
        self._all: list[_Worker] = []
        self._idle = SimpleQueue[_Worker]()
        self._threads = ThreadPoolExecutor(count)

    def __enter__(self) -> "Workers":
        for _ in range(self.count):
            self._all.append(worker := _Worker())
            self._idle.put(worker)
            worker.send(self._recipe)
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._all:
            worker.process.kill()
        self._threads.shutdown()
        for worker in self._all:
            worker.process.wait()
            with suppress(OSError):
                worker.stream.close()

    def submit(self, method: str, *arguments: object) -> Future[Any]:
        """Calls a method of `Converter` in the next worker that is free."""
        return self._threads.submit(self._call, (method, *arguments))

    def _call(self, request: object) -> Any:
        worker = self._idle.get()
        try:
            worker.send(request)
            reply = pickle.load(worker.stream)
        except (OSError, EOFError, pickle.UnpicklingError):
            raise MdsfsError(
                f"a worker ended with status {worker.process.wait()}. "
                "If memory ran out, lower --workers"
            ) from None
        finally:
            self._idle.put(worker)
        if isinstance(reply, Exception):
            raise reply
        return reply


class _Worker:
    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            for end in ours, theirs:
                end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BYTES)
            self.process = subprocess.Popen(
                [sys.executable, "-uc", _START, str(theirs.fileno()), *sys.path],
                stdin=subprocess.DEVNULL,
                stdout=2,  # What --map prints must not get into the output of --json.
                pass_fds=[theirs.fileno()],
                # Otherwise a set in --map would have another order in each worker.
                env={"PYTHONHASHSEED": "0", **os.environ},
            )
            self.stream = ours.makefile("rwb")

    def send(self, message: object) -> None:
        pickle.dump(message, self.stream, _PROTOCOL)
        self.stream.flush()


def serve() -> None:
    """The main function of a worker."""
    connection = socket.socket(fileno=int(sys.argv[1]))
    connection.set_inheritable(False)
    del sys.argv[1:]
    threading.Thread(target=_exit_with_parent, args=[connection], daemon=True).start()
    with suppress(EOFError, OSError, pickle.UnpicklingError), connection.makefile("rwb") as stream:
        recipe: Recipe = pickle.load(stream)
        converter: Converter | Exception
        try:
            converter = Converter(recipe)
        except Exception as error:
            converter = error
        while True:
            request = pickle.load(stream)
            try:
                reply = converter if isinstance(converter, Exception) else converter.call(*request)
            except Exception as error:
                reply = error
            pickle.dump(reply, stream, _PROTOCOL)
            stream.flush()


def _exit_with_parent(connection: socket.socket) -> None:
    """Even while --map is busy with one record for minutes."""
    poll = select.poll()
    poll.register(connection, select.POLLRDHUP)
    poll.poll()
    os._exit(1)
