"""Copies a few bytes of a table in the relay's loop, if that needs no wait for the disk."""

import errno
import os
import time

from mdsfs.relay.page_cache import LARGE
from mdsfs.relay.protocol import LITERAL
from mdsfs.relay.table import LentShard, Table

_FEW_PIECES = 32
_SLOW_READ_SECONDS = 0.002
_SLOW_DISK_SECONDS = 5.0
_HAS_NOWAIT = hasattr(os, "RWF_NOWAIT")
"""conda-forge's Python lacks it."""


class SmallReads:
    def __init__(self) -> None:
        self._buffer = memoryview(bytearray(LARGE))
        self._slow_until = 0.0

    def of_table(self, table: Table, start: int, stop: int) -> bytes | None:
        pieces, parts = table.pieces(start, stop), []
        if len(pieces) > _FEW_PIECES:
            return None
        for source, at, size in pieces:
            if source < 0:
                parts.append(bytes(table.literal[at : at + size] if source == LITERAL else size))
            elif (part := self.of_shard(table.shards[source], at, size)) is not None:
                parts.append(bytes(part))
            else:
                return None
        return b"".join(parts)

    def of_shard(self, shard: LentShard, offset: int, size: int) -> memoryview | None:
        """The bytes are checked, and last until the next call."""
        into = self._buffer[:size]
        try:
            if shard.can_ask_not_to_wait and _HAS_NOWAIT:
                got = os.preadv(shard.fd, (into,), offset, os.RWF_NOWAIT)
            elif (began := time.monotonic()) < self._slow_until:
                return None
            else:  # Without the flag, as on tmpfs or ZFS, only the clock tells of a slow disk.
                got = os.preadv(shard.fd, (into,), offset)
                if time.monotonic() - began > _SLOW_READ_SECONDS:
                    self._slow_until = began + _SLOW_DISK_SECONDS
            return into if got == size and shard.is_intact() else None
        except OSError as error:
            shard.can_ask_not_to_wait &= error.errno != errno.EOPNOTSUPP
            return None
