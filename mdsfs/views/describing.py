"""Finds how many of a reader's next rows can be described without fetching a shard."""

import trio

from mdsfs.formats.model import ShardTable
from mdsfs.views.dataset_view import DatasetView, RowsByShard
from mdsfs.views.order import Order
from mdsfs.views.reader import PieceReader

_MAX_SHARDS = 128
_FIRST_LOOK = 64


async def cached_rows(
    reader: PieceReader, view: DatasetView, order: Order, positions: range, multiple: int = 1
) -> tuple[RowsByShard, dict[int, ShardTable]] | None:
    """Returns the rows at these positions, up to the first with no cached shard, and the tables.

    If it has to leave rows out, it keeps a multiple of `multiple`. It returns None for no rows.
    """

    def locate(wanted: range) -> RowsByShard:
        return RowsByShard(view, order.samples(wanted))

    # In a cold window the first rows already lack a shard, so the others need not be worked out.
    for wanted in positions[:_FIRST_LOOK], positions:
        located = await trio.to_thread.run_sync(locate, wanted)
        first_uses = sorted((int(places[0]), shard) for shard, places in located.places.items())
        tables = await reader.cached_tables([shard for _, shard in first_uses[:_MAX_SHARDS]])
        for place, shard in first_uses:
            if shard not in tables:
                kept = positions[: place - place % multiple]
                return (await trio.to_thread.run_sync(locate, kept), tables) if kept else None
    return located, tables
