"""A raw shard that stays in its store, and is read by ranges."""

import threading
from collections.abc import Callable

from cachetools import LRUCache

from mdsfs.formats.model import ShardEntry
from mdsfs.shards.shard import OpenShard
from mdsfs.shards.tables import Tables

_SMALL_SAMPLE = 64 << 10
"""Up to this size a sample is fetched whole, which is cheaper than a request for each header."""
_LONGEST_RUN = 8 << 20
_SCHEMA_GUESS = 1024


class RecentSamples:
    """`stat`, `open` and `read` all want the same sample, one after the other."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._samples = LRUCache[tuple[int, int], bytes](32 << 20, lambda data: len(data) + 256)

    def get(self, shard: int, row: int) -> bytes | None:
        with self._lock:
            return self._samples.get((shard, row))

    def put(self, shard: int, row: int, data: bytes) -> None:
        with self._lock:
            self._samples[shard, row] = data


class RangedShard(OpenShard):
    """Every method, the constructor too, may wait for the store."""

    def __init__(
        self,
        number: int,
        entry: ShardEntry,
        tag: str,
        tables: Tables,
        fetch: Callable[[range], bytes],
        recent: RecentSamples,
    ) -> None:
        super().__init__(number, entry, tag, tables)
        self._fetch = fetch
        self._recent = recent
        self.head = fetch(range(min(entry.raw_size, 4 * (entry.samples + 2) + _SCHEMA_GUESS)))
        self._offsets = None
        self._offsets = entry.schema.offsets(self.read, entry)

    def read(self, offset: int, size: int) -> bytes:
        if offset + size <= len(self.head) or not size:
            return self.head[offset : offset + size]
        if self._offsets is not None and self._offsets[0] <= offset < self._offsets[-1]:
            row = int(self._offsets.searchsorted(offset, "right")) - 1
            start, stop = self._offsets[row : row + 2].tolist()
            if offset + size <= stop:
                sample = self._recent.get(self.number, row)
                if sample is None and stop - start <= _SMALL_SAMPLE:
                    sample = self._fetch(range(start, stop))
                    self._recent.put(self.number, row, sample)
                if sample is not None:
                    return sample[offset - start : offset - start + size]
        return self._fetch(range(offset, offset + size))

    def prepare(self, rows: range) -> None:
        assert self._offsets is not None
        missing = [row for row in rows if self._recent.get(self.number, row) is None]
        if len(missing) < 2:
            return
        bounds = self._offsets[missing[0] : missing[-1] + 2].tolist()
        if 0 < bounds[-1] - bounds[0] <= _LONGEST_RUN:
            run = self._fetch(range(bounds[0], bounds[-1]))
            for row in missing:
                start, stop = bounds[row - missing[0] : row - missing[0] + 2]
                self._recent.put(self.number, row, run[start - bounds[0] : stop - bounds[0]])

    def confirm(self) -> None:
        """Each request has already named the version that it wanted."""
