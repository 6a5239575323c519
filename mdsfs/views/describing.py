"""Finds how many of a reader's next rows can be described without fetching a shard."""

from bisect import bisect_right
from collections.abc import Callable, Sequence

import trio

from mdsfs.formats.model import Ints, ShardTable
from mdsfs.views.dataset_view import DatasetView, RowsByShard
from mdsfs.views.order import Order
from mdsfs.views.reader import PieceReader

_MAX_SHARDS = 128
_FIRST_LOOK = 64

Cached = tuple[RowsByShard, dict[int, ShardTable]]


async def cached_rows(
    reader: PieceReader, view: DatasetView, order: Order, positions: range, multiple: int = 1
) -> Cached | None:
    """Returns the rows at these positions, up to the first with no cached shard, and the tables.

    If it has to leave rows out, it keeps a multiple of `multiple`. It returns None for no rows.
    """
    stops = [*range(multiple, len(positions), multiple), len(positions)]
    return await cached_prefix(reader, view, lambda count: order.samples(positions[:count]), stops)


async def cached_prefix(
    reader: PieceReader, view: DatasetView, first: Callable[[int], Ints], stops: Sequence[int]
) -> Cached | None:
    """Like `cached_rows`. `first(n)` gives the first n rows. The result ends at a stop."""

    def locate(count: int) -> RowsByShard:
        return RowsByShard(view, first(count))

    # In a cold window the first rows already lack a shard, so the others need not be worked out.
    for count in min(_FIRST_LOOK, stops[-1]), stops[-1]:
        located = await trio.to_thread.run_sync(locate, count)
        first_uses = sorted((int(places[0]), shard) for shard, places in located.places.items())
        tables = await reader.cached_tables([shard for _, shard in first_uses[:_MAX_SHARDS]])
        for place, shard in first_uses:
            if shard not in tables:
                if not (whole := bisect_right(stops, place)):
                    return None
                return await trio.to_thread.run_sync(locate, stops[whole - 1]), tables
    return located, tables
