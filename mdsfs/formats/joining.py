"""Puts a joined shard together: the rows of a shard, each with its values from other datasets."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, groupby, repeat

import numpy as np
from numpy.typing import NDArray

from mdsfs.errors import DatasetError, MalformedError
from mdsfs.formats.block import Block
from mdsfs.formats.conversion import to_raw_shard, with_header
from mdsfs.formats.encodings.arrays import reader_of
from mdsfs.formats.encodings.optional import NULL, PRESENT, Optional
from mdsfs.formats.framing import Framing, header_size
from mdsfs.formats.hashes import Digests
from mdsfs.formats.limits import MAX_SHARD_BYTES
from mdsfs.formats.litdata.chunks import ByteStream
from mdsfs.formats.model import Column, Incoming, Ints, Schema, ShardEntry, Unpacked, bounds_of

TOO_LARGE = (
    "a joined shard would be over the limit of 4 GiB. Swap the two datasets, so that the one with "
    "the larger samples comes first"
)
_BLOCK_BYTES = 2 << 20

_Pieces = Iterable[tuple[bytes | memoryview, ...]]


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


def stream_rows(entry: ShardEntry, incoming: Incoming) -> tuple[Ints, Iterator[Rows]]:
    """Returns the size of each sample's values, and the samples in blocks as they arrive."""
    (size, chunks), digests = to_raw_shard(entry, incoming), Digests(entry.raw_hashes)

    def hashed() -> Iterator[bytes]:
        for chunk in chunks:
            digests.update(chunk)
            yield chunk
        digests.check()

    stream = ByteStream(hashed())
    header = stream.take(header_size(entry.samples))
    offsets = entry.schema.offsets(reader_of(header), replace(entry, raw_size=size))
    bounds = offsets.astype(np.int64)

    def blocks() -> Iterator[Rows]:
        stream.take(int(bounds[0]) - len(header))
        for rows in _blocks(bounds):
            own = offsets[rows.start : rows.stop + 1] - offsets[rows.start]
            yield Rows.of(entry.schema, stream.take(int(own[-1])), own)
        for _ in stream.rest():  # The hashes are compared only past the last chunk.
            pass

    return (np.diff(bounds) - _head_size(entry.schema)).clip(0), blocks()


def join_rows(
    own_sizes: Ints, blocks: Iterable[Rows], columns: Sequence[Column], others: Sequence[Part]
) -> Unpacked:
    """Returns a raw shard for `SizedFraming`, of these `columns` and then those of the others.

    The first two arguments are from `stream_rows`. A sample that is malformed anywhere stays so.
    """
    if (first := next(blocks := iter(blocks), None)) is None:
        return with_header(own_sizes, None, iter(()))
    if len(columns) < len(first.places):
        # A column is replaced, so the samples' sizes are known only once all have arrived.
        blocks = [first, *blocks]
        own_sizes = np.hstack([_sizes(rows, columns).sum(axis=0) for rows in blocks])
    else:
        blocks = chain([first], blocks)
    added = np.vstack([np.hstack([_sizes(r, part.columns) for r in part.rows]) for part in others])
    sound = np.all([np.hstack([rows.layout[1] for rows in part.rows]) for part in others], axis=0)
    head_size = 4 * (len(columns) + len(added))
    lengths = head_size + own_sizes + added.sum(axis=0)
    if header_size(len(lengths)) + lengths.sum() > MAX_SHARD_BYTES:
        raise DatasetError(TOO_LARGE)

    def body() -> Iterator[bytes]:
        start = 0
        for rows in blocks:
            sizes = np.vstack([_sizes(rows, columns), added[:, start : start + len(rows)]])
            heads = np.ascontiguousarray(sizes.T, "<u4").view(f"V{head_size}")[:, 0]
            for own in _blocks(bounds_of(lengths[start : start + len(rows)])):
                span = slice(start + own.start, start + own.stop)
                pieces = [zip(heads[own].tolist()), _pieces(rows, columns, own)]
                pieces += [_pieces_of_part(part, span) for part in others]
                samples = list(zip(*pieces, strict=True))
                for row in np.flatnonzero(~(sound[span] & rows.layout[1][own])).tolist():
                    samples[row] = ((b"\xff" * int(lengths[span][row]),),)
                yield b"".join(chain.from_iterable(chain.from_iterable(samples)))
            start += len(rows)

    return with_header(lengths, None, body())


def _blocks(bounds: Ints) -> Iterator[slice]:
    start = 0
    while start < len(bounds) - 1:
        stop = max(int(bounds.searchsorted(bounds[start] + _BLOCK_BYTES)) - 1, start + 1)
        yield slice(start, stop)
        start = stop


def _head_size(schema: Schema) -> int:
    assert isinstance(schema, Framing)
    return 4 * sum(size is None for size in schema.sizes)


def _overlaps(shards: Sequence[Rows], span: slice) -> Iterator[tuple[Rows, slice]]:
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


def _pieces_of_part(part: Part, span: slice) -> _Pieces:
    each = (_pieces(rows, part.columns, own) for rows, own in _overlaps(part.rows, span))
    return chain.from_iterable(each)


def _pieces(rows: Rows, columns: Sequence[Column], chosen: slice) -> _Pieces:
    """Gives the pieces of each sample. Values that lie side by side are one piece."""

    def run_of(numbered: tuple[int, Column]) -> tuple[int, int]:
        number, column = numbered
        return (1, number) if _prefix(rows, column) else (0, rows.places[column.name] - number)

    content, count = memoryview(rows.content), chosen.stop - chosen.start
    lists: list[Sequence[bytes | memoryview]] = []
    for _, group in groupby(enumerate(columns), run_of):
        run = [column for _, column in group]
        if prefix := _prefix(rows, run[0]):
            lists.append([prefix] * count)
        if run[0].name in rows.places:
            starts, stops = rows.span(run[0].name)[0, chosen], rows.span(run[-1].name)[1, chosen]
            lists.append(
                [content[a:b] for a, b in zip(starts.tolist(), stops.tolist(), strict=True)]
            )
    return zip(*lists, strict=True) if lists else repeat((), count)


def first_difference(
    ours: Rows, start: int, theirs: Sequence[Rows], name: str
) -> tuple[int, str, str] | None:
    """Returns the first row whose values in this column differ, and those values as JSON.

    `ours` begins at row `start` of `theirs`. An absent value equals nothing, since it cannot show
    that two samples belong together.
    """
    done = 0
    for rows, span in _overlaps(theirs, slice(start, start + len(ours))):
        others = rows.values(name, span)
        mine = ours.values(name, slice(done, done + len(others)))
        if mine != others or not _are_comparable_as_stored(ours, rows, name, mine):
            for row, pair in enumerate(zip(mine, others, strict=True)):
                first, second = _as_json(ours, name, pair[0]), _as_json(rows, name, pair[1])
                is_sound = ours.layout[1][done + row] and rows.layout[1][span.start + row]
                if is_sound and (first != second or first == "null"):
                    return start + done + row, first, second
        done += len(others)
    return None


def _are_comparable_as_stored(ours: Rows, theirs: Rows, name: str, values: list[bytes]) -> bool:
    if name not in ours.places or name not in theirs.places:
        return False
    first, second = (rows.schema.encodings[rows.places[name]] for rows in (ours, theirs))
    is_alike = (type(first), first.name, first.dtype) == (type(second), second.name, second.dtype)
    return is_alike and NULL not in values and b"null" not in values


def _as_json(rows: Rows, name: str, stored: bytes) -> str:
    try:
        return rows.schema.encodings[rows.places[name]].to_json(stored).decode().strip()
    except (KeyError, MalformedError):
        return "null"
