"""Makes the bytes of batch files, and keeps a bounded amount of what it has made."""

import resource
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain
from typing import TypeVar

import trio
from cachetools import FIFOCache, LRUCache, TTLCache

from mdsfs.errors import DatasetError, MalformedError
from mdsfs.shards.provider import Shards
from mdsfs.shards.shard import OpenShard
from mdsfs.views.batch_layout import OWN, Draft, Layout, Share
from mdsfs.views.nodes import PUSH_LIMIT
from mdsfs.views.order import Order
from mdsfs.views.tensors import BatchColumn, batch_columns

T = TypeVar("T")

MAX_FILE_BYTES = 4 << 30

EXTENT = PUSH_LIMIT
"""A file is made in stretches of so many bytes. Most files are one."""

_LAYOUT_BYTES = 48 << 20
_READY_BYTES = 64 << 20
_READY_SECONDS = 60.0
_EXTENT_BYTES = 64 << 20
_ENTRY_BYTES = 1024
_OVERTAKING = 32
"""A batch opened within so many opens went to a quicker worker, not to an earlier epoch."""

_LIGHT_VALUES = 8192
_LIGHT_SHARDS = 256
_LIGHT_BYTES = 2 << 20
"""Up to these amounts, work is done on the serving loop: a thread for each shard costs more."""
_TURN_SECONDS = 0.003


@dataclass(frozen=True, slots=True)
class Batch:
    order: Order
    positions: range


class BatchMaker:
    """One for many series, which so share its bounds. All methods are for the trio thread."""

    def __init__(self, shards: Shards) -> None:
        self.shards = shards
        self._layouts = LRUCache[Batch, Layout](
            _LAYOUT_BYTES, lambda layout: min(layout.nbytes + _ENTRY_BYTES, _LAYOUT_BYTES)
        )
        self._ready: TTLCache[Batch, bytes] = TTLCache(
            _READY_BYTES, _READY_SECONDS, getsizeof=_cost
        )
        self._extents = LRUCache[tuple[Batch, int], bytes](_EXTENT_BYTES, _cost)
        self._opens = 0
        self._opened = FIFOCache[Batch, int](4096)
        """How many opens there had been at each batch's last."""
        self._busy: dict[Hashable, trio.Event] = {}

    @cached_property
    def columns(self) -> Sequence[BatchColumn]:
        return batch_columns(self.shards.dataset)

    def layout_now(self, batch: Batch) -> Layout | None:
        if (layout := self._layouts.get(batch)) is not None or not self._is_light(batch):
            return layout
        draft = self._draft(batch)
        if len(draft.shards) > _LIGHT_SHARDS:
            return None
        for shard in draft.shards:
            if (table := self.shards.table_now(shard)) is None:
                return None
            draft.enter(shard, table)
        try:
            return self._keep(batch, draft.finish())
        except (MalformedError, DatasetError):
            return None  # `layout` will fail, and say why.

    async def layout(self, batch: Batch) -> Layout:
        if (layout := self.layout_now(batch)) is not None:
            return layout
        light = self._is_light(batch)
        draft = await _run(partial(self._draft, batch), light=light)
        for count, shard in enumerate(draft.shards, 1):
            draft.enter(shard, await self.shards.table(shard))
            if not count % _LIGHT_SHARDS:
                await trio.lowlevel.checkpoint()
        return self._keep(batch, await _run(draft.finish, light=light))

    async def whole(self, batch: Batch) -> bytes | None:
        """For a file that is being opened. None if it is more than one extent."""
        self._opened[batch] = self._opens = self._opens + 1
        if (making := self._busy.get(batch)) is not None:
            await making.wait()
        if (content := self._ready.pop(batch, None)) is not None:
            return content
        layout = await self.layout(batch)
        return await self._gather(layout, 0, layout.size) if layout.size <= EXTENT else None

    async def read(self, batch: Batch, offset: int, size: int) -> bytes:
        """The kernel asks for little at a time, and each stretch draws on every shard."""
        pieces = []
        for number in range(offset // EXTENT, (offset + size - 1) // EXTENT + 1):
            extent, start = await self._extent(batch, number), number * EXTENT
            pieces.append(extent[max(offset - start, 0) : offset + size - start])
        return b"".join(pieces)

    def was_opened(self, batch: Batch) -> bool:
        return batch in self._opened

    def make_ahead(self, batch: Batch, likely_size: int) -> None:
        """Have a batch ready for `whole`, if there is room and it needs no download."""
        overtaken = self._opened.get(batch, -_OVERTAKING) + _OVERTAKING > self._opens
        if overtaken or batch in self._busy or batch in self._ready:
            return
        if self._ready.currsize + likely_size <= _READY_BYTES and self._is_light(batch):
            self._busy[batch] = trio.Event()
            self.shards.spawn(self._make_ahead, batch)

    async def _make_ahead(self, batch: Batch) -> None:
        try:
            layout = self.layout_now(batch)
            if layout is not None and layout.size <= EXTENT:
                shares, order = layout.shares(0, layout.size)
                if all(e.shard == OWN or self.shards.is_at_hand(e.shard) for e in shares):
                    self._ready[batch] = await self._fetch(layout, shares, order)
        finally:
            self._busy.pop(batch).set()

    async def _extent(self, batch: Batch, number: int) -> bytes:
        key = (batch, number)
        while (making := self._busy.get(key)) is not None:
            await making.wait()
        if (extent := self._extents.get(key)) is None:
            self._busy[key] = trio.Event()
            try:
                layout, start = await self.layout(batch), number * EXTENT
                extent = await self._gather(layout, start, min(start + EXTENT, layout.size))
                self._extents[key] = extent
            finally:
                self._busy.pop(key).set()
        return extent

    async def _gather(self, layout: Layout, start: int, stop: int) -> bytes:
        light = len(layout.shards) <= 2 * _LIGHT_VALUES
        shares, order = await _run(partial(layout.shares, start, stop), light=light)
        return await self._fetch(layout, shares, order)

    async def _fetch(self, layout: Layout, shares: list[Share], order: list[int]) -> bytes:
        """One shard at a time, so that a cache of one shard is enough."""
        shards, found = self.shards, {}
        blocks, turn_ends = _blocks_read(), time.thread_time() + _TURN_SECONDS
        total = 0
        for share in shares:
            size = sum(share.sizes)
            total += size
            light = size <= _LIGHT_BYTES and len(share.sizes) <= _LIGHT_VALUES // 4
            if share.shard == OWN:
                spans = zip(share.offsets, share.sizes, strict=True)
                found[OWN] = [layout.own[start : start + length] for start, length in spans]
            # Once a read has gone to the disk, the rest may too, and the loop must not wait there.
            elif light and _blocks_read() == blocks:
                if (pieces := shards.use_now(share.shard, partial(_read, share))) is not None:
                    found[share.shard] = pieces
                if time.thread_time() > turn_ends:
                    await trio.lowlevel.checkpoint()
                    turn_ends = time.thread_time() + _TURN_SECONDS
        # Those at hand go first: fetching the others may evict them.
        rest = [share for share in shares if share.shard not in found]
        for share in sorted(rest, key=lambda share: not shards.is_at_hand(share.shard)):
            found[share.shard] = await shards.use(share.shard, partial(_read, share), whole=True)

        def join() -> bytes:
            pieces = list(chain.from_iterable(found[share.shard] for share in shares))
            return b"".join(map(pieces.__getitem__, order))

        return await _run(join, light=total <= 2 * _LIGHT_BYTES and len(order) <= _LIGHT_VALUES)

    def _is_light(self, batch: Batch) -> bool:
        return len(batch.positions) * max(len(self.columns), 1) <= _LIGHT_VALUES

    def _draft(self, batch: Batch) -> Draft:
        samples = batch.order.samples(batch.positions)
        return Draft(self.columns, self.shards.dataset.firsts, samples)

    def _keep(self, batch: Batch, layout: Layout) -> Layout:
        if layout.size > MAX_FILE_BYTES:
            raise DatasetError(
                f"a batch of {len(batch.positions)} samples has {layout.size:,} bytes, and the "
                f"limit is {MAX_FILE_BYTES:,}. Read smaller batches."
            )
        self._layouts[batch] = layout
        return layout


def _read(share: Share, shard: OpenShard) -> list[bytes]:
    return shard.gather(share.offsets, share.sizes)


def _blocks_read() -> int:
    return resource.getrusage(resource.RUSAGE_THREAD).ru_inblock


def _cost(content: bytes) -> int:
    return len(content) + _ENTRY_BYTES


async def _run(work: Callable[[], T], *, light: bool) -> T:
    return work() if light else await trio.to_thread.run_sync(work)
