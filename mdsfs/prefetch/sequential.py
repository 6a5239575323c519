"""Prefetches for readers that go through a dataset in its own order."""

from bisect import bisect_right
from functools import cached_property

import numpy as np

from mdsfs.formats.model import Ints
from mdsfs.prefetch.cache import ShardCache
from mdsfs.prefetch.readers import LATE_SECONDS, Reader

_ROWS_TO_START = 3
"""A prefetch starts after this many rows in order, so that random reads cause none."""
_WORKERS = 8
"""A data loader's workers are taken to be up to this many files apart."""


class SequentialPrefetcher:
    """A shard's place is its number among the shards that have rows."""

    def __init__(self, cache: ShardCache, firsts: Ints, depth: int) -> None:
        """`firsts` bounds each shard's rows, and `depth` is how many shards to fetch ahead."""
        self._cache = cache
        self._firsts = firsts
        self._depth = depth
        self._rows, self._files = object(), object()
        self._lagging: dict[Reader, dict[int, float]] = {}
        """For each reader, the shards that it has passed but a worker still reads, and when."""

    def reading(self, rows: range) -> None:
        if not rows:
            return
        readers, firsts = self._cache.readers, self._firsts.data
        reader = readers.follow(self._rows, rows, proof=_ROWS_TO_START, trust_first=False)
        if reader is None or rows[-1] in reader.quiet:
            return
        shard = bisect_right(firsts, rows[-1]) - 1
        place = bisect_right(self._with_rows, shard) - 1
        behind, ahead = self._fetch_after(reader, place)
        reach = _WORKERS * len(rows)
        start = min(firsts[behind], rows.start - reach)
        near = range(start, max(firsts[ahead + 1], rows.stop + reach))
        readers.move(reader, near, quiet=range(start, firsts[shard + 1]))

    def abandoned(self, row: int) -> None:
        self._cache.readers.abandon(self._rows, row)

    def at_shard(self, shard: int) -> None:
        """Records a read in a view that has a file for each shard."""
        cache, place = self._cache, bisect_right(self._with_rows, shard - 1)
        span, is_start = range(place, place + 1), place == 0
        reader = cache.readers.follow(self._files, span, proof=1 - is_start, trust_first=False)
        if reader is None or place == len(self._with_rows):
            return
        if place not in reader.quiet:
            self._fetch_after(reader, place)
            start = place - _WORKERS
            cache.readers.move(reader, range(start, place + 2), quiet=range(start, place + 1))
        elif place < reader.quiet[-1]:
            if shard not in self._lagging[reader]:
                cache.claim(reader, [*cache.claims.of(reader), shard])
            self._lagging[reader][shard] = reader.read_at

    @cached_property
    def _with_rows(self) -> "memoryview[int]":
        return np.flatnonzero(np.diff(self._firsts)).data

    def _fetch_after(self, reader: Reader, place: int) -> tuple[int, int]:
        """Claims the shard here and as many around it as fit. Returns its two neighbours."""
        cache, shards = self._cache, self._with_rows
        reader.on_forget = self._forget
        lagging = self._lagging[reader] = {
            shard: read_at
            for shard, read_at in self._lagging.get(reader, {}).items()
            if reader.read_at - read_at < LATE_SECONDS
        }
        needed, behind = [shards[place], *lagging], shards[max(place - 1, 0)]
        ahead = list(shards[place + 1 :][: self._depth])
        # Slower workers need the previous shard, so only the very next one comes before it.
        spare = [*ahead[:1], behind, *ahead[1:]]
        cache.make_way(reader, needed + spare)
        claimed = cache.claims.fitting(reader, needed, spare, cache.budget)
        cache.claim(reader, claimed)
        cache.prefetch([shard for shard in ahead if shard in claimed])
        return behind, shards[min(place + 1, len(shards) - 1)]

    def _forget(self, reader: Reader) -> None:
        del self._lagging[reader]
        self._cache.claim(reader, ())
