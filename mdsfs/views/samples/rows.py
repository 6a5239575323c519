"""`rows/`, which has each sample as one JSON object."""

import json
from collections.abc import Sequence
from functools import partial

from mdsfs.errors import MalformedError
from mdsfs.formats.encodings.json_parts import JsonPart, json_parts
from mdsfs.shards.shard import OpenShard
from mdsfs.views.context import Context
from mdsfs.views.dataset_view import DatasetView
from mdsfs.views.nodes import File, Folder
from mdsfs.views.order import Order
from mdsfs.views.pieces import Pieces
from mdsfs.views.reader import read_pieces
from mdsfs.views.samples.files import LIGHT_TO_CONVERT, SampleFile, SampleSeries
from mdsfs.views.samples.large_rows import LargeRow, measure_row

MAX_ROW_BYTES = 256 << 20


def rows_folder(context: Context, view: DatasetView, order: Order) -> Folder:
    return Folder(series=_Rows(context, view, order, "json"))


class _Rows(SampleSeries):
    def file(self, number: int) -> File:
        return SampleFile(self, number, *self.view.locate(self.order.sample(number)))

    def listing_now(self, start: int, stop: int) -> Sequence[tuple[int, int | None]]:
        """A row's size is known only once it is made, which is too much work for a listing."""
        return [(number, None) for number in range(start, stop)]

    def pieces(self, row: int, limit: float, shard: OpenShard) -> Pieces | None:
        values = self.view.stored_values(shard, row)
        stored = sum(pieces.size for _, pieces in values)
        if stored > MAX_ROW_BYTES:
            raise MalformedError(
                f"it has {stored:,} bytes, and rows/ shows samples of up to {MAX_ROW_BYTES:,}. "
                "Read it from samples/."
            )
        if stored > limit:
            return None
        members = (
            (json.dumps(column.name).encode(), column.encoding.to_json(read_pieces(pieces, shard)))
            for column, pieces in values
        )
        return Pieces.of_bytes(b"{%b}\n" % b",".join(map(b":".join, members)))

    async def lay_out(self, shard: int, row: int) -> Pieces | LargeRow:
        found = await self.context.shards.use(shard, partial(self._cut_up, row))
        if isinstance(found, Pieces):
            return found
        return await measure_row(self.context.converter, shard, *found)

    def _cut_up(self, row: int, shard: OpenShard) -> Pieces | tuple[Pieces, list[JsonPart | bytes]]:
        """Returns a small row's file, or a large row's stored values and the parts of its JSON."""
        if (small := self.pieces(row, LIGHT_TO_CONVERT, shard)) is not None:
            return small
        values = self.view.stored_values(shard, row)
        stored, start = Pieces.concatenate([pieces for _, pieces in values]), 0

        def read(offset: int, size: int) -> bytes:
            return read_pieces(stored.cut(offset, offset + size), shard)

        parts: list[JsonPart | bytes] = []
        for column, pieces in values:
            parts.append(b"%b%b:" % (b"," if parts else b"{", json.dumps(column.name).encode()))
            parts += json_parts(column.encoding, read, start, pieces.size)
            start += pieces.size
        return stored, [*parts, b"}\n"]
