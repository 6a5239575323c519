"""The `json` leaf: lists and mappings in a binary form of litdata's own, served as JSON.

A value is JSON text if its first byte is above 32. Otherwise that byte is one of the tags below.
Counts and lengths are u32, and a string is its length and then UTF-8.
"""

import json
import struct
from typing import Any

import numpy as np

from mdsfs.errors import MalformedError
from mdsfs.formats.encodings.plain import Json, Rendered, dump_json
from mdsfs.formats.limits import MAX_SHARD_BYTES

_TEXT, _STRINGS, _MAPPING, _RECORDS = 0, 1, 5, 6
_LISTS = {2: np.dtype("<i8"), 3: np.dtype("<f8"), 4: np.dtype("?")}
# Within records, the same scalars have tags of their own.
_STRING, _NULL = (7, 17), (11, 16)
_NUMBERS = {8: "<q", 18: "<q", 9: "<d", 19: "<d", 10: "?", 20: "?"}
_LAST_TAG = 32
_PICKLE = b"\x80"
_JSON = Json("json")


class JsonLeaf(Rendered):
    def __init__(self) -> None:
        super().__init__("json", "json")

    def render(self, stored: bytes) -> bytes:
        if stored.startswith(_PICKLE):
            raise MalformedError("it is stored as a pickle, which mdsfs never loads")
        if not stored or stored[0] > _LAST_TAG:
            return stored
        reader = _Reader(stored)
        try:
            text = dump_json(reader.value())
        except (ValueError, RecursionError) as error:
            raise MalformedError(f"it is not a valid json leaf: {error}") from None
        if reader.position != len(stored):
            raise MalformedError(f"it has {len(stored)} bytes, but ends after {reader.position}")
        return text

    def to_json(self, stored: bytes) -> bytes:
        return _JSON.to_json(self.render(stored))


class _Reader:
    def __init__(self, stored: bytes) -> None:
        self._stored = stored
        self._key_bytes = 0
        self.position = 0

    def _take(self, size: int) -> bytes:
        start, self.position = self.position, self.position + size
        if self.position > len(self._stored):
            raise ValueError("it is cut short")
        return self._stored[start : self.position]

    def _count(self) -> int:
        return int.from_bytes(self._take(4), "little")

    def _string(self) -> str:
        return self._take(self._count()).decode()

    def value(self) -> Any:
        tag = self._take(1)[0]
        if tag in _STRING:
            return self._string()
        if tag in _NULL:
            return None
        if layout := _NUMBERS.get(tag):
            return struct.unpack(layout, self._take(struct.calcsize(layout)))[0]
        if tag in _LISTS:
            dtype = _LISTS[tag]
            return np.frombuffer(self._take(self._count() * dtype.itemsize), dtype).tolist()
        if tag == _TEXT:
            return json.loads(self._string())
        if tag == _STRINGS:
            return [self._string() for _ in range(self._count())]
        if tag == _MAPPING:
            return {self._string(): self.value() for _ in range(self._count())}
        if tag == _RECORDS:
            return self._records()
        raise ValueError(f"the tag {tag} is unknown")

    def _records(self) -> list[dict[str, Any]]:
        count = self._count()
        keys = [self._string() for _ in range(self._count())]
        # The keys are stored once but JSON repeats them for each record, so they need a limit.
        self._key_bytes += count * sum(map(len, keys))
        if not keys or self._key_bytes > MAX_SHARD_BYTES // 16:
            raise ValueError("its records have no keys, or too many")
        return [{key: self.value() for key in keys} for _ in range(count)]
