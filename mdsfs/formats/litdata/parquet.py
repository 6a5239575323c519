"""Converts Parquet files, each of which is a shard.

An index by `litdata.index_parquet_dataset` does not name the columns, so they come from the footer
of one file. A column has one of the kinds in `arrow_columns`, and then these marks:

    +    it has durations or Spark's times, which an earlier release wrote differently
    ?    a footer says that it has nulls, or some files lack it
"""

import math
from collections.abc import Container, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import pairwise, repeat
from typing import Any

import msgspec
import numpy as np

from mdsfs.errors import DamagedError, DatasetError
from mdsfs.formats.arrow_columns import (
    DTYPES,
    LIST,
    Leaf,
    flat_arrays,
    import_arrow,
    is_pandas_index,
    leaves,
    parquet_batches,
    partition_values,
    python_values,
    shape_of,
)
from mdsfs.formats.columns import check_column_names
from mdsfs.formats.conversion import Row, build_sized_shard, collect
from mdsfs.formats.encodings.arrays import BareArray
from mdsfs.formats.encodings.numbers import Number
from mdsfs.formats.encodings.optional import NULL, PRESENT, Optional, unfit
from mdsfs.formats.encodings.plain import Json, RawBytes, Text, dump_json
from mdsfs.formats.framing import SizedFraming
from mdsfs.formats.model import Incoming, ShardEntry, StoredFile, Unpacked
from mdsfs.formats.probes import OpenFile

Columns = tuple[tuple[str, str], ...]
"""The name and the kind of each column."""

MARKS = "+?"
NO_TYPE = "null"
"""The kind of a column that a writer saw no value of."""

_MAGIC = b"PAR1"
_USUAL_FOOTER_BYTES = 64 << 10
_MAX_FOOTER_BYTES = 256 << 20
_BATCH_ROWS_AND_BYTES = 4096, 8 << 20


def probe_columns(file: StoredFile, open_file: OpenFile) -> bytes:
    """Returns a file's `Columns` as JSON. Tensors are flat, as litdata's reader gives them."""
    return msgspec.json.encode([(name, _flat(k)) for name, k in read_footer(file, open_file)[1]])


def read_footer(file: StoredFile, open_file: OpenFile) -> tuple[int, Columns]:
    """Returns a file's number of rows, and its columns."""
    size = file.size or 0

    def tail(length: int) -> bytes:
        with open_file(file.name, range(max(0, size - length), size)) as chunks:
            return collect(chunks)

    footer = tail(_USUAL_FOOTER_BYTES) if size else b""
    length = int.from_bytes(footer[-8:-4], "little") + 8
    if not footer.endswith(_MAGIC) or length > min(size, _MAX_FOOTER_BYTES):
        raise DamagedError(f"it does not end as a Parquet file of {size:,} bytes does")
    with _arrow_errors():
        parquet = _open(_MAGIC + (footer if length <= len(footer) else tail(length)))
        groups = list(map(parquet.metadata.row_group, range(parquet.num_row_groups)))
        chunks = (group.column(n) for group in groups for n in range(group.num_columns))
        # A list's path goes on to its elements, whose count of nulls includes empty lists.
        with_nulls = {
            c.path_in_schema for c in chunks if c.is_stats_set and c.statistics.null_count
        }
        old_times = {column.path for column in parquet.schema if column.physical_type == "INT96"}
        arrow, schema, columns = import_arrow(), parquet.schema_arrow, []
        empty = arrow.RecordBatch.from_arrays(
            [arrow.nulls(0, f.type) for f in schema], schema=schema
        )
        for leaf in leaves(empty):
            name, type = leaf.name, str(leaf.values.type)
            kind = NO_TYPE if type == "null" else leaf.kind
            kind += "+" * (_is_or_holds(name, old_times) or "duration[" in type)
            kind += "?" * (leaf.kind != "json" and _is_or_holds(name, with_nulls))
            if not is_pandas_index(name):
                columns.append((name, kind))
    for name, value in partition_values(file.name).items():
        if name not in dict(columns):
            columns.append((name, "string" + "?" * (value is None)))
    # Some writers leave the file's own count at 0.
    return sum(group.num_rows for group in groups), tuple(columns)


class ParquetShards:
    def __init__(self, probed: bytes, json_columns: Container[str], has_all_columns: bool) -> None:
        """`has_all_columns` says that `probed` comes from the footers of all the files."""
        columns = msgspec.json.decode(probed, type=list[tuple[str, str]])
        check_column_names([name for name, _ in columns])
        self.kinds = {
            name: "json" + "+" * ("+" in kind) if name in json_columns or kind == NO_TYPE else kind
            for name, kind in columns
        }
        self.schema = SizedFraming(list(self.kinds), list(map(_encoding, self.kinds.values())))
        self._has_all_columns = has_all_columns

    def unpack(self, entry: ShardEntry, incoming: Incoming) -> Unpacked:
        rows = partial(self._rows, collect(incoming.chunks), incoming.form.name)
        return build_sized_shard(entry.samples, rows, incoming.progress)

    def _rows(self, content: bytes, path: str) -> Iterator[Row]:
        arrow, partitions = import_arrow(), partition_values(path)
        with _arrow_errors():
            for batch in parquet_batches(
                partial(_open, content), None, None, _BATCH_ROWS_AND_BYTES
            ):
                found = {leaf.name: leaf for leaf in leaves(batch)}
                odd = {n for n in found.keys() ^ self.kinds.keys() if not is_pandas_index(n)}
                if (odd := odd - partitions.keys()) and not self._has_all_columns:
                    raise DamagedError(f"only some of the files have the column {min(odd)!r}")
                for name in self.kinds.keys() - found.keys():
                    values = arrow.array(repeat(partitions.get(name), len(batch)), "string")
                    found[name] = Leaf((name,), "string", values)
                columns = [_store(found[name], k.rstrip(MARKS)) for name, k in self.kinds.items()]
                yield from zip(*columns, strict=True)


def _open(content: bytes, **options: str) -> Any:
    reader = import_arrow().BufferReader(content)
    from pyarrow import parquet  # type: ignore[import-not-found,import-untyped,unused-ignore]

    return parquet.ParquetFile(reader, page_checksum_verification=True, **options)


@contextmanager
def _arrow_errors() -> Iterator[None]:
    try:
        yield
    except (import_arrow().ArrowException, OSError, ValueError, OverflowError) as error:
        raise DamagedError(f"it cannot be read as Parquet: {str(error)[:200]!r}") from None


def _is_or_holds(name: str, paths: set[str]) -> bool:
    return name in paths or any(path.startswith(f"{name}.") for path in paths)


def _flat(kind: str) -> str:
    if (match := LIST.match(kind)) and match[2]:
        return f"list<{match[1]}>[{math.prod(shape_of(match[2]))}]{kind[match.end() :]}"
    return kind


def _encoding(marked: str) -> RawBytes:
    kind = marked.rstrip(MARKS)
    optional = partial(Optional, nullable=marked.endswith("?"))
    if kind == "json":
        return Json(kind)
    if kind in DTYPES:
        return optional(Number(kind, kind))
    if kind in ("string", "binary"):
        return optional(Text(kind) if kind == "string" else RawBytes(kind, "bin"))
    if not (match := LIST.fullmatch(kind)):
        raise DatasetError(f"a Parquet column has the unknown kind {kind!r:.80}")
    dtype = np.dtype(match[1]).newbyteorder("<")
    return optional(BareArray(kind, dtype, shape_of(match[2]) if match[2] else None))


def _store(leaf: Leaf, kind: str) -> list[bytes]:
    """Returns the stored form of each value of one column."""
    values = leaf.values
    if kind == "json":
        return list(map(dump_json, python_values(leaf, arrays=False)))
    if values.null_count == len(values):
        return [NULL] * len(values)
    if kind not in (leaf.kind, _flat(leaf.kind)):
        raise DamagedError(
            f"its column {leaf.name!r} is {leaf.kind}, but {kind} in the dataset's first file"
        )
    if not values.null_count:
        return _store_present(leaf)
    present = iter(_store_present(leaf._replace(values=values.drop_null())))
    return [next(present) if valid else NULL for valid in values.is_valid().to_pylist()]


def _store_present(leaf: Leaf) -> list[bytes]:
    values = leaf.values
    if leaf.kind in ("string", "binary"):
        if not str(values.type).endswith(("string", "binary")):
            values = import_arrow().array(python_values(leaf, arrays=False))
        return [PRESENT + value for value in values.cast("large_binary").to_pylist()]
    if not (match := LIST.fullmatch(leaf.kind)):
        array, bounds = values.to_numpy(zero_copy_only=False), list(range(len(values) + 1))
    elif found := flat_arrays(values, shape_of(match[2]) if match[2] else (-1,)):
        array, bounds = found
    elif len(values) == 1:
        return [unfit("is a list with a null in it")]
    else:
        rows = (leaf._replace(values=values.slice(n, 1)) for n in range(len(values)))
        return [_store_present(row)[0] for row in rows]
    data, size = array.tobytes(), array.itemsize
    return [PRESENT + data[start * size : stop * size] for start, stop in pairwise(bounds)]
