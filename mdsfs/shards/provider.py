"""Lends shards to the views. Each is loaded once, however many ask, and kept open for a while."""

import logging
import math
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

import trio
from cachetools import TTLCache

from mdsfs.errors import MdsfsError, StoreError, TryAgainError
from mdsfs.formats.model import ShardTable
from mdsfs.memory import MemoryCache
from mdsfs.quick_reads import QuickReads
from mdsfs.shards.fetch.load import find, load
from mdsfs.shards.fetch.ranged import RangedShard
from mdsfs.shards.fetch.wanted import LoadContext, WantedShard, naming_shard
from mdsfs.shards.open_files import OpenFiles
from mdsfs.shards.retry import in_thread
from mdsfs.shards.shard import (
    FileShard,
    InMemoryShard,
    LentFile,
    OpenShard,
    StaleError,
    WouldWaitError,
)
from mdsfs.shards.together import current_reader

log = logging.getLogger(__name__)
T = TypeVar("T")

_FAILURE_SECONDS = 2.0
"""The kernel repeats a failed read two or three times, and each should fail at once."""
_PREFETCH_BACKOFF_SECONDS = 30.0
_MAX_QUEUED_PREFETCHES = 4096
_WORKER_THREADS = 8
_LISTING_THREADS = 8
_STALE_PAUSE_SECONDS = 0.05
_TIDY_SECONDS = 2.0


@dataclass(eq=False, slots=True)
class _Load:
    wanted: WantedShard
    by_ranges: bool
    done: trio.Event = field(default_factory=trio.Event)
    scope: trio.CancelScope = field(default_factory=trio.CancelScope)
    waiters: int = 0
    shard: OpenShard | None = None
    """Pinned once for each waiter, so that it is not evicted before they have used it."""
    error: MdsfsError = field(default_factory=lambda: TryAgainError("the mount is stopping"))


class Shards:
    """All methods are for the trio thread."""

    def __init__(self, context: LoadContext, nursery: trio.Nursery) -> None:
        opened = context.opened
        self._dataset, self._options = opened.dataset, opened.options
        self._counters, self._trace = opened.counters, opened.trace
        self._context, self._uses, self._tables = context, context.uses, context.tables
        self.claims = context.claims
        """For looking only. `claim` changes them."""
        self._nursery = nursery
        self._open = OpenFiles()
        self._quick_reads = QuickReads()
        self._ranged = MemoryCache[int, RangedShard](32 << 20, lambda shard: 2 * len(shard.head))
        self._loads: dict[tuple[int, bool], _Load] = {}
        self._failed = TTLCache[int, MdsfsError](math.inf, _FAILURE_SECONDS, trio.current_time)
        self._backoff = TTLCache[int, None](math.inf, _PREFETCH_BACKOFF_SECONDS, trio.current_time)
        self._to_prefetch = OrderedDict[int, None]()
        self._prefetchers = 0
        self._shards_awaited = Counter[object]()
        self._workers = trio.CapacityLimiter(_WORKER_THREADS)
        self._listers = trio.CapacityLimiter(_LISTING_THREADS)
        nursery.start_soon(self._tidy)

    def is_open(self, number: int) -> bool:
        """Whether the shard was open when last seen, so that using it should need no download."""
        return number in self._open

    def use_now(self, number: int, work: Callable[[OpenShard], T]) -> T | None:
        """Runs light work on the loop, or gives None if that would wait, even for the disk."""
        shard = self._open.get(number)
        if shard is None or not shard.local:
            return None
        try:
            result = InMemoryShard(shard, self._quick_reads).run(work)
        except WouldWaitError:
            return None
        except StaleError:
            self._distrust(shard)
            return None
        self._open.move_to_end(number)
        self._uses.used(number)
        self._counters.hits += 1
        return result

    async def use(self, number: int, work: Callable[[OpenShard], T], whole: bool = False) -> T:
        """Waits for a shard, and runs `work` in a thread. It runs again if the file goes stale.

        Unless `whole` is set, --range-reads may lend a shard that reads from the store.
        """
        give_up_at = math.inf
        while True:
            shard = await self._borrow(number, self._options.range_reads and not whole)
            try:
                return await self._run(shard, work)
            except StaleError as error:
                assert isinstance(shard, FileShard)
                self._distrust(shard)
                if trio.current_time() > give_up_at:
                    failure = TryAgainError(f"its file keeps failing: {error}")
                    raise naming_shard(self._dataset, number, failure) from error
                is_repeat = give_up_at < math.inf
                give_up_at = min(give_up_at, trio.current_time() + self._options.fetch_timeout)
            finally:
                shard.unpin()
            await trio.sleep(_STALE_PAUSE_SECONDS if is_repeat else 0)

    def table_now(self, number: int, *, hold: bool = True) -> ShardTable | None:
        """Work that can do without the table should not `hold` it in memory."""
        return self._tables.hold(number) if hold else self._tables.peek(number)

    async def table(self, number: int) -> ShardTable:
        return self.table_now(number) or await self.use(number, OpenShard.table, whole=True)

    async def open_cached(self, numbers: Iterable[int], seconds: float) -> None:
        """Loads the tables of those shards that need no download, as far as `seconds` allow."""
        idle = [n for n in numbers if not self._tables.peek(n) and (n, False) not in self._loads]
        if idle:
            with trio.move_on_after(seconds):
                async with trio.open_nursery() as nursery:
                    for number in idle:
                        nursery.start_soon(self._open_cached, number)

    def claim(self, owner: Hashable, numbers: Iterable[int]) -> list[int]:
        """Replaces the shards that `owner` needs kept. It must end with an empty claim.

        No prefetch evicts a claimed shard. Returns the shards that nobody claims any more.
        """
        unclaimed = self.claims.replace(owner, numbers)
        for number in unclaimed:
            self._to_prefetch.pop(number, None)
            self._tables.release(number)
            # A download that has begun may go on, since a slow reader often claims it again.
            if number not in self._counters.transfers:
                self._cancel_if_unwanted(number)
        if unclaimed:
            for pending in self._loads.values():
                pending.wanted.wake_up.set()
        return unclaimed

    def prefetch(self, numbers: Iterable[int]) -> None:
        """Loads claimed shards in the background, in this order."""
        if not self._options.prefetch_shards:
            return
        queue = self._to_prefetch
        for number in numbers:
            if number in self.claims and self._dataset.samples[number]:
                self._uses.used(number)
                is_due = number not in self._backoff and not self._open.still_has(number)
                if is_due and len(queue) < _MAX_QUEUED_PREFETCHES:
                    queue[number] = None
        for _ in range(min(len(queue), self._options.max_downloads - self._prefetchers)):
            self._prefetchers += 1
            self._nursery.start_soon(self._prefetch_queued)

    def release(self, number: int, *, finished: bool = False) -> None:
        """Lets the shard's table leave memory. A `finished` shard is also evicted first."""
        if finished:
            self._uses.finished(number)
        (self._tables.drop if finished else self._tables.release)(number)

    def lend(self, number: int, on_drop: Callable[[int], None]) -> LentFile | None:
        """Gives the file of a shard that is open on a local disk, or None.

        The descriptor stays open and trusted until `on_drop` is called with the shard's number.
        """
        shard = self._open.get(number)
        if shard is None or not shard.local:
            return None
        self._open.on_drop[number] = on_drop
        return LentFile(shard.fd, *shard.identity[1:])

    def mark_read(self, numbers: Iterable[int]) -> None:
        """Counts reads of lent files as uses, for eviction."""
        for number in numbers:
            self._uses.used(number)
            if number in self._open:
                self._open.move_to_end(number)

    def _distrust(self, shard: FileShard) -> None:
        """A disk's read errors leave the file looking unaltered, so it is checked in full again."""
        if self._open.get(shard.number) is shard:
            self._context.versions.distrust(shard.number)
        self._open.drop(shard)

    async def _borrow(self, number: int, by_ranges: bool) -> OpenShard:
        """Gives the shard pinned. It joins the load that is under way, or starts one."""
        self._uses.used(number)
        if (ready := self._open.get(number)) is not None:
            self._open.move_to_end(number)
            self._counters.hits += 1
            ready.pin()
            return ready
        if (error := self._failed.get(number)) is not None:
            raise type(error)(str(error))
        if by_ranges and (ranged := self._ranged.get(number)) is not None:
            self._counters.misses += 1
            return ranged
        if (pending := self._loads.get((number, by_ranges))) is None:
            pending = self._new_load(number, by_ranges, urgent=True)
            self._nursery.start_soon(self._load, pending)
        self._context.slots.promote(pending.wanted.ticket)
        pending.wanted.wake_up.set()
        pending.waiters += 1
        try:
            with self._waiting(number):
                await pending.done.wait()
        except trio.Cancelled:
            pending.waiters -= 1
            if pending.shard is not None:
                pending.shard.unpin()
            self._cancel_if_unwanted(number)
            raise
        self._counters.misses += pending.wanted.needed_download
        self._counters.hits += not pending.wanted.needed_download
        if pending.shard is None:
            raise type(pending.error)(str(pending.error))
        self._uses.used(number)
        return pending.shard

    def _new_load(self, number: int, by_ranges: bool, *, urgent: bool) -> _Load:
        pending = _Load(WantedShard(self._context, number, urgent=urgent), by_ranges)
        self._loads[number, by_ranges] = pending
        return pending

    def _cancel_if_unwanted(self, number: int) -> None:
        """A load goes on only while a reader waits for it or its shard is claimed."""
        for key in (number, False), (number, True):
            if (pending := self._loads.get(key)) is None or pending.waiters:
                continue
            if number not in self.claims:
                del self._loads[key]
                pending.scope.cancel()

    async def _load(self, pending: _Load) -> None:
        try:
            with pending.scope:
                await self._load_and_keep(pending)
        finally:
            if not pending.scope.cancel_called:
                del self._loads[pending.wanted.number, pending.by_ranges]
            pending.done.set()

    async def _load_and_keep(self, pending: _Load) -> None:
        number = pending.wanted.number
        try:
            await self._uses.save()
            if self._open.folder_was_deleted():
                await self._open.drop_stale()
            shard = pending.shard = await load(pending.wanted, by_ranges=pending.by_ranges)
        except Exception as error:
            if not isinstance(error, MdsfsError):
                log.exception("Loading shard %d failed unexpectedly.", number)
            pending.error = naming_shard(self._dataset, number, error)
            self._backoff[number] = None
            if pending.wanted.ticket.urgent:
                self._failed[number] = pending.error
            else:
                log.info("A prefetch failed: %s", pending.error)
        else:
            if isinstance(shard, FileShard):
                self._open.keep(shard, pins=pending.waiters)
            elif isinstance(shard, RangedShard):
                self._ranged.put(number, shard)

    async def _run(self, shard: OpenShard, work: Callable[[OpenShard], T]) -> T:
        call, number = partial(shard.run, work), shard.number
        if isinstance(shard, FileShard):
            if shard.local:
                return await trio.to_thread.run_sync(call, limiter=self._workers)
            with trio.move_on_after(self._options.fetch_timeout):
                return await in_thread(call)
            failure = TryAgainError("its filesystem did not answer")
            raise naming_shard(self._dataset, number, failure)
        with self._waiting(number):
            try:
                return await in_thread(call)
            except StoreError as error:
                self._failed[number] = naming_shard(self._dataset, number, error)
                raise self._failed[number] from error

    @contextmanager
    def _waiting(self, number: int) -> Iterator[None]:
        key = current_reader.get() or object()
        self._counters.waits.setdefault(key, time.monotonic())
        self._shards_awaited[key] += 1
        try:
            with self._trace.span("wait", "reader", shard=number):
                yield
        finally:
            self._shards_awaited[key] -= 1
            if not self._shards_awaited[key]:
                del self._shards_awaited[key]
                self._counters.waited_seconds += time.monotonic() - self._counters.waits.pop(key)

    async def _open_cached(self, number: int) -> None:
        with suppress(MdsfsError, StaleError):
            if (shard := self._open.get(number)) is None:
                wanted = WantedShard(self._context, number, urgent=False)
                if (shard := await in_thread(partial(find, wanted), self._listers)) is None:
                    return
                self._open.keep(shard, pins=0)
            if self._tables.peek(number) is None:
                await in_thread(partial(shard.run, OpenShard.table), self._listers)
                self._tables.release(number)

    async def _prefetch_queued(self) -> None:
        by_ranges = self._options.range_reads
        try:
            while self._to_prefetch:
                number, _ = self._to_prefetch.popitem(last=False)
                if not (number in self._open or (number, by_ranges) in self._loads):
                    with suppress(MdsfsError):
                        await self._load(self._new_load(number, by_ranges, urgent=False))
        finally:
            self._prefetchers -= 1

    async def _tidy(self) -> None:
        """Saves recent uses to the cache, and closes files that have been evicted or deleted."""
        try:
            while True:
                await trio.sleep(_TIDY_SECONDS)
                await self._uses.save()
                await self._open.drop_stale()
        finally:
            self._open.clear()
