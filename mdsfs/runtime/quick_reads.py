"""Reads for a serving loop, which must not wait for the disk, since every reader would wait too."""

import errno
import os
import resource
import time
from typing import Protocol

_SLOW_READ_SECONDS = 0.002
_SLOW_DISK_SECONDS = 5.0
_HAS_NOWAIT = hasattr(os, "RWF_NOWAIT")
"""conda-forge's Python lacks it."""


class OpenFile(Protocol):
    fd: int
    can_ask_not_to_wait: bool


class QuickReads:
    """For one thread."""

    def __init__(self) -> None:
        self._slow_until = 0.0
        self._blocks_read = _blocks_read()

    def fill(self, buffer: memoryview | bytearray, file: OpenFile, offset: int) -> bool:
        """False means that a thread should read it: it may be on the disk, or the read failed."""
        try:
            if file.can_ask_not_to_wait and _HAS_NOWAIT:
                return os.preadv(file.fd, (buffer,), offset, os.RWF_NOWAIT) == len(buffer)
            # Without the flag, as on tmpfs or ZFS, it takes one slow read to learn of a slow disk.
            if (began := time.monotonic()) < self._slow_until:
                return False
            got = os.preadv(file.fd, (buffer,), offset)
        except OSError as error:
            if error.errno == errno.EOPNOTSUPP and file.can_ask_not_to_wait:
                file.can_ask_not_to_wait = False
                return self.fill(buffer, file, offset)
            return False
        # A wait for the GIL or for a core is as long, but reads no blocks.
        if time.monotonic() - began > _SLOW_READ_SECONDS and _blocks_read() != self._blocks_read:
            self._slow_until, self._blocks_read = began + _SLOW_DISK_SECONDS, _blocks_read()
        return got == len(buffer)


def _blocks_read() -> int:
    return resource.getrusage(resource.RUSAGE_THREAD).ru_inblock
