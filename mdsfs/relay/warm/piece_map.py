"""One of the daemon's piece maps of what files are made of, and reading by it.

A piece map has some numbered files of one folder, or one range of a large file. The payload of its
message is a number of arrays, each padded to 8 bytes; the message gives their names and types.

    firsts                  file n is the pieces firsts[n] up to firsts[n + 1]
    bounds                  piece i is the bytes bounds[i] up to bounds[i + 1] of the piece map
    sources, starts         where it comes from: a shard's place in the piece map, LITERAL, or zeros
    literal                 the bytes that LITERAL pieces come from

The other arrays say the same again, in forms that are quicker to use. Each may be left out.

    records                 a RECORD for each file; it is zeros unless the file is small, and is
                            some literal bytes followed by one range of a shard
    block_firsts, block_sources, block_starts, block_sizes
                            for each file, reads that each bring several of its pieces
    blocks, block_offsets   for each piece, which of its file's blocks holds it, and where; the
                            literal bytes are block -1
"""

import os
from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from io import FileIO
from operator import sub
from struct import Struct, calcsize
from typing import Any

from mdsfs.relay.protocol import LITERAL

RECORD = Struct("<IIHHQ")
"""the file's size, the literal bytes' start and length, the shard's place, the start in it"""

_FEW_PIECES = 8

Buffers = list[bytes | memoryview]


@dataclass(eq=False, slots=True)
class LentShard:
    file: FileIO
    fd: int
    size: int
    mtime_ns: int
    can_ask_not_to_wait: bool = True

    def is_intact(self) -> bool:
        """After a read, this shows that the file was not evicted or altered before it."""
        try:
            found = os.fstat(self.fd)
        except OSError:
            return False
        return (
            found.st_mtime_ns == self.mtime_ns and found.st_size == self.size and found.st_nlink > 0
        )


class PieceMap:
    def __init__(self, fields: dict[str, Any], payload: bytes, shards: list[LentShard]) -> None:
        self.id: int = fields["id"]
        self.inode: int = fields["inode"]
        """The first file's."""
        self.stride: int = fields["stride"]
        """0 for a range."""
        self.offset: int = fields["offset"]
        """Where a range begins in its file."""
        self.file_size: int = fields["file_size"]
        """Of the file that a range is from."""
        self.shards = shards
        self._fds = [shard.fd for shard in shards]
        arrays: dict[str, memoryview] = {}
        rest = memoryview(payload)
        for name, kind, length in fields["arrays"]:
            size = length * calcsize(kind)
            arrays[name], rest = rest[:size].cast(kind), rest[size + 7 & ~7 :]
        self._arrays = arrays
        self.firsts, self.bounds = arrays["firsts"], arrays["bounds"]
        self.sources, self.starts = arrays["sources"], arrays["starts"]
        self.literal, self.records = arrays["literal"], arrays.get("records")
        self.count = len(self.firsts) - 1
        self.is_pushed = bytearray(self.count)
        """For each small file, whether the kernel has been given its bytes."""
        self.last_opened = -2
        self.announced = range(0)
        """The files whose names the kernel has been given ahead of their reader."""

    def size_of(self, index: int) -> int:
        """0 for a file that only the daemon can serve."""
        return self.bounds[self.firsts[index + 1]] - self.bounds[self.firsts[index]]

    def bytes_of(self, index: int) -> tuple[int, int]:
        return self.bounds[self.firsts[index]], self.bounds[self.firsts[index + 1]]

    def pieces(self, start: int, stop: int) -> list[tuple[int, int, int]]:
        """The source, the start and the size of each piece of these bytes."""
        first, last = bisect_right(self.bounds, start) - 1, bisect_left(self.bounds, stop)
        starts = self.starts[first:last].tolist()
        starts[0] += start - self.bounds[first]
        bounds = [start, *self.bounds[first + 1 : last].tolist(), stop]
        sizes = map(sub, bounds[1:], bounds)
        return list(zip(self.sources[first:last].tolist(), starts, sizes, strict=True))

    def read(self, start: int, stop: int) -> Buffers | None:
        """Gives these bytes of the piece map, or None on any doubt. It may wait for the disk."""
        pieces, fds, literal = self.pieces(start, stop), self._fds, self.literal
        try:
            if len(fds) == 1 and len(pieces) > _FEW_PIECES and (span := _dense_span(pieces)):
                low, block = span[0], memoryview(os.pread(fds[0], span[1] - span[0], span[0]))
                buffers: Buffers = [
                    (literal[at : at + size] if source == LITERAL else bytes(size))
                    if source
                    else block[at - low : at - low + size]
                    for source, at, size in pieces
                ]
            else:
                buffers = [
                    (literal[at : at + size] if source == LITERAL else bytes(size))
                    if source < 0
                    else os.pread(fds[source], size, at)
                    for source, at, size in pieces
                ]
            sources = {0} if len(fds) == 1 else {source for source, _, _ in pieces}
            return self._checked(buffers, stop - start, sources)
        except OSError:
            return None

    def read_file(self, index: int) -> Buffers | None:
        """As `read`, for a whole file."""
        arrays = self._arrays
        if "blocks" not in arrays:
            return self.read(*self.bytes_of(index))
        reads = slice(arrays["block_firsts"][index], arrays["block_firsts"][index + 1])
        sources, starts, sizes = (
            arrays[name][reads].tolist()
            for name in ("block_sources", "block_starts", "block_sizes")
        )
        first, last = self.firsts[index], self.firsts[index + 1]
        places, offsets = (arrays[n][first:last].tolist() for n in ("blocks", "block_offsets"))
        bounds = self.bounds[first : last + 1].tolist()
        try:
            blocks: Buffers = list(
                map(os.pread, map(self._fds.__getitem__, sources), sizes, starts)
            )
            blocks.append(self.literal)
            cuts = zip(places, offsets, map(sub, bounds[1:], bounds), strict=True)
            buffers = [blocks[place][at : at + size] for place, at, size in cuts]
            return self._checked(buffers, bounds[-1] - bounds[0], set(sources))
        except OSError:
            return None

    def _checked(self, buffers: Buffers, size: int, sources: set[int]) -> Buffers | None:
        is_intact = all(self.shards[source].is_intact() for source in sources if source >= 0)
        return buffers if is_intact and sum(map(len, buffers)) == size else None


def _dense_span(pieces: list[tuple[int, int, int]]) -> tuple[int, int] | None:
    """The range of the only shard that holds all of its pieces, if little else is in it."""
    own = [piece for piece in pieces if not piece[0]]
    if not own:
        return None
    low, high = min(own)[1], max([at + size for _, at, size in own])
    return (
        (low, high)
        if high - low < 2 * sum([size for _, _, size in own]) + 4096 * len(own)
        else None
    )
