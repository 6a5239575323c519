"""Threads for what would hold up the relay's loop: large copies, and reads that wait for a disk."""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeVar

log = logging.getLogger(__name__)

T = TypeVar("T")


class Workers:
    def __init__(self, lock: threading.Lock, most: int) -> None:
        self._lock = lock
        self._unstarted = most
        self._idle = 0
        self._jobs = SimpleQueue[tuple[Callable[[], Any], Callable[[Any], object]]]()
        self._start_thread()

    def run(self, work: Callable[[], T], done: Callable[[T | None], object]) -> None:
        """Call it with the lock held. `work` runs without, and `done` with it.

        `done` gets None if `work` raised.
        """
        if self._idle <= 0 and self._unstarted:
            with suppress(RuntimeError):  # At a limit on threads, the job waits for its turn.
                self._start_thread()
        self._idle -= 1
        self._jobs.put((work, done))

    def _start_thread(self) -> None:
        threading.Thread(target=self._serve, daemon=True).start()
        self._unstarted -= 1
        self._idle += 1

    def _serve(self) -> None:
        while True:
            self._do(*self._jobs.get())

    def _do(self, work: Callable[[], T], done: Callable[[T | None], object]) -> None:
        result = None
        try:
            result = work()
        except Exception:
            log.exception("A job of the relay failed unforeseen.")
        with self._lock:
            self._idle += 1
            try:
                done(result)
            except Exception:
                log.exception("A job of the relay failed unforeseen.")
