"""A piece map says what some files are made of. This module reads bytes by one.

A map describes some numbered files of one folder, or one range of a large file. Its message brings
a memfd with some arrays, each padded to 8 bytes; the message gives their names and types.

    firsts      file n is the pieces firsts[n] up to firsts[n + 1]
    bounds      piece i is the bytes bounds[i] up to bounds[i + 1] of all the files, end to end
    sources     where each piece is: a shard's place in the map's list of shards, LITERAL or ZEROS
    starts      where each piece begins in its source; 0 for ZEROS
    literal     the bytes that LITERAL pieces come from
"""

import mmap
import os
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from dataclasses import dataclass, field
from io import FileIO
from itertools import count
from operator import sub
from struct import calcsize
from typing import Any

from mdsfs.relay.protocol import LITERAL, MAX_GAP

_FEW_PIECES = 8
"""Looking for pieces to merge costs more than reading this many one by one."""
_MAX_MERGED_BYTES = 2 << 20

Buffer = bytes | bytearray | memoryview


@dataclass(eq=False, slots=True)
class LentShard:
    """A cached shard's file, with the size and time that it had when the daemon checked it."""

    file: FileIO
    fd: int
    size: int
    mtime_ns: int
    can_ask_not_to_wait: bool = True
    serial: int = field(default_factory=count().__next__)
    """Tells a filler which of its mappings is this file's."""

    def pread(self, size: int, offset: int) -> Buffer:
        if len(content := os.pread(self.fd, size, offset)) < size:
            raise OSError("the shard has been cut short")
        return content

    def is_intact(self) -> bool:
        """After a read, True shows that the file was not evicted or altered before the read."""
        try:
            found = os.fstat(self.fd)
        except OSError:
            return False
        return (
            found.st_mtime_ns == self.mtime_ns and found.st_size == self.size and found.st_nlink > 0
        )


Pread = Callable[[LentShard, int, int], Buffer]
"""Takes a size and an offset, and gives exactly so many bytes or raises OSError."""


class PieceMap:
    def __init__(self, fields: dict[str, Any], file: FileIO, shards: list[LentShard]) -> None:
        self.id: int = fields["id"]
        self.inode: int = fields["inode"]
        """The inode of the first file."""
        self.stride: int = fields["stride"]
        """The distance between the files' numbers, or 0 in the map of a range."""
        self.offset: int = fields["offset"]
        """Where a range begins in its file."""
        self.file_size: int = fields["file_size"]
        """The size of the whole file that a range belongs to."""
        self.shards = shards
        self.file = file
        self.layout: dict[str, tuple[Any, int, int]] = {}
        """Each array's type, and its start and stop in the file."""
        start = 0
        for name, kind, length in fields["arrays"]:
            self.layout[name] = kind, start, (stop := start + length * calcsize(kind))
            start = stop + 7 & ~7
        payload = memoryview(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))
        arrays = {name: payload[a:b].cast(kind) for name, (kind, a, b) in self.layout.items()}
        self._firsts = arrays["firsts"]
        self.bounds: memoryview[int] = arrays["bounds"]
        self._sources, self._starts = arrays["sources"], arrays["starts"]
        self._literal = arrays["literal"]
        self.count = len(self._firsts) - 1
        self.mean_size: int = self.bounds[-1] // self.count

    def size_of(self, index: int) -> int:
        """Gives 0 for a file that only the daemon can serve."""
        return self.bounds[self._firsts[index + 1]] - self.bounds[self._firsts[index]]

    def sizes_of(self, index: int, files: int) -> list[int]:
        edges = list(map(self.bounds.__getitem__, self._firsts[index : index + files + 1]))
        return list(map(sub, edges[1:], edges))

    def fitting(self, index: int, files: int, size: int) -> tuple[int, int]:
        """Gives how many of these files fit in `size` bytes, but at least one, and their size."""
        edge, start = self.bounds.__getitem__, self.bounds[self._firsts[index]]
        last = min(index + files, self.count)
        stop = bisect_right(self._firsts, start + size, index + 2, last + 1, key=edge) - 1
        return stop - index, edge(self._firsts[stop]) - start

    def bytes_of(self, index: int) -> tuple[int, int]:
        return self.bounds[self._firsts[index]], self.bounds[self._firsts[index + 1]]

    def end_of_pieces(self, start: int, count: int) -> int:
        """Gives the furthest that a range from `start` can reach with `count` pieces."""
        return self.bounds[min(bisect_right(self.bounds, start) + count, len(self.bounds)) - 1]

    def pieces(self, start: int, stop: int) -> tuple[list[int], list[int], list[int]]:
        """Gives the sources, the starts and the sizes of the pieces of these bytes."""
        first = bisect_right(self.bounds, start) - 1
        last = bisect_left(self.bounds, stop, first)
        starts, bounds = self._starts[first:last].tolist(), self.bounds[first : last + 1].tolist()
        starts[0] += start - bounds[0]
        bounds[0], bounds[-1] = start, stop
        return self._sources[first:last].tolist(), starts, list(map(sub, bounds[1:], bounds))

    def read(self, start: int, stop: int, pread: Pread = LentShard.pread) -> list[Buffer] | None:
        """Copies these bytes and then checks their shards. Gives None on any doubt."""
        sources, starts, sizes = self.pieces(start, stop)
        shards, literal = self.shards, self._literal
        buffers: list[Buffer] = []
        try:
            if len(sources) > _FEW_PIECES and len(shards) == 1:
                pread = _merging(pread, shards[0], sources, starts, sizes)
            for source, at, size in zip(sources, starts, sizes, strict=False):
                if source >= 0:
                    buffers.append(pread(shards[source], size, at))
                else:
                    buffers.append(literal[at : at + size] if source == LITERAL else bytes(size))
        except OSError:
            return None
        return buffers if self.are_intact(set(sources)) else None

    def are_intact(self, sources: set[int]) -> bool:
        return all(self.shards[source].is_intact() for source in sources if source >= 0)

    def as_sample(self, index: int) -> tuple[Buffer, LentShard, int, int] | None:
        """Gives a header, a shard, a start and a size, if the file is made of no more than that."""
        first, last = self._firsts[index], self._firsts[index + 1] - 1
        bounds, sources, starts = self.bounds, self._sources, self._starts
        if last == first:
            header: Buffer = b""
        elif last == first + 1 and sources[first] == LITERAL:
            header = self._literal[(at := starts[first]) : at + bounds[last] - bounds[first]]
        else:
            return None
        if (source := sources[last]) < 0:
            return None
        return header, self.shards[source], starts[last], bounds[last + 1] - bounds[last]


def _merging(
    pread: Pread, shard: LentShard, sources: list[int], starts: list[int], sizes: list[int]
) -> Pread:
    """If the shard's pieces lie close together, reads them at once and serves them from memory."""
    own = [
        (at, size) for source, at, size in zip(sources, starts, sizes, strict=True) if not source
    ]
    if not own:
        return pread
    low, high = min(own)[0], max(map(sum, own))
    gaps = high - low - sum([size for _, size in own])
    if gaps > MAX_GAP * len(own) or high - low > _MAX_MERGED_BYTES:
        return pread
    block = memoryview(pread(shard, high - low, low))
    return lambda _, size, at: block[at - low : at - low + size]
