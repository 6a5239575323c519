"""Answers lookups, opens and reads from the piece maps, with no call into the daemon.

On any doubt the request is forwarded. A reply cannot be taken back, so its bytes are copied and
their shards are checked before it is sent. Nothing here waits for the disk or copies much: that is
for the workers. Nearly every request comes this way, so this module is written for speed.
"""

import json
from array import array
from collections.abc import Callable
from functools import partial

from mdsfs.relay.kernel import wire
from mdsfs.relay.kernel.forwarding import Forwarder
from mdsfs.relay.kernel.wire import BODY, ENTRY_REPLY, FOR_EVER
from mdsfs.relay.protocol import (
    BUCKET,
    BUCKET_KIND,
    FILE_KIND,
    HITS,
    KIND_MASK,
    NUMBER_MASK,
    PUSH_LIMIT,
    SERVED_BYTES,
    SLOT_SHIFT,
)
from mdsfs.relay.warm.copying import Copier
from mdsfs.relay.warm.page_cache import PageCache
from mdsfs.relay.warm.piece_map import Buffer, PieceMap
from mdsfs.relay.warm.piece_maps import PieceMaps
from mdsfs.relay.warm.read_ahead import ReadAhead
from mdsfs.relay.warm.workers import Workers

_MAX_REPORTED = 1 << 16
_MAX_LOOKED_UP = 64
_SLOT_MASK = ~(KIND_MASK | NUMBER_MASK)
_pack_entry = ENTRY_REPLY.pack


class WarmReads:
    def __init__(
        self,
        device: wire.Device,
        counts: memoryview,
        maps: PieceMaps,
        copier: Copier,
        workers_for: Callable[[int], Workers],
        pages: PageCache,
        ahead: ReadAhead,
        attributes: bytes,
        forwarder: Forwarder,
    ) -> None:
        self._device = device
        self._counts = counts
        self._maps = maps
        self._copier = copier
        self._workers_for = workers_for
        self._pages = pages
        self._ahead = ahead
        self._attributes = attributes
        self._forwarder = forwarder
        self._forward = forwarder.forward
        self._looked_up: dict[int, tuple[PieceMap, int, bytes]] = {}
        """Small files that will be opened in a moment, each with the message that pushes it."""
        self._opened = array("Q")
        self._reads: dict[int, list[int]] = {}
        """For each inode, the offset and size of its last read, and the bytes of all its reads."""
        self._used_maps: set[int] = set()

    def take_report(self) -> bytes:
        """Gives what was served since the last report: a line of JSON, then the opened inodes."""
        if not (self._opened or self._reads):
            return b""
        reads = [[inode, *read] for inode, read in self._reads.items()]
        head = json.dumps({"tables": list(self._used_maps), "reads": reads}).encode()
        report = b"%b\n%b" % (head, self._opened[-_MAX_REPORTED:].tobytes())
        self._opened, self._reads, self._used_maps = array("Q"), {}, set()
        return report

    def lookup(self, data: bytes, unique: int, parent: int) -> None:
        folder = self._maps.folders.get(parent >> SLOT_SHIFT)
        if folder is None or (number := folder.names.number_of(data[BODY:-1])) is None:
            return self._forward(data)
        base = parent & _SLOT_MASK
        if folder.names.bucketed and parent != base + BUCKET_KIND + number // BUCKET:
            return self._forward(data)
        inode = base + FILE_KIND + number
        if (found := self._maps.find_file(inode)) is None:
            return self._forward(data)
        piece_map, index = found
        if not (size := piece_map.size_of(index)):
            return self._forward(data)
        blocks, rest = size + 511 >> 9, self._attributes
        self._device.write(
            _pack_entry(
                ENTRY_REPLY.size, 0, unique, inode, FOR_EVER, FOR_EVER, inode, size, blocks, rest
            )
        )
        piece_map.is_pushed[index] = False  # A lookup shows that the kernel has forgotten the file.
        # The reader needs a moment to wake up and open the file, so read the file in that time.
        if push := self._copier.prepare_small(inode, piece_map, index):
            if len(self._looked_up) >= _MAX_LOOKED_UP:
                self._looked_up.clear()
            self._looked_up[inode] = piece_map, index, push
        return None

    def getattr(self, data: bytes, unique: int, inode: int) -> None:
        found = self._maps.find_file(inode)
        if found is None or not (size := found[0].size_of(found[1])):
            return self._forward(data)
        body = wire.ATTRIBUTES.pack(FOR_EVER, inode, size, size + 511 >> 9, self._attributes)
        self._device.reply(unique, body)
        return None

    def open(self, data: bytes, unique: int, inode: int) -> None:
        pages = self._pages
        if inode in pages.busy:
            self._forwarder.hold(data)
            return pages.when_free(inode, unique, partial(self._open_again, data, unique, inode))
        if prepared := self._looked_up.pop(inode, None):
            piece_map, index, push = prepared
        elif found := self._maps.find_file(inode):
            (piece_map, index), push = found, None
        else:
            return self._answer_open(unique, inode) if pages.holds(inode) else self._forward(data)
        if piece_map.is_pushed[index] or pages.push_small(inode, piece_map, index, push):
            self._answer_open(unique, inode)
        elif not (size := piece_map.size_of(index)):
            return self._forward(data)
        elif size > PUSH_LIMIT or pages.holds(inode):
            self._answer_open(unique, inode)
        else:
            self._forwarder.hold(data)
            answer = partial(self._open_after_push, data, unique, inode)
            pages.push_in_worker(
                inode, piece_map, index, partial(self._device.answer_by, answer, unique)
            )
        self._used_maps.add(piece_map.id)
        return self._ahead.opened(inode, piece_map, index)

    def read(self, data: bytes, unique: int, inode: int) -> None:
        handle, offset, size = wire.READ_IN.unpack_from(data, wire.BODY)
        parts = self._maps.find_bytes(inode, offset, size) if handle == inode else None
        if not parts:
            return self._forward(data)
        size = sum(stop - start for _, start, stop in parts)
        self._used_maps.update(piece_map.id for piece_map, _, _ in parts)
        self._reads[inode] = [offset, size, size + self._reads.get(inode, (0, 0, 0))[2]]

        def send(read: Callable[[PieceMap, int, int], list[Buffer] | None]) -> bool:
            buffers: list[Buffer] = []
            for part in parts:
                if (content := read(*part)) is None:
                    return False
                buffers += content
            self._device.send(wire.REPLY.pack(wire.REPLY.size + size, 0, unique), *buffers)
            return True

        def done(was_sent: bool | None) -> None:
            self._forwarder.end_hold(unique)
            if not was_sent:
                return self._forward(data)
            self._counts[SERVED_BYTES] += size
            self._counts[HITS] += 1
            return None

        if len(parts) == 1 and send(self._copier.read_now):
            return done(True)
        self._forwarder.hold(data)
        return self._workers_for(size).run(
            partial(send, self._copier.read), partial(self._device.answer_by, done, unique)
        )

    def _open_again(self, data: bytes, unique: int, inode: int) -> None:
        self._forwarder.end_hold(unique)
        self.open(data, unique, inode)

    def _open_after_push(self, data: bytes, unique: int, inode: int, was_pushed: bool) -> None:
        self._forwarder.end_hold(unique)
        return self._answer_open(unique, inode) if was_pushed else self._forward(data)

    def _answer_open(self, unique: int, inode: int) -> None:
        self._pages.open(unique, inode)
        self._counts[HITS] += 1
        self._opened.append(inode)
