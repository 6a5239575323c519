"""Puts a joined shard together, and finds the values in one.

    the first dataset's raw shard | a raw shard of the added columns, for `SizedFraming`

The first part is unchanged, so a join costs no work for each byte of it. A column that is replaced
stays in there, unused. The offsets of the second part count from its own start.
"""

from collections import deque
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from mdsfs.errors import DamagedError, DatasetError
from mdsfs.formats.block import Block
from mdsfs.formats.byte_stream import ByteStream
from mdsfs.formats.conversion import to_raw_shard, with_header
from mdsfs.formats.encodings.arrays import reader_of
from mdsfs.formats.encodings.optional import NULL, PRESENT, Optional
from mdsfs.formats.framing import Framing, header_size
from mdsfs.formats.hashes import Digests
from mdsfs.formats.limits import MAX_SHARD_BYTES
from mdsfs.formats.model import (
    MALFORMED,
    Column,
    Incoming,
    Ints,
    Read,
    Schema,
    ShardEntry,
    ShardTable,
    Unpacked,
    bounds_of,
)

TOO_LARGE = (
    "a joined shard would be over the limit of 4 GiB. Swap the two datasets, so that the one with "
    "the larger samples comes first"
)
_BLOCK_BYTES = 1 << 20


@dataclass(frozen=True)
class Rows:
    """Consecutive samples of a raw shard whose offsets have been checked."""

    schema: Framing
    content: bytes
    bounds: Ints
    """Of the samples, in `content`."""

    @classmethod
    def of(cls, schema: Schema, content: bytes, bounds: NDArray[np.uint32]) -> "Rows":
        assert isinstance(schema, Framing)
        return cls(schema, content, bounds.astype(np.int64))

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def first(self, count: int) -> "Rows":
        return replace(self, bounds=self.bounds[: count + 1])

    @cached_property
    def places(self) -> dict[str, int]:
        return {column.name: place for place, column in enumerate(self.schema.columns)}

    @cached_property
    def layout(self) -> tuple[Ints, NDArray[np.bool_]]:
        """Returns the bounds of each sample's values, `[columns + 1, N]`, and which are sound."""
        starts, lengths = self.bounds[:-1], np.diff(self.bounds)
        head = _head_size(self.schema)
        long_enough = np.flatnonzero(lengths >= head)
        edges = np.zeros((len(self.places) + 1, len(self)), np.int64)
        edges[0] = starts + head
        block = Block(reader_of(self.content), self.bounds)
        sizes = self.schema.value_sizes(block, starts[long_enough], lengths[long_enough])
        edges[1:, long_enough] = sizes
        edges.cumsum(axis=0, out=edges)
        sound = edges[-1] == self.bounds[1:]
        return edges * sound, sound

    def span(self, name: str) -> Ints:
        """Returns the starts and the ends of a column's stored values."""
        return self.layout[0][self.places[name] : self.places[name] + 2]

    def values(self, name: str, rows: slice) -> list[bytes]:
        if name not in self.places:
            return [b""] * (rows.stop - rows.start)
        starts, stops = self.span(name)[:, rows].tolist()
        return [self.content[start:stop] for start, stop in zip(starts, stops, strict=True)]


@dataclass(frozen=True, slots=True)
class Part:
    """What another dataset gives to a joined shard."""

    rows: Sequence[Rows]
    columns: Sequence[Column]

    def sizes(self) -> Ints:
        """Of its values in the joined shard, with a row for each column."""
        each = [_sizes(rows, self.columns) for rows in self.rows]
        return np.hstack([np.zeros((len(self.columns), 0), np.int64), *each])

    def sound(self) -> NDArray[np.bool_]:
        return np.hstack([np.zeros(0, np.bool_), *(rows.layout[1] for rows in self.rows)])

    def values(self, name: str) -> list[bytes]:
        return [*chain.from_iterable(rows.values(name, slice(0, len(rows))) for rows in self.rows)]

    def sample(self, row: int) -> bytes:
        """A hash of all that it gives to one sample."""
        ((rows, span),) = overlaps(self.rows, slice(row, row + 1))
        values = [rows.values(column.name, span)[0] for column in self.columns]
        return xxhash.xxh3_128_digest(msgspec.msgpack.encode(values))


Check = Callable[[Rows, int], None]
"""Takes some samples of a shard and the row of the first, and may raise `DatasetError`."""


class JoinedSchema:
    """The `Schema` of a joined shard. `replaced` names the columns that are taken from `added`."""

    def __init__(self, own: Schema, added: Schema, replaced: Container[str]) -> None:
        self.own, self.added = own, added
        self._kept = [n for n, column in enumerate(own.columns) if column.name not in replaced]
        self.columns: Sequence[Column] = (*(own.columns[n] for n in self._kept), *added.columns)

    def offsets(self, read: Read, shard: ShardEntry) -> NDArray[np.uint32]:
        own, added = _entries(read, shard)
        self.added.offsets(_after(read, own.raw_size), added)
        return self.own.offsets(read, own)

    def locate(self, read: Read, row: int) -> Sequence[tuple[int, int]]:
        own, skipped = self.own.locate(read, row), own_size(read, _word(read, 0))
        added = self.added.locate(_after(read, skipped), row)
        return [own[n] for n in self._kept] + [(skipped + start, size) for start, size in added]

    def table(self, read: Read, shard: ShardEntry) -> ShardTable:
        own, added = _entries(read, shard)
        found = dict(self.own.table(read, own).columns)
        for name, column in self.added.table(_after(read, own.raw_size), added).columns.items():
            np.add(column.starts, own.raw_size, out=column.starts)
            found[name] = column
        return ShardTable({column.name: found[column.name] for column in self.columns})


def own_size(read: Read, samples: int) -> int:
    """The size of a joined shard's first part."""
    return _word(read, header_size(samples) - 4)


def _word(read: Read, offset: int) -> int:
    return int.from_bytes(read(offset, 4), "little")


def _after(read: Read, skipped: int) -> Read:
    return lambda offset, size: read(skipped + offset, size)


def _entries(read: Read, shard: ShardEntry) -> tuple[ShardEntry, ShardEntry]:
    if (size := own_size(read, shard.samples)) > shard.raw_size:
        raise DamagedError(f"its samples end at byte {size}, but it has {shard.raw_size}")
    return replace(shard, raw_size=size), replace(shard, raw_size=shard.raw_size - size)


def stream_shard(entry: ShardEntry, size: int, chunks: Iterator[bytes]) -> Iterator[bytes | Rows]:
    """Yields a raw shard's head, and then its samples in blocks as they arrive."""
    stream = ByteStream(_hashed(chunks, Digests(entry.raw_hashes)))
    header = stream.take(header_size(entry.samples))
    offsets = entry.schema.offsets(reader_of(header), replace(entry, raw_size=size))
    yield header + stream.take(int(offsets[0]) - len(header))
    for span in _blocks(offsets.astype(np.int64)):
        bounds = offsets[span.start : span.stop + 1] - offsets[span.start]
        yield Rows.of(entry.schema, stream.take(int(bounds[-1])), bounds)
    deque(stream.rest(), 0)  # The hashes are compared only past the last chunk.


def join_shard(
    entry: ShardEntry, incoming: Incoming, others: Sequence[Part], checks: Sequence[Check]
) -> Unpacked:
    """Returns the joined shard. Each check is given the first dataset's samples as they arrive.

    A sample that is malformed cannot be checked, so its added values are made malformed too.
    """
    size, chunks = to_raw_shard(entry, incoming)
    added = np.vstack([part.sizes() for part in others])
    sound = np.all([part.sound() for part in others], axis=0)
    lengths = 4 * len(added) + added.sum(axis=0)
    if size + header_size(len(lengths)) + lengths.sum() > MAX_SHARD_BYTES:
        raise DatasetError(TOO_LARGE)

    def own() -> Iterator[bytes]:
        start, blocks = 0, stream_shard(entry, size, chunks)
        for block in blocks:
            if isinstance(block, Rows) and checks:
                sound[start : start + len(block)] &= block.layout[1]
                try:
                    for check in checks:
                        check(block, start)
                except DatasetError:
                    deque(blocks, 0)  # If the shard is damaged, that is the true cause.
                    raise
                start += len(block)
            yield block.content if isinstance(block, Rows) else block

    def body() -> Iterator[bytes]:
        for span in _blocks(bounds_of(lengths)) if len(added) else ():
            yield _added_samples(others, span, added[:, span], sound[span])

    added_size, added_chunks = with_header(lengths, None, body())
    return size + added_size, chain(own(), added_chunks)


def _added_samples(
    others: Sequence[Part], span: slice, sizes: Ints, sound: NDArray[np.bool_]
) -> bytes:
    head_size = 4 * len(sizes)
    bounds = bounds_of(head_size + sizes.sum(axis=0))
    out = np.empty(bounds[-1], np.uint8)
    heads = np.ascontiguousarray(np.where(sound, sizes, MALFORMED).T, "<u4")
    _windows(out.data, head_size)[bounds[:-1]] = heads.view(np.uint8)
    places = iter(bounds[:-1] + head_size + sizes.cumsum(axis=0) - sizes)
    for part in others:
        for column in part.columns:
            rest = next(places)
            for rows, chosen in overlaps(part.rows, span):
                here, rest = np.split(rest, [chosen.stop - chosen.start])
                if prefix := _prefix(rows, column):
                    out[here] = prefix[0]
                if column.name in rows.places:
                    starts, stops = rows.span(column.name)[:, chosen]
                    _copy(rows.content, starts, stops - starts, out.data, here + len(prefix))
    return out.tobytes()


def _copy(content: bytes, starts: Ints, sizes: Ints, out: memoryview, places: Ints) -> None:
    """Copies many values at once. Two windows of W bytes cover any value of W to 2W bytes."""
    bits = np.frexp(sizes)[1]
    for bit in np.unique(bits[bits > 0]).tolist():
        width, chosen = 1 << (bit - 1), np.flatnonzero(bits == bit)
        source, target = _windows(content, width), _windows(out, width)
        extra = sizes[chosen] - width
        for shift in [0, extra] if extra.any() else [0]:
            target[places[chosen] + shift] = source[starts[chosen] + shift]


def _windows(content: bytes | memoryview, width: int) -> NDArray[np.uint8]:
    """Has a row of `width` bytes that begins at every byte."""
    shape = len(content) - width + 1, width
    windows: NDArray[np.uint8] = np.ndarray(shape, np.uint8, content, strides=(1, 1))
    return windows


def _hashed(chunks: Iterator[bytes], digests: Digests) -> Iterator[bytes]:
    for chunk in chunks:
        digests.update(chunk)
        yield chunk
    digests.check()


def _blocks(bounds: Ints) -> Iterator[slice]:
    start = 0
    while start < len(bounds) - 1:
        stop = max(int(bounds.searchsorted(bounds[start] + _BLOCK_BYTES)) - 1, start + 1)
        yield slice(start, stop)
        start = stop


def _head_size(schema: Schema) -> int:
    assert isinstance(schema, Framing)
    return 4 * sum(size is None for size in schema.sizes)


def overlaps(shards: Sequence[Rows], span: slice) -> Iterator[tuple[Rows, slice]]:
    """Yields those that have some of this span of all their rows, and its rows in each."""
    start = 0
    for rows in shards:
        if start < span.stop and span.start < start + len(rows):
            yield rows, slice(max(span.start - start, 0), min(span.stop - start, len(rows)))
        start += len(rows)


def _prefix(rows: Rows, column: Column) -> bytes:
    """A column is `Optional` in the joined shard if any shard that it comes from needs that."""
    if column.name not in rows.places:
        return NULL
    stored = rows.schema.encodings[rows.places[column.name]]
    return PRESENT * (isinstance(column.encoding, Optional) and not isinstance(stored, Optional))


def _sizes(rows: Rows, columns: Sequence[Column]) -> Ints:
    sizes = np.zeros((len(columns), len(rows)), np.int64)
    for number, column in enumerate(columns):
        sizes[number] = len(_prefix(rows, column))
        if column.name in rows.places:
            sizes[number] += np.diff(rows.span(column.name), axis=0)[0]
    return sizes
