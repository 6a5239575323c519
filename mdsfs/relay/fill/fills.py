"""Has runs of files filled, and answers the listings that this takes.

A push needs an inode that the kernel knows, and one listing makes hundreds known. A fill is:

1. A listing of new node ids, whose names expire at once. A reader that comes to such a name has to
   look it up, and gets the file's ordinary inode. So these nodes are hidden.
2. A push of each file's bytes, and then a check of their shards.
3. The same listing, with names that last. After any doubt it is left out.

A push waits for its file's pending reads. If the relay were killed in that wait, the pusher could
never end, and the mount would hang instead of failing. A hidden node has no reads, and no node id
is used twice.

    a node id:  | 1 | the fill's number: 54 bits | the file's place in the fill: 9 bits |
"""

import logging
import secrets
import stat
import time
from array import array
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any, Protocol

from mdsfs.relay.kernel import wire
from mdsfs.relay.protocol import MAX_FILLED_BYTES, NUMBER_MASK, SERVED_BYTES
from mdsfs.relay.warm.piece_map import PieceMap
from mdsfs.relay.warm.piece_maps import KnownFolder, bucket_of

log = logging.getLogger(__name__)

FIRST_NODE = 1 << 63
_PLACE_BITS = 9
MAX_FILES = 1 << _PLACE_BITS

# A filler lists from an offset:  | 1 | a secret: 51 bits | 1 for step 3 | place: 10 bits |
FIRST_OFFSET = 1 << 62
_SHOW = 2 * MAX_FILES
_PATIENCE_SECONDS = 0.1
"""The longest that a read waits for a fill."""
_PAUSE_SECONDS = 5.0
"""Nothing is filled for this long after a filler could not reach a folder."""
_FILE_TYPE = stat.S_IFREG >> 12
_ONES, _RAMP = (
    int.from_bytes(array("Q", words), "little") for words in ([1] * MAX_FILES, range(MAX_FILES))
)


class Fillers(Protocol):
    """The processes that fill. No method waits."""

    def send(self, order: dict[str, Any], fds: Sequence[int], done: Callable[[bool], None]) -> bool:
        """Gives False if none has room. `done` gets False if the order's filler has died."""

    def tick(self) -> None: ...

    def busy_seconds(self) -> float: ...


@dataclass(eq=False, slots=True)
class Fill:
    """Files of one lane and one bucket. It lasts for as long as the kernel knows one of them."""

    folder: KnownFolder
    inodes: range
    spacing: int
    """Every so many files, from the first, one is a mark: its first page is left out."""
    size: int
    stays: bool
    """Whether its files are left in the page cache after their readers have passed."""
    is_passed: bool = False
    first_node: int = 0
    lookups: int = 0
    """The kernel's references. A killed filler may leave this too high, which only keeps it."""
    work: "_Work | None" = None


@dataclass(slots=True)
class _Work:
    """What a fill needs only while it is under way."""

    piece_map: PieceMap
    index: int
    listing: "array[int] | None" = None
    waiting: list[Callable[[], object]] = field(default_factory=list)


class Fills:
    def __init__(
        self,
        device: wire.Device,
        counts: memoryview,
        fillers: Fillers | None,
        attributes: bytes,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.under_way: dict[int, list[Fill]] = {}
        """For each bucket's inode, the fills that are ordered or wait for a filler."""
        self._device = device
        self._counts = counts
        self._fillers = fillers
        self._attributes = attributes
        self._clock = clock
        self._numbers = count(FIRST_NODE >> _PLACE_BITS)
        self._known: dict[int, Fill] = {}
        self._in_bucket = Counter[int]()
        self._queue = deque[Fill]()
        self._to_drop = deque[Fill](maxlen=64)
        self._by_offset: dict[int, Fill] = {}
        self._waited_for: dict[Fill, float] = {}
        self._is_late = False
        self._paused_until = 0.0 if fillers else float("inf")

    def can_fill(self) -> bool:
        return not self._is_late and self._clock() >= self._paused_until

    def start(self, fill: Fill, piece_map: PieceMap, index: int) -> None:
        """`index` is that of the fill's first file in the map. Call `dispatch` afterwards."""
        number, bucket = next(self._numbers), bucket_of(fill.inodes[0])
        fill.first_node, fill.work = number << _PLACE_BITS, _Work(piece_map, index)
        self._known[number] = fill
        self._in_bucket[bucket] += 1
        self.under_way.setdefault(bucket, []).append(fill)
        self._queue.append(fill)

    def drop_pages(self, fill: Fill) -> None:
        self._to_drop.append(fill)

    def dispatch(self) -> None:
        while self._queue and self._order_fill(self._queue[0]):
            self._queue.popleft()
        while self._to_drop and self._order_drop(self._to_drop[0]):
            self._to_drop.popleft()

    def find_node(self, node: int) -> tuple[Fill, int]:
        """Gives the node's fill, and the file's ordinary inode."""
        fill = self._known[node >> _PLACE_BITS]
        return fill, fill.inodes[node - fill.first_node]

    def find_under_way(self, inode: int) -> Fill | None:
        for fill in self.under_way.get(bucket_of(inode), ()):
            if inode in fill.inodes:
                return fill
        return None

    def has_files_in(self, bucket: int) -> bool:
        return bucket in self._in_bucket

    def after(self, fill: Fill, answer: Callable[[], object]) -> None:
        """Holds back a reader that has caught up with a fill.

        It would otherwise ask for each of these files, and take the cores that the filler needs.
        """
        if fill.work is None or self._is_late:
            answer()
        else:
            fill.work.waiting.append(answer)
            self._waited_for.setdefault(fill, self._clock())

    def forget(self, node: int, lookups: int) -> None:
        if fill := self._known.get(node >> _PLACE_BITS):
            fill.lookups -= lookups
            if fill.lookups <= 0 and fill.work is None:
                self._remove(fill)

    def tick(self) -> None:
        if self._fillers:
            self._fillers.tick()
        self.dispatch()
        if self._waited_for and min(self._waited_for.values()) < self._clock() - _PATIENCE_SECONDS:
            self._is_late = True
            for fill in list(self._waited_for):
                self._let_go(fill)

    def list_names(self, unique: int, bucket: int, offset: int, room: int) -> None:
        """Answers a filler's listing. Each entry has the offset of the next."""
        start, place = offset & -2 * _SHOW, offset % _SHOW
        fill = self._by_offset.get(start)
        if not (fill and fill.work and bucket == bucket_of(fill.inodes[0])):
            self._device.reply(unique)
            return
        work = fill.work
        work.listing = work.listing or self._listing(fill, work)
        width = len(work.listing) // len(fill.inodes)
        entries = work.listing[place * width : (place + room // (8 * width)) * width]
        sizes = entries[wire.SIZE_WORD :: width].tolist()
        entries[wire.NEXT_OFFSET_WORD :: width] = _series(offset + 1, 1, len(sizes))
        if offset & _SHOW:
            entries[wire.NAME_VALID_WORD :: width] = _series(wire.FOR_EVER, 0, len(sizes))
        if self._device.reply(unique, memoryview(entries).cast("B")):
            fill.lookups += len(sizes) - sizes.count(0)
            if offset & _SHOW:
                self._counts[SERVED_BYTES] += _pushed_bytes(fill, sizes, place)

    def _listing(self, fill: Fill, work: _Work) -> "array[int]":
        """It is built a column at a time, which is several times as fast as packing each entry."""
        inodes, pattern = fill.inodes, fill.folder.names.pattern
        length, files = len(pattern % (inodes[0] & NUMBER_MASK)), len(inodes)
        padding = bytes(-length % 8)
        template = wire.ENTRY.pack(0, 0, wire.FOR_EVER, 0, 0, 0, self._attributes)
        template += wire.DIRECTORY_ENTRY.pack(0, 0, length, _FILE_TYPE) + bytes(length) + padding
        listing, width = array("Q", template) * files, len(template) // 8
        sizes, nodes = (
            work.piece_map.sizes_of(work.index, files),
            _series(fill.first_node, 1, files),
        )
        if 0 in sizes:  # Only the daemon can serve such a file. The kernel passes over node 0.
            nodes = array("Q", [node * bool(size) for node, size in zip(nodes, sizes, strict=True)])
        listing[wire.NODE_WORD :: width] = nodes
        for word in wire.INODE_WORD, wire.LISTED_INODE_WORD:
            listing[word::width] = _series(inodes.start, inodes.step, files)
        listing[wire.SIZE_WORD :: width] = array("Q", sizes)
        listing[wire.BLOCKS_WORD :: width] = array("Q", [size + 511 >> 9 for size in sizes])
        names = array("Q", (pattern + padding) * files % tuple(_numbers(inodes)))
        for word in range(name_words := len(names) // files):
            listing[wire.NAME_WORD + word :: width] = names[word::name_words]
        return listing

    def _order_fill(self, fill: Fill) -> bool:
        assert fill.work is not None and self._fillers is not None
        piece_map, offset = fill.work.piece_map, FIRST_OFFSET | secrets.randbits(51) * 2 * _SHOW
        order = {
            "path": fill.folder.bucket_path(fill.inodes[0]),
            "hide": offset,
            "show": offset | _SHOW,
            "node": fill.first_node,
            "index": fill.work.index,
            "count": len(fill.inodes),
            "spacing": fill.spacing,
            "max_file_bytes": MAX_FILLED_BYTES,
            "arrays": piece_map.layout,
            "shards": [(shard.serial, shard.size, shard.mtime_ns) for shard in piece_map.shards],
        }
        fds = [piece_map.file.fileno(), *(shard.fd for shard in piece_map.shards)]
        if was_sent := self._fillers.send(order, fds, partial(self._on_done, offset)):
            self._by_offset[offset] = fill
        return was_sent

    def _order_drop(self, fill: Fill) -> bool:
        assert self._fillers is not None
        names = [fill.folder.names.pattern % number for number in _numbers(fill.inodes)]
        order = {"path": fill.folder.bucket_path(fill.inodes[0]), "drop": names}
        return self._fillers.send(order, (), lambda _: self.dispatch())

    def _on_done(self, offset: int, was_finished: bool) -> None:
        fill = self._by_offset.pop(offset)
        self._is_late = False
        if was_finished and fill.work and not fill.work.listing:
            log.debug("Nothing is filled for a while: no filler can list %r.", fill.folder.path)
            self._paused_until = self._clock() + _PAUSE_SECONDS
            while self._queue:
                self._end(self._queue.pop())
        self._end(fill)
        self.dispatch()

    def _end(self, fill: Fill) -> None:
        self._let_go(fill)
        fill.work, others = None, self.under_way[bucket := bucket_of(fill.inodes[0])]
        others.remove(fill)
        if not others:
            del self.under_way[bucket]
        if fill.lookups <= 0:
            self._remove(fill)

    def _let_go(self, fill: Fill) -> None:
        self._waited_for.pop(fill, None)
        while fill.work and fill.work.waiting:
            fill.work.waiting.pop()()

    def _remove(self, fill: Fill) -> None:
        del self._known[fill.first_node >> _PLACE_BITS]
        self._in_bucket[bucket := bucket_of(fill.inodes[0])] -= 1
        if not self._in_bucket[bucket]:
            del self._in_bucket[bucket]


def _pushed_bytes(fill: Fill, sizes: list[int], place: int) -> int:
    """`sizes` are those of the files from `place` on. What is left out counts when it is read."""
    if fill.size > MAX_FILLED_BYTES:
        sizes = [size * (size <= MAX_FILLED_BYTES) for size in sizes]
    marks = sizes[-place % fill.spacing :: fill.spacing]
    return sum(sizes) - sum([min(size, wire.PAGE) for size in marks])


def _series(first: int, step: int, length: int) -> "array[int]":
    """One long number holds all the words, since converting each would take ten times as long."""
    return array(
        "Q", (_ONES * first + _RAMP * step).to_bytes(8 * MAX_FILES, "little")[: 8 * length]
    )


def _numbers(inodes: range) -> range:
    first = inodes[0] & NUMBER_MASK
    return range(first, first + len(inodes) * inodes.step, inodes.step)
