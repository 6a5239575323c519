"""Rows as both ways of reading give them: each column's bytes, in numpy."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

INDEX = "__index__"

Ints = NDArray[np.int64]


class ColumnType(NamedTuple):
    """What the mount says of a column, in the file `.columns` of a folder of batches."""

    key: str
    """Its name in a batch."""
    tensor: str
    """Its name in a batch file."""
    kind: str
    """It is "array" for numbers and arrays, and otherwise names the decoder."""
    dtype: str | None
    """numpy's character for it, unless each value has its own."""
    shape: list[int] | None
    """The shape of every value, if the index fixes it."""
    is_stacked: bool
    """Whether every row has a value, and all have one size."""
    may_lack: bool
    has_shapes: bool
    """Whether each value has a shape of its own, which may have several axes."""


class Column(NamedTuple):
    """Each array but `content` has an element for each row."""

    content: NDArray[np.uint8] | list[bytes]
    """The values end to end, which are writable and belong to the taker, or else each by itself."""
    sizes: Ints
    """In bytes."""
    present: NDArray[Any] | None
    dtypes: NDArray[Any] | None
    """`ord(dtype.char)`, if the column has no one dtype."""
    shapes: Ints | None
    """Padded with -1. If a value has one axis, its size tells its shape."""


class Rows(NamedTuple):
    indexes: Ints
    columns: list[Column]


def cut(rows: Rows, start: int, stop: int) -> Rows:
    """Returns some of the rows of a batch file."""

    def cut_column(column: Column) -> Column:
        content = column.content[column.sizes[:start].sum() : column.sizes[:stop].sum()]
        present, dtypes, shapes = (None if a is None else a[start:stop] for a in column[2:])
        return Column(content, column.sizes[start:stop], present, dtypes, shapes)

    return Rows(rows.indexes[start:stop], list(map(cut_column, rows.columns)))


def join(parts: Sequence[Rows]) -> Rows:
    """Returns the rows of all the parts, each column in memory of its own."""

    def join_column(columns: Sequence[Column]) -> Column:
        content, sizes, present, dtypes, shapes = zip(*columns, strict=True)
        if shapes[0] is not None:
            axes = max(each.shape[1] for each in shapes)
            shapes = tuple(padded(each, axes) for each in shapes)
        joined = (None if a[0] is None else np.concatenate(a) for a in (present, dtypes, shapes))
        return Column(np.concatenate(content), np.concatenate(sizes), *joined)

    columns = zip(*(part.columns for part in parts), strict=True)
    return Rows(np.concatenate([part.indexes for part in parts]), list(map(join_column, columns)))


def padded(shapes: Ints, axes: int) -> Ints:
    """Returns the same shapes with room for so many axes."""
    if shapes.shape[-1] == axes:
        return shapes
    wider = np.full((*shapes.shape[:-1], axes), -1)
    wider[..., 0] = 0
    wider[..., : shapes.shape[-1]] = shapes
    return wider
