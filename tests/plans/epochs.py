"""Epochs over shards that exist only as sample counts."""

from functools import reduce
from itertools import accumulate, pairwise

import numpy as np

from mdsfs.plans.epoch import Epoch
from mdsfs.plans.lanes import OrderCache
from mdsfs.plans.phased.run import Run
from mdsfs.plans.plan import Plan, parse_plan


def epoch_of(name, *sources, cache=None):
    """Each source is a list of its shards' sample counts. The name may have `/then/` in it."""
    groups = [range(*pair) for pair in pairwise([0, *accumulate(map(len, sources))])]
    first, *later = name.split("/then/")
    plan = reduce(lambda plan, phase: plan.then(phase), later, parse_plan(first))
    applied = Epoch if isinstance(plan, Plan) else Run
    return applied(plan, firsts_of(*sources), groups, cache or OrderCache())


def order_of(name, *sources):
    epoch = epoch_of(name, *sources)
    return epoch.samples(range(epoch.count))


def firsts_of(*sources):
    return np.concatenate([[0], *sources]).astype(np.int64).cumsum()


def shards_of(samples, *sources):
    return firsts_of(*sources).searchsorted(samples, "right") - 1


def check_windows(plan, lane, sources, exact=True):
    """Follows a lane from window to window, and compares the windows with what it reads.

    Unless `exact`, a window may have shards that are not read, as when a run ends in its middle.
    """
    shards = shards_of(plan.samples(range(lane, plan.count, plan.lanes)), *sources).tolist()
    step, promised = 0, None
    while step < len(shards):
        nearby = plan.windows_at(lane, step)
        current = [each.current for each in nearby if each.current]
        upcoming = [window for each in nearby for window in each.upcoming]
        held = {shard for window in current for shard in window.shards}
        assert promised is None or held <= promised
        promised = held.union(*(window.shards for window in upcoming))
        for window in current + upcoming:
            assert window.steps and window.steps.stop > step
            read = set(shards[window.steps.start : window.steps.stop])
            assert set(window.shards) <= read or not exact
        assert all(shards[window.steps.start] in window.shards for window in upcoming)
        stop = min([w.steps.stop for w in current] + [w.steps.start for w in upcoming])
        assert stop > step and set(shards[step:stop]) <= held
        step = stop
