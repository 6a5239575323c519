"""Finds how many of a reader's next rows can be described without fetching a shard."""

import numpy as np
import trio

from mdsfs.formats.model import Ints, ShardTable
from mdsfs.views.dataset_view import DatasetView
from mdsfs.views.order import Order
from mdsfs.views.reader import PieceReader

_MAX_SHARDS = 128
_FIRST_LOOK = 64
"""In a cold window the first rows already lack a shard, so the others need not be worked out."""


async def cached_rows(
    reader: PieceReader, view: DatasetView, order: Order, positions: range
) -> tuple[Ints, dict[int, ShardTable]]:
    """Returns the rows at these positions, up to the first with no cached shard, and the tables."""
    for wanted in positions[:_FIRST_LOOK], positions:
        numbers, first_uses = await trio.to_thread.run_sync(_first_uses, view, order, wanted)
        tables = await reader.cached_tables(list(first_uses)[:_MAX_SHARDS])
        for shard, place in first_uses.items():
            if shard not in tables:
                return numbers[:place], tables
    return numbers, tables


def _first_uses(view: DatasetView, order: Order, positions: range) -> tuple[Ints, dict[int, int]]:
    """Returns the rows, and where among them each shard is first needed, the earliest first."""
    numbers = order.samples(positions)
    shards, places = np.unique(view.firsts.searchsorted(numbers, "right") - 1, return_index=True)
    by_place = places.argsort()
    return numbers, dict(zip(shards[by_place].tolist(), places[by_place].tolist(), strict=True))
