"""Which samples of each shard lie in a selection's `slice`. docs/orders.md specifies it."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from mdsfs.formats.model import Ints, bounds_of
from mdsfs.plans.hashing import (
    Hashes,
    derive_key,
    hash_texts,
    permute_with_one_key,
    seeded_order,
    splitmix,
    unpermute,
)
from mdsfs.plans.selection import WHOLE, Selection

Mask = NDArray[np.bool_]

_OFFSET_BITS = 32


@dataclass(frozen=True, slots=True)
class Slice:
    """Each shard's samples are ranked, and the ranks from `low` up to `high` are in the slice.

    The arrays have an element for each shard.
    """

    sizes: Ints
    low: Ints
    high: Ints
    keys: Hashes | None = None
    """The keys of the permutations from ranks to rows. None if a sample's rank is its row."""

    def contains(self, shards: Ints, rows: Ints) -> Mask:
        if self.keys is not None:
            rows = unpermute(self.keys[shards], self.sizes[shards], rows)
        return (self.low[shards] <= rows) & (rows < self.high[shards])

    def mask(self, shard: int) -> Mask:
        """Which of a shard's rows are in the slice."""
        size, low, high = self.sizes.item(shard), self.low.item(shard), self.high.item(shard)
        # Only the ranks inside the slice are permuted, or only those outside if they are fewer.
        mostly_in = 2 * (high - low) > size
        rows = np.delete(np.arange(size), slice(low, high)) if mostly_in else np.arange(low, high)
        if self.keys is not None and len(rows):
            rows = permute_with_one_key(self.keys[shard], size, rows)
        mask = np.full(size, mostly_in)
        mask[rows] = not mostly_in
        return mask


def entry_keys(entries: Iterable[tuple[int, int, int, str]]) -> Hashes:
    """A hash of each shard's place in its own index, samples, raw size and file name.

    None of these changes when shards are appended, sources are added or the dataset moves.
    """
    return hash_texts(f"{place},{count},{size},{name}" for place, count, size, name in entries)


def needs_entry_keys(selection: Selection) -> bool:
    return selection.by == "sample" and selection.slice != WHOLE


def is_numbered(names: Sequence[str]) -> bool:
    """Whether the names differ only in a number that counts up from 0.

    If that is so both before and after files come or go, every other file has kept its place.
    """
    return len(names) < 2 or any(
        all(
            name == f"{names[0][: zeros.start()]}{n:0{len(zeros[0])}}{names[0][zeros.end() :]}"
            for n, name in enumerate(names)
        )
        for zeros in re.finditer("0+", names[0])
    )


def files_in_slice(selection: Selection, paths: Hashes) -> Ints:
    """The numbers of the samples that a slice takes under --files, from the hashes of their paths.

    One new file changes every shard, so only its own path may decide where a file belongs.
    """
    places = splitmix(derive_key("path", selection.seed), paths.view(np.int64)) >> np.uint64(32)
    low, high = (math.ceil(fraction * 2**32) for fraction in selection.slice)
    return np.flatnonzero((low <= places) & (places < high))


def make_slice(
    selection: Selection, sizes: Ints, groups: Sequence[range], entries: Hashes | None
) -> Slice:
    """`groups` has the shards of each selected source. No other shard has a rank in the slice."""
    low, high, keys = np.zeros_like(sizes), np.zeros_like(sizes), None
    if needs_entry_keys(selection):
        assert entries is not None
        keys = splitmix(derive_key("rank", selection.seed), entries.view(np.int64))
        offsets = splitmix(derive_key("offset", selection.seed), entries.view(np.int64))
        offsets >>= np.uint64(64 - _OFFSET_BITS)
    for group in groups:
        shards = slice(group.start, group.stop)
        for bound, fraction in zip((low, high), selection.slice, strict=True):
            if keys is None:
                bound[shards] = _cut_source(fraction, sizes[shards], selection.seed)
            else:
                bound[shards] = _cut_shards(fraction, sizes[shards], offsets[shards])
    return Slice(sizes, low, high, keys)


def _cut_shards(fraction: Fraction, sizes: Ints, offsets: Hashes) -> Ints:
    """For each shard, how many of its ranks r have (r + offset / 2**32) / size < fraction."""
    distinct, which = np.unique(sizes, return_inverse=True)
    # Python's integers keep this exact, however many digits the fraction has.
    scaled = fraction.numerator << _OFFSET_BITS
    limits = np.array([-(-scaled * n // fraction.denominator) for n in distinct.tolist()], np.int64)
    cuts: Ints = -((offsets.view(np.int64) - limits[which]) >> _OFFSET_BITS)
    return cuts


def _cut_source(fraction: Fraction, sizes: Ints, seed: int) -> Ints:
    """For each shard of one source, how many of its rows come before the cut."""
    order = seeded_order(derive_key("slice", seed), np.arange(len(sizes)))
    bounds, cuts = bounds_of(sizes[order]), np.empty_like(sizes)
    cuts[order] = (int(fraction * int(bounds[-1])) - bounds[:-1]).clip(0, sizes[order])
    return cuts
