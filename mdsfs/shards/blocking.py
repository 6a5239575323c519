"""Applies the retry policy of mounts to the blocking requests of a conversion or a listing."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from mdsfs.errors import TryAgainError
from mdsfs.watch.counters import Counters

T = TypeVar("T")

_UNPROVEN_SECONDS = 8.0


@dataclass
class Retries:
    """Repeats the requests to one store. Any thread may call it."""

    fetch_timeout: float
    has_succeeded: bool = False
    """Until the store has answered, we give up early, so that a mistyped endpoint shows soon."""

    def __call__(self, request: Callable[[], T]) -> T:
        try:
            result = request()
        except TryAgainError:
            result = self._repeat(request)
        self.has_succeeded = True
        return result

    def _repeat(self, request: Callable[[], T]) -> T:
        import trio

        from mdsfs.shards.retry import FetchDeadline, retry

        seconds = min(self.fetch_timeout, math.inf if self.has_succeeded else _UNPROVEN_SECONDS)

        async def attempt() -> T:
            return request()

        async def repeat() -> T:
            # An upload reports no progress, so only the store's own timeouts can tell a stall.
            return await retry(attempt, FetchDeadline(math.inf), Counters(), failing_for=seconds)

        return trio.run(repeat)
