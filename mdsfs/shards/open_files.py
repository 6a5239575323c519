"""The shard files that a process keeps open, so that a warm read opens nothing."""

import resource
from collections import OrderedDict
from collections.abc import Iterable
from functools import partial

from mdsfs.shards.retry import in_thread
from mdsfs.shards.shard import FileShard, StaleError

_MOST_OPEN = 8192


class OpenFiles(OrderedDict[int, FileShard]):
    """By shard number, the least recently used first. For the trio thread."""

    def __init__(self) -> None:
        super().__init__()
        self._most = min(_MOST_OPEN, _raise_file_limit() // 2)

    def keep(self, shard: FileShard, pins: int) -> None:
        """A new shard comes locked, and stays so only if it has pins."""
        shard.pins = pins + 1
        shard.unpin()
        self[shard.number] = shard
        if len(self) > self._most:
            self.popitem(last=False)

    def drop(self, shard: FileShard) -> None:
        if self.get(shard.number) is shard:
            del self[shard.number]

    def still_has(self, number: int) -> bool:
        if (shard := self.get(number)) is not None and shard.cached and _is_stale(shard):
            self.drop(shard)
        return number in self

    def folder_was_deleted(self) -> bool:
        """Then our files still take their room on the disk, which the ledger has forgotten."""
        return next((shard.is_orphan() for shard in reversed(self.values()) if shard.cached), False)

    async def drop_stale(self) -> None:
        """Close the files that have been evicted, altered or deleted."""
        cached = [shard for shard in self.values() if shard.cached]
        for shard in await in_thread(partial(_sweep, cached)):
            self.drop(shard)


def _is_stale(shard: FileShard) -> bool:
    try:
        shard.confirm()
    except StaleError:
        return True
    return False


def _sweep(shards: Iterable[FileShard]) -> list[FileShard]:
    stale = list(filter(_is_stale, shards))
    for shard in stale:
        # Freeing a large file's blocks is too slow to leave to a `close` on the loop.
        shard.empty_if_orphan()
    return stale


def _raise_file_limit() -> int:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = max(soft, min(hard, 2 * _MOST_OPEN))
    resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return wanted
