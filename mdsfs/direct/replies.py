"""Describes a direct reader's next batches, as far as their shards are cached."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
import trio

from mdsfs.direct.protocol import ENDS, Request, positions_of, spans_in
from mdsfs.direct.rows import Located
from mdsfs.direct.tables import make_table, whole_table
from mdsfs.formats.model import ShardTable
from mdsfs.views.batches.access import BatchSource
from mdsfs.views.context import Context
from mdsfs.views.order import waiting_at

_MAX_LENT = 128
_MAX_WHOLE_VALUES = 1 << 21
"""In the whole tables of one reply. Other tables have only the rows that were asked for."""
_BYTES_A_VALUE = 40
"""About what a table takes in the loader."""


@dataclass(frozen=True, slots=True)
class Reply:
    batches: int
    row_bytes: int
    """The mean size of a row."""
    shards: list[int]
    """Those that the described batches need."""
    wanted: list[int]
    rows: list[Any]
    lent: dict[int, tuple[bool, list[Any]]]


async def fetch_first_batch(context: Context, source: BatchSource, request: Request) -> None:
    """Waits for its shards, as opening its file would, unless they could not be lent together."""
    if context.options.range_reads:
        return
    spans = request.spans[: spans_in(request.spans, 1)]
    located = await trio.to_thread.run_sync(Located, source, spans)
    if sum(map(context.cache.room, located.shards)) > context.cache.budget:
        return

    async def fetch(shard: int) -> None:
        await context.shards.table(shard)
        if not context.shards.is_open(shard):  # A table can outlast its shard.
            await context.shards.use(shard, lambda _: None, whole=True)

    with ExitStack() as waiting:
        for lane, step, count in spans[:, :ENDS].tolist():
            positions = positions_of(lane, step, count, source.order.lanes)
            waiting.enter_context(waiting_at(source.order, positions))
        await context.reader.visit([n for n in located.shards if n not in request.held], fetch)


async def describe(
    context: Context, source: BatchSource, request: Request, file: BinaryIO
) -> Reply | None:
    """Writes the reply's arrays to the file. Returns None if it has nothing to give."""
    located = await trio.to_thread.run_sync(Located, source, request.spans)
    new = [shard for shard in located.shards if shard not in request.held]
    cached = await context.reader.cached_tables(new[:_MAX_LENT])
    tables = {shard: table for shard, table in cached.items() if context.shards.lend(shard)}
    needs = zip(located.shards, located.first_rows, strict=True)
    lacking = (row for shard, row in needs if shard not in request.held and shard not in tables)
    batches = int(located.stops.searchsorted(next(lacking, len(located.rows)), "right"))
    tables = {shard: tables[shard] for shard in located.shards_for(batches or 1) if shard in tables}
    whole = _whole_tables(source, request, list(tables))
    if not batches:
        if len(tables) < _MAX_LENT or not whole:
            return None
        tables = {shard: tables[shard] for shard in whole}
    return await trio.to_thread.run_sync(_write, file, source, located, batches, tables, whole)


def _whole_tables(source: BatchSource, request: Request, shards: list[int]) -> set[int]:
    view, whole = source.view, set[int]()
    room = min(request.spare_bytes // _BYTES_A_VALUE, _MAX_WHOLE_VALUES)
    for shard in shards:
        values = view.values_in(int(view.firsts[shard + 1] - view.firsts[shard]))
        if values <= room and len(whole) < request.spare_shards:
            whole.add(shard)
            room -= values
    return whole


def _write(
    file: BinaryIO,
    source: BatchSource,
    located: Located,
    batches: int,
    tables: Mapping[int, ShardTable],
    whole: set[int],
) -> Reply:
    def put(array: Any) -> list[Any]:
        offset = file.tell()
        file.writelines([array.reshape(-1).data, bytes(-array.nbytes % 8)])
        return [array.dtype.str, array.shape, offset]

    count = located.stops[batches - 1] if batches else 0
    places, rows, lent = located.places[:count], located.rows[:count], {}
    for shard, table in tables.items():
        if shard in whole:
            made = whole_table(source, shard, table)
        else:
            steps = np.flatnonzero(places == located.shards.index(shard))
            made = make_table(source, shard, table, rows[steps])
            rows[steps] = np.arange(len(steps))
        lent[shard] = shard in whole, list(map(put, made))
    arrays = [put(places.astype(np.uint16)), put(rows.astype(np.uint32))]
    file.flush()
    shards = located.shards_for(batches)
    return Reply(batches, located.row_bytes, shards, located.shards, arrays, lent)
