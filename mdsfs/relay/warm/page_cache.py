"""Answers opens, and puts files into the kernel's page cache and takes them out again.

A push spares the reader a request for each read. But an epoch opens most files once, and their
pages would double the dataset in memory and crowd out the shards' own. So a large file is dropped
after its first use, and stays from its second.

A push or a drop waits for the file's pending reads. If the relay were killed during that wait, the
thread could never end, and the mount would hang instead of failing. Both therefore happen only
while the file has no open handle, and an open of it waits until they are done.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable
from enum import Enum, auto
from functools import partial

from mdsfs.relay.kernel import wire
from mdsfs.relay.protocol import LARGE, OPENS, SERVED_BYTES
from mdsfs.relay.warm.piece_map import Buffers, PieceMap
from mdsfs.relay.warm.workers import STALL_SECONDS, Workers

_REMEMBERED = 1 << 16


class _State(Enum):
    PUSHED = auto()
    DROPPED = auto()
    STAYS = auto()


class PageCache:
    def __init__(self, device: wire.Device, workers: Workers, counts: memoryview) -> None:
        self.workers = workers
        self.handles: dict[int, int] = {}
        self.busy: dict[int, list[Callable[[], object]]] = {}
        """For each file that a worker is pushing or dropping, what must wait for that."""
        self._device = device
        self._counts = counts
        self._large = OrderedDict[int, _State]()
        self._turn = threading.Lock()

    def holds(self, inode: int) -> bool:
        """Whether the file should be there. If the kernel lets pages go, reads bring them back."""
        return inode in self.handles or self._large.get(inode, _State.DROPPED) is not _State.DROPPED

    def open(self, unique: int, inode: int) -> None:
        if inode in self.busy:
            self.busy[inode].append(partial(self.open, unique, inode))
            return
        self._counts[OPENS] += 1
        if self._device.write(wire.OPEN_REPLY.pack(32, 0, unique, inode, wire.KEEP_CACHE)):
            self.handles[inode] = self.handles.get(inode, 0) + 1

    def release(self, inode: int) -> None:
        if others := self.handles.pop(inode, 1) - 1:
            self.handles[inode] = others
        elif self._large.get(inode) is _State.PUSHED:
            self._large[inode] = _State.DROPPED
            drop = wire.INVALIDATE.pack(wire.INVALIDATE.size, wire.NOTIFY_INVAL_INODE, 0, inode)
            self._in_worker(inode, self.workers, partial(self._device.write, drop), None)

    def forget(self, inode: int) -> None:
        self._large.pop(inode, None)

    def push(self, inode: int, size: int, read: Callable[[], Buffers]) -> None:
        """For bytes from the daemon. If it fails, the kernel will ask for what it lacks."""
        if inode in self.busy:
            self.busy[inode].append(partial(self.push, inode, size, read))
        elif self.holds(inode):
            pass
        elif size > LARGE:
            self._push_in_worker(inode, size, read, self.workers, None)
        elif self._store(inode, size, read):
            self._counts[SERVED_BYTES] += size

    def push_from_map(
        self,
        inode: int,
        piece_map: PieceMap,
        index: int,
        workers: Workers,
        done: Callable[[bool], None] | None = None,
    ) -> None:
        """Only for a file that is neither busy nor open."""
        size, read = piece_map.size_of(index), partial(piece_map.read_file, index)
        in_turn = partial(self.in_turn, read) if size > LARGE else read
        self._push_in_worker(inode, size, in_turn, workers, done)

    def in_turn(self, read: Callable[[], Buffers | None]) -> Buffers | None:
        """Lets one worker read at a time, unless that one seems to wait for the disk.

        Two threads that make many short system calls spend their time handing each other the GIL.
        """
        has_turn = self._turn.acquire(timeout=STALL_SECONDS)
        try:
            return read()
        finally:
            if has_turn:
                self._turn.release()

    def _push_in_worker(
        self,
        inode: int,
        size: int,
        read: Callable[[], Buffers | None],
        workers: Workers,
        done: Callable[[bool], None] | None,
    ) -> None:
        def note(was_pushed: bool) -> None:
            self._counts[SERVED_BYTES] += size * was_pushed
            if was_pushed and size > LARGE:
                self._large[inode] = _State.STAYS if inode in self._large else _State.PUSHED
                if len(self._large) > _REMEMBERED:
                    self._large.popitem(last=False)
            if done:
                done(was_pushed)

        self._in_worker(inode, workers, partial(self._store, inode, size, read), note)

    def _store(self, inode: int, size: int, read: Callable[[], Buffers | None]) -> bool:
        head = wire.STORE.pack(wire.STORE.size + size, wire.NOTIFY_STORE, 0, inode, 0, size)
        return (buffers := read()) is not None and self._device.send(head, *buffers)

    def _in_worker(
        self,
        inode: int,
        workers: Workers,
        work: Callable[[], bool],
        then: Callable[[bool], None] | None,
    ) -> None:
        def done(succeeded: bool | None) -> None:
            waiting = self.busy.pop(inode)
            if then:
                then(bool(succeeded))
            for call in waiting:
                call()

        self.busy[inode] = []
        workers.run(work, done)
