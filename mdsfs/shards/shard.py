"""A shard that can be read, and the kind that lies in a file of this machine."""

import fcntl
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import repeat
from typing import TypeVar

from mdsfs.cache.files import HeldFile, try_lock
from mdsfs.formats.model import ShardEntry, ShardTable
from mdsfs.shards.tables import Tables

T = TypeVar("T")

_LARGEST_PREAD = 1 << 30


class StaleError(Exception):
    """The file was evicted or altered while it was open. What was read from it is void."""


class OpenShard(ABC):
    """What work on a shard is given. It must not be kept."""

    def __init__(self, number: int, entry: ShardEntry, tag: str, tables: Tables) -> None:
        self.number = number
        self.entry = entry
        self.tag = tag
        self._tables = tables

    @abstractmethod
    def read(self, offset: int, size: int) -> bytes: ...

    def gather(self, offsets: Iterable[int], sizes: Sequence[int]) -> list[bytes]:
        return list(map(self.read, offsets, sizes))

    @abstractmethod
    def prepare(self, rows: range) -> None:
        """Announce reads in a run of samples, so that one request to the store can bring all."""

    def table(self) -> ShardTable:
        table = self._tables.get(self.number)
        if table is None:
            table = self.entry.schema.table(self.read, self.entry)
            self.confirm()
            self._tables.put(self.number, table)
            self._tables.get(self.number)
        return table

    @abstractmethod
    def confirm(self) -> None:
        """Raise `StaleError` unless all that has been read so far is sound."""

    def run(self, work: Callable[["OpenShard"], T]) -> T:
        try:
            return work(self)
        finally:
            # Also after a failure, which a stale file would explain.
            self.confirm()


class FileShard(OpenShard):
    """A cached shard, or a raw one in a local source.

    It is read with `pread`: a mapping would kill the daemon if the file shrank. Reads are
    optimistic. Nothing keeps another process from evicting the file under an unpinned one, so
    `confirm` looks at the file afterwards.
    """

    def __init__(
        self,
        number: int,
        entry: ShardEntry,
        tag: str,
        tables: Tables,
        file: HeldFile,
        *,
        cached: bool,
        prompt: bool = True,
    ) -> None:
        super().__init__(number, entry, tag, tables)
        self.cached = cached
        self.prompt = prompt
        """Whether the serving loop may read it: a network filesystem can stall."""
        self.pins = 0
        # Closed with its last reference, as a thread that was given up on may still be reading.
        self._file = file
        self._fd = file.fileno()
        facts = os.fstat(self._fd)
        self.identity = facts.st_ino, facts.st_size, facts.st_mtime_ns

    def read(self, offset: int, size: int) -> bytes:
        if size > _LARGEST_PREAD:
            first = self.read(offset, _LARGEST_PREAD)
            return first + self.read(offset + _LARGEST_PREAD, size - _LARGEST_PREAD)
        try:
            data = os.pread(self._fd, size, offset)
        except OSError as error:
            raise StaleError(error.strerror) from error
        if len(data) != size:
            raise StaleError("it is shorter than it was")
        return data

    def gather(self, offsets: Iterable[int], sizes: Sequence[int]) -> list[bytes]:
        try:
            pieces = list(map(os.pread, repeat(self._fd), sizes, offsets))
        except OSError as error:
            raise StaleError(error.strerror) from error
        if sum(map(len, pieces)) != sum(sizes):
            raise StaleError("it is shorter than it was")
        return pieces

    def prepare(self, rows: range) -> None:
        """Every sample is here already."""

    def confirm(self) -> None:
        try:
            facts = os.fstat(self._fd)
        except OSError as error:
            raise StaleError(error.strerror) from error
        if (facts.st_ino, facts.st_size, facts.st_mtime_ns) != self.identity or not facts.st_nlink:
            raise StaleError("it changed while it was being read")

    def is_orphan(self) -> bool:
        """Whether someone deleted the file without emptying it, so that it still takes room."""
        with suppress(OSError):
            facts = os.fstat(self._fd)
            return not facts.st_nlink and facts.st_size > 0
        return False

    def empty_if_orphan(self) -> None:
        if self.is_orphan():
            with suppress(OSError):
                os.ftruncate(self._fd, 0)

    def pin(self) -> None:
        """Ask evictions to pass it over. If one has already begun, `confirm` will tell."""
        if self.cached and not self.pins:
            try_lock(self._fd, fcntl.LOCK_SH)
        self.pins += 1

    def unpin(self) -> None:
        self.pins -= 1
        if self.cached and not self.pins:
            fcntl.flock(self._fd, fcntl.LOCK_UN)
