"""The shard files that a process keeps open, so that a warm read opens nothing."""

import resource
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

from mdsfs.errors import MdsfsError
from mdsfs.shards.retry import in_thread
from mdsfs.shards.shard import FileShard

_MAX_OPEN = 8192
_OTHER_DESCRIPTORS = 48
"""For the log, the journal, the scan, the sockets to the relay, and Parquet workers."""
_FEWEST_FOR_SHARDS = 16


@dataclass(frozen=True, slots=True)
class DescriptorLimits:
    open_shards: int
    searches: int
    """Searches of the cache at a time. Each may have a file and a connection open."""


def share_descriptors(max_downloads: int, requests_of_each: int = 1) -> DescriptorLimits:
    """Raises the process's limit on open files as far as is useful, and divides it up."""
    others = _OTHER_DESCRIPTORS + (1 + requests_of_each) * max_downloads
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = max(soft, min(hard, others + 2 * _MAX_OPEN))
    if (spare := limit - others) < _FEWEST_FOR_SHARDS:
        raise MdsfsError(
            f"The hard limit on open files is {hard}, and --max-downloads {max_downloads} needs "
            f"at least {others + _FEWEST_FOR_SHARDS}. Raise `ulimit -n`, or systemd's LimitNOFILE."
        )
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
    # The last quarter is for shards that have left `OpenFiles` while a thread still reads them.
    return DescriptorLimits(open_shards=min(_MAX_OPEN, spare // 2), searches=spare // 8)


class OpenFiles(OrderedDict[int, FileShard]):
    """By shard number, the least recently used first. For the trio thread."""

    def __init__(self, limit: int) -> None:
        super().__init__()
        self._limit = limit
        self.on_drop: dict[int, Callable[[int], None]] = {}

    def keep(self, shard: FileShard, pins: int) -> None:
        """Adds a shard that has just been loaded. Its `flock` is released unless it has `pins`."""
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
        """Like `in`, but it first closes the shard's file if that has been evicted or altered."""
        shard = self.get(number)
        if shard is not None and shard.cached and shard.local and shard.is_stale():
            self.drop(shard)
        return number in self

    def folder_was_deleted(self) -> bool:
        """Whether the cache folder was deleted, which leaves our open files taking disk space."""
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
