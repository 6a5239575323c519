"""Epochs over shards that exist only as sample counts."""

from itertools import accumulate, pairwise

import numpy as np

from mdsfs.plans.epoch import Epoch, OrderCache
from mdsfs.plans.plan import parse_plan


def epoch_of(name, *sources, cache=None):
    """Each source is a list of its shards' sample counts."""
    groups = [range(*pair) for pair in pairwise([0, *accumulate(map(len, sources))])]
    return Epoch(parse_plan(name), firsts_of(*sources), groups, cache or OrderCache())


def order_of(name, *sources):
    epoch = epoch_of(name, *sources)
    return epoch.samples(range(epoch.count))


def firsts_of(*sources):
    return np.concatenate([[0], *sources]).astype(np.int64).cumsum()


def shards_of(samples, *sources):
    return firsts_of(*sources).searchsorted(samples, "right") - 1
