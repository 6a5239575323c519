"""The samples as the shards store them."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from mdsfs.formats.encodings.arrays import BareArray
from mdsfs.formats.encodings.optional import Optional
from mdsfs.formats.model import (
    MALFORMED,
    Column,
    ColumnTable,
    Ints,
    Schema,
    Shapes,
    ShardTable,
    is_absent,
)
from mdsfs.shards.shard import OpenShard
from mdsfs.views.context import Context
from mdsfs.views.dataset_view import NO_FILE, DatasetView, Rows, RowsByShard
from mdsfs.views.headers import npy_files
from mdsfs.views.pieces import LENGTH, MISSING, SOURCE, START, FilePieces, Pieces
from mdsfs.views.reader import read_pieces


class StoredView(DatasetView):
    """The mount's dataset. A subclass can show fewer columns, or override `stored_rows`."""

    def __init__(
        self, context: Context, columns: Mapping[str, Column], firsts: Ints, groups: Sequence[range]
    ) -> None:
        super().__init__(context.dataset, columns, firsts, groups)
        self._known_sizes = context.known_sizes
        self._places: dict[int, dict[str, int]] = {}

    def stored_rows(self, shard: int, rows: Rows) -> Rows:
        """Returns where in the shard these rows of the view are stored."""
        return rows

    def indexes(self, numbers: Ints) -> Ints:
        if self.count == self.dataset.num_samples or not len(numbers):
            return numbers
        indexes, located = np.empty_like(numbers), RowsByShard(self, numbers)
        for shard, rows in located.rows.items():
            first = self.dataset.firsts[shard]
            indexes[located.places[shard]] = first + self.stored_rows(shard, rows)
        return indexes

    def shards_with(self, column: str) -> NDArray[np.bool_] | None:
        has_column = self.dataset.shards_with(column)
        return None if (has_column | (np.diff(self.firsts) == 0)).all() else has_column

    def present(self, shard: int, table: ShardTable, rows: Ints, column: str) -> NDArray[np.bool_]:
        if (found := table.columns.get(column)) is None:
            return np.zeros(len(rows), np.bool_)
        return ~found.absent(self.stored_rows(shard, rows))

    def stored_bytes(self) -> int:
        shares = np.diff(self.firsts) / self.dataset.samples.clip(1)
        return int(shares @ self.dataset.raw_sizes)

    def sizes_now(self, shard: int, rows: Rows, column: str, *, bare: bool) -> Rows | None:
        if (known := self._known_sizes(shard, column)) is None:
            return None
        sizes, stored = (
            known.value_sizes if bare else known.file_sizes,
            self.stored_rows(shard, rows),
        )
        if isinstance(rows, int):
            if known.value_sizes.item(stored) == MALFORMED and not known.file_sizes.item(stored):
                return NO_FILE
            return MISSING if (size := sizes.item(stored)) == MALFORMED else int(size)
        absent = is_absent(known.value_sizes.take(stored), known.file_sizes.take(stored))
        return np.where(absent, NO_FILE, _marked(sizes.take(stored).astype(np.int64)))

    def value_files(
        self, shard: int, table: ShardTable, rows: Ints, columns: Sequence[str]
    ) -> FilePieces:
        rows = self.stored_rows(shard, rows)
        cells = np.zeros((len(columns), len(rows), 3), np.int64)
        for number, name in enumerate(columns):
            if (column := table.columns.get(name)) is not None:
                cells[number, :, START] = column.starts.take(rows)
                cells[number, :, LENGTH] = column.value_sizes.take(rows)
                if self.columns[name].encoding.is_nullable:
                    cells[number, column.absent(rows), LENGTH] = 0
        pieces = cells.reshape(-1, 3)
        pieces[:, SOURCE] = shard
        sizes = _marked(pieces[:, LENGTH])
        return FilePieces(sizes, np.arange(len(sizes) + 1), Pieces(pieces))

    def sample_files(self, shard: OpenShard, rows: Ints, column: str) -> FilePieces:
        schema, table = shard.entry.schema, shard.table()
        encoding = schema.columns[self._places_in(schema)[column]].encoding
        values = self.value_files(shard.number, table, rows, [column])
        found: ColumnTable = table.columns[column]
        if encoding.is_nullable:
            values.sizes[found.absent(self.stored_rows(shard.number, rows))] = MISSING
        if encoding.max_growth == 0:
            return values
        if isinstance(encoding, Optional):  # The files in `values/` lack its first byte.
            encoding = encoding.present
        dtype = encoding.dtype if isinstance(encoding, BareArray) else found.flat_dtype
        if dtype is not None:
            return npy_files(values, dtype, encoding.shape)
        # The rest is slower, because each value has to be read.
        valid = found.file_sizes.take(self.stored_rows(shard.number, rows)) != MALFORMED
        valid &= values.sizes != MISSING
        if encoding.is_array or not valid.all():
            return FilePieces.of_files(
                [
                    self.file(shard, row, column, bare=False, limit=np.inf) if is_valid else None
                    for row, is_valid in zip(rows.tolist(), valid.tolist(), strict=True)
                ]
            )
        stored = read_pieces(values.pieces, shard)
        files = [encoding.render(stored[a:b]) for a, b in pairwise(values.pieces.bounds.tolist())]
        return FilePieces.of_pieces(Pieces.of_literals(files))

    def file(
        self, shard: OpenShard, row: int, column: str, *, bare: bool, limit: float
    ) -> Pieces | None:
        """It needs no table, so with --range-reads it fetches one sample only."""
        schema = shard.entry.schema
        place = self._places_in(schema)[column]
        encoding = schema.columns[place].encoding
        start, size = schema.locate(shard.read, self.stored_rows(shard.number, row))[place]
        outline = encoding.outline(shard.read, start, size)
        header = b"" if bare else outline.header
        if header is not None:
            return Pieces.of_shard(shard.number, start + outline.skip, size - outline.skip, header)
        return Pieces.of_bytes(encoding.render(shard.read(start, size))) if size <= limit else None

    def stored_values(self, shard: OpenShard, row: int) -> list[tuple[Column, Pieces]]:
        schema = shard.entry.schema
        spans = schema.locate(shard.read, self.stored_rows(shard.number, row))
        return [
            (schema.columns[place], Pieces.of_shard(shard.number, *spans[place]))
            for place in self._places_in(schema).values()
        ]

    def array_dtypes(self, shard: int, table: ShardTable, rows: Ints, column: str) -> Ints | int:
        if (found := table.columns.get(column)) is None or found.dtypes is None:
            return 0
        return found.dtypes.take(self.stored_rows(shard, rows)).astype(np.int64)

    def array_shapes(self, shard: int, table: ShardTable, rows: Ints, column: str) -> list[Shapes]:
        if (found := table.columns.get(column)) is None:
            return []
        # Beside arrays of other shapes, a shard's index may fix a shape that is then not stored.
        if found.fixed_shape is not None:
            return [(np.arange(len(rows)), np.tile(found.fixed_shape, (len(rows), 1)))]
        if not found.shapes:
            return []
        groups, stored = [], self.stored_rows(shard, rows)
        for known_rows, shapes in found.shapes:
            nearest = known_rows.searchsorted(stored).clip(max=len(known_rows) - 1)
            if len(places := np.flatnonzero(known_rows.take(nearest) == stored)):
                groups.append((places, shapes.take(nearest.take(places), axis=0)))
        return groups

    def _places_in(self, schema: Schema) -> dict[str, int]:
        """Returns where this view's columns stand in a schema, which lives as long as the mount."""
        if (places := self._places.get(id(schema))) is None:
            names = enumerate(column.name for column in schema.columns)
            places = self._places[id(schema)] = {n: i for i, n in names if n in self.columns}
        return places


def _marked(sizes: Ints) -> Ints:
    return np.where(sizes == MALFORMED, MISSING, sizes)
