"""Prefetches for readers that go through a dataset in its own order."""

from bisect import bisect_right
from collections import deque
from functools import cached_property

import numpy as np

from mdsfs.formats.model import Ints
from mdsfs.prefetch.cache import ShardCache

_STEPS_TO_START = 3
"""A prefetch starts after this many reads in order, so that random reads cause none."""


class SequentialPrefetcher:
    def __init__(self, cache: ShardCache, firsts: Ints, depth: int) -> None:
        """`firsts` bounds each shard's rows, and `depth` is how many shards to fetch ahead."""
        self._cache = cache
        self._firsts = firsts
        self._depth = depth
        # A data loader's workers each follow the order, but their reads arrive mixed together.
        self._recent_rows: deque[int] = deque([-2], maxlen=16)
        self._recent_places: deque[int] = deque([-1], maxlen=8)
        self._stride = 0
        self._steps = 0
        self._fetched_after = -1
        self._last_shard = -1

    def reading(self, rows: range) -> None:
        if not rows or rows[-1] == self._recent_rows[-1]:
            return
        stride = rows[0] - self._recent_rows[-1]
        if rows[0] - 1 in self._recent_rows or 0 < stride == self._stride:
            self._steps = min(self._steps + len(rows), 4 * _STEPS_TO_START)
        else:
            self._steps //= 2
        self._stride = stride
        self._recent_rows.append(rows[-1])
        if self._steps >= _STEPS_TO_START:
            self._fetch_after(bisect_right(self._firsts.data, rows[-1]) - 1)

    def at_shard(self, shard: int) -> None:
        """Records a read in a view that has a file for each shard."""
        if shard == self._last_shard:
            return
        self._last_shard = shard
        place = int(self._with_rows.searchsorted(shard))
        if place == 0 or place - 1 in self._recent_places:
            self._fetch_after(shard)
        if place not in self._recent_places:
            self._recent_places.append(place)

    @cached_property
    def _with_rows(self) -> Ints:
        return np.flatnonzero(np.diff(self._firsts))

    def _fetch_after(self, shard: int) -> None:
        """Prefetches as many of the next shards as fit beside this one, and releases the last."""
        if shard == self._fetched_after:
            return
        self._fetched_after = shard
        cache, place = self._cache, int(self._with_rows.searchsorted(shard))
        for behind in self._with_rows[max(0, place - 2) : place].tolist():
            cache.release(behind)
        room, ahead = cache.budget - cache.room(shard), []
        for number in self._with_rows[place + 1 :][: self._depth].tolist():
            room -= cache.room(number)
            if room < 0:
                break
            ahead.append(number)
        # Leave room for the previous shard, which slower workers need, unless only two shards fit.
        if len(ahead) > 1 and room < cache.room(shard):
            ahead.pop()
        cache.prefetch(ahead)
