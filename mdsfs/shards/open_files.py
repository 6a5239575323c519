"""The shard files that a process keeps open, so that a warm read opens nothing."""

import resource
from collections import OrderedDict
from collections.abc import Callable, Iterable
from functools import partial

from mdsfs.shards.retry import in_thread
from mdsfs.shards.shard import FileShard

_MAX_OPEN = 8192


class OpenFiles(OrderedDict[int, FileShard]):
    """By shard number, the least recently used first. For the trio thread."""

    def __init__(self) -> None:
        super().__init__()
        self._limit = min(_MAX_OPEN, _raise_file_limit() // 2)
        self.on_drop: dict[int, Callable[[int], None]] = {}

    def keep(self, shard: FileShard, pins: int) -> None:
        """A new shard comes with a shared `flock`, which it keeps only while it has pins."""
        shard.pins = pins + 1
        shard.unpin()
        if (previous := self.get(shard.number)) is not None:
            self.drop(previous)
        self[shard.number] = shard
        if len(self) > self._limit:
            self.drop(next(iter(self.values())))

    def drop(self, shard: FileShard) -> None:
        if self.get(shard.number) is shard:
            del self[shard.number]
            if (on_drop := self.on_drop.pop(shard.number, None)) is not None:
                on_drop(shard.number)

    def still_has(self, number: int) -> bool:
        shard = self.get(number)
        if shard is not None and shard.cached and shard.local and shard.is_stale():
            self.drop(shard)
        return number in self

    def folder_was_deleted(self) -> bool:
        """If so, our open files still take disk space that the ledger no longer counts."""
        newest = next((shard for shard in reversed(self.values()) if shard.cached), None)
        return newest is not None and newest.local and newest.is_orphan()

    async def drop_stale(self) -> None:
        """Closes the files that have been evicted, altered or deleted."""
        cached = [shard for shard in self.values() if shard.cached]
        for shard in await in_thread(partial(_sweep, cached)):
            self.drop(shard)


def _sweep(shards: Iterable[FileShard]) -> list[FileShard]:
    stale = [shard for shard in shards if shard.is_stale()]
    for shard in stale:
        # Freeing a large file's blocks is too slow to leave to a `close` on the loop.
        shard.empty_if_orphan()
    return stale


def _raise_file_limit() -> int:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = max(soft, min(hard, 2 * _MAX_OPEN))
    resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return wanted
