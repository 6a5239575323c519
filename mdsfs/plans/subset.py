"""Applies a selection to a dataset, to find the samples that it keeps."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mdsfs.formats.model import Ints, bounds_of
from mdsfs.plans.caches import GrowingCache
from mdsfs.plans.slices import Mask, Slice

_STEP = 1 << 16
"""So many numbers of a list are handled at a time, which bounds the memory that is needed."""


@dataclass(frozen=True, slots=True)
class KeptRows:
    """The rows that one shard keeps, stored as themselves or as the gaps, whichever are fewer."""

    numbers: NDArray[np.uint32]
    gaps: bool
    """If true, `numbers` says for each dropped row how many kept rows come before it."""

    @classmethod
    def of(cls, mask: Mask) -> "KeptRows":
        if 2 * np.count_nonzero(mask) <= len(mask):
            return cls(np.flatnonzero(mask).astype(np.uint32), gaps=False)
        dropped = np.flatnonzero(~mask)
        return cls((dropped - np.arange(len(dropped))).astype(np.uint32), gaps=True)

    @property
    def nbytes(self) -> int:
        return self.numbers.nbytes

    def take(self, indexes: Ints) -> Ints:
        if self.gaps:
            return indexes + self.numbers.searchsorted(indexes.astype(np.uint32), "right")
        return self.numbers[indexes].astype(np.int64)


class Subset:
    """Keeps a few numbers for each shard, and finds a shard's rows when they are asked for.

    Its methods may be called from any thread.
    """

    def __init__(
        self,
        sliced: Slice,
        firsts: Ints,
        listed: Ints | None,
        excepted: Ints | None,
        identity: str,
        cache: GrowingCache[KeptRows],
    ) -> None:
        """`firsts` bounds the samples of the dataset's shards. The lists are sorted sets."""
        self._slice = sliced
        self._dataset_firsts = firsts
        self._listed = listed
        self._excepted = excepted
        self.identity = identity
        """The same for any selection of the same samples by the same keys."""
        self._cache = cache
        if listed is not None:
            counts = self._count(listed, excepted)
        else:
            counts = sliced.high - sliced.low
            if excepted is not None:
                counts -= self._count(excepted, None)
        self.firsts = bounds_of(counts)
        """Bounds each shard's positions."""
        self.whole: Mask = counts == sliced.sizes
        """Which shards keep all their samples."""

    def rows(self, shard: int, indexes: Ints) -> Ints:
        """The rows of a shard's kept samples with these indexes."""
        if self.whole[shard]:
            return indexes
        if (kept := self._cache.get((self.identity, shard))) is None:
            kept = KeptRows.of(self.mask(shard))
            self._cache.put((self.identity, shard), kept)
        return kept.take(indexes)

    def mask(self, shard: int) -> Mask:
        """Which of a shard's rows are kept."""
        mask = self._slice.mask(shard)
        if self._listed is not None:
            in_list = np.zeros_like(mask)
            in_list[self._rows_in(self._listed, shard)] = True
            mask &= in_list
        if self._excepted is not None:
            mask[self._rows_in(self._excepted, shard)] = False
        return mask

    def _rows_in(self, samples: Ints, shard: int) -> Ints:
        bounds = self._dataset_firsts[shard : shard + 2]
        start, stop = samples.searchsorted(bounds)
        rows: Ints = samples[start:stop] - bounds[0]
        return rows

    def _count(self, samples: Ints, without: Ints | None) -> Ints:
        """For each shard, how many of the samples are in the slice, and not in `without`."""
        counts = np.zeros_like(self._slice.sizes)
        for start in range(0, len(samples), _STEP):
            some = samples[start : start + _STEP]
            if without is not None and len(without):
                some = some[without.take(without.searchsorted(some), mode="clip") != some]
            shards = self._dataset_firsts.searchsorted(some, "right") - 1
            inside = self._slice.contains(shards, some - self._dataset_firsts[shards])
            np.add.at(counts, shards[inside], 1)
        return counts
