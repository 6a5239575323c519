"""A simulated node, whose lanes read a plan through prefetch."""

from mdsfs.prefetch.lanes import LanePrefetcher
from tests.plans.epochs import epoch_of, shards_of
from tests.prefetch.cache import Cache

SOURCE = [400] * 96


class Node:
    def __init__(self, budget, fetch=True):
        self.cache = Cache(budget)
        self.prefetcher = LanePrefetcher(self.cache, fetch=fetch)

    def read(self, name, *sources, turns=None, lanes=None, size=20):
        """Read these batches of each lane, or all. Give the shards in the order first read."""
        sources = sources or [SOURCE]
        epoch, seen = epoch_of(name, *sources), {}
        for turn in range(-(-epoch.lane_length(0) // size)) if turns is None else turns:
            for lane in lanes or range(epoch.lanes):
                if positions := range(lane, epoch.count, epoch.lanes)[turn * size :][:size]:
                    self.prefetcher.reading(epoch, positions)
                    shards = dict.fromkeys(shards_of(epoch.samples(positions), *sources).tolist())
                    seen |= shards
                    for shard in shards:
                        self.cache.read(shard)
        return list(seen)
