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
from mdsfs.plans.hashing import argsort, permute, seeded_order, splitmix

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
    key: np.uint64

    @property
    def nbytes(self) -> int:
        return self.starts.nbytes + self.places.nbytes + self.windows.nbytes

    def samples(self, places: Ints) -> Ints:
        windows = _containing(self.windows, places)
        starts = self.windows[windows].astype(np.int64)
        sizes = self.windows[windows + 1] - starts
        mixed = starts + permute(splitmix(self.key, windows), sizes, places - starts)
        segments = _containing(self.places, mixed)
        mixed += self.starts[segments]
        mixed -= self.places[segments]
        return mixed

    def window_at(self, place: int) -> tuple[range, Ints]:
        """The places of the window that holds this place, and its segments' first samples."""
        window = _containing(self.windows, np.array([place])).item()
        bounds = self.windows[window : window + 2]
        first, last = self.places.searchsorted(bounds)
        return range(*bounds.tolist()), self.starts[first:last].astype(np.int64)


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

    order = _epoch_order(shards, lanes, keys.order)
    places = _compact(bounds_of(sizes[order]))
    windows = places[np.append(_starts_window(lanes, window), True)]
    return Pass(_compact(starts[order]), places, windows, keys.mix)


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


def _epoch_order(shards: Ints, lanes: Ints, key: np.uint64) -> Ints:
    """Shuffle each lane's segments, keeping the lanes in order.

    All segments of one shard get the same time, and uncut shards are spaced evenly in time. So
    neighbouring lanes reach a shared shard together, and a small cache fetches it only once.
    """
    times = (splitmix(key, shards) >> np.uint64(64 - _TIME_BITS)).view(np.int64)
    whole = np.flatnonzero(np.bincount(shards)[shards] == 1)
    whole = whole[argsort(lanes[whole] << _TIME_BITS | times[whole])]
    ranks, counts = _ranks(lanes[whole])
    times[whole] = ((2 * ranks + 1) << (_TIME_BITS - 1)) // counts
    return argsort(lanes << _TIME_BITS | times)


def _starts_window(lanes: Ints, window: int) -> np.typing.NDArray[np.bool_]:
    """Split each lane's segments evenly: a last window of one shard would hardly be shuffled."""
    ranks, counts = _ranks(lanes)
    windows = (counts + window - 1) // window
    return ranks * windows % counts < windows


def _ranks(lanes: Ints) -> tuple[Ints, Ints]:
    """For sorted lanes: how many equal ones precede each, and how many there are in all."""
    counts = np.bincount(lanes)
    return np.arange(len(lanes)) - bounds_of(counts)[lanes], counts[lanes]
