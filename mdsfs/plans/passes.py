"""One pass over some samples: deals their shards to the lanes, and groups them into windows.

A segment is a run of consecutive samples within one shard and one lane.

    shards, in dealt order   | 5      | 0    | 3        | 1   | 4       | 2    |
    cut into lanes           | lane 0              | lane 1                    |
    segments, in epoch order | 0    | 3   | 5      | 4       | 3  | 2    | 1   |
    windows of two           |            |        |              |            |
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mdsfs.formats.model import Ints, bounds_of
from mdsfs.plans.hashing import Hashes, argsort, permute, seeded_order, splitmix

_TIME_BITS = 24

_Compact = NDArray[np.uint32] | Ints


class Segments(NamedTuple):
    shards: Ints
    starts: Ints
    """The number of each one's first sample."""
    sizes: Ints

    def take(self, indexes: Ints) -> "Segments":
        return Segments(self.shards[indexes], self.starts[indexes], self.sizes[indexes])


@dataclass(frozen=True, slots=True)
class Pass:
    """The lanes are laid end to end, and a place is a sample's offset in that line.

    The arrays have 32 bits where that is enough, so that the passes of many plans fit in memory.
    """

    starts: _Compact
    """The number of each segment's first sample."""
    places: _Compact
    """Where each segment begins, and the last one ends."""
    windows: _Compact
    """Where each window begins, and the last one ends."""
    keys: Hashes
    """The key with which each window is mixed."""

    @classmethod
    def of(cls, segments: Segments, heads: Ints, keys: Hashes) -> "Pass":
        """`heads` has the index of each window's first segment."""
        places = _compact(bounds_of(segments.sizes))
        return cls(_compact(segments.starts), places, places[np.append(heads, -1)], keys)

    @property
    def nbytes(self) -> int:
        return self.starts.nbytes + self.places.nbytes + self.windows.nbytes + self.keys.nbytes

    def samples(self, places: Ints) -> Ints:
        windows = _containing(self.windows, places)
        starts = self.windows[windows].astype(np.int64)
        sizes = self.windows[windows + 1] - starts
        mixed = starts + permute(self.keys[windows], sizes, places - starts)
        segments = _containing(self.places, mixed)
        mixed += self.starts[segments]
        mixed -= self.places[segments]
        return mixed

    def windows_at(self, places: Ints) -> list[tuple[range, Ints]]:
        """For each place, the places of its window, and that window's segments' first samples."""
        windows = _containing(self.windows, places)
        bounds = self.windows[np.stack([windows, windows + 1], axis=1)]
        segments = self.places.searchsorted(bounds).tolist()
        return [
            (range(*span), self.starts[first:last].astype(np.int64))
            for span, (first, last) in zip(bounds.tolist(), segments, strict=True)
        ]


def _containing(bounds: _Compact, places: Ints) -> Ints:
    # With another dtype, numpy would convert all the bounds for each search.
    found: Ints = np.searchsorted(bounds, places.astype(bounds.dtype), "right")
    return found - 1


def _compact(numbers: Ints) -> _Compact:
    return numbers.astype(np.uint32) if numbers.max() < 1 << 32 else numbers


@dataclass(frozen=True, slots=True)
class PassKeys:
    deal: np.uint64
    """Decides each shard's lane, so it must not depend on the epoch."""
    order: np.uint64
    mix: np.uint64


def make_pass(segments: Segments, cuts: Ints, window: int, keys: PassKeys) -> Pass:
    """Deal the segments, so that lane l has the places from `cuts[l]` to `cuts[l + 1]`."""
    shards, starts, sizes = segments.take(seeded_order(keys.deal, segments.shards))
    bounds = bounds_of(sizes)

    edges = np.sort(np.concatenate((bounds, cuts)))
    edges = edges[np.diff(edges, prepend=-1) > 0]
    owners = bounds.searchsorted(edges[:-1], "right") - 1
    shards, starts, sizes = (
        shards[owners],
        (starts - bounds[:-1])[owners] + edges[:-1],
        np.diff(edges),
    )
    lanes = cuts.searchsorted(edges[:-1], "right") - 1

    is_whole, hashes = np.bincount(shards)[shards] == 1, splitmix(keys.order, shards)
    segments, heads = into_windows(Segments(shards, starts, sizes), lanes, is_whole, hashes, window)
    return Pass.of(segments, heads, splitmix(keys.mix, np.arange(len(heads))))


def segments_of(firsts: Ints, runs: Sequence[range]) -> Segments:
    """Cut runs of samples at the bounds of the shards."""
    parts = []
    for run in filter(None, runs):
        first = int(firsts.searchsorted(run.start, "right")) - 1
        bounds = firsts[first : firsts.searchsorted(run.stop) + 1].clip(run.start, run.stop)
        sizes = np.diff(bounds)
        filled = np.flatnonzero(sizes)
        parts.append((first + filled, bounds[filled], sizes[filled]))
    return Segments(*map(np.concatenate, zip(*parts, strict=True)))


def dealt_before(bins: Ints, num_bins: int, first: int | Ints, items: int | Ints) -> Ints:
    """Deal items round-robin, starting at bin `first`. Count those in the bins below `bins`."""
    first, rounds, rest = first % num_bins, items // num_bins, items % num_bins
    wrapped = np.minimum(bins, np.maximum(first + rest - num_bins, 0))
    total: Ints = bins * rounds + np.minimum(np.maximum(bins - first, 0), rest) + wrapped
    return total


def into_windows(
    segments: Segments, lanes: Ints, is_whole: NDArray[np.bool_], hashes: Hashes, window: int
) -> tuple[Segments, Ints]:
    """Shuffle each lane's segments by their shards' hashes, and find the first of each window.

    All segments of one shard get the same time, and uncut shards are spaced evenly in time. So
    neighbouring lanes reach a shared shard together, and a small cache fetches it only once.
    """
    times = (hashes >> np.uint64(64 - _TIME_BITS)).view(np.int64)
    whole = np.flatnonzero(is_whole)
    whole = whole[argsort(lanes[whole] << _TIME_BITS | times[whole])]
    ranks, counts = _ranks(lanes[whole])
    times[whole] = ((2 * ranks + 1) << (_TIME_BITS - 1)) // counts
    order = argsort(lanes << _TIME_BITS | times)
    return segments.take(order), np.flatnonzero(_starts_window(lanes, window))


def _starts_window(lanes: Ints, window: int) -> np.typing.NDArray[np.bool_]:
    """Split each lane's segments evenly: a last window of one shard would hardly be shuffled."""
    ranks, counts = _ranks(lanes)
    windows = (counts + window - 1) // window
    return ranks * windows % counts < windows


def _ranks(lanes: Ints) -> tuple[Ints, Ints]:
    """For sorted lanes: how many equal ones precede each, and how many there are in all."""
    counts = np.bincount(lanes)
    return np.arange(len(lanes)) - bounds_of(counts)[lanes], counts[lanes]
