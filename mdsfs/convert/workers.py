"""The pool of worker processes, each of which serves calls of its `Converter`.

This module imports little, so that the first worker can start before the main process has numpy.
"""

import signal
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from queue import LifoQueue
from typing import TYPE_CHECKING, Any

from mdsfs.errors import MdsfsError
from mdsfs.runtime.workers import Channel, GoneError, Worker

if TYPE_CHECKING:
    from mdsfs.convert.recipe import Recipe

Place = Callable[[], str]
"""Names what a call works on, in case its worker dies."""


class Workers:
    """A context manager. Any thread may make calls. One call after another has the same worker."""

    def __init__(self, count: int, recipe: "Recipe", first: "ConvertWorker | None") -> None:
        self.count = count
        self._recipe, self._first = recipe, first
        self._all: list[ConvertWorker] = []
        self._idle = LifoQueue[ConvertWorker]()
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
            worker.stop()

    def stop(self) -> None:
        """Makes every call fail at once."""
        for worker in self._all:
            worker.failure = worker.failure or MdsfsError("the conversion was stopped")
            worker.process.kill()
            self._idle.put(worker)

    def renew(self) -> None:
        """Replaces the worker that was used last, and with it whatever --map remembers."""
        self._idle.get().stop()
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
        self._all.append(worker := self._first or ConvertWorker())
        self._first = None
        worker.send(self._recipe)
        self._idle.put(worker)

    def _replies(
        self, taken: Future["ConvertWorker"], first: Future[tuple[Any, bool]], place: Place
    ) -> Iterator[Any]:
        reply, is_last = first.result()
        yield reply
        while not is_last:
            reply, is_last = self._exchange(taken.result(), place)
            yield reply

    def _exchange(
        self, worker: "ConvertWorker", place: Place, request: object = None
    ) -> tuple[Any, bool]:
        reply, is_last = worker.failure, True
        try:
            if not worker.failure:
                if request:
                    worker.send(request)
                reply, is_last = worker.receive()
        except GoneError:
            worker.failure = worker.failure or MdsfsError(f"{place()}: {self._death(worker)}")
            reply = worker.failure
        finally:
            if is_last:
                self._idle.put(worker)
        if isinstance(reply, Exception):
            raise reply
        return reply, is_last

    def _death(self, worker: "ConvertWorker") -> str:
        if (status := worker.process.wait()) == -signal.SIGKILL:
            return "a worker was killed. If memory ran out, lower --workers"
        end = (
            f"died ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"
        )
        return f"a worker {end}" + ", probably in --map" * bool(self._recipe.map)


class ConvertWorker(Worker):
    failure: MdsfsError | None = None

    def __init__(self) -> None:
        super().__init__(serve, in_background=False)


def serve(parent: Channel) -> None:
    from mdsfs.convert.converter import Converter

    recipe: Recipe = parent.receive()
    converter: Converter | Exception
    try:
        converter = Converter(recipe, lambda message: parent.send((message, False)))
    except Exception as error:
        converter = error
    while True:
        request = parent.receive()
        try:
            last = converter if isinstance(converter, Exception) else converter.call(*request)
        except Exception as error:
            last = error
        parent.send((last, True))
