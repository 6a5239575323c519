"""Answers opens, and decides when files go into the kernel's page cache and come out again.

A push spares the reader a request for each read. But an epoch opens most files once, and their
pages would double the dataset in memory and crowd out the shards' own. So a large file is dropped
after its first use, and stays from its second.

A push or a drop waits for the file's pending reads. If the relay were killed during that wait, the
thread could never end, and the mount would hang instead of failing. Both therefore happen only
while the file has no open handle, and an open of it waits until they are done.
"""

from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto
from functools import partial
from io import FileIO

from mdsfs.relay.kernel import wire
from mdsfs.relay.protocol import LARGE, OPENS, PUSH_LIMIT, SERVED_BYTES, SLOT_SHIFT, Message
from mdsfs.relay.warm.copying import Copier, store_head
from mdsfs.relay.warm.mappings import Mapping
from mdsfs.relay.warm.piece_map import PieceMap
from mdsfs.relay.warm.workers import Workers

_REMEMBERED_FILES = 1 << 16


class _State(Enum):
    PUSHED = auto()
    DROPPED = auto()
    STAYS = auto()


class PageCache:
    def __init__(
        self,
        device: wire.Device,
        copier: Copier,
        workers_for: Callable[[int], Workers],
        counts: memoryview,
    ) -> None:
        """`workers_for` gives the threads for a copy of so many bytes."""
        self.busy: dict[int, list[Callable[[], object]]] = {}
        """For each file that a worker is pushing or dropping, the calls that wait for that."""
        self._device = device
        self._copier = copier
        self._workers_for = workers_for
        self._counts = counts
        self._handles: dict[int, int] = {}
        self._large = OrderedDict[int, _State]()

    def holds(self, inode: int) -> bool:
        """Whether the file needs no push. If the kernel has evicted pages, reads restore them."""
        state = self._large.get(inode, _State.DROPPED)
        return inode in self._handles or state is not _State.DROPPED

    def open_slots(self) -> list[int]:
        return list({inode >> SLOT_SHIFT for inode in self._handles})

    def open(self, unique: int, inode: int) -> None:
        if inode in self.busy:
            return self.when_free(inode, unique, partial(self.open, unique, inode))
        self._counts[OPENS] += 1
        if self._device.write(wire.OPEN_REPLY.pack(32, 0, unique, inode, wire.KEEP_CACHE)):
            self._handles[inode] = self._handles.get(inode, 0) + 1
        return None

    def when_free(self, inode: int, unique: int, answer: Callable[[], object]) -> None:
        """Calls `answer`, for the request `unique` or 0 for none, once the file is not busy."""
        self.busy[inode].append(partial(self._device.answer_by, answer, unique))

    def release(self, inode: int) -> None:
        if others := self._handles.pop(inode, 1) - 1:
            self._handles[inode] = others
        elif self._large.get(inode) is _State.PUSHED:
            self._large[inode] = _State.DROPPED
            self._in_worker(inode, PUSH_LIMIT, partial(self._copier.drop, inode), lambda _: None)

    def forget(self, inode: int) -> None:
        self._large.pop(inode, None)

    def push_small(
        self, inode: int, piece_map: PieceMap, index: int, prepared: bytes | None = None
    ) -> bool:
        """Pushes a small file at once. Gives False if that would have to wait."""
        if inode in self._handles or inode in self.busy:
            return False
        push = prepared or self._copier.prepare_small(inode, piece_map, index)
        if not (push and self._device.write(push)):
            return False
        piece_map.is_pushed[index] = True
        self._counts[SERVED_BYTES] += len(push) - wire.STORE.size
        return True

    def push_in_worker(
        self,
        inode: int,
        piece_map: PieceMap,
        index: int,
        done: Callable[[bool], None] = lambda _: None,
    ) -> None:
        """Call it only for a file that is neither busy nor open."""
        push = partial(self._copier.push, inode, piece_map, index)
        self._push(inode, piece_map.size_of(index), push, done)

    def push_from_daemon(self, message: Message) -> None:
        """If the push is left out or fails, the kernel will ask for the bytes that it lacks."""
        inode, size = message.fields["inode"], message.fields["size"]
        if inode in self.busy:
            self.when_free(inode, 0, partial(self.push_from_daemon, message))
        elif self.holds(inode):
            pass
        elif size > LARGE and isinstance(message.body, FileIO):
            with message.body as file, suppress(OSError):
                push = partial(self._copier.push_whole, inode, Mapping(file.fileno(), size))
                self._push(inode, size, push, lambda _: None)
        elif self._device.send(store_head(inode, 0, size), message.payload()):
            self._counts[SERVED_BYTES] += size

    def _push(
        self, inode: int, size: int, push: Callable[[], bool], done: Callable[[bool], None]
    ) -> None:
        def note(was_pushed: bool) -> None:
            self._counts[SERVED_BYTES] += size * was_pushed
            if was_pushed and size > LARGE:
                self._large[inode] = _State.STAYS if inode in self._large else _State.PUSHED
                if len(self._large) > _REMEMBERED_FILES:
                    self._large.popitem(last=False)
            done(was_pushed)

        self._in_worker(inode, size, push, note)

    def _in_worker(
        self, inode: int, size: int, work: Callable[[], bool], then: Callable[[bool], None]
    ) -> None:
        def done(succeeded: bool | None) -> None:
            waiting = self.busy.pop(inode)
            try:
                then(bool(succeeded))
            finally:
                for call in waiting:
                    call()

        self.busy[inode] = []
        self._workers_for(size).run(work, done)
