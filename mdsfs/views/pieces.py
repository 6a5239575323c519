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

    `array` has a row of (source, start, length) for each piece. The start is an offset in that
    raw shard, or in `literal`. It means nothing for zeros.
    """

    __slots__ = ("_bounds", "array", "literal", "size")

    def __init__(self, array: Ints, literal: bytes = b"", size: int | None = None) -> None:
        self.array = array
        self.literal = literal
        self.size = int(array[:, LENGTH].sum()) if size is None else size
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
        array = [(LITERAL, 0, len(header)), (source, start, length)]
        return Pieces(np.array(array if header else array[1:]), header, len(header) + length)

    @staticmethod
    def of_arrays(
        sources: Ints | int, starts: Ints | int, lengths: Ints, literal: bytes = b""
    ) -> "Pieces":
        array = np.empty((len(lengths), 3), np.int64)
        array[:, SOURCE], array[:, START], array[:, LENGTH] = sources, starts, lengths
        return Pieces(array, literal)

    @staticmethod
    def concatenate(parts: Sequence["Pieces"]) -> "Pieces":
        """Parts that share one object as their literal bytes go on sharing it."""
        literals = {id(part.literal): part.literal for part in parts if part.literal}
        array = np.concatenate([part.array for part in parts])
        if len(literals) > 1:
            starts = accumulate(map(len, literals.values()), initial=0)
            bases = dict(zip(literals, starts, strict=False))
            shifts = np.array([bases.get(id(part.literal), 0) for part in parts])
            counts = [len(part.array) for part in parts]
            array[:, START] += shifts.repeat(counts) * (array[:, SOURCE] == LITERAL)
        return Pieces(array, b"".join(literals.values()), sum(part.size for part in parts))

    @property
    def nbytes(self) -> int:
        return 32 * len(self.array) + len(self.literal)

    @property
    def bounds(self) -> Ints:
        if self._bounds is None:
            self._bounds = bounds_of(self.array[:, LENGTH])
        return self._bounds

    def shards(self) -> list[int]:
        sources = self.array[:, SOURCE]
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
        array, skipped = self.array[first:last].copy(), start - bounds[first]
        array[0, START] += skipped
        array[0, LENGTH] -= skipped
        array[-1, LENGTH] -= bounds[last] - stop
        return Pieces(array, self.literal, stop - start)

    def pick(self, starts: Ints, stops: Ints) -> tuple[Ints, "Pieces"]:
        """Lays these ranges of the array end to end. Returns their new bounds, and the pieces."""
        counts, chosen = stops - starts, starts
        bounds = bounds_of(counts)
        if (counts != 1).any():
            chosen = (starts - bounds[:-1]).repeat(counts) + np.arange(bounds[-1])
        return bounds, Pieces(self.array.take(chosen, axis=0), self.literal)

    def without_unused_literal(self) -> "Pieces":
        array = self.array.copy()
        is_literal = array[:, SOURCE] == LITERAL
        used = [self.literal[start : start + size] for _, start, size in array[is_literal].tolist()]
        array[is_literal, START] = bounds_of(array[is_literal, LENGTH])[:-1]
        return Pieces(array, b"".join(used), self.size)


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
        return Extent(self.start + start, FilePieces.of_files([part]).merged().pieces)


@dataclass(frozen=True, slots=True)
class FilePieces:
    """Many files at once. File `n` is made of the pieces `firsts[n]` up to `firsts[n + 1]`."""

    sizes: Ints
    """`MISSING` where a file cannot be made. Its pieces then mean nothing."""
    firsts: Ints
    pieces: Pieces

    @staticmethod
    def of_pieces(pieces: Pieces) -> "FilePieces":
        """Makes a file of each piece."""
        return FilePieces(pieces.array[:, LENGTH], np.arange(len(pieces.array) + 1), pieces)

    @staticmethod
    def of_files(files: Sequence[Pieces | None]) -> "FilePieces":
        sizes = np.array([MISSING if file is None else file.size for file in files])
        parts = [file or Pieces.of_bytes(b"") for file in files]
        counts = np.array([len(part.array) for part in parts])
        return FilePieces(sizes, bounds_of(counts), Pieces.concatenate(parts))

    @staticmethod
    def concatenate(parts: Sequence["FilePieces"]) -> "FilePieces":
        pieces = Pieces.concatenate([part.pieces for part in parts])
        counts = np.concatenate([part.firsts[1:] - part.firsts[:-1] for part in parts])
        sizes = np.concatenate([part.sizes for part in parts])
        return FilePieces(sizes, bounds_of(counts), pieces)

    @staticmethod
    def side_by_side(parts: Sequence["FilePieces"]) -> "FilePieces":
        """File `n` of the result is every part's file `n`, end to end."""
        sizes = np.array([part.sizes for part in parts])
        totals = np.where(sizes.min(axis=0) == MISSING, MISSING, sizes.sum(axis=0))
        bases = bounds_of(np.array([len(part.pieces.array) for part in parts]))[:-1]
        firsts = np.stack([part.firsts for part in parts], axis=1) + bases
        pieces = Pieces.concatenate([part.pieces for part in parts])
        bounds, pieces = pieces.pick(firsts[:-1].ravel(), firsts[1:].ravel())
        return FilePieces(totals, bounds[:: len(parts)].copy(), pieces)

    def take(self, numbers: Ints) -> "FilePieces":
        firsts, pieces = self.pieces.pick(self.firsts.take(numbers), self.firsts.take(numbers + 1))
        return FilePieces(self.sizes.take(numbers), firsts, pieces)

    def merged(self) -> "FilePieces":
        """Returns the same files in the fewest pieces. A file that is `MISSING` gets none."""
        owners = np.arange(len(self.sizes)).repeat(np.diff(self.firsts))
        kept = ((self.pieces.array[:, LENGTH] > 0) & (self.sizes.take(owners) > 0)).nonzero()[0]
        array, owners = self.pieces.array.take(kept, axis=0), owners.take(kept)
        sources, starts, lengths = array.T
        follows = (starts[1:] == starts[:-1] + lengths[:-1]) | (sources[1:] == ZEROS)
        follows &= (sources[1:] == sources[:-1]) & (owners[1:] == owners[:-1])
        if follows.any():
            heads = np.append(True, ~follows).nonzero()[0]
            array, owners = array.take(heads, axis=0), owners.take(heads)
            array[:, LENGTH] = np.add.reduceat(lengths, heads)
        firsts = bounds_of(np.bincount(owners, minlength=len(self.sizes)))
        return FilePieces(self.sizes, firsts, Pieces(array, self.pieces.literal))


@dataclass(frozen=True, slots=True)
class FileRun:
    """Some files of a series. Those in `files` have the numbers `first`, `first + stride`, ..."""

    first: int
    stride: int
    files: FilePieces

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
