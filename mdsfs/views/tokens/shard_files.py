"""`tokens/<column>/shards/`: a file for each shard, with the column's values end to end."""

from functools import partial

import numpy as np
import trio

from mdsfs.errors import DamagedError, MalformedError
from mdsfs.formats.model import MALFORMED, Ints, ShardTable, bounds_of
from mdsfs.prefetch.sequential import SequentialPrefetcher
from mdsfs.scan.token_columns import encoding_in, touched
from mdsfs.shards.shard import OpenShard
from mdsfs.views.context import Context
from mdsfs.views.dataset_view import DatasetView
from mdsfs.views.nodes import File, Naming
from mdsfs.views.pieces import Extent, Pieces
from mdsfs.views.reader import read_pieces
from mdsfs.views.shard_series import ShardSeries


class TokenShards(ShardSeries):
    def __init__(
        self, context: Context, view: DatasetView, prefetcher: SequentialPrefetcher, column: str
    ) -> None:
        super().__init__(context, prefetcher, Naming(6, ".bin"))
        self._view = view
        self._column = column

    @property
    def needs_whole_shards(self) -> bool:
        return self._bounds is None

    @property
    def _bounds(self) -> Ints | None:
        """Where each shard starts in `all.bin`, once a scan tells."""
        scan = self.context.scans.now
        found = scan and scan.tokens.get(self._column)
        return (
            scan.token_bounds[self._column] if scan and found and found.malformed is None else None
        )

    def file(self, number: int) -> File | None:
        has_column = encoding_in(self.dataset.schema(number), self._column) is not None
        return super().file(number) if has_column else None

    def size_now(self, shard: int) -> int | None:
        if (bounds := self._bounds) is not None:
            return int(bounds[shard + 1] - bounds[shard])
        samples = int(self.dataset.samples[shard])
        encoding = encoding_in(self.dataset.schema(shard), self._column)
        if encoding is None or not samples:
            return 0
        if encoding.value_size is not None:
            return samples * encoding.value_size
        if (pieces := self.context.layouts.get((self, shard, 0))) is not None:
            return int(pieces.size)
        known = self.context.known_sizes(shard, self._column)
        if known is None or known.value_sizes.max() == MALFORMED:
            return None
        return int(known.value_sizes.sum(dtype=np.int64))

    async def extent(self, shard: int, offset: int) -> Extent:
        async def make() -> Pieces:
            size = self.size_now(shard)
            if size == 0:
                return Pieces.of_bytes(b"")
            table = await self.context.shards.table(shard)
            pieces = await trio.to_thread.run_sync(self._pieces, shard, table)
            if size not in (None, pieces.size):
                raise _disagreement(shard)
            return pieces

        return Extent(0, await self.context.layouts.get_or_make((self, shard, 0), make))

    async def read(self, shard: int, offset: int, size: int) -> bytes:
        if self.needs_whole_shards or not self.context.options.range_reads or not size:
            return await super().read(shard, offset, size)
        self.prefetcher.at_shard(shard)
        return await self.context.shards.use(shard, partial(self._read_ranges, offset, size))

    def _pieces(self, shard: int, table: ShardTable) -> Pieces:
        rows = np.arange(self.dataset.samples[shard])
        files = self._view.value_files(shard, table, rows, [self._column])
        if files.sizes.min() < 0:
            sample = self.dataset.firsts[shard] + files.sizes.argmin()
            raise MalformedError(f"column {self._column!r} of sample {sample} is malformed")
        return files.pieces

    def _read_ranges(self, offset: int, size: int, shard: OpenShard) -> bytes:
        """The table would take the whole shard, so the scan tells which rows to ask for."""
        scan = self.context.scans.now
        known = scan.sizes(shard.number, self._column) if scan else None
        if known is None:
            raise _disagreement(shard.number)
        bounds, parts = bounds_of(known.value_sizes), []
        rows = touched(bounds, offset, size)
        if len(rows) > 2:
            shard.prepare(rows)
        for row in rows:
            start, stop = bounds[row : row + 2].tolist()
            value = self._view.file(shard, row, self._column, bare=True, limit=0)
            if value is None or value.size != stop - start:
                raise _disagreement(shard.number)
            wanted = value.cut(max(offset - start, 0), offset + size - start)
            parts.append(read_pieces(wanted, shard))
        return b"".join(parts)


def _disagreement(shard: int) -> DamagedError:
    return DamagedError(f"shard {shard} disagrees with the scan: run `mdsfs scan` again")
