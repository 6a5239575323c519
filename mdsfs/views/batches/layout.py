"""Works out the pieces of a batch file from the shards' tables alone."""

import json
from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mdsfs.errors import DatasetError, MalformedError
from mdsfs.formats.model import Ints, ShardTable, bounds_of
from mdsfs.views.batches.tensors import (
    BYTES,
    INDEX,
    OFFSETS,
    PRESENT,
    BatchColumn,
    Tensor,
    header,
    type_name,
)
from mdsfs.views.dataset_view import DatasetView, RowsByShard
from mdsfs.views.pieces import MISSING, FileTable, Pieces

MAX_FILE_BYTES = 4 << 30

_INT64 = np.dtype("<i8")


class BatchBuilder:
    """Takes the shards' tables one at a time, so that they need not all be in memory at once."""

    def __init__(self, view: DatasetView, columns: Sequence[BatchColumn], numbers: Ints) -> None:
        self._view = view
        self._columns = columns
        self._names = [column.column for column in columns]
        self._indexes = view.indexes(numbers)
        self._located = RowsByShard(view, numbers)
        self.shards = list(self._located.rows)
        self._values: dict[int, FileTable] = {}
        self._dtypes = {c.column: np.zeros_like(numbers) for c in columns if c.dtype is None}

    def add(self, shard: int, table: ShardTable) -> None:
        view, rows = self._view, self._located.rows[shard]
        self._values[shard] = view.value_files(shard, table, rows, self._names)
        for name, dtypes in self._dtypes.items():
            dtypes[self._located.places[shard]] = view.array_dtypes(shard, table, rows, name)

    def finish(self) -> Pieces:
        """Returns one batch of all the rows."""
        values = self._located.join(self._values, len(self._columns))
        return self._batch(values, slice(0, len(self._indexes)))

    def finish_many(self, size: int) -> FileTable:
        """Cuts the rows into batches of `size`. One that cannot be made is `MISSING`."""
        values, total = self._located.join(self._values, len(self._columns)), len(self._indexes)
        batches: list[Pieces | None] = []
        for start in range(0, total, size):
            try:
                batches.append(self._batch(values, slice(start, min(start + size, total))))
            except (MalformedError, DatasetError):
                batches.append(None)
        return FileTable.of_files(batches).merged()

    def _batch(self, values: FileTable, rows: slice) -> Pieces:
        total, indexes, shards = len(self._indexes), self._indexes[rows], self._located.shards[rows]
        count, sizes = len(indexes), values.sizes.reshape(-1, total)[:, rows]
        if sizes.min(initial=0) == MISSING:
            number, row = divmod(int(sizes.argmin()), count)
            raise MalformedError(
                f"sample {indexes[row]} in shard {shards[row]}: its value in column "
                f"{self._names[number]!r} is malformed, so its batch cannot be made"
            )
        parts = [_computed(INDEX, indexes)]
        metadata: dict[str, str] = {}
        for number, column in enumerate(self._columns):
            pieces = values.joined(number * total + rows.start, number * total + rows.stop)
            dtype = column.dtype
            if column.row_shape is not None:
                parts.append((_rows_tensor(column, count), pieces))
                continue
            if dtype is None:
                dtype = _common_dtype(column, self._dtypes[column.column][rows], metadata)
            offsets = bounds_of(sizes[number]) // dtype.itemsize
            parts.append(_computed(column.tensor + OFFSETS, offsets))
            parts.append((Tensor(column.tensor, dtype, (int(offsets[-1]),), pieces.size), pieces))
            if column.present is not None:
                parts.append(_computed(column.tensor + PRESENT, column.present[shards]))
        parts.sort(key=lambda part: -part[0].dtype.itemsize)
        head = Pieces.of_bytes(header((tensor for tensor, _ in parts), metadata))
        file = Pieces.concatenate([head, *(pieces for _, pieces in parts)])
        if file.size > MAX_FILE_BYTES:
            raise DatasetError(
                f"a batch of {count} samples has {file.size:,} bytes, and the limit is "
                f"{MAX_FILE_BYTES:,}. Read smaller batches."
            )
        return file


def fixed_size(columns: Sequence[BatchColumn], count: int) -> int | None:
    """Returns the size of a batch of `count` samples, if the index alone tells it."""
    if any(column.row_shape is None for column in columns):
        return None
    tensors = [Tensor(INDEX, _INT64, (count,), 8 * count)]
    tensors += [_rows_tensor(column, count) for column in columns]
    tensors.sort(key=lambda tensor: -tensor.dtype.itemsize)
    return len(header(tensors, {})) + sum(tensor.nbytes for tensor in tensors)


def _rows_tensor(column: BatchColumn, count: int) -> Tensor:
    assert column.dtype is not None and column.row_shape is not None
    shape = (count, *column.row_shape)
    return Tensor(column.tensor, column.dtype, shape, prod(shape) * column.dtype.itemsize)


def _computed(name: str, array: NDArray[Any]) -> tuple[Tensor, Pieces]:
    return Tensor(name, array.dtype, array.shape, array.nbytes), Pieces.of_bytes(array.tobytes())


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
