"""The disk cache as the prefetchers see it."""

from collections.abc import Sequence

from mdsfs.cache.space import room_for
from mdsfs.dataset.joined import Dataset
from mdsfs.shards.provider import Shards
from mdsfs.watch.counters import Counters


class ShardCache:
    def __init__(self, dataset: Dataset, shards: Shards, counters: Counters) -> None:
        self._dataset = dataset
        self._shards = shards
        self.counters = counters

    @property
    def budget(self) -> int:
        return self.counters.cache_budget

    def room(self, shard: int) -> int:
        return room_for(self._dataset, shard)

    def is_open(self, shard: int) -> bool:
        return self._shards.is_open(shard)

    def prefetch(self, shards: Sequence[int]) -> None:
        self._shards.prefetch(shards)

    def release(self, shard: int) -> None:
        """Lets a prefetch evict the shard."""
        self._shards.release(shard)

    def finished(self, shard: int) -> None:
        """Makes the shard the first to be evicted."""
        self._shards.release(shard, finished=True)
