"""Checks a shard's file in one pass: its structure, and a hash of every byte."""

import threading
from collections.abc import Callable

import xxhash

from mdsfs.formats.model import Read, ShardEntry, ShardTable

PIECE = 1 << 20
_at_once = threading.Semaphore(4)
"""Each pass holds a few megabytes, and hundreds of readers can ask for one."""


class _Following:
    """Hands each byte to `update` once and in order, as reads come across it."""

    def __init__(self, read: Read, update: Callable[[bytes | memoryview], None]) -> None:
        self._read = read
        self._update = update
        self._seen = 0

    def read(self, offset: int, size: int) -> bytes:
        self.catch_up(offset)
        data = self._read(offset, size)
        if offset + size > self._seen:
            self._update(memoryview(data)[self._seen - offset :])
            self._seen = offset + size
        return data

    def catch_up(self, offset: int) -> None:
        while self._seen < offset:
            self.read(self._seen, min(PIECE, offset - self._seen))


def examine(read: Read, entry: ShardEntry, passed: Callable[[], None]) -> tuple[ShardTable, str]:
    """The shard's table and its xxh3. `passed` is called at each step."""
    digest = xxhash.xxh3_128()

    def update(data: bytes | memoryview) -> None:
        digest.update(data)
        passed()

    with _at_once:
        following = _Following(read, update)
        table = entry.schema.table(following.read, entry)
        following.catch_up(entry.raw_size)
    return table, digest.hexdigest()
