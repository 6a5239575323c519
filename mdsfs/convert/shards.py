"""Fills MDS shards with encoded samples. `formats.framing` draws their layout."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
import numpy as np
import xxhash
import zstandard

from mdsfs.convert.columns import fixed_size
from mdsfs.convert.recipe import Samples
from mdsfs.formats.framing import Framing, header_size
from mdsfs.formats.mds.encodings import mds_encoding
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
    raw: bytearray
    samples: int
    following: Position | None
    """Where the next shard begins, or None if this is the section's last."""
    counts: Counts


class ShardFormat:
    """What all shards of a conversion have in common."""

    def __init__(
        self, encodings: Mapping[str, str], size: int, compression: str | None, cores: int
    ) -> None:
        self._threads = min(cores, 4)
        self.encodings, self.size, self.compression = encodings, size, compression
        names, sizes = list(encodings), list(map(fixed_size, encodings.values()))
        self._facts = {
            "column_encodings": list(encodings.values()),
            "column_names": names,
            "column_sizes": sizes,
            "compression": compression,
            "format": "mds",
            "hashes": [HASH],
            "size_limit": size,
            "version": 2,
        }
        self.preamble = json.dumps(self._facts).encode()
        self.schema = Framing(names, list(map(mds_encoding, encodings.values(), sizes)), sizes)

    def finish(self, shard: FullShard) -> tuple[bytes | memoryview, dict[str, Any], bytes]:
        """Returns the file to store, its entry with no names yet, and what a scan would record."""

        def described(content: bytes | bytearray) -> dict[str, Any]:
            return {"bytes": len(content), "hashes": {HASH: xxhash.xxh3_64_hexdigest(content)}}

        raw = described(shard.raw)
        entry = {**self._facts, "samples": shard.samples, "raw_data": raw, "zip_data": None}
        view = memoryview(shard.raw)
        record = record_of(
            ShardEntry(shard.samples, len(view), raw["hashes"], [], self.schema),
            lambda offset, size: bytes(view[offset : offset + size]),
        )
        if not self.compression:
            return view, entry, record
        # zstd gives the same bytes for any number of threads from 1 up, but others for 0.
        stored = zstandard.ZstdCompressor(threads=self._threads).compress(view)
        entry["zip_data"] = described(stored)
        return stored, entry, record


class ShardFiller:
    """Puts as many samples into each shard as fit. A sample that fits in none gets its own."""

    def __init__(self, shard_format: ShardFormat, start: Position) -> None:
        self._format, self._start = shard_format, start
        self._body = bytearray()
        self._ends: list[Ints] = []
        self._count = 0
        self._by_span = Counter[int]()
        self._noted: dict[str, list[Ints]] = defaultdict(list)

    def add(self, samples: Samples, position: int, span: int) -> Iterator[FullShard]:
        """Takes the samples of the block at `position`, and yields the shards that they fill."""
        bounds, records = samples.bounds, samples.records + position
        for kind, numbers in samples.noted.items():
            self._noted[kind].append(np.array(numbers, np.int64) + position)
        is_stored = (records == self._start.record) & (samples.ordinals < self._start.samples)
        first = int(np.count_nonzero(is_stored))
        with_offsets = bounds + 4 * np.arange(len(bounds))
        while first < len(records):
            room = self._format.size - self._head_size() - len(self._body)
            stop = int(with_offsets.searchsorted(with_offsets[first] + room, "right")) - 1
            stop = max(stop, first + (not self._count))
            self._ends.append(bounds[first + 1 : stop + 1] - bounds[first] + len(self._body))
            self._body += memoryview(samples.data)[bounds[first] : bounds[stop]]
            self._count += stop - first
            self._by_span[span] += stop - first
            if stop < len(records):
                yield self._take(Position(int(records[stop]), int(samples.ordinals[stop])))
            first = stop

    def last(self) -> FullShard:
        return self._take(None)

    def _head_size(self) -> int:
        return header_size(self._count) + len(self._format.preamble)

    def _take(self, following: Position | None) -> FullShard:
        offsets = np.concatenate([[0], *self._ends]) + self._head_size()
        head = np.concatenate([[self._count], offsets]).astype("<u4").tobytes()
        # This moves the samples in place, where joining the parts would hold them twice.
        self._body[:0] = head + self._format.preamble
        records = {}
        for kind, pieces in self._noted.items():
            # The record that the next shard begins with counts there, as it does after a resume.
            numbers = np.concatenate(pieces)
            pieces[:] = [
                later := numbers[numbers >= following.record] if following else numbers[:0]
            ]
            records[kind] = len(numbers) - len(later)
        counts = Counts(dict(+self._by_span), dict(+Counter(records)))
        shard = FullShard(self._body, self._count, following, counts)
        self._body, self._ends, self._count, self._by_span = bytearray(), [], 0, Counter()
        return shard
