"""A Parquet file."""

import io
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa  # type: ignore[import-untyped]
import pyarrow.parquet as pq  # type: ignore[import-untyped]

from mdsfs.convert.inputs.model import Advance, Block, Reading, Record, RecordError
from mdsfs.convert.inputs.stored_file import InputFile, OneFile
from mdsfs.errors import DatasetError
from mdsfs.formats.arrow_columns import (
    LIST,
    is_pandas_index,
    leaves,
    parquet_batches,
    python_values,
)

_BUFFER_BYTES = 4 << 20
_MAX_BLOCK_ROWS = 2048


class Parquet(OneFile):
    can_split = True

    def blocks(self, span: range, reading: Reading, advance: Advance) -> Iterator[Block]:
        file = self._open()
        names = file.schema_arrow.names
        wanted = wanted_columns(self.name, names, reading)
        groups = self._row_groups(file, span)
        total = sum(file.metadata.row_group(group).num_rows for group in groups)
        limits = _MAX_BLOCK_ROWS, reading.block_bytes
        try:
            for batch in parquet_batches(
                partial(self._open, file.metadata), groups, wanted, limits
            ):
                advance(len(span) * len(batch) // total)
                yield block_of(batch, reading)
        except (pa.ArrowException, OSError) as error:
            raise RecordError(f"{error}. Get an undamaged copy of the file") from None

    def place(self, span: range, number: int) -> str:
        file = self._open()
        before = range(self._row_groups(file, span).start)
        number += sum(file.metadata.row_group(group).num_rows for group in before)
        return f"{self.name}, row {number + 1}"

    def _open(self, metadata: Any = None, **options: str) -> Any:
        try:
            return pq.ParquetFile(
                Seekable(self._file),
                buffer_size=_BUFFER_BYTES,
                pre_buffer=False,
                page_checksum_verification=True,
                metadata=metadata,
                **options,
            )
        except (pa.ArrowException, OSError) as error:
            raise DatasetError(f"{self.name} is not a whole Parquet file: {error}") from None

    def _row_groups(self, file: Any, span: range) -> range:
        """A span has the same share of the row groups as of the bytes."""
        count: int = file.num_row_groups
        return range(span.start * count // self.size, span.stop * count // self.size)


class Seekable(io.RawIOBase):
    """Presents a file in a store to pyarrow. Each read is one request."""

    def __init__(self, file: InputFile) -> None:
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


def wanted_columns(url: str, names: list[str], reading: Reading) -> list[str]:
    if len(set(names)) < len(names):
        raise DatasetError(f"{url} has two columns of one name: rename one")
    names = [name for name in names if not is_pandas_index(name)]
    # If no name matches, reading them all lets the message say which columns there are.
    asked = {*(reading.columns or ())} | {n.partition(".")[0] for n in reading.columns or ()}
    return [name for name in names if name in asked] or names


def block_of(batch: Any, reading: Reading) -> Block:
    """Takes an Arrow record batch."""
    encodings, structs = {}, set[tuple[str, ...]]()
    for leaf in leaves(batch.slice(0, 0)):
        structs.update(leaf.path[:depth] for depth in range(1, len(leaf.path)))
        if match := LIST.fullmatch(leaf.kind):
            encodings[leaf.name] = "ndarray:" + match[1].replace("bool", "uint8")
    records = partial(_records, batch, reading.for_map)
    return Block(len(batch), records, encodings, structs)


def _records(batch: Any, for_map: bool) -> Iterator[Record]:
    records: list[Record] = [{} for _ in range(len(batch))]
    try:
        for leaf in leaves(batch):
            # --map gets a flat list as Python's, and may change an array.
            is_tensor = "," in leaf.kind or leaf.path[0] in _tensors(batch.schema)
            values = python_values(leaf, arrays=is_tensor or not for_map)
            if for_map and is_tensor:
                values = [v.copy() if isinstance(v, np.ndarray) else v for v in values]
            holders = records
            for key in leaf.path[:-1]:
                holders = [holder.setdefault(key, {}) for holder in holders]
            for holder, value in zip(holders, values, strict=True):
                holder[leaf.path[-1]] = value
        for name, column in zip(batch.schema.names, batch.columns, strict=True):
            for row in np.flatnonzero(column.is_null()) if column.null_count else ():
                records[row][name] = None
    except (pa.ArrowException, ValueError, OverflowError) as error:
        raise RecordError(
            f"a value in the {len(batch)} rows from here cannot be read ({error}). "
            "Leave its column out with --columns"
        ) from None
    yield from records


def _tensors(schema: Any) -> set[str]:
    return {field.name for field in schema if isinstance(field.type, pa.FixedShapeTensorType)}
