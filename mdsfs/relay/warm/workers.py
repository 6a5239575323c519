"""Threads for what would hold up the relay's loop: large copies, and reads that wait for a disk."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeVar

from mdsfs.watch.totals import busy_seconds

log = logging.getLogger(__name__)

T = TypeVar("T")
STALL_SECONDS = 0.008
"""A job that takes longer than this is probably waiting for the disk."""

_Job = tuple[Callable[[], Any], Callable[[Any], object]]
_Inbox = SimpleQueue[_Job]


class Workers:
    """Runs `at_once` jobs at a time. A stalled job does not count, but the threads are limited.

    Call every method with the lock held.
    """

    def __init__(self, lock: threading.Lock, max_threads: int, at_once: int) -> None:
        self._lock = lock
        self._max_threads = max_threads
        self._at_once = at_once
        self._jobs = deque[_Job]()
        self._idle: list[_Inbox] = []
        self._began: dict[_Inbox, float] = {}
        self._thread_ids: list[int] = []
        self._start_thread()

    def run(self, work: Callable[[], T], done: Callable[[T | None], object]) -> None:
        """`work` runs without the lock, and `done` with it. `done` gets None if `work` raised."""
        self._jobs.append((work, done))
        self.dispatch()

    def dispatch(self) -> None:
        """Starts waiting jobs. Call it now and then, so that no job stays behind a stalled one."""
        while self._jobs:
            now = time.monotonic()
            if sum(now - began < STALL_SECONDS for began in self._began.values()) >= self._at_once:
                return
            if not self._idle and len(self._began) < self._max_threads:
                with suppress(RuntimeError):  # At a limit on threads, the job waits for its turn.
                    self._start_thread()
            if not self._idle:
                return
            inbox = self._idle.pop()  # The thread that worked last has the warmest CPU caches.
            self._began[inbox] = now
            inbox.put(self._jobs.popleft())

    def busy_seconds(self) -> float:
        """Grows by one each second while `at_once` jobs run or wait for a core."""
        return sum(map(busy_seconds, self._thread_ids)) / self._at_once

    def _start_thread(self) -> None:
        inbox = _Inbox()
        thread = threading.Thread(target=self._serve, args=(inbox,), daemon=True)
        thread.start()
        self._thread_ids.append(thread.native_id or 0)
        self._idle.append(inbox)

    def _serve(self, inbox: _Inbox) -> None:
        while True:
            self._do(inbox, *inbox.get())

    def _do(self, inbox: _Inbox, work: Callable[[], T], done: Callable[[T | None], object]) -> None:
        result = None
        try:
            result = work()
        except Exception:
            log.exception("A job of the relay failed unforeseen.")
        with self._lock:
            del self._began[inbox]
            self._idle.append(inbox)
            try:
                done(result)
            except Exception:
                log.exception("A job of the relay failed unforeseen.")
            self.dispatch()
