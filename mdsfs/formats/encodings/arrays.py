"""Arrays, which are served as `.npy` files."""

import json
import math
import struct
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from mdsfs.errors import MalformedError
from mdsfs.formats.block import Block
from mdsfs.formats.encodings.npy import (
    MAX_HEADER_SIZE,
    MAX_STANDARD_RANK,
    STANDARD_HEADER_SIZE,
    npy_header,
)
from mdsfs.formats.encodings.plain import UNDECIDED, RawBytes, require_header
from mdsfs.formats.model import Encoding, Ints, Outline, Read, Shapes
from mdsfs.runtime.memory import MemoryCache

ArrayHeader = tuple[np.dtype[Any], tuple[int, ...], int]
"""An array's dtype, its shape, and the length of the stored header before its elements."""

BFLOAT16 = "bfloat16"

_FIRST_READ = 64
"""Enough for nearly every stored header, so that one read is usually all that it takes."""

# An empty array of shape (n, 0) is n lists in JSON, and nothing in the shard bounds n.
_MAX_EMPTY_LISTS = 1 << 20

# Every read of an array needs a .npy header, which is slow to make, and the shapes repeat.
_outlines = MemoryCache[ArrayHeader, Outline](8 << 20, lambda _: 600)


class Array(RawBytes, ABC):
    is_array = True
    max_growth: int | None = MAX_HEADER_SIZE

    def __init__(self, name: str, dtype: np.dtype[Any] | None) -> None:
        super().__init__(name, "npy")
        self.dtype = dtype

    @abstractmethod
    def parse_header(self, read: Read, start: int, size: int) -> ArrayHeader:
        """Reads the value's own header, without checking it against the value's size."""

    def outline(self, read: Read, start: int, size: int) -> Outline:
        dtype, shape, skip = header = self.parse_header(read, start, size)
        if (outline := _outlines.peek(header)) is None:
            _outlines.put(header, outline := Outline(skip, npy_header(dtype, shape)))
        if size != (expected := skip + math.prod(shape) * dtype.itemsize):
            raise MalformedError(
                f"it has {size} bytes, but a {dtype} array of shape {shape} takes {expected}"
            )
        return outline

    def render(self, stored: bytes) -> bytes:
        outline = self.outline(reader_of(stored), 0, len(stored))
        return b"".join((outline.header or b"", memoryview(stored)[outline.skip :]))

    def to_json(self, stored: bytes) -> bytes:
        read = reader_of(stored)
        self.outline(read, 0, len(stored))
        dtype, shape, skip = self.parse_header(read, 0, len(stored))
        try:
            array = np.frombuffer(stored, dtype, offset=skip).reshape(shape)
        except ValueError as error:  # Before numpy 2, an array had at most 32 axes.
            raise MalformedError(str(error)) from None
        return array_to_json(array)


class ShapedArray(Array):
    """Each value is a prefix that gives its dtype and rank, then its dimensions and elements."""

    def __init__(self, name: str, dtype: np.dtype[Any] | None, prefix_size: int) -> None:
        super().__init__(name, dtype)
        self._prefix_size = prefix_size
        self._prefixes: dict[bytes, tuple[np.dtype[Any], struct.Struct]] = {}

    @abstractmethod
    def parse_prefix(self, prefix: bytes) -> tuple[np.dtype[Any], str, int]:
        """Returns the dtype, the `struct` format of one dimension (such as `<I`), and the rank."""

    def with_bfloat16(self) -> "ShapedArray":
        """Returns this encoding as it is once --column-dtype has asked for bfloat16."""
        return self

    def parse_header(self, read: Read, start: int, size: int) -> ArrayHeader:
        head = read(start, size if size < _FIRST_READ else _FIRST_READ)
        prefix = head[: self._prefix_size]
        if prefix not in self._prefixes:
            require_header(size, self._prefix_size, "an array")
            dtype, word, rank = self.parse_prefix(prefix)
            self._prefixes[prefix] = dtype, struct.Struct(f"{word[0]}{rank}{word[1]}")
        dtype, dimensions = self._prefixes[prefix]
        skip = self._prefix_size + dimensions.size
        if skip > len(head):
            require_header(size, skip, "an array")
            head = read(start, skip)
        return dtype, dimensions.unpack_from(head, self._prefix_size), skip

    def measure_many(self, block: Block, starts: Ints, sizes: Ints) -> tuple[Ints | int, Ints]:
        skips, file_sizes = np.zeros_like(sizes), np.full_like(sizes, UNDECIDED)
        readable = np.flatnonzero(sizes >= self._prefix_size)
        for (dtype, word, rank), chosen in self._group_by_prefix(block, starts[readable]):
            skip = self._prefix_size + rank * struct.calcsize(word)
            rows = readable[chosen & (sizes[readable] > skip) & (rank <= MAX_STANDARD_RANK)]
            shapes = block.gather(starts[rows] + self._prefix_size, word, rank)
            # An integer product could overflow to the right size. Floats are exact below 2**53.
            with np.errstate(over="ignore", invalid="ignore"):
                expected = shapes.prod(axis=1, dtype=np.float64) * dtype.itemsize
            rows = rows[expected == sizes[rows] - skip]
            skips[rows], file_sizes[rows] = skip, sizes[rows] - skip + STANDARD_HEADER_SIZE
        return skips, file_sizes

    def dtype_chars(self, block: Block, starts: Ints, sizes: Ints) -> Ints:
        """Returns `ord(dtype.char)` of each of these values, which `outline` must have checked."""
        chars = np.zeros_like(starts)
        for (dtype, _, _), chosen in self._group_by_prefix(block, starts):
            chars[chosen] = ord(dtype.char)
        return chars

    def kinds(self, block: Block, starts: Ints) -> set[tuple[np.dtype[Any], int]]:
        """Returns the dtypes and ranks among these values, which `outline` must have checked."""
        return {(dtype, rank) for (dtype, _, rank), _ in self._group_by_prefix(block, starts)}

    def shapes(self, block: Block, starts: Ints, rows: Ints) -> Iterator[Shapes]:
        """Yields the shapes of those of these checked values that do not have exactly one axis."""
        for (_, word, rank), chosen in self._group_by_prefix(block, starts):
            if rank != 1:
                shapes = block.gather(starts[chosen] + self._prefix_size, word, rank)
                yield rows[chosen], shapes.astype(np.int64)

    def _group_by_prefix(
        self, block: Block, starts: Ints
    ) -> Iterator[tuple[tuple[np.dtype[Any], str, int], NDArray[np.bool_]]]:
        """Yields each valid prefix, parsed, with a mask of the values that have it."""
        prefixes = block.gather(starts, f"<u{self._prefix_size}", 1)[:, 0]
        for prefix in set(prefixes.tolist()):
            with suppress(MalformedError):
                yield (
                    self.parse_prefix(prefix.to_bytes(self._prefix_size, "little")),
                    prefixes == prefix,
                )


class BareArray(Array):
    """An array with no stored header. It has a fixed shape, or else it is flat, of any length."""

    def __init__(
        self, name: str, dtype: np.dtype[Any], shape: tuple[int, ...] | None = None
    ) -> None:
        super().__init__(name, dtype)
        self._dtype = dtype
        self.shape = shape
        self._header_size = STANDARD_HEADER_SIZE if shape is None else len(npy_header(dtype, shape))
        self.max_growth = self._header_size
        if shape is not None:
            self.value_size = math.prod(shape) * dtype.itemsize
            self.file_size = self._header_size + self.value_size

    def parse_header(self, read: Read, start: int, size: int) -> ArrayHeader:
        return self._dtype, self.shape or (size // self._dtype.itemsize,), 0

    def measure_many(self, block: Block, starts: Ints, sizes: Ints) -> tuple[Ints | int, Ints]:
        valid = sizes == self.value_size if self.shape else sizes % self._dtype.itemsize == 0
        return 0, np.where(valid, sizes + self._header_size, UNDECIDED)


class Widened(ShapedArray):
    """An array whose elements `widen` has turned into `dtype`. Its stored header is unchanged."""

    def __init__(self, stored: ShapedArray, dtype: np.dtype[Any]) -> None:
        super().__init__(stored.name, dtype, stored._prefix_size)
        self._stored = stored
        self._dtype = dtype

    def parse_prefix(self, prefix: bytes) -> tuple[np.dtype[Any], str, int]:
        dtype, word, rank = self._stored.parse_prefix(prefix)
        if not can_widen(dtype, self._dtype):
            raise MalformedError(
                f"it is {dtype}, which --column-dtype cannot widen to {self.dtype}"
            )
        return self._dtype, word, rank


class MixedArrays(RawBytes):
    """Describes a column that shards store in different ways. Only their own encodings read it."""

    is_array = True
    max_growth: int | None = MAX_HEADER_SIZE

    def __init__(self, first: Encoding, second: Encoding) -> None:
        names = dict.fromkeys([*first.name.split("+"), second.name])
        super().__init__("+".join(names), "npy")
        self.dtype = first.dtype
        if first.shape == second.shape:
            self.shape, self.value_size = first.shape, first.value_size
            self.file_size = first.file_size


def dtype_named(name: str) -> np.dtype[Any]:
    """numpy lacks bfloat16. ml_dtypes adds it, with the kind `V`, so a `.npy` file says `<V2`."""
    if name == BFLOAT16:
        import_module("ml_dtypes")
    dtype: np.dtype[Any] = np.dtype(name)
    return dtype if name == BFLOAT16 else dtype.newbyteorder("<")


def can_widen(dtype: np.dtype[Any], wider: np.dtype[Any]) -> bool:
    """Whether `wider` holds every value of `dtype`. Integers never become floats.

    But a writer that lacks bfloat16 stores its bits as 16-bit integers, so those count as bfloat16.
    """
    if wider.name == BFLOAT16:
        return dtype.name in (BFLOAT16, "uint16", "int16")
    same_kind = dtype.kind == wider.kind or (dtype.kind, wider.kind) == ("u", "i")
    return same_kind and bool(np.can_cast(dtype, wider))


def widen(encoding: Array, wider: np.dtype[Any], stored: bytes) -> bytes:
    """Returns a stored array with wider elements, after the header that it had."""
    read = reader_of(stored)
    try:
        encoding.outline(read, 0, len(stored))
    except MalformedError:
        # Left as it is, its size could happen to be right for the wider dtype. One byte never is.
        return b"\0"
    dtype, _, skip = encoding.parse_header(read, 0, len(stored))
    if dtype == wider or wider.name == BFLOAT16 or not can_widen(dtype, wider):
        return stored
    return stored[:skip] + np.frombuffer(stored, dtype, offset=skip).astype(wider).tobytes()


def reader_of(stored: bytes) -> Read:
    return lambda offset, size: stored[offset : offset + size]


def array_to_json(array: NDArray[Any]) -> bytes:
    if not array.size and math.prod(array.shape[: array.shape.index(0)]) > _MAX_EMPTY_LISTS:
        raise MalformedError(f"an empty array of shape {array.shape} is too long as JSON")
    if array.dtype.kind == "V":
        array = array.astype(np.float32)  # It holds every bfloat16 exactly.
    if array.dtype.kind == "c":
        if array.ndim == 64:
            raise MalformedError("it has no axis to spare for the real and imaginary parts")
        array = np.stack((array.real, array.imag), axis=-1)
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        # msgspec is many times faster, but would write NaN and the infinities as null.
        return json.dumps(array.tolist(), separators=(",", ":")).encode()
    return msgspec.json.encode(array.tolist())
