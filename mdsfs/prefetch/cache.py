"""The disk cache as the prefetchers see it."""

from collections.abc import Sequence

from mdsfs.cache.space import room_for
from mdsfs.dataset.joined import Dataset
from mdsfs.prefetch.readers import Reader, Readers
from mdsfs.shards.provider import Shards
from mdsfs.watch.counters import Counters


class ShardCache:
    def __init__(self, dataset: Dataset, shards: Shards, counters: Counters) -> None:
        self._dataset = dataset
        self._shards = shards
        self.counters = counters
        self.claims = shards.claims
        self.readers = Readers()

    @property
    def budget(self) -> int:
        return self.counters.cache_budget

    def room(self, shard: int) -> int:
        return room_for(self._dataset, shard)

    def is_open(self, shard: int) -> bool:
        return self._shards.is_open(shard)

    def claim(self, reader: Reader, shards: Sequence[int]) -> list[int]:
        """Replaces the reader's claim, and returns the shards that nobody claims any more."""
        return self._shards.claim(reader, shards)

    def prefetch(self, shards: Sequence[int]) -> None:
        self._shards.prefetch(shards)

    def finished(self, shard: int) -> None:
        """Makes the shard the first to be evicted."""
        self._shards.release(shard, finished=True)

    def make_way(self, reader: Reader, shards: Sequence[int]) -> None:
        """If these shards have no room, ends the claims of readers that this one has overtaken."""
        if overtaken := self.readers.overtaken_by(reader):
            fitting = self.claims.fitting(reader, (), shards, self.budget)
            for other in overtaken if len(fitting) < len(set(shards)) else ():
                self.readers.forget(other)
