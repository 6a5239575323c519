"""Answers lookups and reads from the piece maps, with no call into the daemon.

On any doubt the request is forwarded. A reply cannot be taken back, so its bytes are copied and
their shards are checked before it is sent. Nothing here waits for the disk or copies much: that is
for the workers. Each file that is read at random comes this way, so this is written for speed.
"""

import threading
from collections.abc import Callable
from functools import partial

from mdsfs.relay.kernel import wire
from mdsfs.relay.kernel.forwarding import Forwarder
from mdsfs.relay.kernel.wire import BODY, ENTRY_REPLY, FOR_EVER, REPLY
from mdsfs.relay.protocol import FILE_KIND, HITS, LARGE, SERVED_BYTES, SLOT_MASK, SLOT_SHIFT
from mdsfs.relay.warm.piece_map import Buffer, LentShard, PieceMap
from mdsfs.relay.warm.piece_maps import PieceMaps, bucket_of
from mdsfs.relay.warm.workers import STALL_SECONDS, Workers
from mdsfs.runtime.quick_reads import QuickReads

_BYTES_IN_THE_LOOP = 256 << 10
_PIECES_IN_THE_LOOP = 32
_MAX_LOOKED_UP = 64
_pack_entry = ENTRY_REPLY.pack


class WarmReads:
    def __init__(
        self,
        device: wire.Device,
        counts: memoryview,
        maps: PieceMaps,
        workers_for: Callable[[int], Workers],
        attributes: bytes,
        forwarder: Forwarder,
    ) -> None:
        """`workers_for` gives the threads for a copy of so many bytes."""
        self._device = device
        self._counts = counts
        self._maps = maps
        self._workers_for = workers_for
        self._attributes = attributes
        self._forwarder = forwarder
        self._forward = forwarder.forward
        self._quick = QuickReads()
        self._buffer = memoryview(bytearray(LARGE))
        self._turn = threading.Lock()
        self._looked_up: dict[int, tuple[int, bytes]] = {}
        """Small files that will be read in a moment, each with its map's id and its bytes."""
        self._reads: dict[int, list[int]] = {}
        """For each inode, the offset and size of its last read, and the bytes of all its reads."""
        self._used_maps: set[int] = set()

    def take_report(self) -> tuple[list[int], list[list[int]]]:
        """Gives the maps that were used since the last report, and the reads of large files."""
        report = list(self._used_maps), [[inode, *read] for inode, read in self._reads.items()]
        self._reads, self._used_maps = {}, set()
        return report

    def lookup(self, data: bytes, unique: int, parent: int) -> None:
        folder = self._maps.folders.get(parent >> SLOT_SHIFT)
        if folder is None or (number := folder.names.number_of(data[BODY:-1])) is None:
            return self._forward(data)
        inode = (parent & SLOT_MASK) + FILE_KIND + number
        if folder.names.bucketed and parent != bucket_of(inode):
            return self._forward(data)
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
        # The reader needs a moment to wake up and ask for the bytes, so read them in that time.
        if size <= LARGE and (content := self._small_file(piece_map, index)):
            if len(self._looked_up) >= _MAX_LOOKED_UP:
                self._looked_up.clear()
            self._looked_up[inode] = piece_map.id, content
        return None

    def getattr(self, data: bytes, unique: int, inode: int) -> None:
        found = self._maps.find_file(inode)
        if found is None or not (size := found[0].size_of(found[1])):
            return self._forward(data)
        body = wire.ATTRIBUTES.pack(FOR_EVER, inode, size, size + 511 >> 9, self._attributes)
        self._device.reply(unique, body)
        return None

    def read(self, data: bytes, unique: int, inode: int, offset: int, size: int) -> None:
        if (prepared := self._looked_up.pop(inode, None)) and not offset:
            content = prepared[1][:size]
            self._device.write(REPLY.pack(REPLY.size + len(content), 0, unique) + content)
            self._used_maps.add(prepared[0])
            return self._count(len(content))
        if not (parts := self._maps.find_bytes(inode, offset, size)):
            return self._forward(data)
        size = sum([stop - start for _, start, stop in parts])
        self._used_maps.update([piece_map.id for piece_map, _, _ in parts])
        if (
            offset or not parts[0][0].stride
        ):  # The first read of a numbered file has its own report.
            self._reads[inode] = [offset, size, size + self._reads.get(inode, (0, 0, 0))[2]]
        head = REPLY.pack(REPLY.size + size, 0, unique)
        if len(parts) == 1 and (buffers := self._read_now(*parts[0])):
            self._device.send(head, *buffers)
            return self._count(size)

        def done(was_sent: bool | None) -> None:
            self._forwarder.end_hold(unique)
            return self._count(size) if was_sent else self._forward(data)

        self._forwarder.hold(data)
        return self._workers_for(size).run(
            partial(self._send_from_worker, head, parts),
            partial(self._device.answer_by, done, unique),
        )

    def _count(self, size: int) -> None:
        self._counts[SERVED_BYTES] += size
        self._counts[HITS] += 1

    def _small_file(self, piece_map: PieceMap, index: int) -> bytes | None:
        # The usual file takes a shortcut: the general reader would add a tenth to the relay's time.
        if sample := piece_map.as_sample(index):
            header, shard, start, size = sample
            body = self._buffer[:size]
            is_read = self._quick.fill(body, shard, start) and shard.is_intact()
            return b"".join((header, body)) if is_read else None
        return b"".join(self._read_now(piece_map, *piece_map.bytes_of(index)) or ())

    def _read_now(self, piece_map: PieceMap, start: int, stop: int) -> list[Buffer] | None:
        """Gives None for bytes that are many, in doubt, or on the disk."""
        if stop > min(
            start + _BYTES_IN_THE_LOOP, piece_map.end_of_pieces(start, _PIECES_IN_THE_LOOP)
        ):
            return None
        return piece_map.read(start, stop, self._pread_now)

    def _pread_now(self, shard: LentShard, size: int, offset: int) -> Buffer:
        if not self._quick.fill(buffer := bytearray(size), shard, offset):
            raise BlockingIOError
        return buffer

    def _send_from_worker(self, head: bytes, parts: list[tuple[PieceMap, int, int]]) -> bool:
        buffers: list[Buffer] = []
        for piece_map, start, stop in parts:
            # Two threads that make many short system calls spend their time handing each other the
            # GIL. So large reads take turns, unless one seems to wait for the disk.
            has_turn = stop - start > LARGE and self._turn.acquire(timeout=STALL_SECONDS)
            try:
                if (content := piece_map.read(start, stop)) is None:
                    return False
            finally:
                if has_turn:
                    self._turn.release()
            buffers += content
        self._device.send(head, *buffers)
        return True
