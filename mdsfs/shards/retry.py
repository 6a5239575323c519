"""The one retry policy: jittered back-off, until nothing has got further for too long."""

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
FAILING_AT_START = 8.0
DAMAGED_TRIES = 3
"""Damage in transit is gone on the next try. Damage at the source is not worth a long wait."""

_threads = trio.lowlevel.RunVar[trio.CapacityLimiter | None]("threads", None)


async def in_thread(call: Callable[[], T]) -> T:
    """Run a call that may never return. On cancellation its thread is left behind.

    There is no limit here: with one, calls to a stalled store would hold up all others. Each
    caller bounds its own number.
    """
    limiter = _threads.get()
    if limiter is None:
        limiter = trio.CapacityLimiter(math.inf)
        _threads.set(limiter)
    return await trio.to_thread.run_sync(call, abandon_on_cancel=True, limiter=limiter)


class Patience:
    """A deadline that moves on whenever the work gets further than it has been before."""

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
        """Report how far an attempt has come. Any thread may call this."""
        if position > self._furthest:
            self._furthest = position
            self.moved()

    def moved(self) -> None:
        """Report progress that has no position, and cannot go on for ever. From any thread."""
        with suppress(trio.RunFinishedError):
            self._token.run_sync_soon(self._progress, idempotent=True)

    def start_over(self) -> None:
        """Forget how far it had come, so that a slow link has time to get there again."""
        self._furthest = 0

    def _progress(self) -> None:
        self.renew()
        self.progressed = self.renewed


async def persist(
    attempt: Callable[[], Awaitable[T]],
    patience: Patience,
    counters: Counters,
    *,
    failing_for: float = math.inf,
) -> T:
    """Repeat `attempt` while that may help. "Missing", "denied" and "changed" pass at once.

    `failing_for` gives up sooner on attempts that fail, without cutting a slow one short.
    """
    damaged = 0
    # Several tries must fit into even a short deadline.
    longest = min(LONGEST_PAUSE, patience.seconds / 8)
    pause = min(FIRST_PAUSE, longest)
    with patience.scope:
        while True:
            try:
                return await attempt()
            except TryAgainError as error:
                if trio.current_time() - patience.renewed >= failing_for:
                    raise
                patience.cause = str(error)
            except DamagedError as error:
                damaged += 1
                if damaged == DAMAGED_TRIES:
                    raise
                patience.cause = str(error)
                patience.start_over()
            counters.retries += 1
            log.info("Trying %s again: %s", patience.subject, patience.cause)
            await trio.sleep(random.uniform(pause / 2, pause))
            pause = min(2 * pause, longest)
    raise TryAgainError(
        f"no progress for {patience.seconds:g} s (--fetch-timeout): {patience.cause}"
    )


async def retrying(
    call: Callable[[Callable[[int], None]], T], options: Options, counters: Counters
) -> T:
    """Run a request that a command needs before it can start, such as that for the index.

    `call` is given a way to report progress. A mistyped endpoint should not take two minutes to
    show, so requests that fail outright are given up sooner than a reader's would be.
    """
    patience = Patience(options.fetch_timeout)
    attempt = partial(in_thread, partial(call, patience.reached))
    return await persist(attempt, patience, counters, failing_for=FAILING_AT_START)
