"""The worker processes, each of which serves calls of its `Converter` over a socket.

multiprocessing's pools would outlive a conversion that is killed, and have small, slow pipes.
"""

import os
import pickle
import select
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from queue import LifoQueue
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

Place = Callable[[], str]
"""Names what a call works on, in case its worker dies."""


class Workers:
    """A context manager. Any thread may make calls. One call after another has the same worker."""

    def __init__(self, count: int, recipe: Recipe) -> None:
        self.count = count
        self._recipe = recipe
        self._all: list[_Worker] = []
        self._idle = LifoQueue[_Worker]()
        # Calls get their workers in order. Otherwise later calls, whose replies wait to be read,
        # could hold every worker while their caller waits for an earlier one.
        self._in_order = ThreadPoolExecutor(1)
        self._threads = ThreadPoolExecutor(count)

    def __enter__(self) -> "Workers":
        for _ in range(self.count):
            self._start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        self._threads.shutdown()
        self._in_order.shutdown()
        for worker in self._all:
            worker.process.wait()
            with suppress(OSError):
                worker.stream.close()

    def stop(self) -> None:
        """Makes every call fail at once."""
        for worker in self._all:
            worker.failure = worker.failure or MdsfsError("the conversion was stopped")
            worker.process.kill()
            self._idle.put(worker)

    def renew(self) -> None:
        """Replaces the worker that was used last, and with it whatever --map remembers."""
        (used := self._idle.get()).process.kill()
        used.process.wait()
        self._start()

    def call(self, place: Place, method: str, *arguments: object) -> Iterator[Any]:
        """Starts a method of `Converter` in the next free worker, and gives its replies.

        A worker with more than one reply waits for the caller, which bounds their memory.
        """
        taken = self._in_order.submit(self._idle.get)
        first = self._threads.submit(
            lambda: self._exchange(taken.result(), place, (method, *arguments))
        )
        return self._replies(taken, first, place)

    def _start(self) -> None:
        self._all.append(worker := _Worker())
        worker.send(self._recipe)
        self._idle.put(worker)

    def _replies(
        self, taken: Future["_Worker"], first: Future[tuple[Any, bool]], place: Place
    ) -> Iterator[Any]:
        reply, is_last = first.result()
        yield reply
        while not is_last:
            reply, is_last = self._exchange(taken.result(), place)
            yield reply

    def _exchange(
        self, worker: "_Worker", place: Place, request: object = None
    ) -> tuple[Any, bool]:
        reply, is_last = worker.failure, True
        try:
            if not worker.failure:
                if request:
                    worker.send(request)
                reply, is_last = pickle.load(worker.stream)
        except (OSError, EOFError, pickle.UnpicklingError):
            worker.failure = worker.failure or MdsfsError(f"{place()}: {self._death(worker)}")
            reply = worker.failure
        finally:
            if is_last:
                self._idle.put(worker)
        if isinstance(reply, Exception):
            raise reply
        return reply, is_last

    def _death(self, worker: "_Worker") -> str:
        if (status := worker.process.wait()) == -signal.SIGKILL:
            return "a worker was killed. If memory ran out, lower --workers"
        end = (
            f"died ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"
        )
        return f"a worker {end}" + ", probably in --map" * bool(self._recipe.map)


class _Worker:
    def __init__(self) -> None:
        self.failure: MdsfsError | None = None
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

        def reply(message: object, is_last: bool = True) -> None:
            pickle.dump((message, is_last), stream, _PROTOCOL)
            stream.flush()

        recipe: Recipe = pickle.load(stream)
        converter: Converter | Exception
        try:
            converter = Converter(recipe, lambda message: reply(message, is_last=False))
        except Exception as error:
            converter = error
        while True:
            request = pickle.load(stream)
            try:
                last = converter if isinstance(converter, Exception) else converter.call(*request)
            except Exception as error:
                last = error
            reply(last)


def _exit_with_parent(connection: socket.socket) -> None:
    """Even while --map is busy with one record for minutes."""
    poll = select.poll()
    poll.register(connection, select.POLLRDHUP)
    poll.poll()
    os._exit(1)
