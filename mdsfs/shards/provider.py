"""Lends shards to the views, and keeps them open for a while after each use."""

import math
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import TypeVar

import trio

from mdsfs.errors import MdsfsError, StoreError, TryAgainError
from mdsfs.formats.model import ShardTable
from mdsfs.runtime.quick_reads import QuickReads
from mdsfs.shards.fetch.context import LoadContext, naming_shard
from mdsfs.shards.loads import Loads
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

T = TypeVar("T")

_WORKER_THREADS = 8
_LISTING_THREADS = 8
_STALE_PAUSE_SECONDS = 0.05
_TIDY_SECONDS = 2.0


class Shards:
    """The way to a dataset's shards for all code above this package. For the trio thread."""

    def __init__(self, context: LoadContext, nursery: trio.Nursery) -> None:
        opened = context.opened
        self._dataset, self._options = opened.dataset, opened.options
        self._counters, self._trace = opened.counters, opened.trace
        self._context, self._uses, self._tables = context, context.uses, context.tables
        self.claims = context.claims
        """For looking only. `claim` changes them."""
        self._open = OpenFiles(context.descriptors.open_shards)
        self._quick_reads = QuickReads()
        self._loads = Loads(context, self._open, nursery)
        self._shards_awaited = Counter[object]()
        self._workers = trio.CapacityLimiter(_WORKER_THREADS)
        self._listers = trio.CapacityLimiter(_LISTING_THREADS)
        nursery.start_soon(self._tidy)

    def is_open(self, number: int) -> bool:
        """Whether the shard was open when last seen, so that using it should need no download."""
        return number in self._open

    def use_now(self, number: int, work: Callable[[OpenShard], T]) -> T | None:
        """Runs brief work on the serving loop. Returns None if it would wait, even for the disk."""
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
        """Returns the table if it is in memory. `hold` keeps it there, for work that needs it."""
        return self._tables.hold(number) if hold else self._tables.peek(number)

    async def table(self, number: int) -> ShardTable:
        return self.table_now(number) or await self.use(number, OpenShard.table, whole=True)

    async def open_cached(self, numbers: Iterable[int], seconds: float) -> None:
        """Loads the tables of those shards that need no download, as far as `seconds` allow."""
        idle = [n for n in numbers if not self._tables.peek(n)]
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
            self._tables.release(number)
        if unclaimed:
            self._loads.on_unclaimed(unclaimed)
        return unclaimed

    def prefetch(self, numbers: Iterable[int]) -> None:
        """Loads claimed shards in the background, in this order."""
        if not self._options.prefetch_shards:
            return
        claimed = [n for n in numbers if n in self.claims and self._dataset.samples[n]]
        for number in claimed:
            self._uses.used(number)
        self._loads.prefetch(claimed)

    def release(self, number: int, *, finished: bool = False) -> None:
        """Lets the shard's table leave memory. A `finished` shard is also evicted first."""
        if finished:
            self._uses.finished(number)
        (self._tables.drop if finished else self._tables.release)(number)

    def lend(self, number: int, on_drop: Callable[[int], None] | None = None) -> LentFile | None:
        """Gives the file of a shard that is open on a local disk, or None.

        The descriptor stays open and trusted until `on_drop` is called with the shard's number.
        Without `on_drop`, it is good only until the caller next waits.
        """
        shard = self._open.get(number)
        if shard is None or not shard.local:
            return None
        if on_drop is not None:
            self._open.on_drop[number] = on_drop
        return LentFile(shard.fd, *shard.identity[1:])

    def mark_read(self, numbers: Iterable[int]) -> None:
        """Counts reads of lent files as uses, for eviction."""
        for number in numbers:
            self._uses.reported(number)
            if number in self._open:
                self._open.move_to_end(number)

    def _distrust(self, shard: FileShard) -> None:
        """Closes a file whose read failed, and has it hashed again at its next use.

        Its size and time prove nothing here, since a disk's read errors leave them unaltered.
        """
        if self._open.get(shard.number) is shard:
            self._context.versions.distrust(shard.number)
        self._open.drop(shard)

    async def _borrow(self, number: int, by_ranges: bool) -> OpenShard:
        """Returns the shard, pinned against eviction. If it is not open, this waits for a load."""
        self._uses.used(number)
        if (ready := self._open.get(number)) is not None:
            self._open.move_to_end(number)
            self._counters.hits += 1
            ready.pin()
            return ready
        if (error := self._loads.failed.get(number)) is not None:
            raise type(error)(str(error))
        if by_ranges and (ranged := self._loads.ranged.get(number)) is not None:
            self._counters.misses += 1
            return ranged
        with self._waiting(number):
            pending = await self._loads.wait_for(number, by_ranges)
        self._counters.misses += pending.wanted.needed_download
        self._counters.hits += not pending.wanted.needed_download
        if pending.shard is None:
            raise type(pending.error)(str(pending.error))
        self._uses.used(number)
        return pending.shard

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
                named = self._loads.failed[number] = naming_shard(self._dataset, number, error)
                raise named from error

    @contextmanager
    def _waiting(self, number: int) -> Iterator[None]:
        """Counts the time as one reader's wait, however many shards that reader waits for."""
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
            await self._loads.open_if_cached(number)
            if (shard := self._open.get(number)) is not None and not self._tables.peek(number):
                await in_thread(partial(shard.run, OpenShard.table), self._listers)
                self._tables.release(number)

    async def _tidy(self) -> None:
        """Saves recent uses to the cache, and closes files that have been evicted or deleted."""
        try:
            while True:
                await trio.sleep(_TIDY_SECONDS)
                await self._uses.save()
                await in_thread(self._context.opened.cache.keep_reserve)
                await self._open.drop_stale()
        finally:
            self._open.clear()
