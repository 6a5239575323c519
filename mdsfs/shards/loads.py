"""The loads that are under way: one for each shard, however many readers and prefetches want it."""

import logging
import math
from collections import OrderedDict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field

import trio
from cachetools import TTLCache

from mdsfs.errors import MdsfsError, TryAgainError
from mdsfs.runtime.memory import MemoryCache
from mdsfs.shards.fetch.context import LoadContext, naming_shard
from mdsfs.shards.fetch.load import find_in_thread, load
from mdsfs.shards.fetch.ranged import RangedShard
from mdsfs.shards.fetch.wanted import WantedShard
from mdsfs.shards.open_files import OpenFiles
from mdsfs.shards.shard import FileShard, OpenShard

log = logging.getLogger(__name__)

_FAILURE_SECONDS = 2.0
"""The kernel repeats a failed read two or three times, and each repeat should fail at once."""
_PREFETCH_BACKOFF_SECONDS = 30.0
_MAX_QUEUED_PREFETCHES = 4096
_LISTING_LOADS = 8


@dataclass(eq=False, slots=True)
class Load:
    wanted: WantedShard
    by_ranges: bool
    may_download: bool = True
    """False while only a listing wants the shard."""
    done: trio.Event = field(default_factory=trio.Event)
    scope: trio.CancelScope = field(default_factory=trio.CancelScope)
    waiters: int = 0
    shard: OpenShard | None = None
    """Pinned once for each waiter, so that it is not evicted before they have used it."""
    error: MdsfsError = field(default_factory=lambda: TryAgainError("the mount is stopping"))


class Loads:
    """A load puts its shard in `open_files`, or in `ranged`. For the trio thread."""

    def __init__(self, context: LoadContext, open_files: OpenFiles, nursery: trio.Nursery) -> None:
        self._context = context
        self._options = context.opened.options
        self._open = open_files
        self._nursery = nursery
        self.ranged = MemoryCache[int, RangedShard](32 << 20, lambda shard: 2 * len(shard.head))
        self.failed = TTLCache[int, MdsfsError](math.inf, _FAILURE_SECONDS, trio.current_time)
        self._backoff = TTLCache[int, None](math.inf, _PREFETCH_BACKOFF_SECONDS, trio.current_time)
        self._loads: dict[tuple[int, bool], Load] = {}
        self._to_prefetch = OrderedDict[int, None]()
        self._prefetchers = 0
        self._listing_turns = trio.Semaphore(_LISTING_LOADS)

    async def wait_for(self, number: int, by_ranges: bool) -> Load:
        """Joins the shard's load as a reader, or starts one. Returns when it has ended."""
        if (pending := self._loads.get((number, by_ranges))) is None:
            pending = self._add(number, by_ranges, urgent=True)
            self._nursery.start_soon(self._run, pending)
        self._context.slots.promote(pending.wanted.ticket)
        pending.wanted.wake_up.set()
        pending.may_download = True
        pending.waiters += 1
        try:
            await pending.done.wait()
        except trio.Cancelled:
            pending.waiters -= 1
            if pending.shard is not None:
                pending.shard.unpin()
            self._cancel_if_unwanted(number)
            raise
        return pending

    async def open_if_cached(self, number: int) -> None:
        """For a listing. The load outlasts the listing's wait, and a reader may join it."""
        await self._listing_turns.acquire()
        if number in self._open or (number, False) in self._loads:
            self._listing_turns.release()
            return
        pending = self._add(number, False, urgent=False)
        pending.may_download = False

        async def run() -> None:
            try:
                await self._run(pending)
            finally:
                self._listing_turns.release()

        self._nursery.start_soon(run)
        await pending.done.wait()

    def prefetch(self, numbers: Iterable[int]) -> None:
        queue = self._to_prefetch
        for number in numbers:
            is_due = number not in self._backoff and not self._open.still_has(number)
            if is_due and len(queue) < _MAX_QUEUED_PREFETCHES:
                queue[number] = None
        for _ in range(min(len(queue), self._options.max_downloads - self._prefetchers)):
            self._prefetchers += 1
            self._nursery.start_soon(self._prefetch_queued)

    def on_unclaimed(self, numbers: Iterable[int]) -> None:
        """Ends the prefetches of these shards, and lets other loads try for their room."""
        for number in numbers:
            self._to_prefetch.pop(number, None)
            self._cancel_if_unwanted(number)
        for pending in self._loads.values():
            pending.wanted.wake_up.set()

    def _add(self, number: int, by_ranges: bool, *, urgent: bool) -> Load:
        pending = Load(WantedShard.start(self._context, number, urgent=urgent), by_ranges)
        self._loads[number, by_ranges] = pending
        return pending

    def _cancel_if_unwanted(self, number: int) -> None:
        """Cancels the shard's loads, unless a reader waits for them or the shard is claimed."""
        for key in (number, False), (number, True):
            pending = self._loads.get(key)
            if pending is None or pending.waiters or number in self._context.claims:
                continue
            # A prefetch that has begun goes on, since a slow reader often claims its shard again.
            has_begun = number in self._context.opened.counters.transfers
            if pending.wanted.ticket.urgent or not has_begun:
                del self._loads[key]
                pending.scope.cancel()

    async def _run(self, pending: Load) -> None:
        number = pending.wanted.number
        try:
            with pending.scope:
                pending.shard = await self._load(pending)
        except Exception as error:
            if not isinstance(error, MdsfsError):
                log.exception("Loading shard %d failed unexpectedly.", number)
            pending.error = naming_shard(self._context.opened.dataset, number, error)
            self._backoff[number] = None
            if pending.wanted.ticket.urgent:
                self.failed[number] = pending.error
            else:
                log.info("A prefetch failed: %s", pending.error)
        else:
            if isinstance(pending.shard, FileShard):
                self._open.keep(pending.shard, pins=pending.waiters)
            elif isinstance(pending.shard, RangedShard):
                self.ranged.put(number, pending.shard)
        finally:
            if not pending.scope.cancel_called:
                del self._loads[number, pending.by_ranges]
            pending.done.set()

    async def _load(self, pending: Load) -> OpenShard | None:
        if not pending.may_download:
            with suppress(MdsfsError), trio.move_on_after(self._options.fetch_timeout):
                if (shard := await find_in_thread(self._context, pending.wanted)) is not None:
                    return shard
        # A reader or a prefetch may have joined during that search.
        if not pending.may_download:
            return None
        await self._context.uses.save()
        if self._open.folder_was_deleted():
            await self._open.drop_stale()
        return await load(self._context, pending.wanted, by_ranges=pending.by_ranges)

    async def _prefetch_queued(self) -> None:
        by_ranges = self._options.range_reads
        try:
            while self._to_prefetch:
                number, _ = self._to_prefetch.popitem(last=False)
                if (pending := self._loads.get((number, by_ranges))) is not None:
                    pending.may_download = True
                elif number not in self._open:
                    with suppress(MdsfsError):
                        await self._run(self._add(number, by_ranges, urgent=False))
        finally:
            self._prefetchers -= 1
