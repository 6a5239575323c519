"""A Parquet file."""

import io
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa  # type: ignore[import-untyped]
import pyarrow.parquet as pq  # type: ignore[import-untyped]

from mdsfs.convert.inputs.model import Advance, Block, Member, Reading, Record, RecordError
from mdsfs.errors import DatasetError
from mdsfs.formats.litdata.parquet import tensor_shape

if TYPE_CHECKING:
    from mdsfs.convert.inputs.stored_file import InputFile

_BUFFER_BYTES = 4 << 20
_MAX_BLOCK_ROWS = 2048
"""A row group's size counts a repeated value once, so it cannot bound a block by itself."""


class Parquet:
    can_split = True
    typed_by = 1000

    def __init__(self, file: "InputFile") -> None:
        self._file = file
        self.members: Sequence[Member] = [file]
        self.name, self.version, self.size = file.url, file.version, file.size

    def blocks(self, span: range, reading: Reading, advance: Advance) -> Iterator[Block]:
        file = self._open()
        names = file.schema_arrow.names
        if len(set(names)) < len(names):
            raise DatasetError(f"{self.name} has two columns of one name: rename one")
        # If no name matches, reading them all lets the message say which columns there are.
        wanted = [name for name in names if name in (reading.columns or ())] or None
        groups = self._row_groups(file, span)
        for group in groups:
            facts = file.metadata.row_group(group)
            rows = reading.block_bytes * facts.num_rows // max(facts.total_byte_size, 1)
            rows = min(max(rows, 1), _MAX_BLOCK_ROWS)
            try:
                for batch in file.iter_batches(rows, [group], wanted, use_threads=False):
                    advance(len(span) * len(batch) // (len(groups) * facts.num_rows))
                    yield Block(len(batch), partial(_records, batch, reading.for_map))
            except (pa.ArrowException, OSError) as error:
                raise RecordError(f"{error}. Get an undamaged copy of the file") from None

    def place(self, span: range, number: int) -> str:
        file = self._open()
        before = range(self._row_groups(file, span).start)
        number += sum(file.metadata.row_group(group).num_rows for group in before)
        return f"{self.name}, row {number + 1}"

    def _open(self) -> Any:
        try:
            return pq.ParquetFile(
                _Seekable(self._file),
                buffer_size=_BUFFER_BYTES,
                pre_buffer=False,
                page_checksum_verification=True,
            )
        except (pa.ArrowException, OSError) as error:
            raise DatasetError(f"{self.name} is not a whole Parquet file: {error}") from None

    def _row_groups(self, file: Any, span: range) -> range:
        """A span has the same share of the row groups as of the bytes."""
        count: int = file.num_row_groups
        return range(span.start * count // self.size, span.stop * count // self.size)


class _Seekable(io.RawIOBase):
    """Presents a file in a store to pyarrow. Each read is one request."""

    def __init__(self, file: "InputFile") -> None:
        self._file, self._position = file, 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        span = range(self._position, self._file.size)[: None if size < 0 else size]
        self._position += len(span)
        return self._file.read(span)


def _records(batch: Any, for_map: bool) -> Iterator[Record]:
    try:
        columns = [_values(column, for_map) for column in batch.columns]
    except (pa.ArrowException, ValueError, OverflowError) as error:
        raise RecordError(
            f"a value in the {len(batch)} rows from here cannot be read ({error}). "
            "Leave its column out with --columns"
        ) from None
    names = batch.schema.names
    for row in zip(*columns, strict=True):
        yield dict(zip(names, row, strict=True))


def _values(column: Any, for_map: bool) -> Sequence[Any]:
    kind, types = column.type, pa.types
    if any(
        test(kind) for test in (types.is_decimal, types.is_date, types.is_time, types.is_timestamp)
    ):
        column = column.cast(pa.string())
    if isinstance(kind, pa.FixedShapeTensorType):
        rows, shape = _values(column.storage, for_map=False), tensor_shape(kind) or -1
        # pyarrow's arrays are read-only, and --map may want to change one.
        return [row.reshape(shape).copy() if isinstance(row, np.ndarray) else row for row in rows]
    is_list = types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)
    if is_list and not for_map:
        element = kind.value_type
        if types.is_integer(element) or types.is_floating(element):
            return [
                row.values.to_numpy() if row.is_valid and not row.values.null_count else row.as_py()
                for row in column
            ]
    values: list[Any] = column.to_pylist()
    return values
