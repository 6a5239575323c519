"""The one retry policy: jittered back-off, until there has been no progress for too long."""

import logging
import math
import random
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

import trio

from mdsfs.errors import DamagedError, TryAgainError
from mdsfs.options import Options
from mdsfs.watch.counters import Counters

log = logging.getLogger(__name__)
T = TypeVar("T")

FIRST_PAUSE = 0.1
LONGEST_PAUSE = 5.0
STARTUP_FAILURE_SECONDS = 8.0
DAMAGED_TRIES = 3
"""Damage in transit is gone on the next try. Damage at the source is not worth a long wait."""


async def in_thread(call: Callable[[], T]) -> T:
    """Runs a call that may never return. On cancellation its thread is left behind.

    Each call has a limiter of its own: with a shared one, calls to a stalled store would hold up
    all others. So callers bound their own number.
    """
    limiter = trio.CapacityLimiter(1)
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
        self.progressed = -math.inf
        self.renew()

    def renew(self) -> None:
        self.renewed = trio.current_time()
        self.scope.deadline = self.renewed + self.seconds

    def reached(self, position: int) -> None:
        """Reports how far an attempt has come. Any thread may call this."""
        if position > self._furthest:
            self._furthest = position
            self.progress()

    def progress(self) -> None:
        """Reports progress that has no position, but is finite. Any thread may call this."""
        with suppress(trio.RunFinishedError):
            self._token.run_sync_soon(self._on_progress, idempotent=True)

    def start_over(self) -> None:
        """Forgets how far the work had come, so that a slow link has time to get there again."""
        self._furthest = 0

    def _on_progress(self) -> None:
        self.renew()
        self.progressed = self.renewed


async def retry(
    attempt: Callable[[], Awaitable[T]],
    deadline: FetchDeadline,
    counters: Counters,
    *,
    failing_for: float = math.inf,
) -> T:
    """Repeats `attempt` while that may help. "Missing", "denied" and "changed" are final.

    `failing_for` gives up sooner on attempts that fail, without cutting a slow one short.
    """
    damaged = 0
    # Several tries must fit into even a short deadline.
    longest = min(LONGEST_PAUSE, deadline.seconds / 8)
    pause = min(FIRST_PAUSE, longest)
    with deadline.scope:
        while True:
            try:
                return await attempt()
            except TryAgainError as error:
                if trio.current_time() - deadline.renewed >= failing_for:
                    raise
                deadline.cause = str(error)
            except DamagedError as error:
                damaged += 1
                if damaged == DAMAGED_TRIES:
                    raise
                deadline.cause = str(error)
                deadline.start_over()
            counters.retries += 1
            log.info("Trying %s again: %s", deadline.subject, deadline.cause)
            await trio.sleep(random.uniform(pause / 2, pause))
            pause = min(2 * pause, longest)
    raise TryAgainError(
        f"no progress for {deadline.seconds:g} s (--fetch-timeout): {deadline.cause}"
    )


async def retry_in_thread(
    call: Callable[[Callable[[int], None]], T], options: Options, counters: Counters
) -> T:
    """Runs a request that a command needs before it can start, such as that for the index.

    `call` is given a way to report progress. A mistyped endpoint should not take two minutes to
    show, so requests that fail outright are given up sooner than a reader's would be.
    """
    deadline = FetchDeadline(options.fetch_timeout)
    attempt = partial(in_thread, partial(call, deadline.reached))
    return await retry(attempt, deadline, counters, failing_for=STARTUP_FAILURE_SECONDS)
