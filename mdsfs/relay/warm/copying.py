"""Copies bytes out of shards, for replies and for pushes. page_cache.py decides when to push.

A large file is pushed straight from mapped shards, so its bytes are in the page cache before the
shards can be checked. No reader can see them yet, since the file has no handle and its opens wait.
If the check fails, the bytes are taken out again before any open is answered.
"""

import mmap
import threading
from array import array
from collections.abc import Iterable
from operator import add

from mdsfs.quick_reads import QuickReads
from mdsfs.relay.kernel import wire
from mdsfs.relay.protocol import LARGE, LITERAL, PUSH_LIMIT, ZEROS
from mdsfs.relay.warm.mappings import Mapping, Mappings
from mdsfs.relay.warm.piece_map import Buffer, LentShard, PieceMap, address_of
from mdsfs.relay.warm.workers import STALL_SECONDS

_PIECES_IN_THE_LOOP = 32
_BYTES_AT_ONCE = 1 << 20
"""How much of a file is held in memory when its shards cannot be mapped."""
_ZERO_BYTES = bytes(PUSH_LIMIT)
"""This takes no memory, since it is never written."""


class Copier:
    def __init__(self, device: wire.Device) -> None:
        self.mappings = Mappings()
        self._device = device
        self._quick = QuickReads()
        self._buffer = memoryview(bytearray(LARGE))
        self._turn = threading.Lock()

    def read_now(self, piece_map: PieceMap, start: int, stop: int) -> list[Buffer] | None:
        """For the relay's loop. Gives None for bytes that are many, in doubt, or on the disk."""
        if stop - start > LARGE or piece_map.end_of_pieces(start, _PIECES_IN_THE_LOOP) < stop:
            return None
        return piece_map.read(start, stop, self._pread_now)

    def prepare_small(self, inode: int, piece_map: PieceMap, index: int) -> bytes | None:
        """For the relay's loop. Gives the notification that pushes a small file, or None."""
        # The usual file takes a shortcut: the general reader would add a tenth to the relay's time.
        if sample := piece_map.as_sample(index):
            header, shard, start, size = sample
            if (total := len(header) + size) > LARGE:
                return None
            body = self._buffer[:size]
            if not (self._quick.fill(body, shard, start) and shard.is_intact()):
                return None
            return b"".join((store_head(inode, 0, total), header, body))
        start, stop = piece_map.bytes_of(index)
        buffers = self.read_now(piece_map, start, stop) if start < stop else None
        return b"".join([store_head(inode, 0, stop - start), *buffers]) if buffers else None

    def read(self, piece_map: PieceMap, start: int, stop: int) -> list[Buffer] | None:
        """For a worker. Large reads take turns, unless one seems to wait for the disk.

        Two threads that make many short system calls spend their time handing each other the GIL.
        """
        has_turn = stop - start > LARGE and self._turn.acquire(timeout=STALL_SECONDS)
        try:
            return piece_map.read(start, stop)
        finally:
            if has_turn:
                self._turn.release()

    def push(self, inode: int, piece_map: PieceMap, index: int) -> bool:
        """For a worker. After False, the page cache holds nothing of the file."""
        was_pushed = False
        try:
            was_pushed = self._push_in_parts(inode, piece_map, *piece_map.bytes_of(index))
        finally:
            if not was_pushed:
                self.drop(inode)
        return was_pushed

    def push_whole(self, inode: int, content: Mapping) -> bool:
        """For a worker, with bytes that the daemon has checked."""
        return self._store(inode, 0, [content.address], [content.size])

    def drop(self, inode: int) -> bool:
        size = wire.INVALIDATE.size
        return self._device.write(wire.INVALIDATE.pack(size, wire.NOTIFY_INVAL_INODE, 0, inode))

    def _pread_now(self, shard: LentShard, size: int, offset: int) -> Buffer:
        if not self._quick.fill(buffer := bytearray(size), shard, offset):
            raise BlockingIOError
        return buffer

    def _push_in_parts(self, inode: int, piece_map: PieceMap, start: int, stop: int) -> bool:
        at, mapped_sources = start, set[int]()
        while at < stop:
            end = min(stop, piece_map.end_of_pieces(at, wire.MAX_BUFFERS - 1))
            if end < stop:  # The kernel does not use a page that comes in two parts.
                end -= (end - start) % mmap.PAGESIZE
            was_stored = None
            if stop - start > LARGE and end > at:
                sources, starts, sizes = piece_map.pieces(at, end)
                was_stored = self._store_mapped(
                    inode, at - start, piece_map, sources, starts, sizes
                )
                mapped_sources.update(sources)
            if was_stored is None:
                end = min(stop, at + _BYTES_AT_ONCE)
                buffers = self.read(piece_map, at, end)
                head = store_head(inode, at - start, end - at)
                was_stored = buffers is not None and self._device.send(head, *buffers)
            if not was_stored:
                return False
            at = end
        return piece_map.are_intact(mapped_sources)

    def _store_mapped(
        self,
        inode: int,
        offset: int,
        piece_map: PieceMap,
        sources: list[int],
        starts: list[int],
        sizes: list[int],
    ) -> bool | None:
        """Gives None, having done nothing, if one of the shards cannot be mapped."""
        bases = {LITERAL: piece_map.literal_address, ZEROS: address_of(_ZERO_BYTES)}
        in_use = []
        for source in set(sources).difference(bases):
            if (mapping := self.mappings.of(piece_map.shards[source])) is None:
                return None
            in_use.append(mapping)  # It must outlive the system call.
            bases[source] = mapping.address
        return self._store(inode, offset, map(add, map(bases.__getitem__, sources), starts), sizes)

    def _store(self, inode: int, offset: int, addresses: Iterable[int], sizes: list[int]) -> bool:
        head = store_head(inode, offset, total := sum(sizes))
        vector = [address_of(head), len(head)] * (1 + len(sizes))
        vector[2::2], vector[3::2] = addresses, sizes
        return self._device.send_from(array("L", vector)) == len(head) + total


def store_head(inode: int, offset: int, size: int) -> bytes:
    """The start of the notification that pushes `size` bytes of a file."""
    return wire.STORE.pack(wire.STORE.size + size, wire.NOTIFY_STORE, 0, inode, offset, size)
