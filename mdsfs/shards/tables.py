"""Keeps the tables of the shards that are being worked on."""

import threading
import time
from collections import OrderedDict

from mdsfs.formats.model import ShardTable

_USUAL_BYTES = 48 << 20
_MOST_BYTES = 1 << 30
_IDLE_SECONDS = 60.0


class Tables:
    """An LRU that may outgrow its usual size for as long as all its tables are in use.

    With a fixed size, a window of shards with millions of tiny samples would build every table
    anew for every batch.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._idle: OrderedDict[int, ShardTable] = OrderedDict()
        self._busy: OrderedDict[int, tuple[ShardTable, float]] = OrderedDict()
        self._bytes = 0

    def get(self, shard: int) -> ShardTable | None:
        """For work that will want the table again."""
        with self._lock:
            held = self._busy.pop(shard, None)
            table = self._idle.pop(shard, None) if held is None else held[0]
            if table is not None:
                self._busy[shard] = table, time.monotonic()
            return table

    def peek(self, shard: int) -> ShardTable | None:
        """For work that can do without."""
        held = self._busy.get(shard)
        return self._idle.get(shard) if held is None else held[0]

    def put(self, shard: int, table: ShardTable) -> None:
        with self._lock:
            if shard not in self._idle and shard not in self._busy:
                self._trim()
                self._idle[shard] = table
                self._bytes += _cost(table)

    def release(self, shard: int) -> None:
        with self._lock:
            if held := self._busy.pop(shard, None):
                self._idle[shard] = held[0]
                self._idle.move_to_end(shard, last=False)

    def drop(self, shard: int) -> None:
        self.release(shard)
        with self._lock:
            if (table := self._idle.pop(shard, None)) is not None:
                self._bytes -= _cost(table)

    def _trim(self) -> None:
        while self._bytes > _USUAL_BYTES:
            oldest = next(iter(self._busy.values()), None)
            if oldest and time.monotonic() - oldest[1] > _IDLE_SECONDS:
                table = self._busy.popitem(last=False)[1][0]
            elif self._idle:
                table = self._idle.popitem(last=False)[1]
            elif self._bytes > _MOST_BYTES:
                table = self._busy.popitem(last=False)[1][0]
            else:
                return
            self._bytes -= _cost(table)


def _cost(table: ShardTable) -> int:
    return table.nbytes + 600 * (1 + len(table.columns))
