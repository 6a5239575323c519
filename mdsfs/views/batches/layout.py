"""Works out the pieces of a batch file from the shards' tables alone."""

import json
from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mdsfs.errors import DatasetError, MalformedError, MdsfsError
from mdsfs.formats.model import Ints, Shapes, ShardTable
from mdsfs.views.batches.tensors import (
    BYTES,
    INDEX,
    OFFSETS,
    PRESENT,
    SHAPES,
    BatchColumn,
    Tensor,
    header,
    type_name,
)
from mdsfs.views.dataset_view import DatasetView, RowsByShard
from mdsfs.views.pieces import MISSING, FilePieces, Pieces

MAX_FILE_BYTES = 4 << 30

_INT64 = np.dtype("<i8")
_ITEM_SIZES = np.array(
    [np.dtype(c).itemsize if c in "bBhHiIlLqQefdFD" else 1 for c in map(chr, range(128))]
)
"""The item size for each `ord(dtype.char)`."""


class BatchBuilder:
    """Takes the shards' tables one at a time, so that they need not all be in memory at once."""

    def __init__(
        self, view: DatasetView, columns: Sequence[BatchColumn], located: RowsByShard
    ) -> None:
        self._view = view
        self._columns = columns
        self._names = [column.column for column in columns]
        self._indexes = view.indexes(located.numbers)
        self._located = located
        self.shards = list(self._located.rows)
        self._values: dict[int, FilePieces] = {}
        self._dtypes = {
            c.column: np.zeros_like(located.numbers) for c in columns if c.dtype is None
        }
        rows = len(located.numbers)
        self._present = {c.column: np.zeros(rows, np.bool_) for c in columns if c.may_lack}
        self._shapes: dict[str, list[Shapes]] = {c.column: [] for c in columns if c.has_shapes}

    def is_light(self, shard: int) -> bool:
        """Whether `add` is quick. A column costs as much as a few hundred values."""
        work = len(self._names) * (len(self._located.rows[shard]) + 256)
        return work <= 1 << 14 and self._view.is_quick(shard)

    def add(self, shard: int, table: ShardTable) -> None:
        view, rows = self._view, self._located.rows[shard]
        self._values[shard] = view.value_files(shard, table, rows, self._names)
        for name, present in self._present.items():
            present[self._located.places[shard]] = view.present(shard, table, rows, name)
        for name, dtypes in self._dtypes.items():
            fixed = view.columns[name].encoding.dtype
            dtypes[self._located.places[shard]] = (
                view.array_dtypes(shard, table, rows, name) if fixed is None else ord(fixed.char)
            )
        for name, groups in self._shapes.items():
            for places, shapes in view.array_shapes(shard, table, rows, name):
                groups.append((self._located.places[shard][places], shapes))

    def finish(self) -> Pieces:
        """Returns one batch of all the rows."""
        files, errors = self.finish_many(len(self._indexes))
        if errors:
            raise errors[0]
        return files.pieces

    def finish_many(self, size: int) -> tuple[FilePieces, list[MdsfsError]]:
        """Cuts the rows into batches of `size`. Each one that is `MISSING` has an error."""
        total, columns = len(self._indexes), len(self._columns)
        values = self._located.join(self._values, columns)
        sizes = values.sizes.reshape(columns, total)
        is_sound = sizes.min(initial=0) != MISSING
        offsets = np.zeros((columns, total + 1), np.int64)
        sizes.cumsum(axis=1, out=offsets[:, 1:])

        shapes = {
            column.column: self._all_shapes(column, sizes[number])
            for number, column in enumerate(self._columns)
            if column.has_shapes
        }

        # Each file is some ranges of the values' pieces, with literal pieces between them.
        literals: list[bytes] = []
        ranges: list[tuple[int, int]] = []
        file_sizes, edges = [], [0]
        errors: list[MdsfsError] = []
        for start in range(0, total, size):
            rows = slice(start, min(start + size, total))
            try:
                if not is_sound:
                    self._check(sizes, rows)
                file_size, parts = self._parts(offsets, shapes, rows)
            except (MalformedError, DatasetError) as error:
                errors.append(error)
                file_size, parts = MISSING, []
            for part in parts:
                if isinstance(part, bytes):
                    number = len(values.pieces.array) + len(literals)
                    ranges.append((number, number + 1))
                    literals.append(part)
                else:
                    first = values.firsts.item(part * total + rows.start)
                    ranges.append((first, values.firsts.item(part * total + rows.stop)))
            file_sizes.append(file_size)
            edges.append(len(ranges))
        everything = Pieces.concatenate([values.pieces, Pieces.of_literals(literals)])
        bounds, pieces = everything.pick(*np.array(ranges, np.int64).reshape(-1, 2).T)
        return FilePieces(np.array(file_sizes), bounds.take(edges), pieces), errors

    def _check(self, sizes: Ints, rows: slice) -> None:
        for number, row in np.argwhere(sizes[:, rows] == MISSING)[:1]:
            raise MalformedError(
                f"sample {self._indexes[rows][row]} in shard {self._located.shards[rows][row]}: "
                f"its value in column {self._names[number]!r} is malformed, so its batch cannot "
                "be made"
            )

    def _all_shapes(self, column: BatchColumn, sizes: Ints) -> Ints:
        """Returns the shape of each of a column's values, padded with -1."""
        groups = self._shapes[column.column]
        axes = max([1, *(shapes.shape[1] for _, shapes in groups)])
        padded = np.full((len(sizes), axes), -1, _INT64)
        if column.dtype is None:
            padded[:, 0] = sizes // _ITEM_SIZES.take(self._dtypes[column.column])
        else:
            padded[:, 0] = sizes // column.dtype.itemsize
        for places, shapes in groups:
            padded[places, 0] = -1
            padded[places, : shapes.shape[1]] = shapes
        if column.may_lack:
            padded[~self._present[column.column]] = -1
        return padded

    def _parts(
        self, all_offsets: Ints, shapes: dict[str, Ints], rows: slice
    ) -> tuple[int, list[bytes | int]]:
        """Returns a batch's size and parts. A part is bytes, or the number of a column."""
        count, metadata = rows.stop - rows.start, dict[str, str]()
        offsets = all_offsets[:, rows.start : rows.stop + 1] - all_offsets[:, rows.start, None]
        parts = [_computed(INDEX, self._indexes[rows])]
        for number, column in enumerate(self._columns):
            if column.row_shape is not None:
                parts.append((_rows_tensor(column, count), number))
                continue
            dtype, nbytes = column.dtype, offsets.item(number, count)
            if dtype is None:
                dtype = _common_dtype(column, self._dtypes[column.column][rows], metadata)
            parts.append(_computed(column.tensor + OFFSETS, offsets[number] // dtype.itemsize))
            parts.append(
                (Tensor(column.tensor, dtype, (nbytes // dtype.itemsize,), nbytes), number)
            )
            if column.may_lack:
                parts.append(_computed(column.tensor + PRESENT, self._present[column.column][rows]))
            if column.has_shapes:
                parts.append(
                    _computed(column.tensor + SHAPES, _trimmed(shapes[column.column][rows]))
                )
        parts.sort(key=lambda part: -part[0].dtype.itemsize)
        head = header((tensor for tensor, _ in parts), metadata)
        size = len(head) + sum(tensor.nbytes for tensor, _ in parts)
        if size > MAX_FILE_BYTES:
            raise DatasetError(
                f"a batch of {count} samples has {size:,} bytes, and the limit is "
                f"{MAX_FILE_BYTES:,}. Read smaller batches."
            )
        return size, [head, *(part for _, part in parts)]


def lay_out(
    view: DatasetView,
    columns: Sequence[BatchColumn],
    located: RowsByShard,
    tables: Mapping[int, ShardTable],
    size: int,
) -> FilePieces:
    """Cuts the rows into batches of `size`. A batch that cannot be made is `MISSING`."""
    builder = BatchBuilder(view, columns, located)
    for shard in builder.shards:
        builder.add(shard, tables[shard])
    return builder.finish_many(size)[0]


def _rows_tensor(column: BatchColumn, count: int) -> Tensor:
    assert column.dtype is not None and column.row_shape is not None
    shape = (count, *column.row_shape)
    return Tensor(column.tensor, column.dtype, shape, prod(shape) * column.dtype.itemsize)


def _trimmed(shapes: Ints) -> Ints:
    """Drops the axes that only other batches need, so that a file depends on its own rows alone."""
    if shapes.shape[1] == 1:
        return shapes
    return shapes[:, : max(1, np.count_nonzero(shapes.max(axis=0) >= 0))]


def _computed(name: str, array: NDArray[Any]) -> tuple[Tensor, bytes | int]:
    return Tensor(name, array.dtype, array.shape, array.nbytes), array.tobytes()


def _common_dtype(column: BatchColumn, chars: Ints, metadata: dict[str, str]) -> np.dtype[Any]:
    """If the arrays have no dtype in common, they stay bytes, and the metadata names each one's."""
    dtypes = {char: np.dtype(chr(char)) for char in set(chars.tolist()) - {0}}
    kinds = set(dtypes.values())
    if len(kinds) == 1 and type_name(only := kinds.pop()):
        return only
    if dtypes:
        names = {char: dtype.name for char, dtype in dtypes.items()}
        metadata[f"{column.tensor}.dtypes"] = json.dumps(list(map(names.get, chars.tolist())))
    return BYTES
