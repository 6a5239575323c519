"""Makes the pieces and the bytes of batch files."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from weakref import WeakKeyDictionary

import trio

from mdsfs.errors import DatasetError, MalformedError
from mdsfs.shards.provider import Shards
from mdsfs.views.batches.access import DirectAccess
from mdsfs.views.batches.layout import BatchBuilder, lay_out
from mdsfs.views.batches.tensors import BatchColumn, batch_columns
from mdsfs.views.dataset_view import DatasetView, RowsByShard
from mdsfs.views.describing import cached_rows
from mdsfs.views.layouts import Layouts
from mdsfs.views.order import Order
from mdsfs.views.pieces import Extent, FilePieces, Pieces
from mdsfs.views.reader import PieceReader, run

EXTENT = 8 << 20
"""A file whose shards are not all cached is made in parts of this size."""

_LIGHT_VALUES = 8192
_LIGHT_SHARDS = 256
"""Up to these amounts, a batch is laid out on the serving loop."""


@dataclass(frozen=True, slots=True)
class Batch:
    view: DatasetView
    order: Order
    positions: range
    shapes: bool


class BatchMaker:
    """One serves all the batches of a mount. It is for the trio thread."""

    def __init__(self, shards: Shards, reader: PieceReader, layouts: Layouts) -> None:
        self.access = DirectAccess()
        self._shards = shards
        self._reader = reader
        self._layouts = layouts
        self._columns = WeakKeyDictionary[DatasetView, dict[bool, Sequence[BatchColumn]]]()

    def columns(self, view: DatasetView, shapes: bool) -> Sequence[BatchColumn]:
        known = self._columns.setdefault(view, {})
        if shapes not in known:
            known[shapes] = batch_columns(view, shapes)
        return known[shapes]

    def pieces_now(self, batch: Batch) -> Pieces | None:
        pieces: Pieces | None = self._layouts.get(batch)
        if pieces is not None or not _is_light(batch):
            return pieces
        builder = self._builder(batch, self.columns(batch.view, batch.shapes))
        if len(builder.shards) > _LIGHT_SHARDS or not all(map(batch.view.is_quick, builder.shards)):
            return None
        for shard in builder.shards:
            if (table := self._shards.table_now(shard)) is None:
                return None
            builder.add(shard, table)
        try:
            return self._layouts.put(batch, builder.finish())
        except (MalformedError, DatasetError):
            return None  # `pieces` will fail too, and say why.

    async def pieces(self, batch: Batch) -> Pieces:
        make = partial(self._lay_out, batch)
        return self.pieces_now(batch) or await self._layouts.get_or_make(batch, make)

    async def read(self, batch: Batch, offset: int, size: int) -> bytes:
        file, parts, stop = await self.pieces(batch), [], offset + size
        for start in range(offset - offset % EXTENT, stop, EXTENT):
            key, low, high = (batch, start), max(offset, start), min(stop, start + EXTENT)
            wanted = file.cut(low, high)
            if self._layouts.get(key) is None and self._reader.is_ready(wanted):
                parts.append(await self._reader.read(wanted))
                continue
            # The kernel asks for little at a time, and each read draws on many shards. If those do
            # not fit the cache together, each read would fetch them again.
            make = partial(self._copy, file.cut(start, start + EXTENT))
            copy = await self._layouts.get_or_make(key, make)
            parts.append(copy.literal[low - start : high - start])
            if high == start + copy.size:
                self._layouts.drop(key)
        if stop == file.size:
            self._layouts.release(batch)
        return b"".join(parts)

    async def describe(self, rows: Batch, size: int) -> FilePieces | None:
        """Cuts `rows` into batches of `size`, and describes them up to the first cold one."""
        cached = await cached_rows(self._reader, rows.view, rows.order, rows.positions, size)
        if cached is None:
            return None
        make = partial(lay_out, rows.view, self.columns(rows.view, rows.shapes), *cached, size)
        return await trio.to_thread.run_sync(lambda: make().merged())

    async def describe_range(self, batch: Batch, offset: int) -> Extent | None:
        pieces = self.pieces_now(batch)
        if pieces is None and (files := await self.describe(batch, len(batch.positions))):
            pieces = self._layouts.put(batch, files.pieces) if files.sizes[0] > 0 else None
        if pieces is None or offset >= pieces.size:
            return None
        return await self._reader.if_cached(Extent(0, pieces), offset)

    async def _copy(self, pieces: Pieces) -> Pieces:
        return Pieces.of_bytes(await self._reader.read(pieces))

    async def _lay_out(self, batch: Batch) -> Pieces:
        light = _is_light(batch)
        columns = self.columns(batch.view, batch.shapes)
        builder = await run(partial(self._builder, batch, columns), light=light)

        async def add(shard: int) -> None:
            table = await self._shards.table(shard)
            await run(partial(builder.add, shard, table), light=builder.is_light(shard))
            await trio.lowlevel.checkpoint()

        await self._reader.visit(builder.shards, add)
        return await run(builder.finish, light=light)

    def _builder(self, batch: Batch, columns: Sequence[BatchColumn]) -> BatchBuilder:
        located = RowsByShard(batch.view, batch.order.samples(batch.positions))
        return BatchBuilder(batch.view, columns, located)


def _is_light(batch: Batch) -> bool:
    return batch.view.values_in(len(batch.positions)) <= _LIGHT_VALUES
