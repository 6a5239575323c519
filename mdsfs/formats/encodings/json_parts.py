"""Cuts the JSON of a large value into parts, each of which can be made by itself.

Converting a value of many megabytes at once takes ten times its size in memory, and holds
Python's lock for so long that all other reads stall.
"""

import math
from base64 import b64encode
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import msgspec
import numpy as np

from mdsfs.formats.encodings.arrays import Array, array_to_json
from mdsfs.formats.encodings.images import ImageList
from mdsfs.formats.encodings.optional import PRESENT, Optional
from mdsfs.formats.encodings.plain import Json, RawBytes, Text
from mdsfs.formats.model import Encoding, Read

PART_BYTES = 48 << 10
"""A multiple of three, so that base64 pads only the last part."""
PART_ELEMENTS = 2048

_MAX_CONTINUATION = 3
"""How many bytes of a UTF-8 character can follow its first."""


class JsonPart(NamedTuple):
    """`convert` makes it from these stored bytes, and may raise `MalformedError`."""

    start: int
    size: int
    convert: Callable[[bytes], bytes]
    json_size: int | None = None
    """Set if it is known without converting, which then cannot fail."""


def json_parts(encoding: Encoding, read: Read, start: int, size: int) -> Iterator[JsonPart | bytes]:
    """Yields what `to_json` would return, in parts that lie in the order of the stored bytes."""
    # Comparing methods keeps a subclass with a `to_json` of its own out of these shortcuts.
    to_json: object = type(encoding).to_json
    if to_json is RawBytes.to_json:
        yield b'"'
        for at, length in _cuts(start, size, PART_BYTES):
            yield JsonPart(at, length, b64encode, 4 * math.ceil(length / 3))
        yield b'"'
    elif size <= PART_ELEMENTS:
        yield JsonPart(start, size, encoding.to_json)
    elif isinstance(encoding, Optional) and read(start, 1) == PRESENT:
        yield from json_parts(encoding.present, read, start + 1, size - 1)
    elif to_json is Array.to_json and isinstance(encoding, Array):
        encoding.outline(read, start, size)
        dtype, shape, skip = encoding.parse_header(read, start, size)
        yield from _array_parts(dtype, shape, start + skip)
    elif to_json is Text.to_json and isinstance(encoding, Text) and encoding.is_string:
        yield b'"'
        for at, length in _cuts(start, size, PART_BYTES):
            convert = partial(_text_part, encoding, at == start, length)
            yield JsonPart(at, min(length + _MAX_CONTINUATION, start + size - at), convert)
        yield b'"'
    elif to_json is Json.to_json:
        _check_json(encoding, read(start, size))
        yield from (JsonPart(at, n, bytes, n) for at, n in _cuts(start, size, PART_BYTES))
    elif to_json is ImageList.to_json and isinstance(encoding, ImageList):
        yield b"["
        for number, span in enumerate(encoding.items(read, start, size)):
            yield b"," * bool(number)
            yield from json_parts(encoding.item, read, *span)
        yield b"]"
    else:
        yield encoding.to_json(read(start, size))


def _cuts(start: int, size: int, step: int) -> Iterator[tuple[int, int]]:
    return ((at, min(step, start + size - at)) for at in range(start, start + size, step))


def _array_parts(
    dtype: np.dtype[Any], shape: tuple[int, ...], start: int
) -> Iterator[JsonPart | bytes]:
    item_elements = math.prod(shape[1:])
    item_size = item_elements * dtype.itemsize
    yield b"["
    if item_elements > PART_ELEMENTS:
        for number in range(shape[0]):
            yield b"," * bool(number)
            yield from _array_parts(dtype, shape[1:], start + number * item_size)
    else:
        first, later = (partial(_array_part, dtype, shape[1:], comma) for comma in (b"", b","))
        for at, size in _cuts(
            start, shape[0] * item_size, PART_ELEMENTS // item_elements * item_size
        ):
            yield JsonPart(at, size, first if at == start else later)
    yield b"]"


def _array_part(dtype: np.dtype[Any], shape: tuple[int, ...], comma: bytes, stored: bytes) -> bytes:
    return comma + array_to_json(np.frombuffer(stored, dtype).reshape(-1, *shape))[1:-1]


def _text_part(encoding: Text, is_first: bool, size: int, stored: bytes) -> bytes:
    """A character that is cut in two belongs to the part in which it begins."""

    def next_character(at: int) -> int:
        end = min(at + _MAX_CONTINUATION, len(stored))
        return next((n for n in range(at, end) if stored[n] & 0xC0 != 0x80), end)

    return encoding.to_json(stored[0 if is_first else next_character(0) : next_character(size)])[
        1:-1
    ]


def _check_json(encoding: Encoding, stored: bytes) -> None:
    """msgspec checks without building the value. It refuses NaN, so `to_json` has the last word."""
    with suppress(ValueError, RecursionError):
        msgspec.json.decode(stored, type=msgspec.Raw)
        if stored.isascii() or stored.decode():
            return
    encoding.to_json(stored)
