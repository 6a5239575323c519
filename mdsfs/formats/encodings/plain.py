"""Values that are served as they are stored: bytes, media files, pickles, text and JSON."""

import json
from base64 import b64encode
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np

from mdsfs.errors import MalformedError
from mdsfs.formats.block import Block
from mdsfs.formats.model import Ints, Outline, Read

UNDECIDED = -1
"""What `measure_many` gives for a value that `outline` and `measure` must check singly."""
ABSENT = -2
"""What it gives for a value that is not there."""

AS_STORED = Outline(0, b"")
RENDERED = Outline(0, None)


def _json_form(value: Any) -> object:
    """Older releases of pyarrow give a float16 as numpy's scalar, which base64 would accept."""
    return value.item() if isinstance(value, np.floating) else b64encode(value).decode()


_encode = json.JSONEncoder(separators=(",", ":"), default=_json_form).encode


def dump_json(value: object) -> bytes:
    """Writes compact JSON, with bytes as base64, as they are in `rows/`."""
    return _encode(value).encode()


def require_header(size: int, header_size: int, what: str) -> None:
    if size < header_size:
        raise MalformedError(f"{size} bytes are too few for the header of {what}")


class RawBytes:
    """The `Encoding` of bytes that mdsfs does not parse, and the base class of all the others."""

    is_array = False
    is_nullable = False
    dtype: np.dtype[Any] | None = None
    shape: tuple[int, ...] | None = None
    max_growth: int | None = 0

    def __init__(self, name: str, extension: str, size: int | None = None) -> None:
        self.name = name
        self.extension = extension
        self.value_size = size
        self.file_size = size

    def outline(self, read: Read, start: int, size: int) -> Outline:
        return AS_STORED

    def render(self, stored: bytes) -> bytes:
        return stored

    def to_json(self, stored: bytes) -> bytes:
        return b'"%b"' % b64encode(stored)

    def measure(self, read: Read, start: int, size: int) -> int:
        """Returns the length of what `render` gives, for a value whose outline has no header."""
        return size

    def measure_many(self, block: Block, starts: Ints, sizes: Ints) -> tuple[Ints | int, Ints]:
        """Returns each value's `Outline.skip`, and the size of each value's file in `samples/`."""
        return 0, sizes


class Unknown(RawBytes):
    """Bytes whose type mdsfs cannot tell. `reason` finishes a sentence about the encoding."""

    def __init__(
        self, name: str, size: int | None = None, reason: str = "is unknown or redefined"
    ) -> None:
        super().__init__(name, "bin", size)
        self.reason = reason


class Rendered(RawBytes):
    """`render` makes the file in `samples/`. `values/` has it as stored, even if malformed."""

    max_growth = None

    def outline(self, read: Read, start: int, size: int) -> Outline:
        return RENDERED

    def measure(self, read: Read, start: int, size: int) -> int:
        return len(self.render(read(start, size)))

    def measure_many(self, block: Block, starts: Ints, sizes: Ints) -> tuple[Ints | int, Ints]:
        return 0, np.full_like(sizes, UNDECIDED)


class Text(RawBytes):
    """UTF-8 text. In `rows/` it is the result of `parse`, which is a string or a number."""

    def __init__(self, name: str, parse: Callable[[str], str | float] = str) -> None:
        super().__init__(name, "txt")
        self._parse = parse
        self.is_string = parse is str

    def to_json(self, stored: bytes) -> bytes:
        try:
            value = self._parse(stored.decode())
        except ValueError as error:
            raise MalformedError(f"it is not valid {self.name}: {error!s:.200}") from None
        # msgspec would write NaN and the infinities as null.
        return msgspec.json.encode(value) if isinstance(value, str) else json.dumps(value).encode()


class Json(RawBytes):
    def __init__(self, name: str, size: int | None = None) -> None:
        super().__init__(name, "json", size)

    def to_json(self, stored: bytes) -> bytes:
        # Without this check, a value such as `1, "label": 2` would add a key to its row.
        try:
            json.loads(stored.decode(), parse_int=len)
        except (ValueError, RecursionError) as error:
            raise MalformedError(f"it is not valid JSON: {error}") from None
        return stored
