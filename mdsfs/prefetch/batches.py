"""Makes a lane's next batch file while its reader works on the current one.

This matters only where the relay cannot serve batches, as for shards on a network filesystem.
"""

import logging
import time
from collections.abc import Awaitable, Callable, Hashable
from functools import partial
from typing import Generic, TypeVar

import trio

from mdsfs.errors import MdsfsError
from mdsfs.memory import MemoryCache
from mdsfs.once import Once
from mdsfs.prefetch.readers import Reader, Readers

log = logging.getLogger(__name__)
B = TypeVar("B", bound=Hashable)

_READY_BYTES = 64 << 20
_ENTRY_BYTES = 1024
_ABANDONED_SECONDS = 60.0
_WORKERS = 32
"""A data loader's workers are taken to be up to this many batches apart."""


class BatchPrefetcher(Generic[B]):
    def __init__(self, make: Callable[[B], Awaitable[bytes | None]], nursery: trio.Nursery) -> None:
        """`make` returns None for a batch that is too large, or that needs a download."""
        self._make = make
        self._nursery = nursery
        self._ready = MemoryCache[B, bytes](
            _READY_BYTES, lambda made: len(made) + _ENTRY_BYTES, idle_seconds=_ABANDONED_SECONDS
        )
        self._once = Once()
        self._readers = Readers()
        self._last_made = time.monotonic()

    def opening(self, lane: Hashable, turn: int) -> Reader | None:
        """Records an open of the lane's batch number `turn`. Returns its reader, if in order."""
        reader = self._readers.follow(lane, range(turn, turn + 1), proof=1, trust_first=not turn)
        if reader is not None and turn not in reader.quiet:
            start = turn - _WORKERS
            self._readers.move(reader, range(start, turn + _WORKERS), range(start, turn + 1))
        return reader

    async def take(self, batch: B) -> bytes | None:
        """Returns the batch if it was made ahead, or is being made."""
        await self._once.wait(batch)
        content = self._ready.peek(batch)
        self._ready.drop(batch)
        return content

    def make_ahead(self, reader: Reader, turn: int, batch: B, likely_size: int) -> None:
        # Evicting a batch that is about to be read would waste it. Only abandoned ones make room.
        fits = self._ready.used_bytes + likely_size <= _READY_BYTES
        if fits or time.monotonic() - self._last_made > _ABANDONED_SECONDS:
            self._nursery.start_soon(self._make_ahead, reader, turn, batch)

    async def _make_ahead(self, reader: Reader, turn: int, batch: B) -> None:
        async def make() -> None:
            self._last_made = time.monotonic()
            if (content := await self._make(batch)) is not None:
                self._ready.put(batch, content)

        try:
            if turn not in reader.quiet:  # Otherwise a quicker worker has opened it already.
                await self._once.get(batch, partial(self._ready.peek, batch), make)
        except MdsfsError as error:
            log.debug("Making a batch ahead failed: %s", error)
        except Exception:
            log.exception("Making a batch ahead failed unexpectedly.")
