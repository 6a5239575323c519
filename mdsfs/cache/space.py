"""How much of the cache's budget a shard takes."""

import numpy as np

from mdsfs.cache.trailer import TRAILER_SIZE
from mdsfs.dataset.joined import Dataset
from mdsfs.dataset.source import is_in_place

_BLOCK = 4096


def on_disk(size: int) -> int:
    return -(-size // _BLOCK) * _BLOCK


def footprint(raw_size: int) -> int:
    """The bytes that a cached shard of this size takes."""
    return on_disk(raw_size + TRAILER_SIZE)


def room_for(dataset: Dataset, shard: int) -> int:
    """The bytes that this shard takes, which is 0 if it is empty or is read in place."""
    entry = dataset.entry(shard)
    if not entry.samples or is_in_place(dataset.source_of(shard), entry):
        return 0
    return footprint(entry.raw_size)


def smallest_budget(dataset: Dataset, *, range_reads: bool = False) -> int:
    """The room for the largest shard that has to be cached."""
    needs = [0]
    for source in dataset.sources:
        if not source.index.samples.any():
            continue
        largest = source.index.entry(int(np.argmax(source.index.raw_sizes)))
        by_ranges = range_reads and largest.forms[0].compression is None
        if not (by_ranges or is_in_place(source, largest)):
            needs.append(footprint(largest.raw_size))
    return max(needs)
