"""The archives' sizes and pieces, which are worked out as they are read."""

from bisect import bisect_left, bisect_right
from functools import lru_cache, partial

import numpy as np

from mdsfs.errors import DamagedError, MalformedError
from mdsfs.formats.model import Ints
from mdsfs.prefetch.sequential import SequentialPrefetcher
from mdsfs.shards.shard import OpenShard
from mdsfs.views.context import Context
from mdsfs.views.dataset_view import DatasetView
from mdsfs.views.nodes import Folder, Naming
from mdsfs.views.pieces import ZEROS, Extent, FilePieces, Pieces
from mdsfs.views.shard_series import ShardSeries
from mdsfs.views.tar.archive import END_MARK, Member, sample_bounds, size_bound

EXTENT_BYTES = 16 << 20
"""An extent has the samples that start within one such range of the archive."""
_CACHED_MEMBERS = 1 << 14


def tar_folder(context: Context, view: DatasetView, prefetcher: SequentialPrefetcher) -> Folder:
    return Folder(series=_Archives(context, view, prefetcher))


class _Archives(ShardSeries):
    """An archive that is shorter than its size bound is filled up with zeros."""

    def __init__(
        self, context: Context, view: DatasetView, prefetcher: SequentialPrefetcher
    ) -> None:
        super().__init__(context, prefetcher, Naming(6, ".tar"))
        self._view = view
        modified = self.dataset.modified // 10**9
        self._member = lru_cache(_CACHED_MEMBERS)(partial(Member, modified=modified))
        self._sizes = np.zeros(self.count, np.int64)

    def size_now(self, shard: int) -> int | None:
        if not self._sizes[shard]:
            self._sizes[shard] = self._find_size(shard) or 0
        return int(self._sizes[shard]) or None

    async def extent(self, shard: int, offset: int) -> Extent:
        if self.size_now(shard) == END_MARK:
            return Extent(0, Pieces.of_shard(ZEROS, 0, END_MARK))
        layouts, use = self.context.layouts, partial(self.context.shards.use, shard, whole=True)
        bounds: Ints = await layouts.get_or_make((self, shard), partial(use, self._bounds))
        starts = bounds.data  # Searching a memoryview is quicker than a numpy call.
        end = starts[-1]
        size = self._sizes[shard] = self.size_now(shard) or end + END_MARK
        if end + END_MARK > size:
            raise DamagedError(f"shard {shard} makes a tar archive of over {size} bytes")
        if offset >= end:
            return Extent(end, Pieces.of_shard(ZEROS, 0, size - end))
        edge = starts[bisect_right(starts, offset) - 1] // EXTENT_BYTES * EXTENT_BYTES
        first, stop = bisect_left(starts, edge), bisect_left(starts, min(edge + EXTENT_BYTES, end))
        start, make = starts[first], partial(use, partial(self._pieces, bounds, first, stop))
        return Extent(start, await layouts.get_or_make((self, shard, start), make))

    def _members(self, shard: int) -> list[Member]:
        digits = len(f"{self.dataset.firsts[shard + 1] - 1:010d}")
        return [self._member(column, digits) for column in self.dataset.schema(shard).columns]

    def _find_size(self, shard: int) -> int | None:
        dataset, members = self.dataset, self._members(shard)
        is_exact = dataset.source_of(shard).index.exact_raw_sizes
        raw_size = int(dataset.raw_sizes[shard]) if is_exact else None
        if (bound := size_bound(members, int(dataset.samples[shard]), raw_size)) is not None:
            return bound
        known = [self.context.known_sizes(shard, member.column.name) for member in members]
        sizes = [found for found in known if found]
        if len(sizes) < len(members):
            return None
        try:
            return int(sample_bounds(members, int(dataset.firsts[shard]), sizes)[-1]) + END_MARK
        except MalformedError:
            return None  # One file must not make a listing fail. Its own `stat` will fail.

    def _bounds(self, shard: OpenShard) -> Ints:
        members, columns = self._members(shard.number), shard.table().columns
        sizes = [columns[member.column.name] for member in members]
        return sample_bounds(members, int(self.dataset.firsts[shard.number]), sizes)

    def _pieces(self, bounds: Ints, first: int, stop: int, shard: OpenShard) -> Pieces:
        rows, parts = np.arange(first, stop), []
        for member in self._members(shard.number):
            files = self._view.sample_files(shard, rows, member.column.name)
            parts += member.parts(rows + self.dataset.firsts[shard.number], files)
        samples = FilePieces.side_by_side(parts)
        if (samples.sizes != np.diff(bounds[first : stop + 1])).any():
            raise DamagedError(f"the values of shard {shard.number} disagree with its table")
        return samples.pieces
