"""`rows/`, which has each sample as one JSON object."""

import json
from collections.abc import Sequence

from mdsfs.errors import MalformedError
from mdsfs.shards.shard import OpenShard
from mdsfs.views.context import Context
from mdsfs.views.dataset_view import DatasetView
from mdsfs.views.nodes import File, Folder
from mdsfs.views.order import Order
from mdsfs.views.pieces import Pieces
from mdsfs.views.reader import read_pieces
from mdsfs.views.samples.files import SampleFile, SampleSeries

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
