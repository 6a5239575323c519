"""Puts a timeout on library calls that have none of their own."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

from mdsfs.errors import TryAgainError
from mdsfs.options import Options
from mdsfs.stores.network import pool_size, stall_seconds

T = TypeVar("T")


class BlockingCalls:
    """Runs each call in a thread that is abandoned if it hangs, and limits how many can hang.

    ThreadPoolExecutor would not do: it joins its threads at exit, and a stuck one never ends.
    """

    def __init__(self, options: Options) -> None:
        self._seconds = stall_seconds(options)
        self._slots = threading.Semaphore(2 * pool_size(options))

    def run(self, work: Callable[[], T], what: str) -> T:
        outcome: Future[T] = Future()

        def in_thread() -> None:
            try:
                outcome.set_result(work())
            except Exception as error:
                outcome.set_exception(error)
            finally:
                self._slots.release()

        if self._slots.acquire(timeout=self._seconds):
            threading.Thread(target=in_thread, name="mdsfs-store-call", daemon=True).start()
            if wait([outcome], self._seconds).done:
                return outcome.result()
        raise TryAgainError(f"{what}: no answer in {self._seconds:.3g} s")
