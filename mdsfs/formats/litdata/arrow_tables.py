"""Unpacks datasets of plain records, which litdata stores as Arrow tables if it has pyarrow.

Only a chunk's own bytes tell whether it holds a table or pytrees, so both become raw shards with
the same columns. A table can hold nulls, so a field that can be null becomes a `json` column.
"""

import pickle
import struct
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any

from mdsfs.errors import DamagedError
from mdsfs.formats.arrow_columns import import_arrow
from mdsfs.formats.conversion import Row, build_sized_shard, collect, rows_of
from mdsfs.formats.encodings.plain import dump_json
from mdsfs.formats.framing import SizedFraming
from mdsfs.formats.litdata.data_spec import Path, Tree, column_name
from mdsfs.formats.litdata.encodings import litdata_encoding
from mdsfs.formats.litdata.lists import ARROW_MAGIC, json_writer
from mdsfs.formats.model import Unpacked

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


class RecordUnpacker:
    """`fields` has the `leaves` of the first sample, then the fields of later samples alone.

    Each of `whole_lists` is one field, in place of its leaves. `types` is None for a dataset that
    cannot hold tables, and that comes here only for its lists.
    """

    def __init__(
        self,
        leaves: Sequence[Field],
        types: Mapping[str, Any] | None,
        json_columns: Container[str],
        whole_lists: Mapping[Path, Tree],
    ) -> None:
        self.may_hold_tables = types is not None
        nullable = dict(_nullability(types or {}, (), inherited=False))
        self.conversions = dict.fromkeys(map(column_name, whole_lists), "json")
        self._changes: dict[int, Callable[[bytes], bytes]] = {}
        encodings = [litdata_encoding(leaf.serializer) for leaf in leaves]
        self._pytrees = SizedFraming([column_name(leaf.path) for leaf in leaves], encodings)
        # Each field has a function that makes its value from the leaves of a pytree.
        makers: dict[Field, Callable[[Row], bytes]] = {}
        for number, leaf in enumerate(leaves):
            above = (leaf.path[:depth] for depth in range(len(leaf.path)))
            if (path := next((path for path in above if path in whole_lists), None)) is not None:
                if (whole := Field(path, "json")) not in makers:
                    makers[whole] = json_writer(whole_lists[path], encodings)
                continue
            name, is_pickle = column_name(leaf.path), leaf.serializer == "pickle"
            has_nulls = nullable.get(leaf.path) and not is_pickle
            is_asked = name in json_columns and self.may_hold_tables
            if leaf.serializer != "json" and (has_nulls or is_asked):
                if not has_nulls:
                    self.conversions[name] = "json"
                # A real pickle stays as it is, and the `json` encoding refuses it.
                if not is_pickle:
                    self._changes[number] = encodings[number].to_json
                leaf = Field(leaf.path, "json")
            makers[leaf] = itemgetter(number)
        taken = {leaf.path[: depth + 1] for leaf in leaves for depth in range(len(leaf.path))}
        late = [path for path, can in nullable.items() if can and path not in taken]
        makers |= {Field(path, "json"): lambda _: b"null" for path in late}
        self.fields, self._makers = list(makers), list(makers.values())
        self._keeps_pytrees = not (self._changes or late or whole_lists)

    def from_table(self, chunk: bytes, samples: int, progress: Callable[[], None]) -> Unpacked:
        return build_sized_shard(samples, partial(self._table_rows, chunk), progress)

    def from_pytrees(self, shard: Unpacked, samples: int, progress: Callable[[], None]) -> Unpacked:
        if self._keeps_pytrees:
            return shard
        raw = collect(shard[1])

        def rows() -> Iterator[Row]:
            for values in rows_of(raw, samples, self._pytrees, self._changes):
                yield values and [make(values) for make in self._makers]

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
    for depth, key in enumerate(field.path):
        if list in map(type, rows):
            name = column_name(field.path[:depth])
            raise DamagedError(
                f"its table has {name!r} as a list, but the index names the items of that list: "
                f"give --column-dtype {name!r}=json"
            )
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
