"""The layout of one shard as a tar archive, any stretch of which can be made by itself.

    member:   [GNU long name: a header, the name, zeros] | header | the file in samples/ | zeros
    archive:  each sample's members, in column order | 1,024 zeros

Every part is a whole number of 512-byte blocks.
"""

import tarfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from mdsfs.errors import DamagedError, MalformedError
from mdsfs.formats.columns import folder_name
from mdsfs.formats.model import (
    MALFORMED,
    Column,
    Encoding,
    Ints,
    Read,
    Schema,
    ShardTable,
    bounds_of,
)
from mdsfs.scan.token_columns import touched

BLOCK = 512
END_MARK = 2 * BLOCK

_DIGITS = 10
_PADDING = [bytes(-size % BLOCK) for size in range(BLOCK)]

# A read makes the members at its ends whole and trims them, unless they are larger than this.
_SMALL_MEMBER = 64 << 10


def padded(size: int) -> int:
    return size + -size % BLOCK


class Member:
    """What a column's members share: all of the header but the index, size and checksum."""

    def __init__(self, column: Column, modified: int) -> None:
        self.encoding = column.encoding
        self.is_array = column.encoding.is_array
        name = f"{0:0{_DIGITS}d}.{folder_name(column.name)}.{column.encoding.extension}"
        info = tarfile.TarInfo(name)
        info.mtime = modified
        blocks = info.tobuf(tarfile.GNU_FORMAT, "utf-8")
        self.header_size = len(blocks)
        header = blocks[-BLOCK:]
        self.checksum = int(header[148:154], 8)
        """With an index and a size of 0. Each digit of the real ones adds its value."""
        self._name, self._rest = header[_DIGITS:124], header[154:]
        self._numbers = b"%011o" + header[135:148].replace(b"%", b"%%") + b"%06o"
        self._long_name = blocks[:-BLOCK]

    def header(self, index: bytes, size: int, checksum: int) -> tuple[bytes, ...]:
        """In pieces, as formatting all 512 bytes would take a third of an archive's time."""
        pieces = index, self._name, self._numbers % (size, checksum), self._rest
        if self._long_name:
            return self._long_name[:BLOCK], index, self._long_name[BLOCK + _DIGITS :], *pieces
        return pieces


def size_bound(members: Sequence[Member], samples: int, raw_size: int | None) -> int | None:
    """A size that the archive cannot exceed, if the index alone gives one."""
    if not samples or not members:
        return END_MARK
    if raw_size is None:
        return None
    growth = 0
    for member in members:
        encoding = member.encoding
        if encoding.max_growth is None:
            return None
        if encoding.file_size is not None and encoding.value_size is not None:
            growth += member.header_size + padded(encoding.file_size) - encoding.value_size
        else:
            growth += member.header_size + encoding.max_growth + BLOCK - 1
    return padded(raw_size + samples * growth) + END_MARK


def member_sizes(members: Sequence[Member], file_sizes: Ints) -> Ints:
    """Given, and giving, a row for each sample."""
    headers: Ints = np.array([member.header_size for member in members])
    return file_sizes + -file_sizes % BLOCK + headers


def checked_sizes(
    columns: Sequence[Column], first: int, sizes: Sequence[NDArray[np.uint32]]
) -> Ints:
    """Each column's file sizes as a row for each sample. Leaving a bad one out would hide it."""
    rows = np.stack(sizes, axis=1, dtype=np.int64)
    if rows.max() == MALFORMED:
        row, column = np.argwhere(rows == MALFORMED)[0].tolist()
        raise MalformedError(
            f"column {columns[column].name!r} of sample {first + row} is malformed, "
            "so its shard has no tar archive"
        )
    return rows


def _digit_sums(numbers: Ints, base: int) -> Ints:
    sums = np.zeros_like(numbers)
    while numbers.any():
        numbers, digits = np.divmod(numbers, base)
        sums += digits
    return sums


@dataclass(slots=True)
class Rendered:
    """A reader's last large file that had to be made whole, as its next read will want it too."""

    latest: tuple[int, bytes] = (-1, b"")


class Archive:
    """Of a shard with samples and columns, the first of whose samples is `first`."""

    def __init__(
        self, members: Sequence[Member], first: int, schema: Schema, table: ShardTable, read: Read
    ) -> None:
        self._members = members
        self._first = first
        columns = [table.columns[column.name] for column in schema.columns]
        sizes = checked_sizes(schema.columns, first, [column.file_sizes for column in columns])
        self._bounds = bounds_of(member_sizes(members, sizes).ravel())

        # A table tells where values end, but not where those with a header begin. They lie end
        # to end, with the same gap before each sample's first.
        values = np.stack([column.starts for column in columns], axis=1, dtype=np.int64)
        stops = values + np.stack([column.value_sizes for column in columns], axis=1)
        starts = np.roll(stops, 1)
        starts[0, 0] = schema.locate(read, 0)[0][0]
        if len(starts) > 1:
            starts[1:, 0] += schema.locate(read, 1)[0][0] - starts[1, 0]

        checksums = _digit_sums(sizes, 8) + [member.checksum for member in members]
        checksums += _digit_sums(np.arange(first, first + len(sizes)), 10)[:, None]
        facts = np.stack((starts, values, stops, sizes, checksums), axis=2)
        self._facts = facts.astype(np.uint32).reshape(-1, 5)
        """A row for each member. The first three are places in the shard."""
        self._end = int(self._bounds[-1])
        self.size = self._end + END_MARK
        self.nbytes = self._bounds.nbytes + self._facts.nbytes

    def read(self, read: Read, offset: int, size: int, rendered: Rendered) -> bytes:
        """Zeros follow the last member for ever."""
        stop = min(offset + size, self._end)
        if offset >= stop:
            return bytes(size)
        numbers = touched(self._bounds, offset, stop - offset)
        parts: list[bytes | memoryview] = []
        tail = b""
        if self._is_large(numbers[0]):
            parts.append(self._part_of(read, numbers[0], offset, stop, rendered))
            numbers = numbers[1:]
        if numbers and self._is_large(numbers[-1]):
            tail = self._part_of(read, numbers[-1], offset, stop, rendered)
            numbers = numbers[:-1]
        if numbers:
            whole = self._whole(read, numbers)
            _trim(whole, 0, offset - int(self._bounds[numbers.start]))
            _trim(whole, -1, int(self._bounds[numbers.stop]) - stop)
            parts += whole
        made = b"".join([*parts, tail, bytes(offset + size - stop)])
        _check_length(len(made), size)
        return made

    def _is_large(self, number: int) -> bool:
        return bool(self._facts[number, 3] > _SMALL_MEMBER)

    def _whole(self, read: Read, numbers: range) -> list[bytes | memoryview]:
        """The hot path: neighbouring members, from one read of the shard."""
        facts = self._facts[numbers.start : numbers.stop]
        base = int(facts[0, 0])
        block = read(base, int(facts[-1, 2]) - base)
        view = memoryview(block)
        members, width = self._members, len(self._members)
        index, column = divmod(numbers.start, width)
        index += self._first
        digits = b"%010d" % index
        parts: list[bytes | memoryview] = []
        # A list for each member would keep the garbage collector busy.
        lists = (facts - (base, base, base, 0, 0)).T.tolist()
        for start, value, end, size, checksum in zip(*lists, strict=True):
            member = members[column]
            parts += member.header(digits, size, checksum)
            if member.is_array and (lead := _array_header(member, block[start:value], end - start)):
                parts += lead, view[value:end], _PADDING[size % BLOCK]
            else:
                parts += member.encoding.render(block[start:end]), _PADDING[size % BLOCK]
            column += 1
            if column == width:
                index, column = index + 1, 0
                digits = b"%010d" % index
        return parts

    def _part_of(
        self, read: Read, number: int, offset: int, stop: int, rendered: Rendered
    ) -> bytes:
        """What lies within the stretch of one large member."""
        start, _, end, size, checksum = self._facts[number].tolist()
        row, column = divmod(number, len(self._members))
        member = self._members[column]
        lead, skip = _lead(member.encoding, read, start, end - start, rendered)
        _check_length(len(lead) + end - start - skip, size)
        header = member.header(b"%010d" % (self._first + row), size, checksum)
        at = int(self._bounds[number])
        pieces = []
        wholes: list[bytes | range] = [*header, lead, range(start + skip, end)]
        for piece in (*wholes, _PADDING[size % BLOCK]):
            part = piece[max(offset - at, 0) : max(stop - at, 0)]
            pieces.append(read(part.start, len(part)) if isinstance(part, range) else part)
            at += len(piece)
        return b"".join(pieces)


@lru_cache(maxsize=1 << 14)
def _array_header(member: Member, stored_header: bytes, size: int) -> bytes | None:
    """An outline depends only on a value's own header and its size, and lengths repeat."""

    def read(offset: int, size: int) -> bytes:
        return stored_header[offset : offset + size].ljust(size, b"\0")

    return member.encoding.outline(read, 0, size).header


def _trim(parts: list[bytes | memoryview], end: int, excess: int) -> None:
    """Drop so many bytes, if any, from the first end (0) or the last (-1)."""
    while excess > 0:
        part = parts[end]
        if len(part) > excess:
            parts[end] = part[:-excess] if end else part[excess:]
            return
        excess -= len(parts.pop(end))


def _lead(
    encoding: Encoding, read: Read, start: int, size: int, rendered: Rendered
) -> tuple[bytes, int]:
    """The start of a file that is not as stored, and how many stored bytes it stands for."""
    outline = encoding.outline(read, start, size)
    if outline.header is not None:
        return outline.header, outline.skip
    latest = rendered.latest
    if latest[0] != start:
        latest = rendered.latest = start, encoding.render(read(start, size))
    return latest[1], size


def _check_length(made: int, expected: int) -> None:
    if made != expected:
        raise DamagedError(f"its values make {made} bytes of tar archive, not {expected}")
