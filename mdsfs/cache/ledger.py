"""The cache's ledger: the bytes in use, the budget, and whose turn it is to get room.

    u64 bytes in use | u64 budget | u64 xxh3 of those two | u64 waiting since | u64 last asked

The last two are times by CLOCK_MONOTONIC, of the download that has waited longest for room.
They may be absent.
"""

import os
import struct
import time
from dataclasses import dataclass

import xxhash

from mdsfs.cache.files import AutoClosingFile

_PAIR = struct.Struct("<QQ")
_TURN_OFFSET = _PAIR.size + 8
LEDGER_BYTES = _TURN_OFFSET + _PAIR.size
_TURN_NS = 10**9
"""A download that stops asking, as when its process dies, loses its turn after this long."""


@dataclass(slots=True)
class Ledger:
    """The ledger, while its lock is held."""

    file: AutoClosingFile
    used: int
    budget: int

    @classmethod
    def read(cls, file: AutoClosingFile) -> "Ledger | None":
        """None if it is new or damaged."""
        saved = os.pread(file.fileno(), _TURN_OFFSET, 0)
        if saved != _with_checksum(saved[: _PAIR.size]):
            return None
        return cls(file, *_PAIR.unpack_from(saved))

    def add(self, size: int) -> None:
        self.used = max(0, self.used + size)
        os.pwrite(self.file.fileno(), _with_checksum(_PAIR.pack(self.used, self.budget)), 0)

    def first_in_line(self) -> int | None:
        """Since when the download whose turn it is has waited, if any is waiting."""
        saved = os.pread(self.file.fileno(), _PAIR.size, _TURN_OFFSET)
        since, asked = _PAIR.unpack(saved.ljust(_PAIR.size, b"\0"))
        return since if since and 0 <= time.monotonic_ns() - asked < _TURN_NS else None

    def set_first_in_line(self, since: int | None) -> None:
        os.pwrite(self.file.fileno(), _PAIR.pack(since or 0, time.monotonic_ns()), _TURN_OFFSET)


def _with_checksum(numbers: bytes) -> bytes:
    return numbers + xxhash.xxh3_64_intdigest(numbers).to_bytes(8, "little")
