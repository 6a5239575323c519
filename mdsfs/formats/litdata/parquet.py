"""Converts Parquet files, each of which is a shard.

An index by `litdata.index_parquet_dataset` does not name the columns, so they come from the footer
of one file. Each leaf of a struct is a column, and has one of these kinds:

    bool, int8 … float64    a number
    string, binary          text or bytes; dates, times and decimals are text too
    list<D>, list<D>[N]     an array of the dtype D, of any length or of N elements
    list<D>[N,M,…]          a tensor of a fixed shape, in files that have no index
    json                    anything else, and a column that has nulls according to a footer
"""

import math
import re
from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import Any

import msgspec
import numpy as np

from mdsfs.errors import DamagedError, DatasetError
from mdsfs.formats.columns import check_column_names
from mdsfs.formats.conversion import Row, build_sized_shard, collect
from mdsfs.formats.encodings.arrays import BareArray
from mdsfs.formats.encodings.numbers import NUMBER_DTYPES, Number
from mdsfs.formats.encodings.optional import NULL, PRESENT, Optional, unfit
from mdsfs.formats.encodings.plain import Json, RawBytes, Text, dump_json
from mdsfs.formats.framing import SizedFraming
from mdsfs.formats.litdata.arrow_tables import import_arrow
from mdsfs.formats.model import Incoming, ShardEntry, StoredFile, Unpacked, bounds_of
from mdsfs.formats.probes import OpenFile

Columns = tuple[tuple[str, str], ...]
"""The name and the kind of each column."""

_DTYPES = ("bool", *NUMBER_DTYPES)
_LIST = re.compile(rf"list<({'|'.join(_DTYPES)})>(?:\[(\d{{1,9}}(?:,\d{{1,9}})*)\])?")
_MAGIC = b"PAR1"
_USUAL_FOOTER_BYTES = 64 << 10
_MAX_FOOTER_BYTES = 256 << 20
_BATCH_BYTES = 8 << 20
_MAX_BATCH_ROWS = 4096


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
        with_nulls = _columns_with_nulls(parquet.metadata)
        empty = [
            (field.name, import_arrow().nulls(0, field.type)) for field in parquet.schema_arrow
        ]
        kinds = [(name, _kind(values.type)) for name, values in _leaves(empty)]
    columns = tuple((name, "json" if name in with_nulls else kind) for name, kind in kinds)
    return parquet.metadata.num_rows, columns


class ParquetShards:
    def __init__(self, probed: bytes, json_columns: Container[str]) -> None:
        columns = msgspec.json.decode(probed, type=list[tuple[str, str]])
        check_column_names([name for name, _ in columns])
        self.kinds = {name: "json" if name in json_columns else kind for name, kind in columns}
        self.schema = SizedFraming(list(self.kinds), list(map(_encoding, self.kinds.values())))

    def unpack(self, entry: ShardEntry, incoming: Incoming) -> Unpacked:
        rows = partial(self._rows, collect(incoming.chunks))
        return build_sized_shard(entry.samples, rows, incoming.progress)

    def _rows(self, content: bytes) -> Iterator[Row]:
        with _arrow_errors():
            parquet = _open(content)
            for group in range(parquet.num_row_groups):
                facts = parquet.metadata.row_group(group)
                fitting = _BATCH_BYTES * facts.num_rows // max(1, facts.total_byte_size)
                rows = min(max(1, fitting), _MAX_BATCH_ROWS)
                for batch in parquet.iter_batches(rows, [group], use_threads=False):
                    leaves = dict(_leaves(zip(batch.schema.names, batch.columns, strict=True)))
                    if odd := leaves.keys() ^ self.kinds.keys():
                        raise DamagedError(f"only some of the files have the column {min(odd)!r}")
                    columns = [_store(name, leaves[name], k) for name, k in self.kinds.items()]
                    yield from zip(*columns, strict=True)


def _open(content: bytes) -> Any:
    arrow = import_arrow()
    from pyarrow import parquet  # type: ignore[import-not-found,import-untyped,unused-ignore]

    return parquet.ParquetFile(arrow.BufferReader(content), page_checksum_verification=True)


@contextmanager
def _arrow_errors() -> Iterator[None]:
    try:
        yield
    except (import_arrow().ArrowException, OSError, ValueError, OverflowError) as error:
        raise DamagedError(f"it cannot be read as Parquet: {str(error)[:200]!r}") from None


def _columns_with_nulls(metadata: Any) -> set[str]:
    """Lists never match: their paths go on to their elements, whose count includes empty lists."""
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    columns = (group.column(n) for group in groups for n in range(group.num_columns))
    return {c.path_in_schema for c in columns if c.is_stats_set and c.statistics.null_count}


def _leaves(columns: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    for name, values in columns:
        yield from _leaves_of(name, values)


def _leaves_of(name: str, values: Any) -> Iterator[tuple[str, Any]]:
    arrow = import_arrow()
    if isinstance(values.type, arrow.BaseExtensionType) and not tensor_shape(values.type):
        yield from _leaves_of(name, values.storage)
    elif arrow.types.is_dictionary(values.type):
        yield from _leaves_of(name, values.dictionary_decode())
    elif arrow.types.is_struct(values.type):
        for field, child in zip(values.type, values.flatten(), strict=True):
            yield from _leaves_of(f"{name}.{field.name}", child)
    else:
        yield name, values


def tensor_shape(type: Any) -> list[int] | None:
    """Returns the shape of a tensor of numbers whose elements are stored in the usual order."""
    if not isinstance(type, import_arrow().FixedShapeTensorType) or not _dtype(type.value_type):
        return None
    in_order = type.permutation in (None, list(range(len(type.shape))))
    return list(type.shape) if in_order and all(type.shape) else None


def _flat(kind: str) -> str:
    match = _LIST.fullmatch(kind)
    return f"list<{match[1]}>[{math.prod(_shape(match[2]))}]" if match and match[2] else kind


def _shape(text: str) -> tuple[int, ...]:
    return tuple(map(int, text.split(",")))


def _kind(type: Any) -> str:
    types = import_arrow().types
    if shape := tensor_shape(type):
        return f"list<{_dtype(type.value_type)}>[{','.join(map(str, shape))}]"
    if dtype := _dtype(type):
        return dtype
    if str(type).endswith(("string", "string_view")) or _is_written_as_text(type):
        return "string"
    if str(type).endswith(("binary", "binary_view")) or types.is_fixed_size_binary(type):
        return "binary"
    if _is_list(type) and (dtype := _dtype(type.value_type)):
        fixed = types.is_fixed_size_list(type) and type.list_size
        return f"list<{dtype}>[{fixed}]" if fixed else f"list<{dtype}>"
    return "json"


def _dtype(type: Any) -> str | None:
    name = {"halffloat": "float16", "float": "float32", "double": "float64"}.get(
        str(type), str(type)
    )
    return name if name in _DTYPES else None


def _is_list(type: Any) -> bool:
    types = import_arrow().types
    return bool(types.is_list(type) or types.is_large_list(type) or types.is_fixed_size_list(type))


def _is_written_as_text(type: Any) -> bool:
    types = import_arrow().types
    return bool(types.is_temporal(type) or types.is_decimal(type))


def _encoding(kind: str) -> RawBytes:
    if kind == "json":
        return Json(kind)
    if kind in _DTYPES:
        return Optional(Number(kind, kind))
    if kind in ("string", "binary"):
        return Optional(Text(kind) if kind == "string" else RawBytes(kind, "bin"))
    if not (match := _LIST.fullmatch(kind)):
        raise DatasetError(f"a Parquet column has the unknown kind {kind!r:.80}")
    dtype = np.dtype(match[1]).newbyteorder("<")
    return Optional(BareArray(kind, dtype, _shape(match[2]) if match[2] else None))


def _store(name: str, values: Any, kind: str) -> list[bytes]:
    """Returns the stored form of each value of one column."""
    found = _kind(values.type)
    values = values.storage if tensor_shape(values.type) else values
    if kind == "json":
        return list(map(dump_json, values.cast(_json_type(values.type)).to_pylist()))
    if values.null_count == len(values):
        return [NULL] * len(values)
    if kind not in (found, _flat(found)):
        raise DamagedError(
            f"its column {name!r} is {found}, but {kind} in the dataset's first file"
        )
    present = iter(_store_present(values.drop_null() if values.null_count else values, kind))
    if not values.null_count:
        return list(present)
    return [next(present) if valid else NULL for valid in values.is_valid().to_pylist()]


def _store_present(values: Any, kind: str) -> list[bytes]:
    arrow = import_arrow()
    if kind in ("string", "binary"):
        text = values.cast(_json_type(values.type))
        return [PRESENT + value for value in text.cast(arrow.large_binary()).to_pylist()]
    lengths, elements = np.ones(len(values), np.int64), values
    if kind not in _DTYPES:
        lengths, elements = values.value_lengths().to_numpy(), values.flatten()
    if elements.null_count:
        return [_store_list(row.values) for row in values]
    array = elements.to_numpy(zero_copy_only=False)
    data, bounds = array.tobytes(), bounds_of(lengths) * array.itemsize
    return [PRESENT + data[start:stop] for start, stop in pairwise(bounds.tolist())]


def _store_list(elements: Any) -> bytes:
    if elements.null_count:
        return unfit("is a list with a null in it")
    return PRESENT + bytes(elements.to_numpy(zero_copy_only=False).tobytes())


def _json_type(type: Any) -> Any:
    """Returns the type with text in place of each type within it that JSON lacks."""
    arrow = import_arrow()
    if isinstance(type, arrow.BaseExtensionType):
        return _json_type(type.storage_type)
    if arrow.types.is_map(type):
        return arrow.map_(_json_type(type.key_type), _json_type(type.item_type))
    if arrow.types.is_struct(type):
        return arrow.struct([field.with_type(_json_type(field.type)) for field in type])
    if _is_list(type):
        return arrow.large_list(_json_type(type.value_type))
    return arrow.string() if _is_written_as_text(type) else type
