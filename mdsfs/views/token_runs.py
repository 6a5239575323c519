"""The bytes of one token column: a shard's values end to end, and all shards end to end."""

from typing import Any

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from mdsfs.errors import DamagedError, MalformedError
from mdsfs.formats.model import MALFORMED, bounds_of
from mdsfs.prefetch.sequential import InOrder
from mdsfs.scan.reader import Scan
from mdsfs.scan.token_columns import Run, encoding_in, touched
from mdsfs.shards.provider import Shards
from mdsfs.shards.shard import OpenShard

_KEPT_BYTES = 16 << 20


class TokenRuns:
    def __init__(
        self, shards: Shards, ahead: InOrder, scan: Scan | None, name: str, dtype: np.dtype[Any]
    ) -> None:
        self.shards = shards
        self.name = name
        self.dtype = dtype
        self._dataset = shards.dataset
        self._ahead = ahead
        self._scan = scan
        scanned = scan and name in scan.tokens and scan.tokens[name].malformed is None
        self._bounds = scan.token_bounds[name] if scan and scanned else None
        self._kept = LRUCache[int, Run](_KEPT_BYTES, lambda r: min(r.nbytes + 512, _KEPT_BYTES))

    def has(self, shard: int) -> bool:
        return encoding_in(self._dataset.schema(shard), self.name) is not None

    def size_now(self, shard: int) -> int | None:
        if self._bounds is not None:
            return int(self._bounds[shard + 1] - self._bounds[shard])
        samples = int(self._dataset.samples[shard])
        encoding = encoding_in(self._dataset.schema(shard), self.name)
        if encoding is None or not samples:
            return 0
        if encoding.value_size is not None:
            return samples * encoding.value_size
        sizes = self._scanned_sizes(shard)
        if sizes is None and (table := self.shards.peek_table(shard)):
            sizes = table.columns[self.name].value_sizes
        if sizes is None or sizes.max() == MALFORMED:
            return None
        return int(sizes.sum(dtype=np.int64))

    def _scanned_sizes(self, shard: int) -> NDArray[np.uint32] | None:
        found = self._scan and self._scan.sizes(shard, self.name)
        return found.value_sizes if found else None

    async def run(self, shard: int) -> Run:
        run = self._kept.get(shard)
        if run is None:
            table = await self.shards.table(shard)
            column = table.columns[self.name]
            if (bad := column.value_sizes == MALFORMED).any():
                sample = self._dataset.firsts[shard] + bad.argmax()
                raise MalformedError(f"column {self.name!r} of sample {sample} is malformed")
            # A copy, as a view would keep every column's table alive.
            run = Run(bounds_of(column.value_sizes), column.starts.copy())
            if self.size_now(shard) not in (None, run.size):
                raise _disagreement(shard)
            self._kept[shard] = run
        return run

    async def wait_for(self, shard: int) -> None:
        if not self.shards.options.range_reads and self.size_now(shard) != 0:
            self._ahead.at_shard(shard)
            await self.run(shard)
            await self.shards.use(shard, lambda _: None)

    async def read(self, shard: int, offset: int, size: int) -> bytes:
        self._ahead.at_shard(shard)
        if self.shards.options.range_reads and self._bounds is not None:
            return await self.shards.use(shard, lambda s: self._read_ranges(s, offset, size))
        run = self._kept.get(shard) or await self.run(shard)

        def work(opened: OpenShard) -> bytes:
            return run.read(opened.read, offset, size)

        data = self.shards.use_now(shard, work)
        return await self.shards.use(shard, work, whole=True) if data is None else data

    async def read_all(self, offset: int, size: int) -> bytes:
        """From all shards end to end, which needs a scan."""
        assert self._bounds is not None
        pieces = []
        for shard in touched(self._bounds, offset, size):
            base, end = self._bounds[shard : shard + 2].tolist()
            start, stop = max(offset, base), min(offset + size, end)
            if start < stop:
                pieces.append(await self.read(shard, start - base, stop - start))
        return b"".join(pieces)

    def _read_ranges(self, shard: OpenShard, offset: int, size: int) -> bytes:
        """Without the table, which takes the whole shard: the scan tells which rows to ask for."""
        sizes = self._scanned_sizes(shard.number)
        if sizes is None:
            raise _disagreement(shard.number)
        schema = shard.entry.schema
        column = [column.name for column in schema.columns].index(self.name)
        encoding = schema.columns[column].encoding
        bounds = bounds_of(sizes)
        rows = touched(bounds, offset, size)
        if len(rows) > 2:
            shard.prepare(rows)
        pieces = []
        for row in rows:
            start, stored = schema.locate(shard.read, row)[column]
            skip = encoding.outline(shard.read, start, stored).skip
            base, end = bounds[row : row + 2].tolist()
            if stored - skip != end - base:
                raise _disagreement(shard.number)
            low, high = max(offset, base), min(offset + size, end)
            pieces.append(shard.read(start + skip + low - base, high - low))
        return b"".join(pieces)


def _disagreement(shard: int) -> DamagedError:
    return DamagedError(f"shard {shard} disagrees with the scan: run `mdsfs scan` again")
