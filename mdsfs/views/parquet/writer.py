"""Turns a raw shard into Arrow tables, and writes them as Parquet. Only a worker imports this."""

from collections.abc import Iterator
from itertools import pairwise
from typing import IO, Any

import numpy as np
import pyarrow as pa  # type: ignore[import-untyped]
import pyarrow.parquet as pq  # type: ignore[import-untyped]
from numpy.typing import NDArray

from mdsfs.errors import MalformedError
from mdsfs.formats.model import MALFORMED, Ints, Read, bounds_of
from mdsfs.views.parquet.columns import INDEX, Job, ParquetColumn, StoredColumn

_GROUP_BYTES = 8 << 20
"""A row group is converted at once, so this bounds the worker's memory."""
_VALUE_OVERHEAD = 16
_MAX_GROUP_BYTES = 1 << 30
"""A row group of one huge sample must stay well within Parquet's 32-bit page sizes."""


class _BadValueError(Exception):
    def __init__(self, row: int, problem: str) -> None:
        self.row, self.problem = row, problem


def write_parquet(job: Job, read: Read, output: IO[bytes]) -> None:
    fields = [pa.field(column.name, _arrow_type(column)) for column in job.columns]
    schema = pa.schema([pa.field(INDEX, pa.int64()), *fields])
    # Statistics let readers skip row groups. They are of no use for lists and blobs.
    scalars = [column.name for column in job.columns if column.kind in ("number", "text")]
    with pq.ParquetWriter(
        output,
        schema,
        compression="zstd",
        use_dictionary=scalars,
        write_statistics=[INDEX, *scalars],
    ) as writer:
        for rows in _row_groups(job):
            writer.write_table(_row_group(job, read, rows, schema))


def _element_dtype(column: ParquetColumn) -> np.dtype[Any]:
    """Where each array has a dtype of its own, float64 is the one that holds the most of them."""
    dtype: np.dtype[Any] = np.empty(
        0, np.float64 if column.dtype is None else column.dtype
    ).real.dtype
    # Several readers do not know Parquet's float16, and Parquet has no bfloat16.
    return np.dtype(np.float32) if dtype.name in ("float16", "bfloat16") else dtype


def _inner_axes(column: ParquetColumn) -> tuple[int, ...]:
    """The lengths of the lists within a value's list. A complex number is a list of two."""
    is_complex = column.dtype is not None and column.dtype.kind == "c"
    return (column.shape or ())[1:] + (2,) * is_complex


def _arrow_type(column: ParquetColumn) -> pa.DataType:
    # With Parquet's JSON type, `datasets` gives a trainer the value, and not its source text.
    if column.kind in ("text", "json", "binary"):
        return {"text": pa.string, "json": pa.json_, "binary": pa.binary}[column.kind]()
    arrow_type = pa.from_numpy_dtype(_element_dtype(column))
    if column.kind == "list":
        for _ in range(1 + len(_inner_axes(column))):
            arrow_type = pa.list_(arrow_type)
    return arrow_type


def _row_groups(job: Job) -> Iterator[slice]:
    sizes = np.full(len(job.samples), _VALUE_OVERHEAD * (1 + len(job.columns)), np.int64)
    for name, stored in job.stored.items():
        own = _sizes(stored, slice(None))
        if (bad := own == MALFORMED).any():
            raise _error(job, name, int(bad.argmax()), "it does not follow its encoding")
        sizes += own
    if sizes.max(initial=0) > _MAX_GROUP_BYTES:
        sample = job.samples[int(sizes.argmax())]
        raise MalformedError(f"sample {sample} is larger than the 1 GiB that parquet/ takes")
    bounds, start = bounds_of(sizes), 0
    while start < len(sizes):
        stop = max(start + 1, int(bounds.searchsorted(bounds[start] + _GROUP_BYTES, "right")) - 1)
        yield slice(start, stop)
        start = stop


def _row_group(job: Job, read: Read, rows: slice, schema: pa.Schema) -> pa.Table:
    spans = {}
    for name, stored in job.stored.items():
        starts = stored.table.starts[rows].astype(np.int64)
        spans[name] = np.stack((starts, starts + _sizes(stored, rows)), axis=1).ravel()
    first = min((int(span[0]) for span in spans.values()), default=0)
    last = max((int(span[-1]) for span in spans.values()), default=0)
    block = pa.py_buffer(read(first, last - first))
    samples = job.samples[rows]
    arrays = [pa.array(np.arange(samples.start, samples.stop))]
    for column in job.columns:
        if column.source not in spans or job.stored[column.source].table.absent(rows).all():
            arrays.append(pa.nulls(len(samples), _arrow_type(column)))
            continue
        stored = job.stored[column.source]
        absent = stored.table.absent(rows)
        present = np.flatnonzero(~absent)
        values = _gather(block, spans[column.source].reshape(-1, 2)[present].ravel() - first)
        try:
            array = _convert(column, stored, rows.start + present, values)
        except _BadValueError as bad:
            raise _error(job, column.source, rows.start + present[bad.row], bad.problem) from None
        if absent.any():
            array = array.take(pa.array(np.cumsum(~absent) - 1, mask=absent))
        arrays.append(array)
    return pa.Table.from_arrays(arrays, schema=schema)


def _sizes(stored: StoredColumn, rows: slice) -> Ints:
    return np.where(stored.table.absent(rows), 0, stored.table.value_sizes[rows]).astype(np.int64)


def _gather(block: pa.Buffer, bounds: Ints) -> pa.BinaryArray:
    """`bounds` has each value's start and end, so every other item is a gap between two values."""
    offsets = pa.py_buffer(bounds.astype(np.int32))
    with_gaps = pa.Array.from_buffers(pa.binary(), len(bounds) - 1, [None, offsets, block])
    return with_gaps.take(np.arange(0, len(bounds), 2))


def _convert(
    column: ParquetColumn, stored: StoredColumn, rows: Ints, values: pa.BinaryArray
) -> pa.Array:
    if column.kind == "binary":
        return values
    if column.kind == "text":
        return _text(stored, values)
    if column.kind == "json":
        return pa.ExtensionArray.from_storage(pa.json_(), _text(stored, values))
    sizes = stored.table.value_sizes[rows].astype(np.int64)
    data = memoryview(values.buffers()[2])[: int(sizes.sum())]
    if stored.dtype is not None:
        elements = _real_elements(data, stored.dtype)
        lengths = sizes // elements.itemsize
    else:
        assert stored.table.dtypes is not None
        elements, lengths = _of_mixed_dtypes(data, sizes, stored.table.dtypes[rows], column)
    array = pa.array(elements.astype(_element_dtype(column), copy=False))
    if column.kind == "number":
        return array
    for axis in reversed(_inner_axes(column)):
        lengths = lengths // axis
        offsets = np.arange(lengths.sum() + 1, dtype=np.int32) * axis
        array = pa.ListArray.from_arrays(offsets, array)
    return pa.ListArray.from_arrays(bounds_of(lengths).astype(np.int32), array)


def _text(stored: StoredColumn, values: pa.BinaryArray) -> pa.StringArray:
    if stored.render is None:
        try:
            return values.cast(pa.string())
        except pa.ArrowInvalid:
            pass  # The loop finds the value at fault.
    texts = []
    for row, value in enumerate(values.to_pylist()):
        try:
            texts.append((stored.render(value) if stored.render else value).decode())
        except (MalformedError, UnicodeDecodeError) as error:
            raise _BadValueError(row, str(error)) from None
    return pa.array(texts, pa.string())


def _real_elements(data: memoryview, dtype: np.dtype[Any]) -> NDArray[Any]:
    """A complex number is its real part and then its imaginary part."""
    return np.frombuffer(data, np.empty(0, dtype).real.dtype)


def _of_mixed_dtypes(
    data: memoryview, sizes: Ints, chars: NDArray[np.uint8], column: ParquetColumn
) -> tuple[NDArray[Any], Ints]:
    """The elements of arrays that each have their own dtype, and the length of each array."""
    target, bounds = _element_dtype(column), bounds_of(sizes)
    changes = [0, *(np.flatnonzero(chars[1:] != chars[:-1]) + 1).tolist(), len(chars)]
    runs, lengths = [], sizes.copy()
    for start, stop in pairwise(changes):
        elements = _real_elements(data[bounds[start] : bounds[stop]], np.dtype(chr(chars[start])))
        lengths[start:stop] //= elements.itemsize
        runs.append(elements.astype(target))
        with np.errstate(invalid="ignore"):
            changed = (runs[-1].astype(elements.dtype) != elements) & (elements == elements)
        if changed.any():
            row = bounds_of(lengths[start:stop]).searchsorted(changed.argmax(), "right") - 1
            raise _BadValueError(
                start + int(row),
                f"{target} cannot hold its {elements.dtype} elements: give --column-dtype",
            )
    return np.concatenate(runs), lengths


def _error(job: Job, column: str, row: int, problem: str) -> MalformedError:
    return MalformedError(f"column {column!r} of sample {job.samples[row]}: {problem}")
