"""A stand-in for the disk cache, in which each shard takes one unit of room."""

from mdsfs.prefetch.cache import ShardCache
from mdsfs.prefetch.readers import Readers
from mdsfs.shards.claims import Claims
from mdsfs.watch.counters import Counters


class Cache(ShardCache):
    """Prefetches at once. It evicts finished shards first, and then the least recently used."""

    def __init__(self, budget):
        self.counters, self.now = Counters(cache_budget=budget), 0.0
        self.claims, self.readers = Claims(self.room), Readers(lambda: self.now)
        self.held, self.done = {}, {}
        self.downloads, self.misses = [], []
        self.on_the_way = set()

    @property
    def awaited(self):
        return set(self.claims)

    def room(self, shard):
        return 1

    def is_open(self, shard):
        return shard in self.held and shard not in self.on_the_way

    def claim(self, reader, shards):
        return self.claims.replace(reader, shards)

    def prefetch(self, shards):
        for shard in shards:
            assert shard in self.claims
            self._load(shard, keep=self.claims)

    def finished(self, shard):
        assert shard not in self.claims
        if shard in self.held:
            self.done[shard] = None

    def read(self, shard):
        if shard not in self.held:
            self.misses.append(shard)
        self._load(shard, keep=())

    def _load(self, shard, keep):
        if shard not in self.held:
            if len(self.held) == self.budget:
                victim = next((k for k in (*self.done, *self.held) if k not in keep), None)
                if victim is None:
                    return
                self.done.pop(victim, None)
                del self.held[victim]
            self.downloads.append(shard)
        self.done.pop(shard, None)
        self.held[shard] = self.held.pop(shard, None)
