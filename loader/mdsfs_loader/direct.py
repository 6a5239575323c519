"""The source of batches that reads a mount's cached shards by itself.

The daemon says which bytes of which shards make up the next batches, and lends the shards'
descriptors: see `mdsfs/direct/protocol.py`. On any doubt, a batch is read as a file instead. That
is also how the loader waits for a download, and how it learns of an error.
"""

import array
import hmac
import json
import logging
import os
import select
import socket
import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, suppress
from io import FileIO
from itertools import islice
from pathlib import Path

from mdsfs_loader.arrays import Arrays
from mdsfs_loader.columns import decoded_columns
from mdsfs_loader.files import BatchFiles
from mdsfs_loader.folder import Folder, MountWatch
from mdsfs_loader.piece_map import PieceMap
from mdsfs_loader.schedule import Spans

log = logging.getLogger("mdsfs_loader")

_VARIABLE = "MDSFS_LOADER_DIRECT"
_SPELLINGS = dict.fromkeys(("", "true", "yes", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "0"), False
)
_PROTOCOL = 1
_ROWS_ASKED, _BATCHES_ASKED = 8192, 1024
_FIRST_MAP_DIVISOR = 9
_MAX_FILES_BETWEEN_TRIES = 32
_REPORT_SECONDS = 0.05
_SHOW_USE_SECONDS = 3.0
_ANSWER_SECONDS = 20
"""A daemon that hangs has been replaced by then."""
_MAX_REPLY_BYTES = 256 << 10
_MAX_DESCRIPTORS = 253


class DirectReads:
    """It keeps nothing open between iterations, so it can be sent to a worker."""

    def __init__(self, folder: Folder, batch_size: int) -> None:
        text = os.environ.get(_VARIABLE, "")
        if (is_wanted := _SPELLINGS.get(text.strip().lower())) is None:
            raise ValueError(f"{_VARIABLE} must be true or false, not {text!r}")
        self.files_in_a_row = 0
        self._is_wanted = is_wanted
        self._folder = folder
        self._files = BatchFiles(folder, batch_size)
        self._at_once = min(-(-_ROWS_ASKED // batch_size), _BATCHES_ASKED)

    def is_in_use(self, files_in_a_row: int) -> bool:
        """A few files in a row mean only that a shard was not cached yet."""
        if self._is_wanted and files_in_a_row <= 2 * _MAX_FILES_BETWEEN_TRIES:
            with suppress(OSError, ValueError), closing(self._connect()):
                return True
        return False

    def read(self, batches: Iterable[Spans]) -> Generator[Arrays, None, None]:
        if not self._is_wanted:
            yield from self._files.read(batches)
            return
        queue, connection, failures = _Queue(iter(batches), self._at_once), None, 0
        watch, shown_at = MountWatch(self._folder), time.monotonic()
        try:
            while queue.upcoming(0):
                try:
                    connection = connection or self._connect()
                    for arrays in connection.read(queue):
                        self.files_in_a_row = failures = 0
                        yield arrays
                        if time.monotonic() > shown_at + _SHOW_USE_SECONDS:
                            self._show_use()
                            shown_at = time.monotonic()
                except (OSError, ValueError) as error:
                    log.debug("Reading a batch file of %s: %s", self._folder.path, error)
                    if connection:
                        connection.close()
                    connection = None
                for spans in queue.upcoming(0)[: min(failures // 2 + 1, _MAX_FILES_BETWEEN_TRIES)]:
                    queue.popleft()
                    self.files_in_a_row += 1
                    yield self._files.read_batch(spans, watch)
                failures += 1
        finally:
            watch.close()
            if connection:
                connection.close()

    def _show_use(self) -> None:
        """Looks up a name that is never cached, since direct reads leave the mount looking idle.

        An automount would then expire, and the folder's lists would be the first to be dropped.
        """
        os.stat(f"{self._files.path}/.direct")

    def _connect(self) -> "_Connection":
        grant = json.loads(Path(self._files.path, ".direct").read_bytes())
        if grant["protocol"] != _PROTOCOL:
            raise ValueError(f"the mount speaks protocol {grant['protocol']}")
        self._folder.check_version()  # Other data may have been mounted there.
        return _Connection(grant, decoded_columns(self._folder.description["columns"]))


class _Queue(deque[Spans]):
    """The batches that are still to be read. It holds only those that have been looked at."""

    def __init__(self, batches: Iterator[Spans], at_once: int) -> None:
        super().__init__()
        self._batches = batches
        self.at_once = at_once

    def upcoming(self, skip: int) -> list[Spans]:
        self.extend(islice(self._batches, max(skip + self.at_once - len(self), 0)))
        return list(islice(self, skip, skip + self.at_once))


class _Connection:
    def __init__(self, grant: dict[str, str], decoded: set[str]) -> None:
        self._decoded = decoded
        self._reached = 0
        """The batches that have been read since the daemon was last told."""
        self._asked: list[Spans] = []
        """The batches of the request that has not been answered yet."""
        self._answer: PieceMap | None = None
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

    def read(self, queue: _Queue) -> Iterator[Arrays]:
        """Takes batches from the queue and yields them, until one has no cached shard."""
        report_at = 0.0
        # The loop waits for the first map, so that is small. Each later one is made while the one
        # before it is read, which leaves time for three times as many batches.
        first = -(-queue.at_once // _FIRST_MAP_DIVISOR)
        while current := self._take_answer() or self._ask_now(queue.upcoming(0)[:first]):
            with closing(current):
                self._send(queue.upcoming(current.batches)[: max(first, 3 * current.batches)])
                for arrays in current.read():
                    queue.popleft()
                    self._reached += 1
                    if time.monotonic() > report_at:
                        self._report()
                        report_at = time.monotonic() + _REPORT_SECONDS
                    yield arrays

    def close(self) -> None:
        with self._socket, suppress(OSError):
            self._socket.setblocking(False)
            self._send([])
        if self._answer:
            self._answer.close()

    def _report(self) -> None:
        """The daemon prefetches by these reports.

        It must not raise, since the caller has taken a batch from the queue and has not yet yielded
        it. Whatever fails here, the current map is still good.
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

    def _ask_now(self, batches: list[Spans]) -> PieceMap | None:
        self._send(batches)
        return self._take_answer()

    def _take_answer(self) -> PieceMap | None:
        if self._asked:
            self._receive()
        answer, self._answer = self._answer, None
        return answer

    def _send(self, batches: list[Spans]) -> None:
        if batches or self._reached:
            request = json.dumps({"reached": self._reached, "batches": batches})
            self._socket.send(request.encode(), socket.MSG_NOSIGNAL)
            self._reached, self._asked = 0, batches or self._asked

    def _receive(self) -> None:
        descriptors = array.array("i")
        room = socket.CMSG_SPACE(_MAX_DESCRIPTORS * descriptors.itemsize)
        text, rights, flags, _ = self._socket.recvmsg(
            _MAX_REPLY_BYTES, room, socket.MSG_CMSG_CLOEXEC
        )
        for _, _, numbers in rights:
            descriptors.frombytes(numbers)
        files = list(map(FileIO, descriptors))
        try:
            if not text or flags & socket.MSG_CTRUNC:
                raise ConnectionResetError(
                    "the daemon has gone, or this process has too many files"
                )
            reply, asked, self._asked = json.loads(text), self._asked, []
            if count := reply["batches"]:
                sizes = [sum([span[2] for span in spans]) for spans in asked[:count]]
                self._answer = PieceMap(reply, files, sizes, self._decoded)
        except BaseException:
            for file in files:
                file.close()
            raise
