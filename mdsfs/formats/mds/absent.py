"""Stores absent values in plain MDS, which has no null, and gives them back their types.

This is a stored format. In a shard where a column lacks a value, text and numbers are `json`, and
all else is a `pkl` of one of these forms, which are parsed here and never unpickled:

    None      80 05 "N."
    bytes     80 05 8e | u64 size | the bytes | "."
    an array  80 05 "cnumpy\\nndarray\\n(" | for each axis, 8a 08 and an i64 | "t" 8c 03 |
              the dtype, as in "<u2" | 96 | u64 size | the elements | 87 "R."

`Facts.columns` has the true encoding. A shard that stores another is converted as it is cached.
Booleans are always `json`, so `Facts.absent_booleans` names the shards where some are absent.
"""

import json
import re
import struct
from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mdsfs.errors import MalformedError
from mdsfs.formats.conversion import Change, with_changes
from mdsfs.formats.encodings.arrays import Array, reader_of
from mdsfs.formats.encodings.optional import NULL, PRESENT, Optional
from mdsfs.formats.encodings.plain import RawBytes, Text, dump_json
from mdsfs.formats.framing import Framing, SizedFraming
from mdsfs.formats.mds.encodings import array_head, encoding_named
from mdsfs.formats.model import Index

_NONE, _BYTES, _ARRAY = b"\x80\x05N.", b"\x80\x05\x8e", b"\x80\x05cnumpy\nndarray\n("
_ARRAY_HEAD = re.compile(
    re.escape(_ARRAY) + rb"((?:\x8a\x08.{8})+)t\x8c\x03([<|][uif][1248])\x96.{8}", re.DOTALL
)


def nullable_name(encoding: RawBytes) -> str:
    """The MDS encoding that a column has in a shard where it lacks a value."""
    return "json" if encoding.extension in ("txt", "json") else "pkl"


def as_nullable(encoding: RawBytes, stored: bytes | None) -> bytes:
    """Takes a value in `encoding`, and returns it in that of `nullable_name`."""
    if nullable_name(encoding) == "json":
        return b"null" if stored is None else encoding.to_json(stored)
    if stored is None or encoding.name == "pkl":
        return stored or _NONE
    if not isinstance(encoding, Array):
        return b"%b%b%b." % (_BYTES, struct.pack("<Q", len(stored)), stored)
    dtype, shape, skip = encoding.parse_header(reader_of(stored), 0, len(stored))
    axes = b"".join(b"\x8a\x08" + struct.pack("<q", length) for length in shape)
    size = struct.pack("<Q", len(stored) - skip)
    return b"%b%bt\x8c\x03%b\x96%b%b\x87R." % (
        _ARRAY,
        axes,
        dtype.str.encode(),
        size,
        stored[skip:],
    )


def with_true_types(index: Index, schemas: Sequence[Framing]) -> Index:
    """`schemas` are the index's own. One that has absent booleans in some shards gets a copy."""
    facts, numbers, absent = index.facts, index.schema_numbers.copy(), defaultdict(set)
    for name, shards in facts.absent_booleans.items():
        for shard in shards:
            absent[shard].add(name)
    kinds = {(number, frozenset[str]()): number for number in range(len(schemas))}
    for shard in absent.keys() & range(len(numbers)):
        kind = int(numbers[shard]), frozenset(absent[shard])
        numbers[shard] = kinds.setdefault(kind, len(kinds))
    index = replace(index, schemas=[schemas[number] for number, _ in kinds], schema_numbers=numbers)
    changed = [restored(schemas[number], facts.columns, names) for number, names in kinds]
    return with_changes(
        index, changed, dict.fromkeys(facts.absent_booleans, "bool") | facts.columns
    )


def restored(
    schema: Framing, types: Mapping[str, str], absent_booleans: Container[str]
) -> tuple[Framing, dict[int, Change]]:
    """Returns a shard's schema under its columns' true encodings, and how its values change."""
    encodings, changes = list(schema.encodings), dict[int, Change]()
    for number, (column, stored) in enumerate(zip(schema.columns, schema.encodings, strict=True)):
        if (name := types.get(column.name, stored.name)) != stored.name:
            true = encoding_named(name)
            changes[number] = partial(_restore, stored, true)
            nullable = stored.name in ("json", "pkl")
            encodings[number] = true if name == "json" else Optional(true, nullable=nullable)
        elif column.name in absent_booleans and stored.name == "json":
            changes[number] = lambda value: NULL if value == b"null" else PRESENT + value
            encodings[number] = Optional(stored, nullable=True)
    names = [column.name for column in schema.columns]
    return SizedFraming(names, encodings) if changes else schema, changes


def _restore(encoding: RawBytes, true: RawBytes, stored: bytes) -> bytes:
    try:
        value = _parse_pickle(stored) if encoding.name == "pkl" else _parse(encoding, stored)
        if true.name == "json":
            return dump_json(value.tolist() if isinstance(value, np.ndarray) else value)
        return NULL if value is None else PRESENT + _in_encoding(true, value)
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise MalformedError(f"it is not {true.name}: {error!s:.200}") from None


def _parse(encoding: RawBytes, stored: bytes) -> Any:
    return json.loads(encoding.to_json(stored))


def _parse_pickle(stored: bytes) -> bytes | NDArray[Any] | None:
    if stored == _NONE:
        return None
    if stored.startswith(_BYTES + struct.pack("<q", len(stored) - 12)):
        return stored[11:-1]
    if not (head := _ARRAY_HEAD.match(stored)):
        raise ValueError("it is not a pickle that convert wrote")
    shape = [length for (length,) in struct.iter_unpack("<2xq", head[1])]
    return np.frombuffer(stored[head.end() : -3], head[2].decode()).reshape(shape)


def _in_encoding(encoding: RawBytes, value: Any) -> bytes:
    if isinstance(encoding, Text):
        return (value if isinstance(value, str) else json.dumps(value)).encode()
    if encoding.is_array:
        if not isinstance(value, np.ndarray) or (encoding.dtype or value.dtype) != value.dtype:
            raise TypeError
        return array_head(encoding, value) + value.tobytes()
    if encoding.dtype is None:
        return bytes(memoryview(value))
    if (number := np.array(value, encoding.dtype)).item() != value and value == value:
        raise ValueError(f"{value!r} does not fit")
    return number.tobytes()
