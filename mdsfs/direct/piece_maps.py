"""Lays out the next batches of a direct reader, as far as their shards are cached."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import trio

from mdsfs.direct.protocol import Span, positions_of
from mdsfs.formats.model import Ints, bounds_of
from mdsfs.views.batches.access import BatchSource
from mdsfs.views.batches.layout import lay_out
from mdsfs.views.describing import cached_prefix
from mdsfs.views.pieces import LENGTH, LITERAL, SOURCE, START, ZEROS, Pieces
from mdsfs.views.reader import PieceReader

_MAX_VALUES = 1 << 16
_MAX_MEAN_BYTES = 512 << 20
_MAX_RUNS = 256
"""These bound the work of one request, though its first batch may have more values or bytes."""
_MAX_STRIDE = 64
"""Each of a loader's workers asks for every few batches of a lane. Up to this many, it is quicker
to work out the order for the batches between them too."""


@dataclass(frozen=True, slots=True)
class PieceMap:
    batches: int
    shards: list[int]
    pieces: Pieces
    """Its sources are places in `shards`."""


async def describe(
    reader: PieceReader, source: BatchSource, batches: Sequence[Sequence[Span]]
) -> PieceMap | None:
    """Returns None if the first batch needs a download, or if one of them cannot be made."""
    rows = _Rows(source, batches)
    if not rows.stops:
        return None
    if (cached := await cached_prefix(reader, source.view, rows.first, rows.stops)) is None:
        return None
    count = len(cached[0].numbers)
    file = await trio.to_thread.run_sync(
        partial(lay_out, source.view, source.columns, *cached, count)
    )
    if file.sizes[0] < 0:
        return None
    shards = file.pieces.shards()
    return PieceMap(rows.stops.index(count) + 1, shards, _renumbered(file.pieces, shards))


class _Rows:
    """The rows of as many of the batches as one request may have."""

    def __init__(self, source: BatchSource, batches: Sequence[Sequence[Span]]) -> None:
        view, self._order = source.view, source.order
        fitting_bytes = _MAX_MEAN_BYTES * view.count // max(view.stored_bytes(), 1)
        limit = min(_MAX_VALUES // view.values_in(1), fitting_bytes)
        self.stops: list[int] = []
        """The row at which each batch ends."""
        self._runs: list[list[int]] = []
        """Ranges of steps that cover the spans, each as a lane, a first step and a stop."""
        self._spans: list[tuple[int, int, int]] = []
        """Each span as its run's number, its first step and its count."""
        runs, latest, rows = self._runs, dict[int, int](), 0
        for batch in batches:
            for lane, step, count in batch:
                run = latest.get(lane)
                if run is None or not 0 <= step - runs[run][2] < _MAX_STRIDE * count:
                    run = latest[lane] = len(runs)
                    runs.append([lane, step, step])
                runs[run][2] = step + count
                self._spans.append((run, step, count))
                rows += count
            if len(runs) > _MAX_RUNS or (self.stops and rows > limit):
                break
            self.stops.append(rows)

    def first(self, count: int) -> Ints:
        """Returns the view's numbers of so many of the rows."""
        numbers, steps, counts = np.array(self._spans).T
        used = slice(int(counts.cumsum().searchsorted(count)) + 1)
        numbers, steps, counts = numbers[used], steps[used], counts[used]
        stops = dict(zip(numbers.tolist(), (steps + counts).tolist(), strict=True))
        runs = [
            (lane, at, stops[n] - at) for n, (lane, at, _) in enumerate(self._runs[: len(stops)])
        ]
        samples = [self._order.samples(positions_of(run, self._order.lanes)) for run in runs]
        _, firsts, lengths = np.array(runs).T
        starts = (bounds_of(lengths)[:-1] - firsts).take(numbers) + steps
        bounds = bounds_of(counts)
        places = (starts - bounds[:-1]).repeat(counts) + np.arange(bounds[-1])
        rows: Ints = np.concatenate(samples).take(places[:count])
        return rows


def _renumbered(pieces: Pieces, shards: list[int]) -> Pieces:
    array, literal = pieces.array[pieces.array[:, LENGTH] > 0], pieces.literal
    sources = array[:, SOURCE]
    if (zeros := sources == ZEROS).any():
        array[zeros, START] = len(literal)
        literal += bytes(array[zeros, LENGTH].max())
    array[:, SOURCE] = np.where(sources < 0, LITERAL, np.searchsorted(shards, sources))
    return Pieces(array, literal, pieces.size)
