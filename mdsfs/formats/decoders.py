"""Decodes the stored values that both a mount and the loader must understand.

The loader's package has a link to this file, so it may import nothing but numpy and the standard
library. A value that is malformed raises ValueError.
"""

import json
import math
import struct
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Stored = bytes | memoryview

# For each of Pillow's modes: the dtype and the trailing axis that `np.asarray(image)` has.
_MODES: dict[bytes, tuple[str, tuple[int, ...]]] = {
    b"1": ("|b1", ()),
    **dict.fromkeys((b"L", b"P"), ("|u1", ())),
    **dict.fromkeys((b"LA", b"La", b"PA"), ("|u1", (2,))),
    **dict.fromkeys((b"RGB", b"YCbCr", b"LAB", b"HSV", b"BGR;24"), ("|u1", (3,))),
    **dict.fromkeys((b"RGBA", b"RGBa", b"RGBX", b"CMYK"), ("|u1", (4,))),
    **dict.fromkeys((b"I;16", b"I;16L", b"I;16N"), ("<u2", ())),
    b"I;16B": (">u2", ()),
    b"I": ("<i4", ()),
    b"F": ("<f4", ()),
}
_PIXELS_HEAD = struct.Struct("<III")
LONGEST_PIXELS_HEADER = _PIXELS_HEAD.size + max(map(len, _MODES))

_TEXT, _STRINGS, _MAPPING, _RECORDS = 0, 1, 5, 6
_LISTS = {2: np.dtype("<i8"), 3: np.dtype("<f8"), 4: np.dtype("?")}
# Within records, the same scalars have tags of their own.
_STRING, _NULL = (7, 17), (11, 16)
_NUMBERS = {8: "<q", 18: "<q", 9: "<d", 19: "<d", 10: "?", 20: "?"}
_LAST_TAG = 32
_PICKLE = 0x80
_MAX_KEY_BYTES = 256 << 20


class PixelsHeader(NamedTuple):
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    size: int


def parse_pixels_header(head: Stored, size: int) -> PixelsHeader:
    """`head` is the beginning of an image of `size` bytes.

        u32 width | u32 height | u32 length of the mode | the mode | the rows of pixels

    Mode `1` packs eight pixels into a byte, and starts each row on a new byte.
    """
    if size < _PIXELS_HEAD.size:
        raise ValueError(f"{size} bytes are too few for the header of an image")
    width, height, length = _PIXELS_HEAD.unpack_from(head)
    mode = bytes(head[_PIXELS_HEAD.size : LONGEST_PIXELS_HEADER][:length])
    if len(mode) != length or mode not in _MODES:
        raise ValueError(f"its image mode, {mode!r}, is unknown")
    typestr, channels = _MODES[mode]
    header = PixelsHeader(np.dtype(typestr), (height, width, *channels), _PIXELS_HEAD.size + length)
    row = (width + 7) // 8 if mode == b"1" else width * math.prod(channels) * header.dtype.itemsize
    if size != (expected := header.size + height * row):
        raise ValueError(
            f"it has {size} bytes, but a {width} by {height} image of mode {mode.decode()} "
            f"takes {expected}"
        )
    return header


def decode_pixels(stored: Stored) -> NDArray[Any]:
    """The array may share the memory of `stored`, and may be big-endian."""
    dtype, shape, skip = parse_pixels_header(stored, len(stored))
    content = np.frombuffer(stored, np.uint8)[skip:]
    if dtype.kind == "b" and len(content):
        content = np.unpackbits(content.reshape(shape[0], -1), axis=1, count=shape[1])
    return content.view(dtype).reshape(shape)


def decode_text(stored: Stored) -> str:
    return str(stored, "utf-8")


def decode_json(stored: Stored) -> Any:
    try:
        return json.loads(decode_text(stored))
    except RecursionError as error:
        raise ValueError(error) from None


def is_json_text(leaf: Stored) -> bool:
    return not leaf or _LAST_TAG < leaf[0] != _PICKLE


def decode_json_leaf(leaf: Stored) -> Any:
    """Decodes litdata's `json` leaf, which is JSON text if its first byte is above 32.

    Otherwise that byte is a tag of litdata's binary form. Its counts and lengths are u32, and a
    string is its length and then UTF-8.
    """
    if is_json_text(leaf):
        return decode_json(leaf)
    if leaf[0] == _PICKLE:
        raise ValueError("it is stored as a pickle, which mdsfs never loads")
    reader = _LeafReader(leaf)
    try:
        value = reader.value()
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not a valid json leaf: {error}") from None
    if reader.position != len(leaf):
        raise ValueError(f"it has {len(leaf)} bytes, but ends after {reader.position}")
    return value


class _LeafReader:
    def __init__(self, stored: Stored) -> None:
        self._stored = stored
        self._key_bytes = 0
        self.position = 0

    def _take(self, size: int) -> Stored:
        start, self.position = self.position, self.position + size
        if self.position > len(self._stored):
            raise ValueError("it is cut short")
        return self._stored[start : self.position]

    def _count(self) -> int:
        return int.from_bytes(self._take(4), "little")

    def _string(self) -> str:
        return decode_text(self._take(self._count()))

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
        if not keys or self._key_bytes > _MAX_KEY_BYTES:
            raise ValueError("its records have no keys, or too many")
        return [{key: self.value() for key in keys} for _ in range(count)]
