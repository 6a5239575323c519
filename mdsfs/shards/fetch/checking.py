"""Checks a shard's file, a few at a time, and counts that as its load's progress."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import xxhash

from mdsfs.formats.model import ShardTable
from mdsfs.shards.fetch.slots import Ticket
from mdsfs.shards.retry import FetchDeadline
from mdsfs.shards.shard import FileShard
from mdsfs.watch.trace import Trace

BLOCK = 1 << 20
_checks_at_once = threading.Semaphore(4)
"""Checking a shard takes a few megabytes, and hundreds of readers may each need a shard checked."""
_reader_checks, _prefetch_checks = threading.Semaphore(2), threading.Semaphore(1)
"""The usual, lower limits. More checks at once would be slower, since they contend for the GIL."""
_TURN_SECONDS = 0.25


@dataclass(frozen=True, slots=True)
class Checker:
    """Its methods block."""

    deadline: FetchDeadline
    ticket: Ticket
    trace: Trace

    def check_file(self, shard: FileShard) -> tuple[ShardTable, str]:
        """Checks the structure and hashes every byte, in one pass. Gives the table and the xxh3."""
        digest, hashed = xxhash.xxh3_128(), 0

        def read(offset: int, size: int) -> bytes:
            nonlocal hashed
            while hashed < offset:  # A whole block, since large samples are read in many bits.
                read(hashed, min(BLOCK, max(shard.entry.raw_size, offset) - hashed))
            data = shard.read(offset, size)
            if offset + size > hashed:
                digest.update(memoryview(data)[hashed - offset :])
                self.note_checked(hashed, offset + size)
                hashed = offset + size
            return data

        with self._checking(shard.number):
            table = shard.entry.schema.table(read, shard.entry)
            read(shard.entry.raw_size, 0)
        return table, digest.hexdigest()

    def check_structure(self, shard: FileShard) -> ShardTable:
        """For a file that was hashed as it was written. It reads little of large samples."""
        furthest = 0

        def read(offset: int, size: int) -> bytes:
            nonlocal furthest
            if offset + size > furthest:
                self.note_checked(furthest, offset + size)
                furthest = offset + size
            return shard.read(offset, size)

        with self._checking(shard.number):
            return shard.entry.schema.table(read, shard.entry)

    @contextmanager
    def _checking(self, number: int) -> Iterator[None]:
        with (
            _turn_to_check(self.ticket.urgent),
            self.trace.span("check", "cache", shard=number),
        ):
            yield

    def note_checked(self, start: int, stop: int) -> None:
        """Checking a large file counts as progress, once for every 32 MiB."""
        if start >> 25 != stop >> 25:
            self.deadline.progress()

    def blocks(self, shard: FileShard) -> Iterator[bytes]:
        """Yields the whole raw shard."""
        size = shard.entry.raw_size
        for offset in range(0, size, BLOCK):
            yield shard.read(offset, min(BLOCK, size - offset))
            self.note_checked(offset, offset + BLOCK)


@contextmanager
def _turn_to_check(urgent: bool) -> Iterator[None]:
    """Waits for a turn, but only briefly, since a huge shard or a slow disk may be holding it."""
    turns = _reader_checks if urgent else _prefetch_checks
    with ExitStack() as stack:
        if turns.acquire(timeout=_TURN_SECONDS):
            stack.callback(turns.release)
        with _checks_at_once:
            yield
