"""The loader's side of the daemon's socket. `mdsfs/direct/protocol.py` describes the messages."""

import array
import hmac
import json
import os
import resource
import select
import socket
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from io import FileIO
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mdsfs_loader.batches import Batch, Batcher
from mdsfs_loader.columns import ColumnType
from mdsfs_loader.gathering import Gathering
from mdsfs_loader.schedule import Spans
from mdsfs_loader.shards import LentShard

PROTOCOL = 2
_FIRST_REQUEST_DIVISOR = 8
_MAX_SPANS = 3072
_MAX_HELD_SHARDS = 2048
_MAX_HELD_BYTES = 256 << 20
_REPORT_SECONDS = 0.05
_ANSWER_SECONDS = 20
"""A daemon that hangs has been replaced by then. A longer download is waited for by a file."""
_MAX_REPLY_BYTES = 256 << 10
_MAX_DESCRIPTORS = 253


class Queue(deque[Spans]):
    """The batches that are still to be read. It holds only those that have been looked at."""

    def __init__(self, batches: Iterator[Spans], at_once: int) -> None:
        super().__init__()
        self._batches = batches
        self.at_once = at_once

    def upcoming(self, skip: int, count: int) -> list[Spans]:
        self.extend(islice(self._batches, max(skip + count - len(self), 0)))
        return list(islice(self, skip, skip + count))


class Connection:
    def __init__(self, grant: dict[str, str], types: Sequence[ColumnType]) -> None:
        self._types = types
        self._held: dict[int, LentShard] = {}
        """The shards with whole tables, for as long as the upcoming batches need them."""
        self._reached = 0
        """The batches that have been read since the daemon was last told."""
        self._asked: list[int] = []
        """The sizes of the batches of the request that has not been answered yet."""
        self._waits = False
        self._answer: tuple[Gathering, list[int]] | None = None
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._readable = select.poll()
        self._readable.register(self._socket, select.POLLIN)
        try:
            self._socket.settimeout(_ANSWER_SECONDS)
            self._socket.connect(f"\0{grant['socket']}")
            self._socket.send(grant["loader"].encode(), socket.MSG_NOSIGNAL)
            if not hmac.compare_digest(self._socket.recv(256), grant["daemon"].encode()):
                raise ValueError("the socket did not answer as the mount's daemon")
        except BaseException:
            self._socket.close()
            raise

    def read(self, queue: Queue, batcher: Batcher, together: int) -> Iterator[Batch]:
        """Takes batches from the queue and yields them, until the daemon cannot describe one."""
        report_at = 0.0
        while answer := self._take_answer() or self._ask_now(queue):
            gathering, sizes = answer
            # The daemon works out the next batches while these are read.
            self._send(queue.upcoming(len(sizes), queue.at_once))
            for group in gathering.groups(sizes, together):
                for batch in batcher.batches(*group):
                    queue.popleft()
                    self._reached += 1
                    if time.monotonic() > report_at:
                        self._report()
                        report_at = time.monotonic() + _REPORT_SECONDS
                    yield batch

    def close(self) -> None:
        with self._socket, suppress(OSError):
            self._socket.setblocking(False)
            self._send([])
        self._held, self._answer = {}, None

    def _report(self) -> None:
        """The daemon prefetches by these reports.

        It must not raise, since the caller has taken a batch from the queue and has not yet yielded
        it. Whatever fails here, the current batches are still good.
        """
        try:
            self._send([])
            # The daemon allows each user only so many descriptors that wait in sockets.
            if self._asked and self._readable.poll(0):
                self._receive()
        except (OSError, ValueError):
            # An answer may have been lost, so the next wait for one must fail at once.
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)

    def _ask_now(self, queue: Queue) -> tuple[Gathering, list[int]] | None:
        """The loop is waiting, so it asks for few batches, and has their shards fetched."""
        batches = queue.upcoming(0, -(-queue.at_once // _FIRST_REQUEST_DIVISOR))
        while True:
            held = len(self._held)
            self._send(batches, waits=True)
            if (answer := self._take_answer()) or len(self._held) == held:
                return answer

    def _take_answer(self) -> tuple[Gathering, list[int]] | None:
        if self._asked:
            self._receive()
        answer, self._answer = self._answer, None
        return answer

    def _send(self, batches: list[Spans], waits: bool = False) -> None:
        spans, sizes = array.array("q"), []
        for batch in batches:
            if len(spans) // 4 + len(batch) > _MAX_SPANS:
                break
            size = 0
            for lane, step, count in batch:
                spans.extend((lane, step, count, 0))
                size += count
            spans[-1] = 1
            sizes.append(size)
        if sizes or self._reached:
            held = self._held if sizes else {}
            request = array.array("q", [self._reached, waits, *_room(held), len(held), *held])
            self._socket.send(request + spans, socket.MSG_NOSIGNAL)
            self._reached = 0
            if sizes:
                self._asked, self._waits = sizes, waits

    def _receive(self) -> None:
        descriptors = array.array("i")
        room = socket.CMSG_SPACE(_MAX_DESCRIPTORS * descriptors.itemsize)
        text, rights, flags, _ = self._socket.recvmsg(
            _MAX_REPLY_BYTES, room, socket.MSG_CMSG_CLOEXEC
        )
        for _, _, numbers in rights:
            descriptors.frombytes(numbers)
        files = deque(map(FileIO, descriptors))
        try:
            if not text or flags & socket.MSG_CTRUNC:
                raise ConnectionResetError(
                    "the daemon has gone, or this process has too many files"
                )
            sizes, self._asked = self._asked, []
            if files:
                with files.popleft() as arrays:
                    self._take_reply(json.loads(text), arrays, files, sizes)
        finally:
            for file in files:
                file.close()

    def _take_reply(
        self, reply: Any, arrays: FileIO, files: deque[FileIO], sizes: list[int]
    ) -> None:
        """Takes each of the `files` away once a shard owns it."""
        if not self._waits:  # A short request says too little about which shards are left behind.
            self._held = {n: self._held[n] for n in reply["wanted"] if n in self._held}
        shards = dict(self._held)
        for number, size, mtime, is_whole, table in reply["lent"]:
            parts = [_array(arrays, *each) for each in table]
            shards[number] = LentShard(number, files[0], (size, mtime), parts)
            files.popleft()
            if is_whole:
                self._held[number] = shards[number]
        if sizes := sizes[: reply["batches"]]:
            places, rows = (_array(arrays, *each) for each in reply["rows"])
            if len(rows) != sum(sizes):
                raise ValueError("the reply is not for these batches")
            used = [shards[number] for number in reply["wanted"][: int(places.max()) + 1]]
            self._answer = Gathering(self._types, used, places, rows), sizes


def _room(held: dict[int, LentShard]) -> tuple[int, int]:
    """Returns how many more bytes of tables, and how many more shards, may be held."""
    most = min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 3, _MAX_HELD_SHARDS)
    spare_bytes = _MAX_HELD_BYTES - sum(shard.table_bytes for shard in held.values())
    return max(spare_bytes, 0), max(most - len(held), 0)


def _array(file: FileIO, dtype: str, shape: list[int], offset: int) -> NDArray[Any]:
    found = np.empty(shape, dtype)
    if found.size and os.preadv(file.fileno(), [found.data], offset) != found.nbytes:
        raise ValueError("an array of the reply is cut short")
    return found
