"""Finds the shard and the row at each step of a direct reader's next batches."""

import numpy as np

from mdsfs.direct.protocol import COUNT, ENDS, LANE, STEP, batch_stops, positions_of, spans_in
from mdsfs.formats.model import Ints, bounds_of
from mdsfs.views.batches.access import BatchSource
from mdsfs.views.order import Order

_MAX_VALUES = 1 << 18
_MAX_MEAN_BYTES = 512 << 20
_MAX_RUNS = 256
"""These bound the work of one request, though its first batch may have more values or bytes."""
_MAX_STRIDE = 64
"""Each of a loader's workers asks for every few batches of a lane. Up to this many, it is quicker
to work out the order for the batches between them too."""


class Located:
    """The rows of as many of the batches as one request may have. That can be none."""

    def __init__(self, source: BatchSource, spans: Ints) -> None:
        view, stops = source.view, batch_stops(spans)
        self.row_bytes = view.stored_bytes() // view.count
        limit = min(_MAX_VALUES // view.values_in(1), _MAX_MEAN_BYTES // max(self.row_bytes, 1))
        batches = max(int(stops.searchsorted(limit, "right")), 1)
        while (numbers := _samples(source.order, spans[: spans_in(spans, batches)])) is None:
            batches //= 2
        self.stops = stops[:batches]
        """The row at which each batch ends."""
        shards = view.firsts.searchsorted(numbers, "right") - 1
        self.rows = numbers - view.firsts.take(shards)
        """Each row's place among its shard's."""

        # An array over the range of shard numbers is much quicker than sorting the rows.
        lowest = shards.min(initial=len(view.firsts))
        shards -= lowest
        first_rows = np.full(shards.max(initial=0) + 1, len(shards))
        np.minimum.at(first_rows, shards, np.arange(len(shards)))
        used = np.flatnonzero(first_rows < len(shards))
        used = used[first_rows[used].argsort()]
        places = np.empty_like(first_rows)
        places[used] = np.arange(len(used))
        self.shards: list[int] = (used + lowest).tolist()
        """In the order of first need."""
        self.first_rows: list[int] = first_rows[used].tolist()
        self.places = places.take(shards)
        """The place in `shards` of each row's shard."""

    def shards_for(self, batches: int) -> list[int]:
        """Returns the shards that the first so many batches need."""
        rows = self.stops[batches - 1] if len(self.stops[:batches]) else 0
        return self.shards[: np.searchsorted(self.first_rows, rows)]


def _samples(order: Order, spans: Ints) -> Ints | None:
    """Returns the view's number for each row, or None if the spans are too scattered."""
    if not len(spans):
        return np.arange(0)
    by_lane = spans[:, LANE].argsort(kind="stable")
    lanes, steps, counts, _ = spans[by_lane].T
    gaps = steps[1:] - (steps + counts)[:-1]
    is_near = (lanes[1:] == lanes[:-1]) & (gaps >= 0) & (gaps < _MAX_STRIDE * counts[1:])
    is_head = np.append(True, ~is_near)
    heads, tails = np.flatnonzero(is_head), np.flatnonzero(np.append(~is_near, True))
    if len(heads) > _MAX_RUNS:
        return None
    lengths = (steps + counts)[tails] - steps[heads]
    runs = zip(lanes[heads].tolist(), steps[heads].tolist(), lengths.tolist(), strict=True)
    samples = np.concatenate([order.samples(positions_of(*run, order.lanes)) for run in runs])

    starts = np.empty(len(spans), np.int64)
    starts[by_lane] = (bounds_of(lengths)[:-1] - steps[heads])[is_head.cumsum() - 1]
    bounds = bounds_of(spans[:, COUNT])
    shifts = (starts + spans[:, STEP] - bounds[:-1]).repeat(spans[:, COUNT])
    numbers: Ints = samples.take(shifts + np.arange(bounds[-1]))
    return numbers


def joined_spans(spans: Ints, longest: int) -> list[list[int]]:
    """Joins each lane's consecutive spans, up to about `longest` steps, and keeps their order."""
    if len(spans) == 1:  # A loop that trains reports each batch alone.
        return [spans[0, :ENDS].tolist()]
    by_lane = spans[:, LANE].argsort(kind="stable")
    lanes, steps, counts, _ = spans[by_lane].T
    follows = (lanes[1:] == lanes[:-1]) & (steps[1:] == (steps + counts)[:-1])
    heads = np.flatnonzero(np.append(True, ~follows | (np.diff(steps // longest) != 0)))
    joined = np.stack([lanes[heads], steps[heads], np.add.reduceat(counts, heads)], axis=1)
    in_order: list[list[int]] = joined[by_lane[heads].argsort()].tolist()
    return in_order
