"""Makes a lane's next batch file while its reader works on the current one."""

import logging
import time
from collections.abc import Awaitable, Callable, Hashable
from typing import Generic, TypeVar

import trio
from cachetools import FIFOCache

from mdsfs.errors import MdsfsError
from mdsfs.memory import MemoryCache

log = logging.getLogger(__name__)
B = TypeVar("B", bound=Hashable)

_READY_BYTES = 64 << 20
_ENTRY_BYTES = 1024
_ABANDONED_SECONDS = 60.0
_RECENT_OPENS = 32
"""A batch that was opened this recently went to a quicker worker, not to an earlier epoch."""


class BatchPrefetcher(Generic[B]):
    def __init__(self, make: Callable[[B], Awaitable[bytes | None]], nursery: trio.Nursery) -> None:
        """`make` returns None for a batch that is too large, or that needs a download."""
        self._make = make
        self._nursery = nursery
        self._ready = MemoryCache[B, bytes](
            _READY_BYTES, lambda made: len(made) + _ENTRY_BYTES, idle_seconds=_ABANDONED_SECONDS
        )
        self._being_made: dict[B, trio.Event] = {}
        self._last_made = time.monotonic()
        self._opens = 0
        self._opened_at = FIFOCache[B, int](4096)

    async def take(self, batch: B) -> bytes | None:
        """Records that a batch is being opened, and returns it if it was made ahead."""
        self._opened_at[batch] = self._opens = self._opens + 1
        if (made := self._being_made.get(batch)) is not None:
            await made.wait()
        content = self._ready.peek(batch)
        self._ready.drop(batch)
        return content

    def was_opened(self, batch: B) -> bool:
        return batch in self._opened_at

    def make_ahead(self, batch: B, likely_size: int) -> None:
        overtaken = self._opened_at.get(batch, -_RECENT_OPENS) + _RECENT_OPENS > self._opens
        if overtaken or batch in self._being_made or self._ready.peek(batch) is not None:
            return
        # Evicting a batch that is about to be read would waste it. Only abandoned ones make room.
        fits = self._ready.used_bytes + likely_size <= _READY_BYTES
        if fits or time.monotonic() - self._last_made > _ABANDONED_SECONDS:
            self._being_made[batch], self._last_made = trio.Event(), time.monotonic()
            self._nursery.start_soon(self._make_ahead, batch)

    async def _make_ahead(self, batch: B) -> None:
        try:
            if (content := await self._make(batch)) is not None:
                self._ready.put(batch, content)
        except MdsfsError as error:
            log.debug("Making a batch ahead failed: %s", error)
        except Exception:
            log.exception("Making a batch ahead failed unexpectedly.")
        finally:
            self._being_made.pop(batch).set()
