"""`shuffled/<plan>/`: the sample trees and the batches, in a plan's order."""

from functools import partial
from typing import Any

import numpy as np

from mdsfs.cache.space import footprint
from mdsfs.plans.epoch import Epoch
from mdsfs.plans.plan import parse_plan
from mdsfs.plans.pools import Pool
from mdsfs.views.context import Context
from mdsfs.views.dataset_view import DatasetView
from mdsfs.views.four_trees import four_trees
from mdsfs.views.nodes import Folder, Lazy
from mdsfs.views.order import OrderFile, PlanOrder
from mdsfs.views.summary import describe, json_bytes


def shuffled_folder(context: Context, view: DatasetView) -> Folder:
    def plan_folder(name: str) -> Folder:
        epoch = Epoch(parse_plan(name), view.firsts, view.groups, context.orders)
        order = PlanOrder(epoch, context.lanes)
        summary = Lazy(partial(_summary, view, epoch))
        files = {"dataset.json": summary, "order.npy": OrderFile(view, order)}
        return Folder(files | four_trees(context, view, order))

    return Folder(on_demand=plan_folder)


def _summary(view: DatasetView, epoch: Epoch) -> bytes:
    plan, whole = epoch.plan, describe(view.dataset)
    start, stop = plan.span
    counts = [0] * len(plan.share or plan.repeat or ())
    for pool in epoch.pools if counts else ():
        counts[pool.source] = pool.count
    windows = [_largest_window(view, pool, plan.window) for pool in epoch.pools]
    facts: dict[str, Any] = {key: whole[key] for key in ("layout", "format", "fingerprint")}
    facts["plan"] = {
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
        facts["plan"] |= {"share": [float(weight) for weight in plan.share], "size": epoch.count}
    facts["num_samples"] = epoch.count
    facts["num_shards"] = whole["num_shards"]
    facts["source_counts"] = counts or None
    facts["working_set"] = {
        "shards_per_lane": sum(map(len, windows)),
        "bytes_per_lane": sum(sum(map(footprint, sizes)) for sizes in windows),
    }
    return json_bytes(facts | {"columns": whole["columns"]})


def _largest_window(view: DatasetView, pool: Pool, window: int) -> list[int]:
    """Returns the raw sizes of as many of a pool's largest shards as a window can have."""
    first, last = (view.locate(pool.samples[end])[0] for end in (0, -1))
    sizes = view.dataset.raw_sizes[first : last + 1][np.diff(view.firsts[first : last + 2]) > 0]
    largest: list[int] = np.sort(sizes)[-window:].tolist()
    return largest
