"""Unpacks datasets of plain records, which litdata stores as Arrow tables if it has pyarrow.

Only a chunk's own bytes tell whether it holds a table or pytrees, so both become raw shards with
the same columns. A table can hold nulls, so a field that can be null becomes a `json` column.
"""

import pickle
import struct
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from mdsfs.errors import DamagedError, DatasetError
from mdsfs.formats.conversion import Row, build_sized_shard, collect, rows_of
from mdsfs.formats.encodings.plain import dump_json
from mdsfs.formats.framing import SizedFraming
from mdsfs.formats.litdata.data_spec import Path, column_name
from mdsfs.formats.litdata.encodings import litdata_encoding
from mdsfs.formats.model import Unpacked

ARROW_MAGIC = b"LDARW01\0"

# How litdata stores a value of each encoding in a chunk of pytrees.
_SERIALIZERS: Mapping[str, Callable[[Any], bytes]] = {
    "str": str.encode,
    "bytes": lambda value: b"" + value,
    "int": struct.Struct("<q").pack,
    "float": struct.Struct("<d").pack,
    "bool": {False: b"\0", True: b"\1"}.__getitem__,
    "json": dump_json,
    "pickle": lambda value: pickle.dumps(value, protocol=4),
}


@dataclass(frozen=True, slots=True)
class Field:
    path: Path
    serializer: str


def may_hold_tables(leaves: Sequence[Field], types: object) -> bool:
    """Only the releases that can write tables put `types` in the index."""
    plain = all(leaf.path and leaf.serializer in _SERIALIZERS for leaf in leaves)
    return plain and isinstance(types, dict)


def import_arrow() -> Any:
    try:
        import pyarrow.ipc  # type: ignore[import-not-found,import-untyped,unused-ignore]
    except ImportError:
        raise DatasetError(
            "this dataset needs the extra mdsfs[arrow]: run `pip install pyarrow`"
        ) from None
    return pyarrow


class RecordUnpacker:
    """`fields` has the `leaves` of the first sample, then the fields of later samples alone."""

    def __init__(
        self, leaves: Sequence[Field], types: Mapping[str, Any], json_columns: Container[str]
    ) -> None:
        nullable = dict(_nullability(types, (), inherited=False))
        self.fields = list(leaves)
        self.conversions: dict[str, str] = {}
        self._changes: dict[int, Callable[[bytes], bytes]] = {}
        encodings = [litdata_encoding(leaf.serializer) for leaf in leaves]
        self._pytrees = SizedFraming([column_name(leaf.path) for leaf in leaves], encodings)
        for number, leaf in enumerate(leaves):
            name = column_name(leaf.path)
            if leaf.serializer == "json":
                continue
            if leaf.serializer == "pickle" or not nullable.get(leaf.path):
                if name not in json_columns:
                    continue
                self.conversions[name] = "json"
            self.fields[number] = Field(leaf.path, "json")
            # A real pickle stays as it is, and the `json` encoding refuses it.
            if leaf.serializer != "pickle":
                self._changes[number] = encodings[number].to_json
        taken = {leaf.path[: depth + 1] for leaf in leaves for depth in range(len(leaf.path))}
        late = [path for path, can in nullable.items() if can and path not in taken]
        self.fields += [Field(path, "json") for path in late]
        self._late_values = [b"null"] * len(late)

    def from_table(self, chunk: bytes, samples: int, progress: Callable[[], None]) -> Unpacked:
        return build_sized_shard(samples, partial(self._table_rows, chunk), progress)

    def from_pytrees(self, shard: Unpacked, samples: int, progress: Callable[[], None]) -> Unpacked:
        if not self._changes and not self._late_values:
            return shard
        raw = collect(shard[1])

        def rows() -> Iterator[Row]:
            for values in rows_of(raw, samples, self._pytrees, self._changes):
                yield values and [*values, *self._late_values]

        return build_sized_shard(samples, rows, progress)

    def _table_rows(self, chunk: bytes) -> Iterator[Row]:
        arrow = import_arrow()
        stop = max(0, len(chunk) - len(ARROW_MAGIC) - 4)
        start = max(0, stop - int.from_bytes(chunk[stop : stop + 4], "little"))
        table = arrow.py_buffer(chunk).slice(start, stop - start)
        try:
            if chunk.startswith(b"ARROW1", start):
                file = arrow.ipc.open_file(table)
                batches = map(file.get_batch, range(file.num_record_batches))
            else:
                batches = arrow.ipc.open_stream(table)
            for batch in batches:
                batch.validate(full=True)
                if 4 * batch.num_rows > len(chunk):
                    raise DamagedError(f"its table cannot have {batch.num_rows} rows")
                rows = batch.to_pylist()
                columns = [_serialize_field(field, rows) for field in self.fields]
                yield from zip(*columns, strict=True)
        except (arrow.ArrowException, OSError, ValueError, OverflowError) as error:
            raise DamagedError(f"its Arrow table cannot be read: {error!s:.200}") from None


def _serialize_field(field: Field, rows: list[Any]) -> list[bytes]:
    for key in field.path:
        rows = [row.get(key) if isinstance(row, dict) else None for row in rows]
    try:
        return list(map(_SERIALIZERS[field.serializer], rows))
    except (TypeError, KeyError, struct.error):
        name = column_name(field.path)
        raise DamagedError(f"its column {name!r} is not all {field.serializer}") from None


def _nullability(
    fields: Mapping[str, Any], path: Path, inherited: bool
) -> Iterator[tuple[Path, bool]]:
    """Yields whether each leaf of `types` can be null, as it can if a field above it can."""
    for key, kind in fields.items():
        details = kind if isinstance(kind, dict) else {}
        nullable = inherited or bool(details.get("optional"))
        if isinstance(inner := details.get("fields"), dict):
            yield from _nullability(inner, (*path, key), nullable)
        else:
            yield (*path, key), nullable
