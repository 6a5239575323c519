"""Copies the rows of many batches out of lent shards, a few batches at a time.

This is the loader's hot path. numpy does the work for each value once for all the batches, and the
kernel copies each column of a group of batches in one call.
"""

import os
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mdsfs_loader.columns import Column, ColumnType, Ints, Rows, padded
from mdsfs_loader.memory import VECTOR_BYTES, gather
from mdsfs_loader.shards import COUNT, DTYPE, FIRST, PRESENT, SIZE, LentShard

_GROUP_BYTES = 2 << 20
"""Small batches share the cost of the copies and the checks. This much fills a huge page."""
_LARGE_VALUE = 8 << 10
"""Values of this mean size are each read into a `bytes`, which saves copying them out again."""
_LARGE_ROW = 32 << 10
"""Small values that lie this far apart are read too, since each would cost a fault in a mapping."""


class Gathering:
    """Row `n` is row `rows[n]` of the table of `shards[places[n]]`."""

    def __init__(
        self,
        types: Sequence[ColumnType],
        shards: Sequence[LentShard],
        places: NDArray[np.uint16],
        rows: NDArray[np.uint32],
    ) -> None:
        self._types, self._shards = types, shards
        self._row_bytes = sum(s.size for s in shards) // sum(len(s.indexes) for s in shards)
        self._places: list[int] = places.tolist()
        count, axes = len(rows), max(shard.shapes.shape[2] for shard in shards)
        self._indexes = np.empty(count, np.int64)
        self._shapes = np.empty((count, len(types), axes), np.int64)
        self._sound_rows = count
        """How many come before the first that has a malformed value."""
        by_shard, tables = places.argsort(kind="stable"), []
        stops = np.bincount(places).cumsum().tolist()
        for shard, start, stop in zip(shards, [0, *stops], stops, strict=False):
            steps = by_shard[start:stop]
            own = rows.take(steps)
            self._indexes[steps] = shard.indexes.take(own)
            tables.append(shard.values.take(own, axis=0))
            if axes:
                self._shapes[steps] = padded(shard.shapes.take(own, axis=0), axes)
            if shard.is_unsound is not None:
                self._sound_rows = int(steps[shard.is_unsound[own]].min(initial=self._sound_rows))
        in_order = np.empty_like(by_shard)
        in_order[by_shard] = np.arange(count)
        # From here on, the axes are the field, the column and the row.
        values = np.concatenate(tables).take(in_order, axis=0).T.astype(np.int64, order="C")
        self._values = values

        # A value's vectors lie together in its shard's table, so the kernel can collect those too.
        addresses = np.array([shard.vectors_address for shard in shards]).take(places)
        where = np.empty((len(types), count, 2), np.int64)
        where[..., 0] = addresses + values[FIRST] * VECTOR_BYTES
        where[..., 1] = values[COUNT] * VECTOR_BYTES
        total = int(values[COUNT].sum())
        found = gather(where.ctypes.data, values[COUNT].size, total * VECTOR_BYTES)
        self._vectors = found.view(np.int64).reshape(total, 2)
        """Those of all the values, column after column."""

    def groups(self, sizes: list[int], most: int) -> Iterator[tuple[Rows, list[int]]]:
        """Yields the rows and the sizes of up to `most` batches at a time.

        It raises OSError in place of a group whose shard has been evicted or altered, and
        ValueError in place of a batch with a malformed value.
        """
        types, values, count = self._types, self._values, len(self._indexes)
        edges = np.fromiter(accumulate(sizes, initial=0), np.int64)
        sound = int(edges.searchsorted(self._sound_rows, "right")) - 1
        batch_bytes = int(values[SIZE].sum()) // len(sizes)
        few = min(max(round(_GROUP_BYTES / max(batch_bytes, 1)), 1), most)
        firsts = [*range(0, sound, few), sound]
        edges = edges[firsts]
        row_edges: list[int] = edges.tolist()
        vector_edges, byte_edges = (_edges(values[field], edges) for field in (COUNT, SIZE))
        reads = [self._reads(n, own[0]) if sound else None for n, own in enumerate(vector_edges)]
        address, has_axes = self._vectors.ctypes.data, self._shapes.shape[2] > 0
        each_column = list(zip(types, reads, vector_edges, byte_edges, strict=True))
        for group, first in enumerate(firsts[:-1]):
            rows, columns = slice(row_edges[group], row_edges[group + 1]), []
            for number, (of_type, preads, vectors, offsets) in enumerate(each_column):
                content: NDArray[np.uint8] | list[bytes]
                size = offsets[group + 1] - offsets[group]
                if preads:
                    content = list(map(os.pread, *(arguments[rows] for arguments in preads)))
                    if sum(map(len, content)) != size:
                        raise OSError("a shard is shorter than it was")
                    if of_type.kind == "array":
                        content = np.frombuffer(bytearray().join(content), np.uint8)
                else:
                    start, stop = vectors[group : group + 2]
                    content = gather(address + start * VECTOR_BYTES, stop - start, size)
                column = Column(
                    content,
                    values[SIZE, number, rows],
                    values[PRESENT, number, rows] if of_type.may_lack else None,
                    None if of_type.dtype else values[DTYPE, number, rows],
                    self._shapes[rows, number] if has_axes and of_type.has_shapes else None,
                )
                columns.append(column)
            for place in set(self._places[rows]):
                self._shards[place].confirm()
            yield Rows(self._indexes[rows].copy(), columns), sizes[first : firsts[group + 1]]
        if self._sound_rows < count:
            raise ValueError("a value is malformed")

    def _reads(self, column: int, first_vector: int) -> list[list[int]] | None:
        """Returns the arguments of `pread` for each value, if that is the quicker way."""
        counts, sizes = self._values[COUNT, column], self._values[SIZE, column]
        if sizes.mean() < _LARGE_VALUE:
            is_quicker = self._row_bytes >= _LARGE_ROW
        else:
            is_quicker = self._types[column].kind != "array"
        if not is_quicker or (counts != 1).any():
            return None
        facts = np.array([(shard.fd, shard.address, shard.size) for shard in self._shards])
        descriptors, addresses, limits = facts.take(self._places, axis=0).T
        offsets = (self._vectors[first_vector:][: len(sizes), 0] - addresses) * (sizes > 0)
        if ((offsets < 0) | (offsets + sizes > limits)).any():
            return None
        return [descriptors.tolist(), sizes.tolist(), offsets.tolist()]


def _edges(amounts: Ints, rows: Ints) -> list[list[int]]:
    """Adds up `amounts[column, row]` in one line. Returns, for each column, the sums at `rows`."""
    sums: NDArray[Any] = np.concatenate([[0], amounts.cumsum()])
    columns, count = amounts.shape
    edges: list[list[int]] = sums[np.arange(columns)[:, None] * count + rows].tolist()
    return edges
