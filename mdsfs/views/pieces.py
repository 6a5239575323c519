"""Says what files are made of: ranges of shards, literal bytes and zeros."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from mdsfs.formats.model import Ints, bounds_of
from mdsfs.relay.protocol import LITERAL as LITERAL
from mdsfs.relay.protocol import ZEROS as ZEROS

SOURCE, START, LENGTH = range(3)

MISSING = -1
"""The size of a file that cannot be made."""

MAX_DESCRIBED_PIECES = 1 << 15
_MAX_DESCRIBED_LITERAL = 8 << 20


class Pieces:
    """Bytes, as pieces that lie end to end. It is never changed once it is made.

    `table` has a row of (source, start, length) for each piece. The start is an offset in that
    raw shard, or in `literal`. It means nothing for zeros.
    """

    __slots__ = ("_bounds", "literal", "size", "table")

    def __init__(self, table: Ints, literal: bytes = b"", size: int | None = None) -> None:
        self.table = table
        self.literal = literal
        self.size = int(table[:, LENGTH].sum()) if size is None else size
        self._bounds: Ints | None = None

    @staticmethod
    def of_bytes(content: bytes) -> "Pieces":
        return Pieces(np.array(((LITERAL, 0, len(content)),)), content, len(content))

    @staticmethod
    def of_literals(contents: Sequence[bytes]) -> "Pieces":
        """Makes a piece of each."""
        lengths = np.array(list(map(len, contents)), np.int64)
        return Pieces.of_arrays(LITERAL, bounds_of(lengths)[:-1], lengths, b"".join(contents))

    @staticmethod
    def of_shard(source: int, start: int, length: int, header: bytes = b"") -> "Pieces":
        table = [(LITERAL, 0, len(header)), (source, start, length)]
        return Pieces(np.array(table if header else table[1:]), header, len(header) + length)

    @staticmethod
    def of_arrays(
        sources: Ints | int, starts: Ints | int, lengths: Ints, literal: bytes = b""
    ) -> "Pieces":
        table = np.empty((len(lengths), 3), np.int64)
        table[:, SOURCE], table[:, START], table[:, LENGTH] = sources, starts, lengths
        return Pieces(table, literal)

    @staticmethod
    def concatenate(parts: Sequence["Pieces"]) -> "Pieces":
        """Parts that share one object as their literal bytes go on sharing it."""
        literals = {id(part.literal): part.literal for part in parts if part.literal}
        table = np.concatenate([part.table for part in parts])
        if len(literals) > 1:
            starts = accumulate(map(len, literals.values()), initial=0)
            bases = dict(zip(literals, starts, strict=False))
            shifts = np.array([bases.get(id(part.literal), 0) for part in parts])
            counts = [len(part.table) for part in parts]
            table[:, START] += shifts.repeat(counts) * (table[:, SOURCE] == LITERAL)
        return Pieces(table, b"".join(literals.values()), sum(part.size for part in parts))

    @property
    def nbytes(self) -> int:
        return 32 * len(self.table) + len(self.literal)

    @property
    def bounds(self) -> Ints:
        if self._bounds is None:
            self._bounds = bounds_of(self.table[:, LENGTH])
        return self._bounds

    def shards(self) -> list[int]:
        sources = self.table[:, SOURCE]
        sources = sources[sources >= 0]
        if not len(sources) or sources.min() == sources.max():
            return list(sources[:1].tolist())
        return list(np.unique(sources).tolist())

    def cut(self, start: int, stop: int) -> "Pieces":
        """Returns the pieces of the bytes `[start:stop]`."""
        stop = min(stop, self.size)
        if start == 0 and stop == self.size:
            return self
        if start >= stop:
            return Pieces.of_bytes(b"")
        bounds = self.bounds.data  # Searching a memoryview is quicker than a numpy call.
        first, last = bisect_right(bounds, start) - 1, bisect_left(bounds, stop)
        table, skipped = self.table[first:last].copy(), start - bounds[first]
        table[0, START] += skipped
        table[0, LENGTH] -= skipped
        table[-1, LENGTH] -= bounds[last] - stop
        return Pieces(table, self.literal, stop - start)

    def pick(self, starts: Ints, stops: Ints) -> tuple[Ints, "Pieces"]:
        """Lays these ranges of the table end to end. Returns their new bounds, and the pieces."""
        counts, chosen = stops - starts, starts
        bounds = bounds_of(counts)
        if (counts != 1).any():
            chosen = (starts - bounds[:-1]).repeat(counts) + np.arange(bounds[-1])
        return bounds, Pieces(self.table.take(chosen, axis=0), self.literal)

    def without_unused_literal(self) -> "Pieces":
        table = self.table.copy()
        is_literal = table[:, SOURCE] == LITERAL
        used = [self.literal[start : start + size] for _, start, size in table[is_literal].tolist()]
        table[is_literal, START] = bounds_of(table[is_literal, LENGTH])[:-1]
        return Pieces(table, b"".join(used), self.size)


@dataclass(frozen=True, slots=True)
class Extent:
    """A range of a large file, which begins at the offset `start`."""

    start: int
    pieces: Pieces

    @property
    def stop(self) -> int:
        return self.start + self.pieces.size

    def cut(self, start: int, stop: int) -> Pieces:
        return self.pieces.cut(start - self.start, stop - self.start)

    def around(self, offset: int) -> "Extent":
        """Returns a part that includes `offset` and takes little memory. Parts never overlap."""
        pieces, bounds, offset = self.pieces, self.pieces.bounds, offset - self.start
        number = int(bounds.searchsorted(offset, "right")) - 1
        first = number - number % MAX_DESCRIBED_PIECES
        start, stop = bounds[first : first + MAX_DESCRIBED_PIECES + 1][[0, -1]].tolist()
        if len(pieces.literal) <= _MAX_DESCRIBED_LITERAL:
            part = pieces.cut(start, stop)
        else:
            edge = offset - offset % _MAX_DESCRIBED_LITERAL
            start, stop = max(start, edge), min(stop, edge + _MAX_DESCRIBED_LITERAL)
            part = pieces.cut(start, stop).without_unused_literal()
        return Extent(self.start + start, FileTable.of_files([part]).merged().pieces)


@dataclass(frozen=True, slots=True)
class FileTable:
    """Many files at once. File `n` is made of the pieces `firsts[n]` up to `firsts[n + 1]`."""

    sizes: Ints
    """`MISSING` where a file cannot be made. Its pieces then mean nothing."""
    firsts: Ints
    pieces: Pieces

    @staticmethod
    def of_pieces(pieces: Pieces) -> "FileTable":
        """Makes a file of each piece."""
        return FileTable(pieces.table[:, LENGTH], np.arange(len(pieces.table) + 1), pieces)

    @staticmethod
    def of_files(files: Sequence[Pieces | None]) -> "FileTable":
        sizes = np.array([MISSING if file is None else file.size for file in files])
        parts = [file or Pieces.of_bytes(b"") for file in files]
        counts = np.array([len(part.table) for part in parts])
        return FileTable(sizes, bounds_of(counts), Pieces.concatenate(parts))

    @staticmethod
    def concatenate(tables: Sequence["FileTable"]) -> "FileTable":
        pieces = Pieces.concatenate([table.pieces for table in tables])
        counts = np.concatenate([table.firsts[1:] - table.firsts[:-1] for table in tables])
        sizes = np.concatenate([table.sizes for table in tables])
        return FileTable(sizes, bounds_of(counts), pieces)

    @staticmethod
    def side_by_side(tables: Sequence["FileTable"]) -> "FileTable":
        """File `n` of the result is every table's file `n`, end to end."""
        sizes = np.array([table.sizes for table in tables])
        totals = np.where(sizes.min(axis=0) == MISSING, MISSING, sizes.sum(axis=0))
        bases = bounds_of(np.array([len(table.pieces.table) for table in tables]))[:-1]
        firsts = np.stack([table.firsts for table in tables], axis=1) + bases
        pieces = Pieces.concatenate([table.pieces for table in tables])
        bounds, pieces = pieces.pick(firsts[:-1].ravel(), firsts[1:].ravel())
        return FileTable(totals, bounds[:: len(tables)].copy(), pieces)

    def take(self, numbers: Ints) -> "FileTable":
        firsts, pieces = self.pieces.pick(self.firsts.take(numbers), self.firsts.take(numbers + 1))
        return FileTable(self.sizes.take(numbers), firsts, pieces)

    def merged(self) -> "FileTable":
        """Returns the same files in the fewest pieces. A file that is `MISSING` gets none."""
        owners = np.arange(len(self.sizes)).repeat(np.diff(self.firsts))
        kept = ((self.pieces.table[:, LENGTH] > 0) & (self.sizes.take(owners) > 0)).nonzero()[0]
        table, owners = self.pieces.table.take(kept, axis=0), owners.take(kept)
        sources, starts, lengths = table.T
        follows = (starts[1:] == starts[:-1] + lengths[:-1]) | (sources[1:] == ZEROS)
        follows &= (sources[1:] == sources[:-1]) & (owners[1:] == owners[:-1])
        if follows.any():
            heads = np.append(True, ~follows).nonzero()[0]
            table, owners = table.take(heads, axis=0), owners.take(heads)
            table[:, LENGTH] = np.add.reduceat(lengths, heads)
        firsts = bounds_of(np.bincount(owners, minlength=len(self.sizes)))
        return FileTable(self.sizes, firsts, Pieces(table, self.pieces.literal))


@dataclass(frozen=True, slots=True)
class FileRun:
    """Some files of a series. Those in the table have the numbers `first`, `first + stride`, ..."""

    first: int
    stride: int
    files: FileTable

    @property
    def count(self) -> int:
        return len(self.files.sizes)


def group_by_shard(shards: Ints) -> tuple[Ints, dict[int, slice]]:
    """Returns an order that sorts these shard numbers, and where each shard lies in it."""
    order = shards.argsort(kind="stable")
    ordered = shards.take(order)
    starts = [0, *((ordered[1:] != ordered[:-1]).nonzero()[0] + 1).tolist()]
    runs = map(slice, starts, [*starts[1:], len(shards)])
    return order, dict(zip(ordered.take(starts).tolist(), runs, strict=True))
