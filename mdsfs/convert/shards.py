"""Fills MDS shards with encoded samples. `formats.framing` draws their layout."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import msgspec
import numpy as np
import xxhash
import zstandard
from numpy.typing import NDArray

from mdsfs.convert import booleans, irregular
from mdsfs.convert.columns import fixed_size
from mdsfs.convert.inputs.stored_file import InputFile
from mdsfs.convert.samples import Samples
from mdsfs.convert.sections import Unchecked
from mdsfs.formats.conversion import build_sized_shard, check_size, collect, rows_of
from mdsfs.formats.framing import Framing, header_size
from mdsfs.formats.mds.absent import restored
from mdsfs.formats.mds.encodings import encoding_named
from mdsfs.formats.model import Ints, ShardEntry
from mdsfs.scan.beside_index import HASH, record_of


class Position(NamedTuple):
    """A place in a section: a record, and how many of the samples that it gave come before."""

    record: int = 0
    samples: int = 0


class Counts(msgspec.Struct, frozen=True):
    """What went into a shard."""

    samples: dict[int, int]
    """For each span of the section, by its number."""
    records: dict[str, int]
    """For each kind that `Samples.noted` has."""


@dataclass(frozen=True)
class FullShard:
    raw: memoryview
    samples: int
    following: Position | None
    """Where the next shard begins, or None if this is the section's last."""
    counts: Counts
    is_regular: bool
    copies: Sequence[Callable[[], None]]
    """They fill in the samples that have extents."""
    release: Callable[[], None]
    """Lets another shard have the memory of `raw`."""
    unchecked: Unchecked | None = None


class Stored(NamedTuple):
    content: bytes | memoryview
    entry: dict[str, Any]
    """Its files have no names yet."""
    types: dict[str, str]
    """The true encoding of each column."""
    record: bytes
    """What a scan would find."""
    held: booleans.Held


class ShardFormat:
    """What all shards of a conversion have in common."""

    def __init__(
        self, encodings: Mapping[str, str], size: int, compression: str | None, cores: int
    ) -> None:
        self.encodings, self.size, self.compression = encodings, size, compression
        self._threads = min(cores, 4)
        self.preamble = json.dumps(self._facts(encodings)).encode()

    def finish(self, shard: FullShard) -> Stored:
        def described(content: bytes | memoryview) -> dict[str, Any]:
            return {"bytes": len(content), "hashes": {HASH: xxhash.xxh3_64(content).hexdigest()}}

        for copy in shard.copies:
            copy()
        raw, types, facts = shard.raw, dict(self.encodings), self._facts(self.encodings)
        if not shard.is_regular and (found := irregular.rebuilt(raw, self.encodings)):
            types, encodings, samples = found
            facts = self._facts(encodings)
            ends = np.cumsum(list(map(len, samples)))
            raw = memoryview(b"".join([_head(ends, json.dumps(facts).encode()), *samples]))
        entry = {**facts, "samples": shard.samples, "raw_data": described(raw), "zip_data": None}
        content: bytes | memoryview = raw
        as_json = [name for name, encoding in types.items() if encoding == "json"]
        held = booleans.held_in(raw, shard.samples, schema_of(encodings_of(entry)), as_json)
        record = scan_record(content, entry, types, booleans.plainly_absent(held))
        if self.compression:
            # zstd gives the same bytes for any number of threads from 1 up, but others for 0.
            content = zstandard.ZstdCompressor(threads=self._threads).compress(content)
            entry["zip_data"] = described(content)
        return Stored(content, entry, types, record, held)

    def _facts(self, encodings: Mapping[str, str]) -> dict[str, Any]:
        return {
            "column_encodings": list(encodings.values()),
            "column_names": list(encodings),
            "column_sizes": list(map(fixed_size, encodings.values())),
            "compression": self.compression,
            "format": "mds",
            "hashes": [HASH],
            "size_limit": self.size,
            "version": 2,
        }


def schema_of(encodings: Mapping[str, str]) -> Framing:
    parsed = list(map(encoding_named, encodings.values()))
    return Framing(list(encodings), parsed, [encoding.value_size for encoding in parsed])


def encodings_of(entry: Mapping[str, Any]) -> dict[str, str]:
    return dict(zip(entry["column_names"], entry["column_encodings"], strict=True))


def scan_record(
    raw: bytes | memoryview,
    entry: Mapping[str, Any],
    types: Mapping[str, str],
    absent: Container[str],
) -> bytes:
    """What a scan would record of a shard, as a mount caches it if its columns have these types."""
    samples, stored = entry["samples"], schema_of(encodings_of(entry))
    schema, changes = restored(stored, types, absent)
    if changes:
        rows = partial(rows_of, bytes(raw), samples, stored, changes)
        raw = collect(build_sized_shard(samples, rows, lambda: None)[1])
    cached = ShardEntry(samples, len(raw), entry["raw_data"]["hashes"], [], schema)
    return record_of(cached, lambda offset, size: bytes(raw[offset : offset + size]))


def _head(ends: Ints, preamble: bytes) -> bytes:
    """All that comes before samples which end at these offsets from the first one's start."""
    offsets = np.concatenate([[0], ends]) + header_size(len(ends)) + len(preamble)
    check_size(int(offsets[-1]))
    return np.concatenate([[len(ends)], offsets]).astype("<u4").tobytes() + preamble


class ShardFiller:
    """Puts as many samples into each shard as fit. A sample that fits in none gets its own."""

    def __init__(self, shard_format: ShardFormat, start: Position) -> None:
        self._format, self._start = shard_format, start
        # The head's size is known last, so the samples go after room for the largest head. Unused
        # pages cost nothing, and numpy asks for huge ones, which fill much faster.
        self._head_room = shard_format.size + header_size(1) + len(shard_format.preamble)
        self._buffer, self._size = np.empty(self._head_room, np.uint8), 0
        self._spare: list[NDArray[np.uint8]] = []
        """The buffers of stored shards. New pages would cost more than the copy into them."""
        self._ends: list[Ints] = []
        self._copies: list[Callable[[], None]] = []
        self._count, self._is_regular = 0, True
        self._by_span = Counter[int]()
        self._noted: dict[str, list[Ints]] = defaultdict(list)

    def add(
        self, samples: Samples, position: int, span: int, files: Sequence[InputFile]
    ) -> Iterator[FullShard]:
        """Takes the samples of the block at `position`, and yields the shards that they fill."""
        bounds, records = samples.bounds, samples.records + position
        for kind, numbers in samples.noted.items():
            self._noted[kind].append(np.array(numbers, np.int64) + position)
        is_stored = (records == self._start.record) & (samples.ordinals < self._start.samples)
        first = int(np.count_nonzero(is_stored))
        with_offsets = bounds + 4 * np.arange(len(bounds))
        while first < len(records):
            room = self._format.size - self._head_size() - self._size
            stop = int(with_offsets.searchsorted(with_offsets[first] + room, "right")) - 1
            stop = max(stop, first + (not self._count))
            self._ends.append(bounds[first + 1 : stop + 1] - bounds[first] + self._size)
            target = self._extend(int(bounds[stop] - bounds[first]))
            copy = partial(samples.copy, int(bounds[first]), target, files)
            if len(samples.extents):
                self._copies.append(copy)
            else:
                copy()
            self._count += stop - first
            self._is_regular &= samples.is_regular
            self._by_span[span] += stop - first
            if stop < len(records):
                yield self._take(Position(int(records[stop]), int(samples.ordinals[stop])))
            first = stop

    def last(self) -> FullShard:
        return self._take(None)

    def _extend(self, size: int) -> memoryview:
        if not self._count:
            needed = self._head_room + max(self._format.size, size)
            spare = self._spare.pop() if self._spare else np.empty(0, np.uint8)
            self._buffer = spare if len(spare) == needed else np.empty(needed, np.uint8)
        self._size += size
        return self._buffer[self._head_room + self._size - size :][:size].data

    def _head_size(self) -> int:
        return header_size(self._count) + len(self._format.preamble)

    def _take(self, following: Position | None) -> FullShard:
        ends = np.concatenate([np.zeros(0, np.int64), *self._ends])
        head = _head(ends, self._format.preamble)
        raw = self._buffer[self._head_room - len(head) : self._head_room + self._size].data
        raw[: len(head)] = head
        records = {}
        for kind, pieces in self._noted.items():
            # The record that the next shard begins with counts there, as it does after a resume.
            numbers = np.concatenate(pieces)
            pieces[:] = [
                later := numbers[numbers >= following.record] if following else numbers[:0]
            ]
            records[kind] = len(numbers) - len(later)
        counts = Counts(dict(+self._by_span), dict(+Counter(records)))
        release = partial(self._spare.append, self._buffer)
        shard = FullShard(
            raw, self._count, following, counts, self._is_regular, self._copies, release
        )
        self._is_regular, self._copies = True, []
        self._size, self._ends, self._count, self._by_span = 0, [], 0, Counter()
        return shard
