"""Finds the readers that go through a lane in order, and decides which files to fill for them.

A filled file is read with no request. So some files are marks, whose first page is left out, and
the read of that page is the only news of the readers. A stream is all the readers that are near
each other in a lane, such as a data loader's workers, which each take a batch of their own. Files
are filled ahead of the foremost, and the faster they read, the further.

A step is a file's place in its lane.
"""

import time
from array import array
from collections import OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass, field

from mdsfs.relay.fill.fills import MAX_FILES, Fill, Fills
from mdsfs.relay.protocol import (
    BUCKET,
    HITS,
    LARGE,
    MAX_FILLED_BYTES,
    NUMBER_MASK,
    OPENS,
    SLOT_SHIFT,
)
from mdsfs.relay.warm.piece_map import PieceMap
from mdsfs.relay.warm.piece_maps import KnownFolder, PieceMaps

_SMALL_BLOCK, _LARGE_BLOCK = 32, 8
"""A stream starts when half of a block of so many small, or large, files is read together."""
_BLOCKS_REMEMBERED = 8
"""Reads count as together if they are among as many as so many blocks have files."""
_MAX_LANES, _MAX_STREAMS_A_LANE = 1024, 64
_IDLE_SECONDS = 30.0

MAX_BYTES_AHEAD = 256 << 20
_KERNEL_BYTES = 4096
"""What a small file takes in the kernel beyond its size: an inode, a name, the rest of a page."""
_MAX_STEPS_AHEAD, _STREAM_BYTES_AHEAD = 8192, 64 << 20
_BYTES_BEHIND = 16 << 20
"""For each stream, large files stay this long after their last mark was read."""
_MAX_STEPS_BEHIND = 16_384
"""How far the slowest of a stream's readers may be behind the foremost."""
_FILL_BYTES = 16 << 20
"""A reader that catches up has a fill's first file copied a second time, so it has many."""
_MAX_SPACING, _SPACING_BYTES = 256, 8 << 20
_MAX_REPORTED = 1 << 16


@dataclass(eq=False, slots=True)
class _Stream:
    low: int
    front: int
    """The step of the foremost read."""
    planned: int
    """The first step that no fill has been started for."""
    recent: int
    """The files that were read lately. It falls by a quarter each second."""
    file_bytes: int
    read_at: float
    is_repeat: bool
    """Whether it began on files that had been dropped behind an earlier reader."""
    ahead: int = 0


@dataclass(eq=False, slots=True)
class _Lane:
    first_inode: int
    stride: int
    streams: list[_Stream] = field(default_factory=list)
    blocks: dict[int, tuple[int, int]] = field(default_factory=dict)
    """For each block, how many unforeseen reads went forward in it lately, and the last step."""
    reads: int = 0


class Streams:
    def __init__(
        self,
        maps: PieceMaps,
        fills: Fills,
        counts: memoryview,
        bytes_ahead: int,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """All streams share `bytes_ahead`."""
        self._maps = maps
        self._fills = fills
        self._counts = counts
        self._bytes_ahead = bytes_ahead
        self._clock = clock
        self._lanes = OrderedDict[int, _Lane]()
        self._streams: dict[_Stream, _Lane] = {}
        self._moved: dict[_Stream, _Lane] = {}
        self._reached = array("Q")
        self._passed = deque[Fill]()
        self._passed_bytes = 0

    def take_report(self) -> tuple[list[list[int]], bytes]:
        """Gives the streams that have moved, and pairs of an inode and a count of files reached.

        A stream is the inodes of its last and its foremost reader, and how many files it wants.
        """
        moved = [
            [lane.first_inode + step * lane.stride for step in (stream.low, stream.front)]
            + [stream.ahead]
            for stream, lane in self._moved.items()
        ]
        reached = self._reached[-_MAX_REPORTED:].tobytes()
        self._moved, self._reached = {}, array("Q")
        return moved, reached

    def on_first_read(self, inode: int, fill: Fill | None) -> None:
        """Takes a read of a numbered file's first page, with the fill that the file is part of."""
        files, is_foreseen = 1, False
        if fill and not (place := fill.inodes.index(inode)) % fill.spacing:
            files, is_foreseen = min(fill.spacing, len(fill.inodes) - place), True
            self._counts[HITS] += files - 1
            if place + files == len(fill.inodes) and not (fill.stays or fill.is_passed):
                self._drop_behind(fill)
        elif fill and fill.work:
            files, is_foreseen = 0, True  # The reader has caught up, and a mark counts this file.
        self._counts[OPENS] += files
        if not (folder := fill.folder if fill else self._maps.folders.get(inode >> SLOT_SHIFT)):
            return
        if files:
            self._reached.extend((inode, files))
        step = (inode & NUMBER_MASK) // folder.stride
        lane = self._lane(inode - step * folder.stride, folder.stride)
        stream = _stream_at(lane, step) if lane.streams else None
        if not (stream and (is_foreseen or step >= stream.planned)):
            stream = self._start_if_in_order(lane, inode, stream, bool(fill and fill.is_passed))
        if stream:
            stream.front, stream.planned = max(stream.front, step), max(stream.planned, step + 1)
            stream.low = max(stream.low, stream.front - _MAX_STEPS_BEHIND)
            stream.recent, stream.read_at = stream.recent + files, self._clock()
            self._moved[stream] = lane
            self._plan(lane, stream)

    def on_new_map(self, piece_map: PieceMap) -> None:
        number = piece_map.inode & NUMBER_MASK
        if piece_map.stride and (
            lane := self._lanes.get(piece_map.inode - number + number % piece_map.stride)
        ):
            for stream in list(lane.streams):
                if stream in self._streams:
                    self._plan(lane, stream)

    def each_second(self) -> None:
        idle = self._clock() - _IDLE_SECONDS
        for stream in list(self._streams):
            stream.recent -= stream.recent // 4
            if stream.read_at < idle:
                self._remove(stream)

    def _lane(self, first_inode: int, stride: int) -> _Lane:
        if lane := self._lanes.get(first_inode):
            self._lanes.move_to_end(first_inode)
            return lane
        if len(self._lanes) == _MAX_LANES:
            for stream in self._lanes.popitem(last=False)[1].streams.copy():
                self._remove(stream)
        lane = self._lanes[first_inode] = _Lane(first_inode, stride)
        return lane

    def _start_if_in_order(
        self, lane: _Lane, inode: int, around: _Stream | None, is_repeat: bool
    ) -> _Stream | None:
        """Readers overtake each other, so what counts is how close together their reads are.

        Such reads within the stream `around` show that its files were lost, for example for lack of
        memory. It then starts again, with few files ahead.
        """
        if not (found := self._maps.find_file(inode)):
            return None
        file_bytes, step = found[0].mean_size, (inode - lane.first_inode) // lane.stride
        block_size = _SMALL_BLOCK if file_bytes <= LARGE else _LARGE_BLOCK
        if lane.reads >= _BLOCKS_REMEMBERED * block_size:
            lane.reads, lane.blocks = 0, {}
        lane.reads += 1
        block = step // block_size
        reads, last = lane.blocks.get(block, (0, -1))
        reads = reads + 1 if step > last else max(reads - 1, 1)
        lane.blocks[block] = reads, step
        if reads < block_size // 2:
            return None
        del lane.blocks[block]
        if around or len(lane.streams) == _MAX_STREAMS_A_LANE:
            self._remove(around or min(lane.streams, key=lambda stream: stream.read_at))
        stream = _Stream(step, step, step + 1, reads, file_bytes, 0.0, is_repeat)
        lane.streams.append(stream)
        self._streams[stream] = lane
        return stream

    def _plan(self, lane: _Lane, stream: _Stream) -> None:
        while True:
            if len(lane.streams) > 1:
                self._join_next(lane, stream)
            share = min(self._bytes_ahead // len(self._streams), _STREAM_BYTES_AHEAD)
            stream.ahead = min(
                4 * stream.recent, _MAX_STEPS_AHEAD, share // (stream.file_bytes + _KERNEL_BYTES)
            )
            files = max(
                1, min(stream.ahead // 4, MAX_FILES, _FILL_BYTES // (stream.file_bytes + 1))
            )
            if stream.planned + files > stream.front + 1 + stream.ahead:
                break
            inode = lane.first_inode + stream.planned * lane.stride
            folder, found = self._maps.folders.get(inode >> SLOT_SHIFT), self._maps.find_file(inode)
            if not (folder and found and self._fills.can_fill()):
                break
            if not self._fill(lane, stream, folder, *found, files):
                break
        self._fills.dispatch()

    def _fill(
        self,
        lane: _Lane,
        stream: _Stream,
        folder: KnownFolder,
        piece_map: PieceMap,
        index: int,
        files: int,
    ) -> bool:
        if not folder.names.bucketed or piece_map.mean_size > MAX_FILLED_BYTES:
            return False
        first = piece_map.inode + index * lane.stride
        left_in_bucket = len(range((first & NUMBER_MASK) % BUCKET, BUCKET, lane.stride))
        if others := [other.low for other in lane.streams if other.low > stream.planned]:
            files = min(files, min(others) - stream.planned)
        files, size = piece_map.fitting(index, min(files, left_in_bucket), _FILL_BYTES)
        stream.file_bytes = size // files
        # Prefetch must hear of a slow reader often, and of any reader a few times for each shard.
        spacing = min(
            _MAX_SPACING,
            _SPACING_BYTES // (stream.file_bytes + 1),
            stream.recent // 4,
            piece_map.count // (2 * len(piece_map.shards) or 1),
        )
        inodes = range(first, first + files * lane.stride, lane.stride)
        # Dropping a small file would cost more than filling it.
        stays = stream.is_repeat or stream.file_bytes <= LARGE
        self._fills.start(Fill(folder, inodes, max(spacing, 1), size, stays), piece_map, index)
        stream.planned += files
        return True

    def _join_next(self, lane: _Lane, stream: _Stream) -> None:
        """A stream that has come up to another takes over that one's readers and files."""
        for other in sorted(lane.streams, key=lambda each: each.low):
            if other is not stream and stream.low <= other.low <= stream.planned:
                stream.front = max(stream.front, other.front)
                stream.planned = max(stream.planned, other.planned)
                stream.recent += other.recent
                stream.is_repeat |= other.is_repeat
                self._remove(other)

    def _remove(self, stream: _Stream) -> None:
        self._streams.pop(stream).streams.remove(stream)

    def _drop_behind(self, fill: Fill) -> None:
        """An epoch reads a file once, and its pages would crowd out those of the shards."""
        fill.is_passed = True
        self._passed.append(fill)
        self._passed_bytes += fill.size
        while self._passed_bytes > min(self._bytes_ahead, _BYTES_BEHIND * len(self._streams)):
            self._passed_bytes -= (oldest := self._passed.popleft()).size
            self._fills.drop_pages(oldest)


def _stream_at(lane: _Lane, step: int) -> _Stream | None:
    """A stream's own files come first, then those just past its end."""
    found = None
    for stream in lane.streams:
        if stream.low <= step < stream.planned:
            return stream
        if stream.planned <= step < stream.planned + _SMALL_BLOCK:
            found = stream
    return found
