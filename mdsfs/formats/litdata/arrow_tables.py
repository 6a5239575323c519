"""Unpacks datasets of plain records, which litdata stores as Arrow tables if it has pyarrow.

Only a chunk's own bytes tell whether it holds a table or pytrees, so both become raw shards with
the same columns. A table can hold nulls, so a field that can be null becomes a `json` column.
"""

import io
import pickle
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mdsfs.errors import DamagedError, DatasetError, MalformedError
from mdsfs.formats.encodings.arrays import reader_of
from mdsfs.formats.litdata import chunks
from mdsfs.formats.litdata.data_spec import Path, column_name
from mdsfs.formats.litdata.encodings import litdata_encoding
from mdsfs.formats.litdata.framing import PytreeFraming
from mdsfs.formats.litdata.json_leaf import dump_json
from mdsfs.formats.model import ShardEntry, Unpacked

_ARROW_MAGIC = b"LDARW01\0"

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
            "this LitData dataset is stored as Arrow tables; run `pip install 'mdsfs[arrow]'`"
        ) from None
    return pyarrow


class RecordUnpacker:
    """`fields` has the `leaves` of the first sample, then the fields of later samples alone."""

    def __init__(self, leaves: Sequence[Field], types: Mapping[str, Any]) -> None:
        self._leaves = leaves
        nullable = dict(_nullability(types, (), inherited=False))
        self.fields = [
            Field(leaf.path, "json")
            if nullable.get(leaf.path) and leaf.serializer != "pickle"
            else leaf
            for leaf in leaves
        ]
        taken = {leaf.path[: depth + 1] for leaf in leaves for depth in range(len(leaf.path))}
        late = (path for path, can in nullable.items() if can and path not in taken)
        self.fields += [Field(path, "json") for path in late]
        self._sizes = struct.Struct(f"<{len(self.fields)}I")

    def unpack(self, samples: int, stored: Iterator[bytes]) -> Unpacked:
        stream = chunks.decompressed_stream(stored)
        if (chunk := stream.peek_all()).endswith(_ARROW_MAGIC):
            return self._build_shard(self._from_table(chunk), samples)
        if self.fields == self._leaves:
            return chunks.unpack_samples(stream, samples)
        return self._build_shard(self._from_pytrees(stream, samples), samples)

    def _build_shard(self, rows: Iterable[Sequence[bytes] | None], samples: int) -> Unpacked:
        body, lengths = io.BytesIO(), []
        for values in rows:
            # A malformed sample becomes an empty one, which the schema also finds malformed.
            sample = b"".join([self._sizes.pack(*map(len, values)), *values]) if values else b""
            lengths.append(body.write(sample))
            chunks.check_size(body.tell())
            if len(lengths) > samples:
                break
        if len(lengths) != samples:
            raise DamagedError(f"it does not have the {samples} samples that the index gives it")
        body.seek(0)
        blocks = iter(lambda: body.read(1 << 20), b"")
        return chunks.build_raw_shard(np.array(lengths, np.int64), None, blocks)

    def _from_table(self, chunk: bytes) -> Iterator[Sequence[bytes]]:
        arrow = import_arrow()
        stop = max(0, len(chunk) - len(_ARROW_MAGIC) - 4)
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

    def _from_pytrees(
        self, stream: chunks.ByteStream, samples: int
    ) -> Iterator[Sequence[bytes] | None]:
        size, pieces = chunks.unpack_samples(stream, samples)
        read = reader_of(b"".join(pieces))
        encodings = [e for leaf in self._leaves if (e := litdata_encoding(leaf.serializer))]
        schema = PytreeFraming([column_name(leaf.path) for leaf in self._leaves], encodings)
        schema.offsets(read, ShardEntry(samples, size, {}, (), schema))
        late = [b"null"] * (len(self.fields) - len(self._leaves))
        for row in range(samples):
            try:
                columns = zip(self.fields, encodings, schema.locate(read, row), strict=False)
                yield [
                    read(*span)
                    if field.serializer == encoding.name
                    else encoding.to_json(read(*span))
                    for field, encoding, span in columns
                ] + late
            except MalformedError:
                yield None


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
