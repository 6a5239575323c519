"""The orders in which a tree can show its rows, and `order.npy`, which spells one out."""

import io
from typing import Protocol

import numpy as np
import trio

from mdsfs.formats.model import Ints
from mdsfs.plans.epoch import Epoch
from mdsfs.prefetch.lanes import LanePrefetcher
from mdsfs.prefetch.sequential import SequentialPrefetcher
from mdsfs.views.dataset_view import DatasetView
from mdsfs.views.nodes import SizedFile

_DTYPE = np.dtype("<i8")


class Order(Protocol):
    """Maps positions to row numbers. Position `p` is step `p // lanes` of lane `p % lanes`."""

    count: int
    lanes: int

    def sample(self, position: int) -> int: ...

    def samples(self, positions: range) -> Ints:
        """The range has a step of 1 or of `lanes`."""

    def read_with(self, position: int, limit: int) -> range:
        """Returns this position and others that are likely to be read soon, `limit` at most."""

    def reading(self, positions: range) -> None:
        """Tells prefetch that a reader has come to these positions of one lane."""


class PlainOrder:
    lanes = 1

    def __init__(self, view: DatasetView, prefetcher: SequentialPrefetcher) -> None:
        self.count = view.count
        self._view = view
        self._prefetcher = prefetcher

    def sample(self, position: int) -> int:
        return position

    def samples(self, positions: range) -> Ints:
        return np.arange(positions.start, positions.stop, positions.step)

    def read_with(self, position: int, limit: int) -> range:
        """Readers may come in any order, so the rows of a shard are cut into fixed parts."""
        shard, row = self._view.locate(position)
        return range(position - row % limit, self._view.firsts[shard + 1])[:limit]

    def reading(self, positions: range) -> None:
        self._prefetcher.reading(positions)


class PlanOrder:
    def __init__(self, epoch: Epoch, prefetcher: LanePrefetcher) -> None:
        self.count = epoch.count
        self.lanes = epoch.lanes
        self._epoch = epoch
        self._prefetcher = prefetcher

    def sample(self, position: int) -> int:
        return self._epoch.sample(position)

    def samples(self, positions: range) -> Ints:
        return self._epoch.samples(positions)

    def read_with(self, position: int, limit: int) -> range:
        return range(position, self.count, self.lanes)[:limit]

    def reading(self, positions: range) -> None:
        self._prefetcher.reading(self._epoch, positions)


class OrderFile(SizedFile):
    """It is worked out as it is read, because a reader may map it for a single position."""

    def __init__(self, view: DatasetView, order: Order) -> None:
        self._view = view
        self._order = order
        header = io.BytesIO()
        np.lib.format.write_array_header_1_0(
            header, {"descr": _DTYPE.str, "fortran_order": False, "shape": (order.count,)}
        )
        self._header = header.getvalue()

    def size_now(self) -> int:
        return len(self._header) + _DTYPE.itemsize * self._order.count

    async def read(self, offset: int, size: int) -> bytes:
        head = self._header[offset : offset + size]
        first, skip = divmod(max(offset - len(self._header), 0), _DTYPE.itemsize)
        stop = skip + size - len(head)
        positions = range(first, first - (-stop // _DTYPE.itemsize))
        indexes = await trio.to_thread.run_sync(
            lambda: self._view.indexes(self._order.samples(positions))
        )
        return head + indexes.astype(_DTYPE).tobytes()[skip:stop]
