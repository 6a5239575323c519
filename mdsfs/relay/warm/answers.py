"""Answers lookups, opens and reads from the piece maps, with no call into the daemon.

On any doubt the request is forwarded. Bytes are copied, their shards are checked, and only then are
they sent, since a reply cannot be taken back. Nothing here waits for the disk or copies much: that
is for the workers. Nearly every request comes this way, so it is written for speed.
"""

import json
import threading
from array import array
from functools import partial

from mdsfs.relay.kernel import wire
from mdsfs.relay.kernel.forwarding import Forwarder
from mdsfs.relay.kernel.wire import BODY, ENTRY_REPLY, FOR_EVER, NOTIFY_STORE, STORE
from mdsfs.relay.protocol import (
    BUCKET,
    BUCKET_KIND,
    FILE_KIND,
    HITS,
    KIND_MASK,
    LARGE,
    NUMBER_MASK,
    PUSH_LIMIT,
    SERVED_BYTES,
    SLOT_SHIFT,
)
from mdsfs.relay.warm.page_cache import PageCache
from mdsfs.relay.warm.piece_map import RECORD, Buffers, PieceMap
from mdsfs.relay.warm.piece_maps import PieceMaps
from mdsfs.relay.warm.read_ahead import ReadAhead
from mdsfs.relay.warm.small_reads import SmallReads
from mdsfs.relay.warm.workers import Workers

_DISK_THREADS = 16
_MAX_REPORTED = 1 << 16
_MAX_LOOKED_UP = 64
_SLOT_MASK = ~(KIND_MASK | NUMBER_MASK)
_pack_entry, _pack_store, _unpack_record = ENTRY_REPLY.pack, STORE.pack, RECORD.unpack_from


class WarmReads:
    def __init__(
        self,
        device: wire.Device,
        lock: threading.Lock,
        counts: memoryview,
        maps: PieceMaps,
        pages: PageCache,
        ahead: ReadAhead,
        attributes: bytes,
        forwarder: Forwarder,
    ) -> None:
        self._device = device
        self._counts = counts
        self._maps = maps
        self._pages = pages
        self._ahead = ahead
        self._attributes = attributes
        self._forwarder = forwarder
        self._forward = forwarder.forward
        self._disk = Workers(lock, _DISK_THREADS, _DISK_THREADS)
        self._small = SmallReads()
        self._looked_up: dict[int, tuple[PieceMap, int, bytes]] = {}
        """Small files that will be opened in a moment, each with the message that pushes it."""
        self._opened = array("Q")
        self._reads: dict[int, list[int]] = {}
        self._used: set[int] = set()

    def take_report(self) -> bytes:
        """What was served since the last report: a line of JSON, then the opened inodes."""
        if not (self._opened or self._reads):
            return b""
        reads = [[inode, *read] for inode, read in self._reads.items()]
        head = json.dumps({"tables": list(self._used), "reads": reads}).encode()
        report = b"%b\n%b" % (head, self._opened[-_MAX_REPORTED:].tobytes())
        self._opened, self._reads, self._used = array("Q"), {}, set()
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
        record = piece_map.records and _unpack_record(piece_map.records, index * RECORD.size)
        if not (size := (record and record[0]) or piece_map.size_of(index)):
            return self._forward(data)
        blocks, rest = size + 511 >> 9, self._attributes
        self._device.write(
            _pack_entry(
                ENTRY_REPLY.size, 0, unique, inode, FOR_EVER, FOR_EVER, inode, size, blocks, rest
            )
        )
        piece_map.is_pushed[index] = False  # The kernel had forgotten the file.
        # It takes the reader a moment to wake up and open the file, and that time is free.
        if record and record[0] and (push := self._push_by_record(inode, piece_map, record)):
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
            return pages.busy[inode].append(partial(self._open_again, data, unique, inode))
        if (prepared := self._looked_up.pop(inode, None)) and inode not in pages.handles:
            piece_map, index, push = prepared
            self._push(piece_map, index, push)
        elif found := self._maps.find_file(inode):
            piece_map, index = found
            if not (piece_map.is_pushed[index] or self._push_if_small(inode, piece_map, index)):
                return self._open_slowly(data, unique, inode, piece_map, index)
        elif pages.holds(inode):
            return self._answer_open(unique, inode)
        else:
            return self._forward(data)
        self._answer_open(unique, inode)
        self._used.add(piece_map.id)
        follows, piece_map.last_opened = index == piece_map.last_opened + 1, index
        if follows or index in piece_map.announced:
            self._ahead.announce_after(piece_map, index)
        if follows and index + 1 in piece_map.announced and not piece_map.is_pushed[index + 1]:
            self._push_if_small(
                inode + piece_map.stride, piece_map, index + 1
            )  # While the reader works.
        return None

    def read(self, data: bytes, unique: int, inode: int) -> None:
        handle, offset, size = wire.READ_IN.unpack_from(data, wire.BODY)
        parts = self._maps.find_bytes(inode, offset, size) if handle == inode else None
        if not parts:
            return self._forward(data)
        size = sum(stop - start for _, start, stop in parts)
        self._used.update(piece_map.id for piece_map, _, _ in parts)
        self._reads[inode] = [offset, size, size + self._reads.get(inode, (0, 0, 0))[2]]

        def send() -> bool:
            buffers: Buffers = []
            for piece_map, start, stop in parts:
                if (part := self._pages.in_turn(partial(piece_map.read, start, stop))) is None:
                    return False
                buffers += part
            self._device.send(wire.REPLY.pack(wire.REPLY.size + size, 0, unique), *buffers)
            return True

        def done(was_sent: bool | None) -> None:
            if not was_sent:
                return self._forward(data)
            self._forwarder.let_go(unique)
            self._counts[SERVED_BYTES] += size
            self._counts[HITS] += 1
            return None

        if size <= LARGE and len(parts) == 1 and (content := self._small.of_map(*parts[0])):
            self._device.reply(unique, content)
            return done(True)
        self._forwarder.hold(data)
        return (self._disk if size <= LARGE else self._pages.workers).run(send, done)

    def _open_again(self, data: bytes, unique: int, inode: int) -> None:
        self._forwarder.let_go(unique)
        self.open(data, unique, inode)

    def _answer_open(self, unique: int, inode: int) -> None:
        self._pages.open(unique, inode)
        self._counts[HITS] += 1
        self._opened.append(inode)

    def _open_slowly(
        self, data: bytes, unique: int, inode: int, piece_map: PieceMap, index: int
    ) -> None:
        def done(is_ready: bool) -> None:
            if is_ready:
                self._forwarder.let_go(unique)
                self._answer_open(unique, inode)
            else:
                self._forward(data)

        self._used.add(piece_map.id)
        size = piece_map.size_of(index)
        if size == 0 or size > PUSH_LIMIT or self._pages.holds(inode):
            done(size > 0)
        else:
            self._forwarder.hold(data)
            workers = self._disk if size <= LARGE else self._pages.workers
            self._pages.push_from_map(inode, piece_map, index, workers, done)
        if size > LARGE:
            self._ahead.large_file_opened(inode, piece_map, index)

    def _push_if_small(self, inode: int, piece_map: PieceMap, index: int) -> bool:
        if inode in self._pages.handles or inode in self._pages.busy:
            return False
        record = piece_map.records and _unpack_record(piece_map.records, index * RECORD.size)
        if record and record[0]:
            push = self._push_by_record(inode, piece_map, record)
        elif 0 < (size := piece_map.size_of(index)) <= LARGE:
            content = self._small.of_map(piece_map, *piece_map.bytes_of(index))
            head = _pack_store(STORE.size + size, NOTIFY_STORE, 0, inode, 0, size)
            push = content and head + content
        else:
            return False
        return bool(push and self._push(piece_map, index, push))

    def _push_by_record(
        self, inode: int, piece_map: PieceMap, record: tuple[int, ...]
    ) -> bytes | None:
        size, header_at, header_size, source, start = record
        if (
            body := self._small.of_shard(piece_map.shards[source], start, size - header_size)
        ) is None:
            return None
        head = _pack_store(STORE.size + size, NOTIFY_STORE, 0, inode, 0, size)
        return b"".join((head, piece_map.literal[header_at : header_at + header_size], body))

    def _push(self, piece_map: PieceMap, index: int, push: bytes) -> bool:
        if was_pushed := self._device.write(push):
            piece_map.is_pushed[index] = True
            self._counts[SERVED_BYTES] += len(push) - STORE.size
        return was_pushed
