"""The one retry policy: jittered back-off, until there has been no progress for too long."""

import itertools
import logging
import math
import random
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

import trio

from mdsfs.errors import DamagedError, DiskFullError, MdsfsError, TryAgainError
from mdsfs.options import Options
from mdsfs.watch.counters import Counters

log = logging.getLogger(__name__)
T = TypeVar("T")

FIRST_PAUSE = 0.1
LONGEST_PAUSE = 5.0
STARTUP_FAILURE_SECONDS = 8.0
LONGEST_RATE_LIMIT_WAIT = 900.0
"""For how long in all a store may tell a fetch to wait, without any progress in between."""
DAMAGED_TRIES = 3
"""Bytes that were damaged in transit come right on the next try, but a damaged file never does."""
FRESH_STARTS = 3
"""How many times a download may begin again at byte 0 and have that count as progress."""


async def in_thread(call: Callable[[], T], limiter: trio.CapacityLimiter | None = None) -> T:
    """Runs a call that may never return. On cancellation its thread is left behind.

    By default the threads are not limited, since calls to a stalled store would use up any limit
    and hold up all other calls. A thread that is left behind counts in `limiter` until it ends.
    """
    limiter = limiter or trio.CapacityLimiter(1)
    return await trio.to_thread.run_sync(call, abandon_on_cancel=True, limiter=limiter)


class FetchDeadline:
    """A deadline that is renewed whenever the work gets further than it has before."""

    def __init__(self, seconds: float, subject: str = "a request") -> None:
        self.subject = subject
        self.seconds = seconds
        self.scope = trio.CancelScope()
        self._token = trio.lowlevel.current_trio_token()
        self.cause = "the store did not answer"
        self._furthest = 0
        self._fresh_starts = FRESH_STARTS
        self.progressed = self._stopped_until = -math.inf
        self._stop_left = LONGEST_RATE_LIMIT_WAIT
        self.renew()

    def renew(self) -> None:
        self.renewed = max(trio.current_time(), self._stopped_until)
        self.scope.deadline = self.renewed + self.seconds

    def reached(self, position: int) -> None:
        """Reports how far an attempt has come. Any thread may call this."""
        if position > self._furthest:
            self._furthest = position
            self.progress()

    def progress(self) -> None:
        """Renews the deadline, for work that has no position but must end. For any thread."""
        with suppress(trio.RunFinishedError):
            self._token.run_sync_soon(self._on_progress, idempotent=True)

    def stop_clock(self, seconds: float) -> None:
        """Stops the clock for a wait that the store has asked for. Any thread may call this."""
        with suppress(trio.RunFinishedError):
            self._token.run_sync_soon(self._on_stop_clock, seconds)

    def start_over(self) -> None:
        """Forgets how far the work had come, so that a slow link has time to get there again."""
        self._furthest = 0

    def bytes_discarded(self) -> None:
        """Starts over, but only a few times: a store may always fail at the same byte."""
        if self._furthest and self._fresh_starts:
            self._fresh_starts -= 1
            self.start_over()

    def _on_progress(self) -> None:
        self.renew()
        self.progressed = self.renewed
        self._stop_left = LONGEST_RATE_LIMIT_WAIT

    def _on_stop_clock(self, seconds: float) -> None:
        now = trio.current_time()
        # Several ranges of a download may be told to wait at once. Their overlap counts only once.
        start = max(now, self._stopped_until)
        if (extra := min(now + seconds - start, self._stop_left)) > 0:
            self._stop_left -= extra
            self.progressed = self._stopped_until = start + extra
            self.renewed += extra
            self.scope.deadline += extra


def note_retry(
    error: MdsfsError, failures: int, deadline: FetchDeadline, counters: Counters
) -> float:
    """Counts and logs a failure, and returns the seconds to pause. Any thread may call this."""
    deadline.cause = str(error)
    counters.retries += 1
    level = logging.WARNING if isinstance(error, DiskFullError) and failures == 1 else logging.INFO
    log.log(level, "Trying %s again: %s", deadline.subject, error)
    if asked := error.retry_after if isinstance(error, TryAgainError) else 0:
        deadline.stop_clock(asked)
    # Several tries must fit into even a short deadline.
    pause = min(FIRST_PAUSE * 2 ** min(failures - 1, 10), LONGEST_PAUSE, deadline.seconds / 8)
    return asked + random.uniform(pause / 2, pause)


async def retry(
    attempt: Callable[[], Awaitable[T]],
    deadline: FetchDeadline,
    counters: Counters,
    *,
    failing_for: float = math.inf,
) -> T:
    """Repeats `attempt` while that may help. "Missing", "denied" and "changed" are final.

    After `failing_for` seconds without progress, the next failure is final. Unlike the deadline,
    that never cuts short an attempt which is only slow.
    """
    damaged, is_disk_full = 0, False
    with deadline.scope:
        for failures in itertools.count(1):
            try:
                return await attempt()
            except TryAgainError as error:
                if trio.current_time() - deadline.renewed >= failing_for:
                    raise
                is_disk_full = isinstance(error, DiskFullError)
                pause = note_retry(error, failures, deadline, counters)
            except DamagedError as error:
                damaged += 1
                if damaged == DAMAGED_TRIES:
                    raise
                deadline.start_over()
                pause = note_retry(error, failures, deadline, counters)
            await trio.sleep(pause)
    raise (DiskFullError if is_disk_full else TryAgainError)(
        f"no progress for {deadline.seconds:g} s (--fetch-timeout): {deadline.cause}"
    )


async def retry_in_thread(
    call: Callable[[Callable[[int], None]], T],
    options: Options,
    counters: Counters,
    *,
    for_reader: bool = False,
) -> T:
    """Runs a request that a command needs before it can start, such as that for the index.

    `call` is given a way to report progress. A mistyped endpoint should not take two minutes to
    show, so requests that fail outright are given up sooner, unless they are `for_reader`.
    """
    deadline = FetchDeadline(options.fetch_timeout)
    attempt = partial(in_thread, partial(call, deadline.reached))
    failing_for = math.inf if for_reader else STARTUP_FAILURE_SECONDS
    return await retry(attempt, deadline, counters, failing_for=failing_for)
