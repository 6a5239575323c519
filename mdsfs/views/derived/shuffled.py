"""`shuffled/<plan>/`: the four trees in a plan's order."""

from functools import partial
from typing import Any

import numpy as np

from mdsfs.cache.space import footprint
from mdsfs.plans.epoch import Epoch
from mdsfs.plans.plan import parse_plan
from mdsfs.plans.pools import Pool
from mdsfs.views.context import Context
from mdsfs.views.dataset_view import DatasetView
from mdsfs.views.derived.step import Step
from mdsfs.views.four_trees import four_trees
from mdsfs.views.nodes import Folder, Lazy
from mdsfs.views.order import PlanOrder, order_file
from mdsfs.views.summary import json_bytes


def plan_folder(context: Context, step: Step, name: str) -> Folder:
    view = step.view
    epoch = Epoch(parse_plan(name), view.firsts, view.groups, context.orders, step.fingerprint)
    order = PlanOrder(epoch, context.lanes)
    files = {
        "dataset.json": Lazy(partial(_summary, step, epoch)),
        "order.npy": order_file(view, order),
    }
    return Folder(files | four_trees(context, view, order))


def _summary(step: Step, epoch: Epoch) -> bytes:
    plan, view = epoch.plan, step.view
    start, stop = plan.span
    keys: dict[str, Any] = {
        "seed": plan.seed,
        "epoch": plan.epoch,
        "lanes": plan.lanes,
        "window": plan.window,
        "range": [start, view.count if stop is None else stop],
        "repeat": plan.repeat and [float(factor) for factor in plan.repeat],
        "version": plan.version,
    }
    # Other plans go without these keys, since a job may compare `plan` with the one that it saved.
    if plan.share:
        keys |= {"share": [float(weight) for weight in plan.share], "size": epoch.count}
    counts = [0] * len(plan.share or plan.repeat or ())
    for pool in epoch.pools if counts else ():
        counts[pool.source] = pool.count
    windows = [_largest_window(view, pool, plan.window) for pool in epoch.pools]
    working_set = {
        "shards_per_lane": sum(map(len, windows)),
        "bytes_per_lane": sum(sum(map(footprint, sizes)) for sizes in windows),
    }
    own = {"plan": keys, "num_samples": epoch.count, "source_counts": counts or None}
    return json_bytes(step.describe(own | {"working_set": working_set}))


def _largest_window(view: DatasetView, pool: Pool, window: int) -> list[int]:
    """Returns the raw sizes of as many of a pool's largest shards as a window can have."""
    first, last = (view.locate(pool.samples[end])[0] for end in (0, -1))
    sizes = view.dataset.raw_sizes[first : last + 1][np.diff(view.firsts[first : last + 2]) > 0]
    largest: list[int] = np.sort(sizes)[-window:].tolist()
    return largest
