"""Puts a joined shard together: the rows of a shard, each with its values from other datasets."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, groupby

import numpy as np
from numpy.typing import NDArray

from mdsfs.errors import DatasetError, MalformedError
from mdsfs.formats.block import Block
from mdsfs.formats.conversion import with_header
from mdsfs.formats.encodings.arrays import reader_of
from mdsfs.formats.encodings.optional import NULL, PRESENT, Optional
from mdsfs.formats.framing import Framing, header_size
from mdsfs.formats.limits import MAX_SHARD_BYTES
from mdsfs.formats.model import Column, Ints, Schema, Unpacked, bounds_of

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

    @cached_property
    def places(self) -> dict[str, int]:
        return {column.name: place for place, column in enumerate(self.schema.columns)}

    @cached_property
    def layout(self) -> tuple[Ints, NDArray[np.bool_]]:
        """Returns the bounds of each sample's values, `[columns + 1, N]`, and which are sound."""
        starts, lengths = self.bounds[:-1], np.diff(self.bounds)
        head = 4 * sum(size is None for size in self.schema.sizes)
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

    def values(self, name: str) -> list[bytes]:
        return [self.content[start:stop] for start, stop in self.span(name).T.tolist()]


@dataclass(frozen=True, slots=True)
class Part:
    """What one dataset gives to a joined shard."""

    rows: Sequence[Rows]
    columns: Sequence[Column]


def join_rows(parts: Sequence[Part], progress: Callable[[], None]) -> Unpacked:
    """Returns a raw shard for `SizedFraming`. A sample that is malformed in any part stays so."""
    sizes = np.concatenate(
        [np.hstack([_sizes(rows, part.columns) for rows in part.rows]) for part in parts]
    )
    sound = np.all([np.hstack([rows.layout[1] for rows in part.rows]) for part in parts], axis=0)
    lengths = (sizes.sum(axis=0) + 4 * len(sizes)) * sound
    if header_size(len(lengths)) + lengths.sum() > MAX_SHARD_BYTES:
        raise DatasetError(TOO_LARGE)
    heads = np.ascontiguousarray(sizes.T, "<u4").view(f"V{4 * len(sizes)}")[:, 0]

    def blocks() -> Iterator[bytes]:
        bounds, start = bounds_of(lengths), 0
        ends = [np.cumsum([len(rows) for rows in part.rows]) for part in parts]
        while start < len(lengths):
            # A block ends no later than any of the shards that it takes values from.
            current = [int(each.searchsorted(start, "right")) for each in ends]
            full = max(int(bounds.searchsorted(bounds[start] + _BLOCK_BYTES)) - 1, start + 1)
            stop = min(full, *(int(each[n]) for each, n in zip(ends, current, strict=True)))
            chosen = start + np.flatnonzero(sound[start:stop])
            pieces = [heads[chosen].tolist()]
            for part, each, n in zip(parts, ends, current, strict=True):
                pieces += _pieces(part.rows[n], part.columns, chosen - each[n] + len(part.rows[n]))
            yield b"".join(chain.from_iterable(zip(*pieces, strict=True)))
            progress()
            start = stop

    return with_header(lengths, None, blocks())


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


def _pieces(rows: Rows, columns: Sequence[Column], chosen: Ints) -> Iterator[list[bytes]]:
    """Yields lists with a piece for each sample. Values that lie side by side are one piece."""

    def run_of(numbered: tuple[int, Column]) -> tuple[int, int]:
        number, column = numbered
        return (1, number) if _prefix(rows, column) else (0, rows.places[column.name] - number)

    content = rows.content
    for _, group in groupby(enumerate(columns), run_of):
        run = [column for _, column in group]
        if prefix := _prefix(rows, run[0]):
            yield [prefix] * len(chosen)
        if run[0].name in rows.places:
            starts, stops = rows.span(run[0].name)[0, chosen], rows.span(run[-1].name)[1, chosen]
            yield [content[a:b] for a, b in zip(starts.tolist(), stops.tolist(), strict=True)]


def first_difference(ours: Rows, theirs: Sequence[Rows], name: str) -> tuple[int, str, str] | None:
    """Returns the first row whose values in this column differ, and those values as JSON.

    An absent value equals nothing, since it cannot show that two samples belong together.
    """
    start, our_values = 0, _stored(ours, name)
    for rows in theirs:
        mine, others = our_values[start : start + len(rows)], _stored(rows, name)
        if mine != others or not _are_comparable_as_stored(ours, rows, name, mine):
            for row, pair in enumerate(zip(mine, others, strict=True)):
                first, second = _as_json(ours, name, pair[0]), _as_json(rows, name, pair[1])
                is_sound = ours.layout[1][start + row] and rows.layout[1][row]
                if is_sound and (first != second or first == "null"):
                    return start + row, first, second
        start += len(rows)
    return None


def _stored(rows: Rows, name: str) -> list[bytes]:
    return rows.values(name) if name in rows.places else [b""] * len(rows)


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
