"""Lends shards to the views: each is loaded once, however many ask, and kept open for a while."""

import logging
import math
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import trio
from cachetools import LRUCache, TTLCache

from mdsfs.cache.space import footprint
from mdsfs.dataset.joined import Dataset
from mdsfs.dataset.source import is_in_place
from mdsfs.errors import MdsfsError, StoreError, TryAgainError
from mdsfs.formats.model import ShardTable
from mdsfs.options import Options
from mdsfs.shards.fetcher import Errand, Fetcher, check_values
from mdsfs.shards.open_files import OpenFiles
from mdsfs.shards.ranged import RangedShard
from mdsfs.shards.retry import in_thread, retrying
from mdsfs.shards.shard import FileShard, OpenShard, StaleError
from mdsfs.shards.target import Holdings
from mdsfs.shards.uses import Uses
from mdsfs.watch.counters import Counters

log = logging.getLogger(__name__)
T = TypeVar("T")

_FAILURE_REMEMBERED = 2.0
"""The kernel repeats a failed read two or three times; each must not wait out the deadline."""
_PREFETCH_RESTS = 30.0
_MOST_WANTED = 4096
_WORKERS = 8
_TIDY_EVERY = 2.0


@dataclass(eq=False, slots=True)
class _Load:
    errand: Errand
    done: trio.Event = field(default_factory=trio.Event)
    waiters: int = 0
    shard: OpenShard | None = None
    """Pinned once for each waiter, so that it is not evicted before they have had their turn."""
    error: MdsfsError = field(default_factory=lambda: TryAgainError("the mount is stopping"))


class Shards:
    """All methods are for the trio thread."""

    def __init__(
        self, held: Holdings, options: Options, counters: Counters, nursery: trio.Nursery
    ) -> None:
        self.dataset: Dataset = held.dataset
        self.folder = held.folder
        self.options = options
        self.counters = counters
        self.expect: Callable[[int], str | None] = lambda number: None
        """The tag that a scan recorded for a shard."""
        self._held = held
        self._nursery = nursery
        self._uses = Uses(held)
        self._fetcher = Fetcher(held, options, counters, self._uses.in_use)
        self._open = OpenFiles()
        self._ranged = LRUCache[int, RangedShard](32 << 20, _ranged_cost)
        self._loads: dict[tuple[int, bool], _Load] = {}
        self._failed = TTLCache[int, MdsfsError](math.inf, _FAILURE_REMEMBERED, trio.current_time)
        self._resting = TTLCache[int, None](math.inf, _PREFETCH_RESTS, trio.current_time)
        self._wanted: OrderedDict[int, None] = OrderedDict()
        self._prefetchers = 0
        self._workers = trio.CapacityLimiter(_WORKERS)

    @property
    def budget(self) -> int:
        return self.folder.budget

    def room(self, number: int) -> int:
        """What a shard takes of the budget: nothing, if it is empty or read in place."""
        source, entry = self.dataset.source_of(number), self.dataset.entry(number)
        if not entry.samples or is_in_place(source, entry):
            return 0
        return footprint(entry.raw_size)

    def is_at_hand(self, number: int) -> bool:
        return self.is_open(number)

    def is_open(self, number: int) -> bool:
        """Whether a shard was open when last seen, so that using it should need no download."""
        return number in self._open

    def use_now(self, number: int, work: Callable[[OpenShard], T]) -> T | None:
        """Run light work on the loop, or give None if the shard is not at hand."""
        shard = self._open.get(number)
        if shard is None or not shard.prompt:
            return None
        try:
            result = shard.run(work)
        except StaleError:
            self._open.drop(shard)
            return None
        self._open.move_to_end(number)
        self._uses.used(number)
        self.counters.hits += 1
        return result

    async def use(self, number: int, work: Callable[[OpenShard], T], whole: bool = False) -> T:
        """Wait for a shard, and run `work` in a thread. It is run again if the file goes stale.

        Unless `whole` is set, --range-reads may lend a shard that reads from the store.
        """
        by_ranges = self.options.range_reads and not whole
        gives_up = math.inf
        while True:
            shard = await self._borrow(number, by_ranges)
            try:
                return await self._run(shard, work)
            except StaleError as error:
                assert isinstance(shard, FileShard)
                self._open.drop(shard)
                if trio.current_time() > gives_up:
                    failure = TryAgainError(f"its file keeps failing: {error}")
                    raise self._about(number, failure) from error
                gives_up = min(gives_up, trio.current_time() + self.options.fetch_timeout)
            finally:
                if isinstance(shard, FileShard):
                    shard.unpin()

    def table_now(self, number: int, *, hold: bool = True) -> ShardTable | None:
        return self._held.tables.get(number) if hold else self._held.tables.peek(number)

    def peek_table(self, number: int) -> ShardTable | None:
        """As `table_now`, for work that can do without: it does not keep the table in memory."""
        return self._held.tables.peek(number)

    async def table(self, number: int) -> ShardTable:
        return self.table_now(number) or await self.use(number, OpenShard.table, whole=True)

    def drop_table(self, number: int) -> None:
        self._held.tables.drop(number)

    async def fill(self, number: int) -> None:
        await self.use(number, lambda shard: None, whole=True)
        self.release(number)
        self.drop_table(number)

    async def verify(self, number: int) -> None:
        """Check every stored form of a shard, and every value. Offline, check the cached copy."""
        source, entry = self.dataset.source_of(number), self.dataset.entry(number)
        if source.store is None or is_in_place(source, entry):
            table = await self.table(number)
            self.release(number)
        else:
            errand = self._fetcher.errand(number, None, urgent=True)
            try:
                table = await self._fetcher.verify(errand)
            except MdsfsError as error:
                raise self._about(number, error) from error
        check_values(table, int(self.dataset.firsts[number]))

    async def open_cached(self, numbers: Iterable[int], seconds: float) -> None:
        """Have at hand the tables of those shards that need no download, if that is quick."""
        missing = [
            number
            for number in numbers
            if self.peek_table(number) is None and (number, False) not in self._loads
        ]
        if missing:
            with trio.move_on_after(seconds):
                async with trio.open_nursery() as nursery:
                    for number in missing:
                        nursery.start_soon(self._open_cached, number)

    async def _open_cached(self, number: int) -> None:
        with suppress(MdsfsError, StaleError):
            if (shard := self._open.get(number)) is None:
                errand = self._fetcher.errand(number, self.expect(number), urgent=False)
                if (shard := await self._fetcher.at_hand(errand)) is None:
                    return
                self._open.keep(shard, pins=0)
            if self.peek_table(number) is None:
                await in_thread(partial(shard.run, OpenShard.table))
                self._held.tables.release(number)

    def prefetch(self, numbers: Iterable[int]) -> None:
        """Load these in the background, in this order."""
        if not self.options.prefetch_shards:
            return
        for number in numbers:
            if self.dataset.samples[number] and number not in self._resting:
                self._uses.awaited(number)
                if not self._open.still_has(number) and len(self._wanted) < _MOST_WANTED:
                    self._wanted[number] = None
        for _ in range(min(len(self._wanted), self.options.max_downloads - self._prefetchers)):
            self._prefetchers += 1
            self._nursery.start_soon(self._prefetch_wanted)

    def release(self, number: int, *, finished: bool = False) -> None:
        """A reader has moved on from this shard, so a prefetch may evict it."""
        self._wanted.pop(number, None)
        self._uses.released(number)
        if finished:
            self._uses.finished(number)
        self._held.tables.release(number)
        for load in self._loads.values():
            load.errand.nudge.set()

    def finished(self, number: int) -> None:
        """No reader will want this shard soon: evict it before any other."""
        self.release(number, finished=True)

    def spawn(self, task: Callable[..., Awaitable[object]], *args: Any) -> None:
        """Run work that nobody waits for. Its failure never ends the mount."""

        async def guarded() -> None:
            try:
                await task(*args)
            except MdsfsError as error:
                log.debug("Work in the background failed: %s", error)
            except Exception:
                log.exception("Work in the background failed.")

        self._nursery.start_soon(guarded)

    async def retrying(self, call: Callable[[], T]) -> T:
        return await retrying(lambda reached: call(), self.options, self.counters)

    async def settled(self) -> None:
        """Wait until a shard that is replaced will look newer than the mount to its store."""
        await trio.sleep(max(0, max(s.settled for s in self.dataset.sources) - time.monotonic()))

    async def tidy(self) -> None:
        """Tell the folder of recent uses, and close the files that have been evicted or deleted."""
        while True:
            await trio.sleep(_TIDY_EVERY)
            await self._uses.save()
            await self._open.drop_stale()

    async def close(self) -> None:
        await self._uses.save()
        self._open.clear()

    async def _run(self, shard: OpenShard, work: Callable[[OpenShard], T]) -> T:
        call = partial(shard.run, work)
        if isinstance(shard, FileShard) and shard.prompt:
            return await trio.to_thread.run_sync(call, limiter=self._workers)
        if isinstance(shard, FileShard):
            with trio.move_on_after(self.options.fetch_timeout):
                return await in_thread(call)
            raise self._about(shard.number, TryAgainError("its filesystem did not answer"))
        with self._waiting(shard.number):
            try:
                return await in_thread(call)
            except StoreError as error:
                self._failed[shard.number] = self._about(shard.number, error)
                raise self._failed[shard.number] from error

    async def _borrow(self, number: int, by_ranges: bool) -> OpenShard:
        self._uses.used(number)
        if (ready := self._open.get(number)) is not None:
            self._open.move_to_end(number)
            self.counters.hits += 1
            ready.pin()
            return ready
        if (error := self._failed.get(number)) is not None:
            raise type(error)(str(error))
        if by_ranges and (ranged := self._ranged.get(number)) is not None:
            self.counters.misses += 1
            return ranged
        load = self._loads.get((number, by_ranges))
        if load is None:
            load = self._begin(number, by_ranges, urgent=True)
            self._nursery.start_soon(self._load, load, by_ranges)
        self._fetcher.promote(load.errand)
        load.waiters += 1
        try:
            with self._waiting(number):
                await load.done.wait()
        except trio.Cancelled:
            load.waiters -= 1
            if isinstance(load.shard, FileShard):
                load.shard.unpin()
            raise
        self.counters.misses += load.errand.downloaded
        self.counters.hits += not load.errand.downloaded
        if load.shard is None:
            raise type(load.error)(str(load.error))
        self._uses.used(number)
        return load.shard

    @contextmanager
    def _waiting(self, number: int) -> Iterator[None]:
        key = object()
        self.counters.waits[key] = time.monotonic()
        try:
            with self._held.trace.span("wait", "reader", shard=number):
                yield
        finally:
            self.counters.waited_seconds += time.monotonic() - self.counters.waits.pop(key)

    def _begin(self, number: int, by_ranges: bool, *, urgent: bool) -> _Load:
        errand = self._fetcher.errand(number, self.expect(number), urgent=urgent)
        load = self._loads[number, by_ranges] = _Load(errand)
        return load

    async def _load(self, load: _Load, by_ranges: bool) -> None:
        number = load.errand.target.number
        try:
            await self._uses.save()
            if self._open.folder_was_deleted():
                await self._open.drop_stale()
            shard = load.shard = await self._fetcher.get(load.errand, by_ranges=by_ranges)
        except Exception as error:
            if not isinstance(error, MdsfsError):
                log.exception("Loading shard %d failed in a way that was not foreseen.", number)
            load.error = self._about(number, error)
            self._resting[number] = None
            if load.errand.ticket.urgent:
                self._failed[number] = load.error
            else:
                log.info("A prefetch failed: %s", load.error)
        else:
            if isinstance(shard, FileShard):
                self._open.keep(shard, pins=load.waiters)
            elif isinstance(shard, RangedShard):
                self._ranged[number] = shard
        finally:
            del self._loads[number, by_ranges]
            load.done.set()

    async def _prefetch_wanted(self) -> None:
        by_ranges = self.options.range_reads
        try:
            while self._wanted:
                number, _ = self._wanted.popitem(last=False)
                if not (number in self._open or (number, by_ranges) in self._loads):
                    with suppress(MdsfsError):
                        await self._load(self._begin(number, by_ranges, urgent=False), by_ranges)
        finally:
            self._prefetchers -= 1

    def _about(self, number: int, error: Exception) -> MdsfsError:
        """The same error, with the shard named."""
        kind = type(error) if isinstance(error, MdsfsError) else MdsfsError
        source, name = self.dataset.source_of(number), self.dataset.entry(number).forms[0].name
        return kind(f"shard {number} ({f'{source.url}/{name}'!r}): {error}")


def _ranged_cost(shard: RangedShard) -> int:
    return min(2 * len(shard.head), 16 << 20)
