"""The bytes of a scan file. This is a stored format: docs/scan.md describes it.

    "MDSFSCAN"  u32 version
    frame       header, JSON
    record ...  frame: notes on one shard, JSON; then a frame for each column with sizes
    frame       summary, JSON                 | only in a
    u64 start of the summary, "SCAN-END"      | complete scan

    frame:      u64 size, u64 xxh3-64 of the payload, payload

Records stand in any order and hold no position, so a scan grows by appending, and parts are
joined by copying.
"""

import os
import struct
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Annotated, TypeVar

import msgspec
import xxhash

from mdsfs.errors import MdsfsError
from mdsfs.formats.model import Read

VERSION = 1
MAGIC = b"MDSFSCAN"
END = b"SCAN-END"
MAX_PARTS = 10_000

_OPENING = struct.Struct("<8sI")
_FRAME = struct.Struct("<QQ")
_CLOSING = struct.Struct("<Q8s")

Count = Annotated[int, msgspec.Meta(ge=0)]
T = TypeVar("T")


class ScanError(MdsfsError):
    """A scan cannot be used. The message completes "the scan at X ..."."""


class ForeignError(ScanError):
    """The file is not one that this release wrote, so it is never written over."""


class Header(msgspec.Struct, frozen=True):
    fingerprint: str
    num_shards: Count
    dtypes: dict[str, str | None]
    """Each column's element type as the scan saw it, which `--column-dtype` can change."""
    parts: Annotated[int, msgspec.Meta(ge=1, le=MAX_PARTS)] = 1
    """Into how many parts the work was split."""


class Tokens(msgspec.Struct, frozen=True):
    """One token column, of a shard or of the whole dataset."""

    smallest: int | None
    largest: int | None
    longest: Count
    """The most tokens in one value."""
    malformed: Count | None
    """The first sample whose value is malformed."""


class Notes(msgspec.Struct, frozen=True):
    shard: Count
    tag: str
    sized: list[str]
    """The columns whose frames follow: u32 sizes in `values/`, then u32 sizes in `samples/`."""
    tokens: dict[str, Tokens]
    token_bytes: dict[str, Count]


class Summary(msgspec.Struct, frozen=True):
    """The lists have an element for each shard."""

    records: list[Count]
    tags: list[str]
    tokens: dict[str, Tokens]
    token_bytes: dict[str, list[Count]]


@dataclass(frozen=True, slots=True)
class Record:
    start: int
    stop: int
    notes: Notes


def frame(payload: bytes) -> bytes:
    return _FRAME.pack(len(payload), xxhash.xxh3_64_intdigest(payload)) + payload


def frame_size(payload_size: int) -> int:
    return _FRAME.size + payload_size


def encode_opening(header: Header) -> bytes:
    return _OPENING.pack(MAGIC, VERSION) + frame(msgspec.json.encode(header))


def encode_record(notes: Notes, sizes: Sequence[bytes]) -> bytes:
    return b"".join(map(frame, [msgspec.json.encode(notes), *sizes]))


def encode_closing(summary: Summary, start: int) -> bytes:
    return frame(msgspec.json.encode(summary)) + _CLOSING.pack(start, END)


@dataclass(frozen=True, slots=True)
class ScanFile:
    """Parses a scan of `size` bytes, wherever it lies. Methods raise `ScanError`."""

    read: Read
    size: int

    @classmethod
    def of(cls, file: IO[bytes]) -> "ScanFile":
        """Outlives `file`. Any number of threads may read at once."""
        fd = os.dup(file.fileno())

        def read(offset: int, size: int) -> bytes:
            data = os.pread(fd, size, offset)
            if len(data) != size:
                raise ScanError(f"ends before byte {offset + size}")
            return data

        weakref.finalize(read, os.close, fd)
        return cls(read, os.fstat(fd).st_size)

    def header(self) -> tuple[Header, int]:
        """The header, and the start of the first record."""
        opening = self.read(0, _OPENING.size) if self.size >= _OPENING.size else b""
        if not opening.startswith(MAGIC):
            raise ForeignError("is not a scan file")
        _, version = _OPENING.unpack(opening)
        if version != VERSION:
            raise ForeignError(
                f"has format version {version}, and this release reads version {VERSION}"
            )
        return self.decode(_OPENING.size, Header)

    def summary_start(self) -> int | None:
        """None if the scan is incomplete."""
        start, end = _CLOSING.unpack(self.read(self.size - _CLOSING.size, _CLOSING.size))
        return start if end == END else None

    def summary(self) -> Summary:
        start = self.summary_start()
        if start is None:
            raise ScanError("is incomplete")
        return self.decode(start, Summary)[0]

    def records(self) -> Iterator[Record]:
        """Each record, checked. A cut or damaged one raises, after all before it were given."""
        start = self.header()[1]
        end = self.summary_start() or self.size
        while start < end:
            notes, stop = self.decode(start, Notes)
            for _ in notes.sized:
                stop += frame_size(len(self.payload(stop)))
            yield Record(start, stop, notes)
            start = stop

    def payload(self, start: int) -> bytes:
        if start + _FRAME.size <= self.size:
            size, checksum = _FRAME.unpack(self.read(start, _FRAME.size))
            if 0 < size <= self.size - start - _FRAME.size:
                payload = self.read(start + _FRAME.size, size)
                if xxhash.xxh3_64_intdigest(payload) == checksum:
                    return payload
        raise ScanError(f"is damaged at byte {start}")

    def decode(self, start: int, kind: type[T]) -> tuple[T, int]:
        """What the JSON frame at `start` holds, and where it ends."""
        payload = self.payload(start)
        try:
            return msgspec.json.decode(payload, type=kind), start + frame_size(len(payload))
        except msgspec.DecodeError as error:
            raise ScanError(f"is damaged at byte {start} ({error})") from None
