"""A shard that can be read, and the usual kind of one, which is an open file."""

import fcntl
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import repeat
from typing import TypeVar

from mdsfs.cache.files import AutoClosingFile, FileIdentity, identity_of, try_lock
from mdsfs.formats.model import ShardEntry, ShardTable
from mdsfs.runtime.memory import MemoryCache
from mdsfs.runtime.quick_reads import QuickReads

T = TypeVar("T")
Tables = MemoryCache[int, ShardTable]

_LARGEST_PREAD = 1 << 30


@dataclass(frozen=True, slots=True)
class LentFile:
    """A checked shard, for another process to read. The raw shard starts at the file's first byte.

    Bytes that were read are right if an `fstat` afterwards shows this size and time, and a link.
    """

    fd: int
    size: int
    mtime_ns: int


class StaleError(Exception):
    """The file was evicted or altered while it was open. Discard what was read from it."""


class WouldWaitError(Exception):
    """The bytes are not all in memory, so the work must be done again in a thread."""


class OpenShard:
    """A shard that `Shards.use` lends to a function. It is valid only during that call."""

    def __init__(self, number: int, entry: ShardEntry, tag: str, tables: Tables) -> None:
        self.number = number
        self.entry = entry
        self.tag = tag
        self._tables = tables

    def read(self, offset: int, size: int) -> bytes:
        raise NotImplementedError

    def gather(self, offsets: Iterable[int], sizes: Sequence[int]) -> list[bytes]:
        return list(map(self.read, offsets, sizes))

    def prepare(self, rows: range) -> None:
        """Announces reads of these samples, so that one request to the store can bring them all."""

    def table(self) -> ShardTable:
        table = self._tables.hold(self.number)
        if table is None:
            table = self.entry.schema.table(self.read, self.entry)
            self.confirm()
            self._tables.put(self.number, table)
            self._tables.hold(self.number)
        return table

    def confirm(self) -> None:
        """Raises `StaleError` if what has been read so far may be wrong."""

    def unpin(self) -> None:
        """Lets the shard be evicted again."""

    def run(self, work: Callable[["OpenShard"], T]) -> T:
        try:
            return work(self)
        finally:
            # This runs after a failure too: if the file was altered, that is the real cause.
            self.confirm()


class FileShard(OpenShard):
    """A cached shard, or a raw one in a local source.

    It is read with `pread`: a mapping would kill the daemon if the file shrank. Another process
    may evict the file during a read, so `confirm` checks the file afterwards.
    """

    def __init__(
        self,
        number: int,
        entry: ShardEntry,
        tag: str,
        tables: Tables,
        file: AutoClosingFile,
        identity: FileIdentity,
        *,
        cached: bool,
        local: bool,
    ) -> None:
        super().__init__(number, entry, tag, tables)
        self.cached = cached
        self.local = local
        """Whether it is on a local disk. Other files can stall, so only threads read them."""
        self.pins = 0
        # The file is never closed by hand, since an abandoned thread may still be reading it.
        self.file = file
        self.fd = file.fileno()
        self.identity = identity
        self.can_ask_not_to_wait = True

    def read(self, offset: int, size: int) -> bytes:
        if size > _LARGEST_PREAD:
            first = self.read(offset, _LARGEST_PREAD)
            return first + self.read(offset + _LARGEST_PREAD, size - _LARGEST_PREAD)
        try:
            data = os.pread(self.fd, size, offset)
        except OSError as error:
            raise StaleError(error.strerror) from error
        if len(data) != size:
            raise StaleError("it is shorter than it was")
        return data

    def gather(self, offsets: Iterable[int], sizes: Sequence[int]) -> list[bytes]:
        try:
            values = list(map(os.pread, repeat(self.fd), sizes, offsets))
        except OSError as error:
            raise StaleError(error.strerror) from error
        if sum(map(len, values)) != sum(sizes):
            raise StaleError("it is shorter than it was")
        return values

    def confirm(self) -> None:
        if self.is_stale():
            raise StaleError("it changed while it was being read")

    def is_stale(self) -> bool:
        try:
            status = os.fstat(self.fd)
        except OSError:
            return True
        return identity_of(status) != self.identity or not status.st_nlink

    def is_orphan(self) -> bool:
        """Whether someone deleted the file without emptying it, so that it still takes room."""
        with suppress(OSError):
            status = os.fstat(self.fd)
            return not status.st_nlink and status.st_size > 0
        return False

    def empty_if_orphan(self) -> None:
        if self.is_orphan():
            with suppress(OSError):
                os.ftruncate(self.fd, 0)

    def pin(self) -> None:
        """Asks evictions to skip the file. If an eviction has already begun, `confirm` notices."""
        if self.cached and not self.pins:
            try_lock(self.fd, fcntl.LOCK_SH)
        self.pins += 1

    def unpin(self) -> None:
        self.pins -= 1
        if self.cached and not self.pins:
            fcntl.flock(self.fd, fcntl.LOCK_UN)


class InMemoryShard(OpenShard):
    """Reads a `FileShard` on the serving loop, and raises if that would wait for the disk."""

    def __init__(self, shard: FileShard, reads: QuickReads) -> None:
        super().__init__(shard.number, shard.entry, shard.tag, shard._tables)
        self._shard = shard
        self._reads = reads

    def read(self, offset: int, size: int) -> bytes:
        if not self._reads.fill(buffer := bytearray(size), self._shard, offset):
            raise WouldWaitError
        return bytes(buffer)

    def confirm(self) -> None:
        self._shard.confirm()
