"""A series with a file for each position of an order."""

import math
from abc import abstractmethod
from functools import partial

import numpy as np

from mdsfs.errors import DamagedError, MalformedError
from mdsfs.shards.shard import OpenShard
from mdsfs.views.context import Context
from mdsfs.views.dataset_view import DatasetView
from mdsfs.views.nodes import File, Naming, Series
from mdsfs.views.order import Order, waiting_at
from mdsfs.views.pieces import Extent, Pieces
from mdsfs.views.samples.large_rows import LargeRow

LIGHT_TO_CONVERT = 64 << 10
"""Up to this size a file is converted on the serving loop, because a thread would cost more."""


class SampleSeries(Series):
    def __init__(self, context: Context, view: DatasetView, order: Order, extension: str) -> None:
        super().__init__(order.count, Naming(10, f".{extension}"), in_subfolders=True)
        self.context = context
        self.view = view
        self.order = order
        self.stride = order.lanes

    @abstractmethod
    def pieces(self, row: int, limit: float, shard: OpenShard) -> Pieces | None:
        """Returns a row's file, or None if that means converting over `limit` bytes."""

    async def lay_out(self, shard: int, row: int) -> Pieces | LargeRow:
        """Waits for the shard, and does however much work the row's file takes."""
        pieces = await self.context.shards.use(shard, partial(self.pieces, row, math.inf))
        assert pieces is not None
        return pieces

    def known_size(self, shard: int, row: int) -> int | None:
        """Returns the size of a row's file, if that is known without reading the shard."""
        return None

    def reading(self, numbers: range) -> None:
        self.order.reading(numbers)


class SampleFile(File):
    __slots__ = ("_layout", "_position", "_row", "_series", "_shard")

    def __init__(self, series: SampleSeries, position: int, shard: int, row: int) -> None:
        self._series = series
        self._position = position
        self._shard = shard
        self._row = row
        self._layout: Pieces | LargeRow | None = None

    def size_now(self) -> int | None:
        if (size := self._series.known_size(self._shard, self._row)) is not None:
            return size
        return None if (layout := self._layout_now()) is None else layout.size

    async def size(self) -> int:
        context = self._series.context
        if self.size_now() is None and not context.shards.is_open(self._shard):
            await context.look_for_scan(self._shard)
        if (size := self.size_now()) is None:
            with waiting_at(self._series.order, range(self._position, self._position + 1)):
                size = (await self._wait_for_layout()).size
        return size

    def was_read(self, offset: int, size: int) -> None:
        self._series.order.reading(range(self._position, self._position + 1))

    async def read(self, offset: int, size: int) -> bytes:
        with waiting_at(self._series.order, range(self._position, self._position + 1)):
            return await self._read(offset, size)

    async def _read(self, offset: int, size: int) -> bytes:
        context, pieces = self._series.context, await self._wait_for_layout()
        if isinstance(pieces, LargeRow):
            return await pieces.read(offset, size)
        if offset + size == pieces.size:
            context.layouts.drop((self._series, self._position))
        return await context.reader.read_shard(self._shard, pieces.cut(offset, offset + size))

    async def describe(self, offset: int) -> Extent | None:
        """A large value is described only once it is converted, and a large row never is."""
        if not isinstance(pieces := self._layout_now(), Pieces) or offset >= pieces.size:
            return None
        return await self._series.context.reader.if_cached(Extent(0, pieces), offset)

    def _layout_now(self) -> Pieces | LargeRow | None:
        series, context = self._series, self._series.context
        self._layout = self._layout or context.layouts.get((series, self._position))
        if self._layout is None and series.view.is_quick(self._shard):
            try:
                work = partial(series.pieces, self._row, LIGHT_TO_CONVERT)
                self._layout = context.shards.use_now(self._shard, work)
            except (MalformedError, DamagedError):
                return None  # `_wait_for_layout` will fail too, and say why.
        return self._layout

    async def _wait_for_layout(self) -> Pieces | LargeRow:
        if (layout := self._layout_now()) is not None:
            return layout
        series, view = self._series, self._series.view
        make = partial(series.lay_out, self._shard, self._row)
        try:
            made = await series.context.layouts.get_or_make((series, self._position), make)
        except (MalformedError, DamagedError) as error:
            (index,) = view.indexes(np.array([view.firsts[self._shard] + self._row]))
            raise type(error)(f"sample {index} in shard {self._shard}: {error}") from error
        self._layout = made
        return made
