"""Says where the values of some of a shard's rows lie. The loader gets this once for each shard."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mdsfs.formats.model import Ints, ShardTable
from mdsfs.runtime.memory import MemoryCache
from mdsfs.views.batches.access import BatchSource
from mdsfs.views.dataset_view import DatasetView

_FIRST, _COUNT, _SIZE, _PRESENT, _DTYPE = range(5)


class Table(NamedTuple):
    """Columns are in the order of `.columns`."""

    indexes: Ints
    """Each row's `__index__`."""
    values: NDArray[np.uint32]
    """`[rows, columns, 5]`: each value's first piece, its number of pieces, its size, whether it
    is present, and `ord(dtype.char)` if the column has no one dtype. The pieces of a malformed
    value do not add up to its size."""
    shapes: Ints
    """`[rows, columns, axes]`, padded with -1. A value's size tells its shape if it has one axis,
    so there are no axes here if that is so for all."""
    pieces: NDArray[np.uint32]
    """`[pieces, 3]`: the source, start and length. The source is this shard, or else `literal`."""
    literal: NDArray[np.uint8]


_recent = MemoryCache[tuple[DatasetView, bool, int], Table](
    32 << 20, lambda table: 1024 + sum(array.nbytes for array in table), idle_seconds=60
)
"""Each of a loader's workers needs the same tables, and so do neighbouring lanes."""


def whole_table(source: BatchSource, shard: int, stored: ShardTable) -> Table:
    view = source.view
    key = view, any(column.has_shapes for column in source.columns), shard
    if (table := _recent.get(key)) is None:
        rows = np.arange(view.firsts[shard + 1] - view.firsts[shard])
        _recent.put(key, table := make_table(source, shard, stored, rows))
    return table


def make_table(source: BatchSource, shard: int, stored: ShardTable, rows: Ints) -> Table:
    view, by_name = source.view, {column.column: column for column in source.columns}
    columns = [by_name[name] for name in view.columns]
    files = view.value_files(shard, stored, rows, list(view.columns))
    values = np.zeros((len(rows), len(columns), 5), np.uint32)
    by_column = values.transpose(2, 1, 0)
    by_column[_FIRST] = files.firsts[:-1].reshape(len(columns), -1)
    by_column[_COUNT] = (files.firsts[1:] - files.firsts[:-1]).reshape(len(columns), -1)
    by_column[_SIZE] = files.sizes.reshape(len(columns), -1)
    by_column[_PRESENT] = True
    groups: list[tuple[int, Ints, Ints]] = []
    for number, column in enumerate(columns):
        if column.may_lack:
            by_column[_PRESENT, number] = view.present(shard, stored, rows, column.column)
        if column.dtype is None:
            fixed = view.columns[column.column].encoding.dtype
            by_column[_DTYPE, number] = (
                view.array_dtypes(shard, stored, rows, column.column)
                if fixed is None
                else ord(fixed.char)
            )
        if column.has_shapes:
            groups += [(number, *g) for g in view.array_shapes(shard, stored, rows, column.column)]
    return Table(
        view.indexes(rows + view.firsts[shard]),
        values,
        _padded_shapes(len(rows), len(columns), groups),
        files.pieces.array.astype(np.uint32),
        np.frombuffer(files.pieces.literal, np.uint8),
    )


def _padded_shapes(rows: int, columns: int, groups: list[tuple[int, Ints, Ints]]) -> Ints:
    """Each group has a column's number, some of its rows, and their shapes."""
    axes = max((max(shapes.shape[1], 1) for _, _, shapes in groups), default=0)
    padded = np.full((rows, columns, axes), -1, np.int64)
    padded[:, :, :1] = 0
    for column, places, shapes in groups:
        padded[places, column, 0] = -1
        padded[places, column, : shapes.shape[1]] = shapes
    return padded
