"""The bytes of a scan file. This is a stored format: docs/formats.md describes it.

    "MDSFSCAN"  u32 version
    frame       header, JSON
    record ...  frame: notes on one shard, JSON; then a frame for each column with sizes
    frame       summary, JSON                 | only in a
    u64 start of the summary, "SCAN-END"      | complete scan

    frame:      u64 size, u64 xxh3-64 of the payload, payload

Records are in any order and hold no offsets, so a scan grows by appending, and parts are joined by
copying. A key index has the same layout under another magic, with its sorted entries after the
summary.
"""

import os
import struct
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Annotated, TypeVar

import msgspec
import xxhash

from mdsfs.errors import MdsfsError
from mdsfs.formats.facts import Count, Tokens
from mdsfs.formats.model import Read

VERSION = 1
MAGIC = b"MDSFSCAN"
KEYS_MAGIC = b"MDSFKEYS"
END = b"SCAN-END"
MAX_PARTS = 10_000
OTHER_VERSION = "is of another version of the dataset"

_OPENING = struct.Struct("<8sI")
_FRAME = struct.Struct("<QQ")
_CLOSING = struct.Struct("<Q8s")

T = TypeVar("T")


class ScanError(MdsfsError):
    """A scan cannot be used. The message completes "the scan at X ..."."""


class ForeignError(ScanError):
    """The file is not one that this release wrote, so at --scan-file it is not replaced."""


class OtherFormatError(ForeignError):
    """Another release wrote the file, so it is not written over even in the cache."""


class Header(msgspec.Struct, frozen=True):
    fingerprint: str
    num_shards: Count
    dtypes: dict[str, str | None]
    """Each column's element type as the scan saw it, which `--column-dtype` can change."""
    parts: Annotated[int, msgspec.Meta(ge=1, le=MAX_PARTS)] = 1
    """Into how many parts the work was split."""


class Notes(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a scan records about one shard. Release 0.1.0 wrote no field that has a default."""

    shard: Count
    tag: str
    sized: list[str]
    """The columns whose frames follow: u32 sizes in `values/`, then u32 sizes in `samples/`."""
    tokens: dict[str, Tokens]
    token_bytes: dict[str, Count]
    entry: str = ""
    """Identifies the shard in any version of the dataset: see `reuse.entry_ids`."""
    first: Count | None = None
    """The number of the shard's first sample, by which `malformed` is renumbered."""
    xxh3: str = ""
    """The hash of a local source's raw shard, whose tag changes when the file is copied."""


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
    frames: bytes
    """The frames that follow the notes."""


def frame(payload: bytes) -> bytes:
    return _FRAME.pack(len(payload), xxhash.xxh3_64_intdigest(payload)) + payload


def frame_size(payload_size: int) -> int:
    return _FRAME.size + payload_size


def json_frame(content: msgspec.Struct) -> bytes:
    return frame(msgspec.json.encode(content))


def encode_opening(header: Header, magic: bytes = MAGIC) -> bytes:
    return _OPENING.pack(magic, VERSION) + json_frame(header)


def encode_closing(summary_start: int) -> bytes:
    return _CLOSING.pack(summary_start, END)


@dataclass(frozen=True, slots=True)
class ScanFile:
    """Parses a scan of `size` bytes, wherever it lies. Methods raise `ScanError`."""

    read: Read
    size: int
    magic: bytes = MAGIC

    @classmethod
    def of(cls, file: IO[bytes], magic: bytes = MAGIC) -> "ScanFile":
        """The result stays usable after `file` is closed. Any thread may read."""
        fd = os.dup(file.fileno())

        def read(offset: int, size: int) -> bytes:
            try:
                data = os.pread(fd, size, offset)
            except OSError as error:
                raise ScanError(f"cannot be read: {error.strerror}") from error
            if len(data) != size:
                raise ScanError(f"ends before byte {offset + size}")
            return data

        weakref.finalize(read, os.close, fd)
        return cls(read, os.fstat(fd).st_size, magic)

    def header(self) -> tuple[Header, int]:
        """The header, and the start of the first record."""
        opening = self.read(0, min(self.size, _OPENING.size)) if self.size else b""
        if not self.magic.startswith(opening[: len(self.magic)]):
            kind = "scan file" if self.magic == MAGIC else "key index"
            raise ForeignError(f"is not a {kind}")
        if len(opening) < _OPENING.size:
            raise ScanError(f"ends before byte {_OPENING.size}")
        _, version = _OPENING.unpack(opening)
        if version != VERSION:
            raise OtherFormatError(
                f"has format version {version}, and this release reads version {VERSION}"
            )
        return self.decode(_OPENING.size, Header)

    def summary_start(self) -> int | None:
        """None if the scan is incomplete."""
        if self.size < _CLOSING.size:
            return None
        start, end = _CLOSING.unpack(self.read(self.size - _CLOSING.size, _CLOSING.size))
        return start if end == END else None

    def summary(self, kind: type[T]) -> tuple[T, int]:
        """The summary, and where it ends."""
        start = self.summary_start()
        if start is None:
            raise ScanError("is incomplete")
        return self.decode(start, kind)

    def records(self, *, with_frames: bool = True) -> Iterator[Record]:
        """Yields each record once it is checked. A cut or damaged record raises."""
        start = self.header()[1]
        end = self.summary_start() or self.size
        while start < end:
            notes, stop = self.decode(start, Notes)
            frames = []
            for _ in notes.sized:
                if with_frames:
                    frames.append(frame(self.payload(stop)))
                stop += frame_size(self._frame_head(stop)[0])
            yield Record(start, stop, notes, b"".join(frames))
            start = stop

    def _frame_head(self, start: int) -> tuple[int, int]:
        if start + _FRAME.size <= self.size:
            size, checksum = _FRAME.unpack(self.read(start, _FRAME.size))
            if 0 < size <= self.size - start - _FRAME.size:
                return size, checksum
        raise ScanError(f"is damaged at byte {start}")

    def payload(self, start: int) -> bytes:
        size, checksum = self._frame_head(start)
        payload = self.read(start + _FRAME.size, size)
        if xxhash.xxh3_64_intdigest(payload) != checksum:
            raise ScanError(f"is damaged at byte {start}")
        return payload

    def column_payload(self, record: int, column: str) -> bytes:
        """The payload of a column's frame in the record that starts there."""
        notes, start = self.decode(record, Notes)
        for _ in range(notes.sized.index(column)):
            start += frame_size(self._frame_head(start)[0])
        return self.payload(start)

    def decode(self, start: int, kind: type[T]) -> tuple[T, int]:
        """What the JSON frame at `start` holds, and where it ends."""
        payload = self.payload(start)
        try:
            return msgspec.json.decode(payload, type=kind), start + frame_size(len(payload))
        except msgspec.DecodeError as error:
            raise ScanError(f"is damaged at byte {start} ({error})") from None
