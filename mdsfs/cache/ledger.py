"""The cache's ledger: the bytes in use, the budget, and whose turn it is to get room.

    u64 bytes in use | u64 budget | u64 xxh3 of those two | u64 waiting since | u64 last asked

The last two are times by CLOCK_MONOTONIC, of the download that has waited longest for room.
They may be absent.
"""

import fcntl
import logging
import os
import shutil
import struct
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import xxhash

from mdsfs.cache.files import AutoClosingFile, identity_of, open_private, try_lock

log = logging.getLogger(__name__)

_PAIR = struct.Struct("<QQ")
_TURN_OFFSET = _PAIR.size + 8
LEDGER_BYTES = _TURN_OFFSET + _PAIR.size
_TURN_NS = 10**9
"""A download that stops asking, as when its process dies, loses its turn after this long."""
SILENT_SECONDS = 5.0
"""A process that leaves its download or the locked ledger untouched for so long is suspended."""
_POLL_SECONDS = 0.001


def lock_ledger(path: Path) -> AutoClosingFile:
    """Waits for the lock. If its holder is suspended, a copy takes the ledger's place.

    That process may finish one change when it is continued. The next count makes up for it.
    """
    seen, since = None, 0.0
    while True:
        file = open_private(path, os.O_RDWR | os.O_CREAT)
        if try_lock(file, fcntl.LOCK_EX):
            return file
        with file:
            identity = identity_of(os.fstat(file.fileno()))
        if identity != seen:
            seen, since = identity, time.monotonic()
        elif time.monotonic() - since > SILENT_SECONDS:
            log.warning("Taking %s over from a process that seems to be suspended.", path)
            with suppress(FileNotFoundError):
                os.rename(shutil.copy(path, path.with_name("sources") / "ledger.part"), path)
        time.sleep(_POLL_SECONDS)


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

    def is_current(self) -> bool:
        """False if another process has taken the ledger over while this one was suspended."""
        return os.fstat(self.file.fileno()).st_nlink > 0

    def first_in_line(self) -> int | None:
        """Since when the download whose turn it is has waited, if any is waiting."""
        saved = os.pread(self.file.fileno(), _PAIR.size, _TURN_OFFSET)
        since, asked = _PAIR.unpack(saved.ljust(_PAIR.size, b"\0"))
        return since if since and 0 <= time.monotonic_ns() - asked < _TURN_NS else None

    def set_first_in_line(self, since: int | None) -> None:
        os.pwrite(self.file.fileno(), _PAIR.pack(since or 0, time.monotonic_ns()), _TURN_OFFSET)


def _with_checksum(numbers: bytes) -> bytes:
    return numbers + xxhash.xxh3_64_intdigest(numbers).to_bytes(8, "little")
