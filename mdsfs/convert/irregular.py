"""Samples that do not fit the columns which the first records gave.

Such a sample lacks a value, has another field, or has a float among integers. A worker encodes it
with placeholders, and puts what differs after it, so that the usual samples cost nothing more. A
shard that has any is rebuilt with columns of its own before it is stored.
"""

import struct
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from itertools import accumulate, pairwise

import msgspec
import numpy as np

from mdsfs.convert.columns import fixed_size
from mdsfs.formats.mds.absent import as_nullable, nullable_name
from mdsfs.formats.mds.encodings import encoding_named

Value = tuple[str, bytes] | None
"""An encoding and the stored bytes, or None for an absent value."""

MAX_EXACT = 1 << 53
"""float64 holds every integer up to this."""

pack_differences = msgspec.msgpack.encode
_unpack_differences = msgspec.msgpack.Decoder(dict[str, Value]).decode


def common_type(encodings: Collection[str], has_large_ints: bool) -> str:
    """The encoding that holds the values of all of these exactly."""
    if len(encodings) == 1:
        return next(iter(encodings))
    return "float64" if {*encodings} == {"int", "float64"} and not has_large_ints else "json"


def rebuilt(
    raw: memoryview, encodings: Mapping[str, str]
) -> tuple[dict[str, str], dict[str, str], list[bytes]] | None:
    """Returns the true and the stored encodings and the samples, or None if all are regular."""
    columns: dict[str, dict[int, Value]] = defaultdict(dict)
    is_regular, count = True, 0
    for count, (values, differences) in enumerate(_samples(raw, encodings), 1):
        is_regular &= not differences
        for name, value in (values | differences).items():
            columns[name][count - 1] = value
    if is_regular:
        return None
    types, stored, stored_values = {}, {}, []
    for name in sorted(columns):
        column = list(map(columns.pop(name).get, range(count)))
        types[name], stored[name], as_bytes = _column(column, encodings.get(name))
        stored_values.append(as_bytes)
    sized = [n for n, encoding in enumerate(stored.values()) if fixed_size(encoding) is None]
    head = struct.Struct(f"<{len(sized)}I")
    rows = zip(*stored_values, strict=True)
    return types, stored, [b"".join([head.pack(*(len(r[n]) for n in sized)), *r]) for r in rows]


def _samples(
    raw: memoryview, encodings: Mapping[str, str]
) -> Iterator[tuple[dict[str, Value], dict[str, Value]]]:
    fixed = list(map(fixed_size, encodings.values()))
    head = struct.Struct(f"<{fixed.count(None)}I")
    offsets = np.frombuffer(raw, "<u4", int.from_bytes(raw[:4], "little") + 1, 4).tolist()
    for start, stop in pairwise(offsets):
        stated = iter(head.unpack_from(raw, start))
        edges = list(
            accumulate((size or next(stated) for size in fixed), initial=start + head.size)
        )
        values: dict[str, Value] = {
            name: (encoding, bytes(raw[a:b]))
            for (name, encoding), (a, b) in zip(encodings.items(), pairwise(edges), strict=True)
        }
        yield values, _unpack_differences(raw[edges[-1] : stop]) if edges[-1] < stop else {}


def _column(values: list[Value], usual: str | None) -> tuple[str, str, list[bytes]]:
    """Returns a column's true encoding, the one that the shard stores, and the stored values."""
    found = {value[0] for value in values if value} or {str(usual)}
    ints = np.frombuffer(
        b"".join(value[1] for value in values if value and value[0] == "int"), "<i8"
    )
    name = common_type(found, bool(((ints > MAX_EXACT) | (ints < -MAX_EXACT)).any()))
    encodings = {one: encoding_named(one) for one in {*found, name}}

    def widened(value: Value) -> bytes | None:
        if value is None or value[0] == name:
            return value and value[1]
        if name == "json":
            return encodings[value[0]].to_json(value[1])
        return struct.pack("<d", *struct.unpack("<q", value[1]))

    stored = list(map(widened, values))
    if None not in values:
        return name, name, [value or b"" for value in stored]
    return name, nullable_name(encodings[name]), [as_nullable(encodings[name], v) for v in stored]
