"""Finds the values in a raw shard, whose layout is the same in MDS and LitData.

    shard:   u32 N | N+1 u32 offsets, from the shard's start | a preamble (MDS only) | N samples
    sample:  a u32 size for each column that has no fixed size | every column's bytes

All integers are little-endian, and nothing is aligned.
"""

import struct
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass, field
from functools import cache
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mdsfs.errors import DamagedError, MalformedError, MdsfsError
from mdsfs.formats.block import Block
from mdsfs.formats.encodings.arrays import ShapedArray
from mdsfs.formats.encodings.optional import Optional
from mdsfs.formats.encodings.plain import ABSENT, UNDECIDED, RawBytes
from mdsfs.formats.model import (
    MALFORMED,
    Column,
    ColumnTable,
    Ints,
    Read,
    Shapes,
    ShardEntry,
    ShardTable,
)

_Table = NDArray[np.uint32]

BOUNDS = struct.Struct("<II")
_AS_STORED = RawBytes.measure_many
_BLOCK_BYTES = 4 << 20
_BLOCK_VALUES = 1 << 16


def header_size(samples: int) -> int:
    return 4 * (samples + 2)


def parse_offsets(header: bytes, samples: int) -> NDArray[np.uint32]:
    """Checks a shard's count and offsets against the index's count, and returns the offsets."""
    words = np.frombuffer(header, "<u4")
    if words[0] != samples:
        raise DamagedError(f"it has {words[0]} samples, but the index says {samples}")
    if (words[2:] < words[1:-1]).any():
        raise DamagedError("its offsets run backwards, as they do in a shard of over 4 GiB")
    return words[1:]


def check_first_offset(offsets: NDArray[np.uint32], *, has_preamble: bool) -> None:
    header = header_size(len(offsets) - 1)
    if offsets[0] < header or (offsets[0] > header and not has_preamble):
        raise DamagedError(f"its samples start at byte {offsets[0]}, its header ends at {header}")


@dataclass(frozen=True, slots=True)
class _StoredHeaders:
    """What the headers of one column's arrays say, gathered block by block."""

    dtypes: NDArray[np.uint8] | None
    kinds: set[tuple[np.dtype[Any], int]] = field(default_factory=set)
    shapes: list[Shapes] = field(default_factory=list)

    def add(self, array: ShapedArray, block: Block, rows: Ints, starts: Ints, sizes: Ints) -> None:
        kinds = array.kinds(block, starts)
        self.kinds.update(kinds)
        if {rank for _, rank in kinds} != {1}:
            self.shapes.extend(array.shapes(block, starts, rows))
        if self.dtypes is not None:
            self.dtypes[rows] = array.dtype_chars(block, starts, sizes)

    def flat_dtype(self) -> np.dtype[Any] | None:
        return next((dtype for dtype, _ in self.kinds if self.kinds == {(dtype, 1)}), None)


class Framing:
    """The `Schema` of this layout. `sizes` has None for a column whose size is in each sample."""

    has_preamble = True
    """Whether other bytes may lie between the offsets and the first sample."""

    allows_mismatched_samples = False
    """Whether the writer lets through samples that do not match the columns."""

    def __init__(
        self, names: Sequence[str], encodings: Sequence[RawBytes], sizes: Sequence[int | None]
    ) -> None:
        self.columns: Sequence[Column] = tuple(map(Column, names, encodings))
        self.encodings = encodings
        self.sizes = sizes
        self._fixed = [size or 0 for size in sizes]
        self._variable = [number for number, size in enumerate(sizes) if size is None]
        self._head = struct.Struct(f"<{len(self._variable)}I")
        self._min_sample_size = self._head.size + sum(self._fixed)
        inner = [e.present if isinstance(e, Optional) else e for e in encodings]
        self._shaped = {n: e for n, e in enumerate(inner) if isinstance(e, ShapedArray)}

        # With many small values, a full table would be larger than its shard. So it has no array
        # for sizes that are the same in all samples, or for file sizes that equal the value sizes.
        count = len(encodings)
        varying = [n for n in range(count) if not self._has_constant_sizes(n)]
        converted = [n for n in varying if type(encodings[n]).measure_many is not _AS_STORED]
        self._kept = [*range(count), *(count + n for n in varying)]
        self._kept += [2 * count + n for n in converted]
        """Which arrays a table keeps, of all starts, then all value sizes, then all file sizes."""
        self._to_measure: dict[RawBytes, list[int]] = {}
        for number in converted:
            self._to_measure.setdefault(encodings[number], []).append(number)

    def with_encodings(self, encodings: Sequence[RawBytes]) -> "Framing":
        """Returns the schema of the same shards, with their values read in another way."""
        schema = copy(self)
        Framing.__init__(schema, [column.name for column in self.columns], encodings, self.sizes)
        return schema

    def offsets(self, read: Read, shard: ShardEntry) -> NDArray[np.uint32]:
        header = header_size(shard.samples)
        whole_samples = min(shard.samples, 1) if self.allows_mismatched_samples else shard.samples
        if header + whole_samples * self._min_sample_size > shard.raw_size:
            raise DamagedError(f"{shard.raw_size} bytes cannot hold {shard.samples} samples")
        offsets = parse_offsets(read(0, header), shard.samples)
        check_first_offset(offsets, has_preamble=self.has_preamble)
        if offsets[-1] != shard.raw_size:
            raise DamagedError(
                f"its samples end at byte {offsets[-1]}, but the index gives it {shard.raw_size}"
            )
        return offsets

    def locate(self, read: Read, row: int) -> Sequence[tuple[int, int]]:
        start, stop = BOUNDS.unpack(read(4 + 4 * row, 8))
        if stop - start < self._min_sample_size:
            raise self._mismatch(row)
        sizes: Sequence[int] = self._fixed
        if head := self._head.size:
            sizes = self._head.unpack(read(start, head))
            if len(sizes) < len(self._fixed):
                stored, sizes = sizes, self._fixed.copy()
                for number, size in zip(self._variable, stored, strict=True):
                    sizes[number] = size
            start += head
        if start + sum(sizes) != stop:
            raise self._mismatch(row)
        return list(zip(accumulate(sizes, initial=start), sizes, strict=False))

    def table(self, read: Read, shard: ShardEntry) -> ShardTable:
        offsets = self.offsets(read, shard).astype(np.int64)
        table = np.full((len(self._kept), shard.samples), MALFORMED, np.uint32)
        table[: len(self.columns)] = 0
        headers = {
            n: _StoredHeaders(np.zeros(shard.samples, np.uint8) if array.dtype is None else None)
            for n, array in self._shaped.items()
        }
        for first, last in _row_blocks(offsets, len(self.columns)):
            bounds = offsets[first : last + 1]
            self._fill_block(Block(read, bounds), first, bounds, table, headers)
        arrays, count, columns = dict(zip(self._kept, table, strict=True)), len(self.columns), {}
        constant = cache(lambda size: np.full(shard.samples, size, np.uint32))
        for n, column in enumerate(self.columns):
            if (value_sizes := arrays.get(count + n)) is not None:
                sizes = value_sizes, arrays.get(2 * count + n, value_sizes)
            else:
                sizes = constant(column.encoding.value_size), constant(column.encoding.file_size)
            found = headers.get(n) or _StoredHeaders(None)
            columns[column.name] = ColumnTable(
                arrays[n],
                *sizes,
                found.dtypes,
                found.flat_dtype(),
                found.shapes,
                column.encoding.shape,
            )
        return ShardTable(columns)

    def value_sizes(self, block: Block, starts: Ints, lengths: Ints) -> Ints:
        """Returns the sizes of these samples' stored values, with a row for each column."""
        sizes = np.empty((len(self.columns), len(starts)), np.int64)
        sizes[:] = np.array(self._fixed)[:, None]
        sizes[self._variable] = block.gather(starts, "<u4", len(self._variable)).T
        return sizes

    def _has_constant_sizes(self, number: int) -> bool:
        encoding, size = self.encodings[number], self.sizes[number]
        is_fixed = bool(size) and size == encoding.value_size and encoding.file_size is not None
        return is_fixed and encoding.max_growth is not None and not self.allows_mismatched_samples

    def _fill_block(
        self,
        block: Block,
        first: int,
        bounds: Ints,
        table: _Table,
        headers: dict[int, _StoredHeaders],
    ) -> None:
        lengths = np.diff(bounds)
        rows = np.flatnonzero(lengths >= self._min_sample_size)
        sizes = self.value_sizes(block, bounds[rows], lengths[rows])
        valid = sizes.sum(axis=0) + self._head.size == lengths[rows]
        if np.count_nonzero(valid) < len(lengths):
            rows, sizes = rows[valid], sizes[:, valid]
            if not self.allows_mismatched_samples:
                raise self._mismatch(first + np.setdiff1d(np.arange(len(lengths)), rows)[0])

        found = np.empty((3, *sizes.shape), np.int64)
        found[0] = sizes.cumsum(axis=0) - sizes + (bounds[rows] + self._head.size)
        found[1] = sizes
        stored = {number: found[:2, number].copy() for number in self._shaped}
        for number, spans_of_arrays in stored.items():
            if isinstance(self.encodings[number], Optional):
                spans_of_arrays += [[1], [-1]]  # Its first byte is not the array's.
        for encoding, numbers in self._to_measure.items():
            starts, value_sizes, file_sizes = column = found[:, numbers].reshape(3, -1)
            skips, file_sizes[:] = encoding.measure_many(block, starts, value_sizes)
            undecided = np.flatnonzero(file_sizes == UNDECIDED)
            spans = column[:2, undecided].T.tolist()
            starts += skips
            value_sizes -= skips
            if encoding.is_nullable:
                column[1:, file_sizes == ABSENT] = [[MALFORMED], [0]]
            if spans:
                entries = [_table_entry(encoding, block.read, *span) for span in spans]
                column[:, undecided] = np.transpose(entries)
            found[:, numbers] = column.reshape(3, len(numbers), len(rows))
        places = slice(first, first + len(rows)) if len(rows) == len(lengths) else first + rows
        table[:, places] = found.reshape(3 * len(self.columns), len(rows))[self._kept]
        for number, array in self._shaped.items():
            valid = found[1, number] != MALFORMED
            headers[number].add(array, block, first + rows[valid], *stored[number][:, valid])

    def _mismatch(self, row: int) -> MdsfsError:
        kind = MalformedError if self.allows_mismatched_samples else DamagedError
        return kind(f"the sizes of the values in row {row} do not add up to the row's length")


class SizedFraming(Framing):
    """Every value has a stored size, as in LitData's pytrees and in each shard that we convert.

    LitData's writer checks only its first sample against the columns, so others may not match.
    """

    has_preamble = False
    allows_mismatched_samples = True

    def __init__(self, names: Sequence[str], encodings: Sequence[RawBytes]) -> None:
        super().__init__(names, encodings, [None] * len(names))


def _row_blocks(offsets: Ints, columns: int) -> Iterator[tuple[int, int]]:
    """Yields ranges of rows that fit in one block. A larger row is a range of its own."""
    first = 0
    while first < len(offsets) - 1:
        fitting = int(offsets.searchsorted(offsets[first] + _BLOCK_BYTES, "right")) - 1
        last = first + max(min(fitting - first, _BLOCK_VALUES // max(columns, 1)), 1)
        yield first, last
        first = last


def _table_entry(encoding: RawBytes, read: Read, start: int, size: int) -> tuple[int, int, int]:
    """Returns one value's start, value size and file size, for a `ColumnTable`."""
    try:
        outline = encoding.outline(read, start, size)
    except MalformedError:
        return start, MALFORMED, MALFORMED
    value_size = size - outline.skip
    if outline.header is not None:
        return start + outline.skip, value_size, min(len(outline.header) + value_size, MALFORMED)
    try:
        return start + outline.skip, value_size, encoding.measure(read, start, size)
    except MalformedError:
        return start + outline.skip, value_size, MALFORMED
