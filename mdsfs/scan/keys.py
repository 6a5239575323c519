"""The key index: from a column's value to the samples that may have it.

It is a stored format with the layout of a scan file, and docs/formats.md describes it.

    record:  for each key column, a frame with an 11-byte hash of each sample's key
    entry:   11 bytes of hash, then 5 bytes of sample number, big-endian
    after the summary: for each column, all its entries in order, in frames of `BLOCK_ENTRIES`
"""

import hashlib
import re
from bisect import bisect_left
from collections.abc import Collection, Iterator, Sequence

import msgspec
import numpy as np
import xxhash

from mdsfs.errors import MalformedError
from mdsfs.formats.columns import folder_name
from mdsfs.formats.facts import Count
from mdsfs.formats.model import MALFORMED, ColumnTable, Encoding, Read, Schema, bounds_of
from mdsfs.scan.file_format import ScanError, ScanFile, frame, frame_size
from mdsfs.scan.token_columns import Run
from mdsfs.shards.shard import OpenShard

HASH_BYTES = 11
"""So many bits make it safe to count equal hashes as duplicates, even among 100 billion keys."""
ENTRY_BYTES = 16
BLOCK_ENTRIES = 256
NO_KEY = bytes(HASH_BYTES)
"""The hash of a malformed value, which gets no entry."""

_MAX_NAME_BYTES = 255
_USUAL_KEY = re.compile(rb"(?!\.)[ -~]+")
"""Such a key needs only two replacements, which are many times faster than `folder_name`."""
_CHUNK_BYTES = 1 << 20
_CHUNK_ROWS = 1 << 13


class KeySummary(msgspec.Struct, frozen=True):
    tags: str
    """The `tags_digest` of the scan that was made with it."""
    entries: dict[str, Count]
    """How many entries each column has, in the order in which they follow."""


def tags_digest(tags: Sequence[str]) -> str:
    return xxhash.xxh3_128_hexdigest("\n".join(tags).encode())


def can_be_key(encoding: Encoding) -> bool:
    if encoding.dtype is None:
        return encoding.extension == "txt"
    return encoding.dtype.kind in "iu" and not encoding.is_array


def key_columns(schema: Schema, keys: Collection[str]) -> list[str]:
    return [column.name for column in schema.columns if column.name in keys]


def key_name(encoding: Encoding, value: bytes) -> bytes:
    """The name in `keys/<column>/` of a value, given as its file in `values/`."""
    if encoding.dtype is not None:
        return b"%d" % int.from_bytes(value, "little", signed=encoding.dtype.kind == "i")
    if len(value) <= _MAX_NAME_BYTES:
        if _USUAL_KEY.fullmatch(value):
            name = value.replace(b"%", b"%25").replace(b"/", b"%2F")
        else:
            text = value.decode(errors="surrogateescape")
            name = folder_name(text).encode(errors="surrogateescape")
        if len(name) <= _MAX_NAME_BYTES:
            return name
    return b"%%" + hashlib.sha256(value).hexdigest().encode()


def key_hash(name: bytes) -> bytes:
    return xxhash.xxh3_128_digest(name)[:HASH_BYTES]


def key_of(row: int, column: str, shard: OpenShard) -> bytes | None:
    """The name of one sample's key, or None if it has none."""
    schema = shard.entry.schema
    try:
        for stored, span in zip(schema.columns, schema.locate(shard.read, row), strict=True):
            if stored.name == column:
                skip = stored.encoding.outline(shard.read, *span).skip
                return key_name(stored.encoding, shard.read(*span)[skip:])
    except MalformedError:
        pass
    return None


def hash_keys(shard: OpenShard, keys: Collection[str]) -> bytes:
    """The frames of a shard's record."""
    table = shard.table()
    return b"".join(
        frame(b"".join(_hashes(column.encoding, table.columns[column.name], shard.read)))
        for column in shard.entry.schema.columns
        if column.name in keys
    )


def _hashes(encoding: Encoding, column: ColumnTable, read: Read) -> Iterator[bytes]:
    bad = column.value_sizes == MALFORMED
    run, start = Run(bounds_of(np.where(bad, 0, column.value_sizes)), column.starts), 0
    while start < len(bad):
        offset = int(run.bounds[start])
        fitting = int(run.bounds.searchsorted(offset + _CHUNK_BYTES, "right")) - 1
        stop = min(max(fitting, start + 1), start + _CHUNK_ROWS)
        bounds = (run.bounds[start : stop + 1] - offset).tolist()
        data = run.read(read, offset, bounds[-1]) if bounds[-1] else b""
        values = zip(bad[start:stop].tolist(), bounds, bounds[1:], strict=False)
        yield b"".join(
            [NO_KEY if no else key_hash(key_name(encoding, data[a:b])) for no, a, b in values]
        )
        start = stop


def sample_of(entry: bytes) -> int:
    return int.from_bytes(entry[HASH_BYTES:], "big")


class KeyIndex:
    """Keeps nothing in memory. Any thread may use it, and its methods raise `ScanError`."""

    def __init__(self, file: ScanFile) -> None:
        self._file = file
        self.summary, start = file.summary(KeySummary)
        self._starts = {}
        for column, entries in self.summary.entries.items():
            self._starts[column] = start
            start += entries * ENTRY_BYTES + -(-entries // BLOCK_ENTRIES) * frame_size(0)
        if start > file.size:
            raise ScanError(f"ends before byte {start}")

    def find(self, column: str, name: bytes, first: int = 0) -> int | None:
        """The lowest sample from `first` on whose key has the same hash as this name."""
        hashed, count = key_hash(name), self.summary.entries[column]
        wanted = hashed + first.to_bytes(ENTRY_BYTES - HASH_BYTES, "big")
        blocks: dict[int, bytes] = {}

        def entry(position: int) -> bytes:
            number, within = divmod(position, BLOCK_ENTRIES)
            if number not in blocks:
                start = self._starts[column] + number * frame_size(BLOCK_ENTRIES * ENTRY_BYTES)
                blocks[number] = self._file.payload(start)
            return blocks[number][within * ENTRY_BYTES :][:ENTRY_BYTES]

        position = bisect_left(range(count), wanted, key=entry)
        if position < count and (found := entry(position)).startswith(hashed):
            return sample_of(found)
        return None

    def check(self) -> None:
        """Reads and checks every frame of entries."""
        for column, entries in self.summary.entries.items():
            start = self._starts[column]
            for _ in range(0, entries, BLOCK_ENTRIES):
                start += frame_size(len(self._file.payload(start)))
