"""Answers opens, and puts files into the kernel's page cache and takes them out again.

A push spares the reader a request for each read. But an epoch opens most files once, and their
pages would double the dataset in memory and crowd out the shards' own. So a large file is dropped
after its first use, and stays from its second.

A push or a drop waits for the file's pending reads. If the relay were killed during that wait, the
thread could never end, and the mount would hang instead of failing. Both therefore happen only
while the file has no open handle, and an open of it waits until they are done.
"""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial

from mdsfs.relay import wire
from mdsfs.relay.protocol import OPENS, SERVED_BYTES
from mdsfs.relay.workers import Workers

LARGE = 64 << 10
_REMEMBERED = 1 << 16

Buffers = Sequence[bytes | memoryview]


class PageCache:
    def __init__(self, device: wire.Device, workers: Workers, counts: memoryview) -> None:
        self.handles: dict[int, int] = {}
        self._device = device
        self._workers = workers
        self._counts = counts
        self._waiting: dict[int, list[Callable[[], object]]] = {}
        """For each file that a worker is pushing or dropping, what must wait for that."""
        self._stays = OrderedDict[int, bool]()
        """The large files that have been pushed."""

    def holds(self, inode: int) -> bool:
        """Whether the file should be there. If the kernel lets pages go, reads bring them back."""
        return inode in self.handles or self._stays.get(inode, False)

    def open(self, unique: int, inode: int) -> None:
        if inode in self._waiting:
            self._waiting[inode].append(partial(self.open, unique, inode))
            return
        self._counts[OPENS] += 1
        reply = wire.OPEN_REPLY.pack(wire.OPEN_REPLY.size, 0, unique, inode, wire.KEEP_CACHE)
        if self._device.send(reply):
            self.handles[inode] = self.handles.get(inode, 0) + 1

    def release(self, inode: int) -> None:
        if others := self.handles.pop(inode, 1) - 1:
            self.handles[inode] = others
        elif self._stays.get(inode) is False:
            self._in_worker(inode, partial(self._drop, inode))

    def forget(self, inode: int) -> None:
        self._stays.pop(inode, None)

    def push(self, inode: int, size: int, read: Callable[[], Buffers]) -> None:
        if self.holds(inode):
            return
        if inode in self._waiting:
            self._waiting[inode].append(partial(self.push, inode, size, read))
            return
        self._counts[SERVED_BYTES] += size
        if size <= LARGE:
            self._store(inode, size, read)
            return
        self._stays[inode] = inode in self._stays
        if len(self._stays) > _REMEMBERED:
            self._stays.popitem(last=False)
        self._in_worker(inode, partial(self._store, inode, size, read))

    def _store(self, inode: int, size: int, read: Callable[[], Buffers]) -> None:
        """If it fails, the kernel will ask for what it lacks."""
        head = wire.STORE.pack(wire.STORE.size + size, wire.NOTIFY_STORE, 0, inode, 0, size)
        self._device.send(head, *read())

    def _drop(self, inode: int) -> None:
        size = wire.INVALIDATE.size
        self._device.send(wire.INVALIDATE.pack(size, wire.NOTIFY_INVAL_INODE, 0, inode))

    def _in_worker(self, inode: int, work: Callable[[], None]) -> None:
        def done(_: object) -> None:
            for waiting in self._waiting.pop(inode):
                waiting()

        self._waiting[inode] = []
        self._workers.run(work, done)
