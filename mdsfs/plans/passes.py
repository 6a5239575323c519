"""One pass over some samples: deals their shards to the lanes, and groups them into windows.

A segment is a run of consecutive samples within one shard and one lane.

    shards, in dealt order   | 5      | 0    | 3        | 1   | 4       | 2    |
    cut into lanes           | lane 0              | lane 1                    |
    segments, in epoch order | 0    | 3   | 5      | 4       | 3  | 2    | 1   |
    windows of two           |            |        |              |            |
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mdsfs.formats.model import Ints, bounds_of
from mdsfs.plans.hashing import Hashes, permute, splitmix

_INDEX_BITS = 24
_TIME_BITS = 24


@dataclass(frozen=True, slots=True)
class Pass:
    """The lanes are laid end to end, and a place is a sample's offset in that line."""

    shards: Ints
    shifts: Ints
    """For each segment, its first sample's number minus its first place."""
    places: Ints
    """Where each segment begins, and the last one ends."""
    windows: Ints
    """The place at which each window begins, and the last one ends."""
    key: np.uint64

    @property
    def nbytes(self) -> int:
        return 3 * self.places.nbytes + self.windows.nbytes

    def samples(self, places: Ints) -> Ints:
        windows = self.windows.searchsorted(places, "right") - 1
        starts = self.windows[windows]
        sizes = self.windows[windows + 1] - starts
        mixed = starts + permute(splitmix(self.key, windows), sizes, places - starts)
        return mixed + self.shifts[self.places.searchsorted(mixed, "right") - 1]

    def window_at(self, place: int) -> tuple[range, list[int]]:
        """The places and the shards of the window that holds this place."""
        window = self.windows.searchsorted(place, "right")
        bounds = self.windows[window - 1 : window + 1]
        first, last = self.places.searchsorted(bounds)
        return range(*bounds.tolist()), self.shards[first:last].tolist()


@dataclass(frozen=True, slots=True)
class PassKeys:
    deal: np.uint64
    """Decides each shard's lane, so it must not depend on the epoch."""
    order: np.uint64
    mix: np.uint64


def make_pass(firsts: Ints, runs: Sequence[range], cuts: Ints, window: int, keys: PassKeys) -> Pass:
    """Deal the samples in `runs`, so that lane l has the places from `cuts[l]` to `cuts[l + 1]`."""
    shards, starts, sizes = (
        np.concatenate(part) for part in zip(*(_clip(firsts, run) for run in runs), strict=True)
    )
    dealt = _argsort(splitmix(keys.deal, shards) >> np.uint64(_INDEX_BITS))
    shards, starts, bounds = shards[dealt], starts[dealt], bounds_of(sizes[dealt])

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
    places = bounds_of(sizes[order])
    return Pass(
        shards=shards[order],
        shifts=starts[order] - places[:-1],
        places=places,
        windows=places[np.append(_starts_window(lanes, window), True)],
        key=keys.mix,
    )


def _clip(firsts: Ints, run: range) -> tuple[Ints, Ints, Ints]:
    """The shards that have samples in the run, and each one's first such sample and count."""
    first = int(firsts.searchsorted(run.start, "right")) - 1
    bounds = firsts[first : firsts.searchsorted(run.stop) + 1].clip(run.start, run.stop)
    sizes = np.diff(bounds)
    filled = np.flatnonzero(sizes)
    return first + filled, bounds[filled], sizes[filled]


def _epoch_order(shards: Ints, lanes: Ints, key: np.uint64) -> Ints:
    """Shuffle each lane's segments, keeping the lanes in order.

    All segments of one shard get the same time, and uncut shards are spaced evenly in time. So
    neighbouring lanes reach a shared shard together, and a small cache fetches it only once.
    """
    times = (splitmix(key, shards) >> np.uint64(64 - _TIME_BITS)).view(np.int64)
    whole = np.flatnonzero(np.bincount(shards)[shards] == 1)
    whole = whole[_argsort(lanes[whole] << _TIME_BITS | times[whole])]
    ranks, counts = _ranks(lanes[whole])
    times[whole] = ((2 * ranks + 1) << (_TIME_BITS - 1)) // counts
    return _argsort(lanes << _TIME_BITS | times)


def _starts_window(lanes: Ints, window: int) -> np.typing.NDArray[np.bool_]:
    """Split each lane's segments evenly: a last window of one shard would hardly be shuffled."""
    ranks, counts = _ranks(lanes)
    windows = (counts + window - 1) // window
    return ranks * windows % counts < windows


def _ranks(lanes: Ints) -> tuple[Ints, Ints]:
    """For sorted lanes: how many equal ones precede each, and how many there are in all."""
    counts = np.bincount(lanes)
    return np.arange(len(lanes)) - bounds_of(counts)[lanes], counts[lanes]


def _argsort(keys: Hashes | Ints) -> Ints:
    """A stable argsort of 40-bit keys. Sorting key and index as one number is much faster."""
    packed = keys.view(np.uint64) << np.uint64(_INDEX_BITS) | np.arange(len(keys), dtype=np.uint64)
    packed.sort()
    return packed.view(np.int64) & ((1 << _INDEX_BITS) - 1)
