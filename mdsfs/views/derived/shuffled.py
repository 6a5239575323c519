"""`shuffled/<plan>/` and `then/<phase>/` below it: the four trees in a plan's order."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from mdsfs.cache.space import footprint
from mdsfs.plans.epoch import Epoch
from mdsfs.plans.lanes import LanePlan
from mdsfs.plans.phased.plan import PhasedPlan
from mdsfs.plans.phased.run import Run
from mdsfs.plans.plan import parse_plan
from mdsfs.views.context import Context
from mdsfs.views.dataset_view import DatasetView
from mdsfs.views.derived.step import Step, explain_missing
from mdsfs.views.four_trees import four_trees
from mdsfs.views.nodes import Folder, Lazy, Node
from mdsfs.views.order import PlanOrder, order_file
from mdsfs.views.summary import json_bytes


def plan_folder(context: Context, step: Step, name: str) -> Folder:
    plan, view = parse_plan(name), step.view
    epochs = None if plan.counts_epochs else f"../{name},epoch={{epoch}}"
    if isinstance(plan, PhasedPlan):
        return _phased_folder(context, step, plan, epochs)
    epoch = Epoch(plan, view.firsts, view.groups, context.orders, step.fingerprint)
    files = _files(context, step, epoch, partial(_describe_epoch, view, epoch, epochs))
    return Folder(files, on_demand=partial(explain_missing, {}))


def _phased_folder(context: Context, step: Step, plan: PhasedPlan, epochs: str | None) -> Folder:
    """`epochs` is the path from here to another epoch's folder, if the name has no epoch."""
    view = step.view
    run = Run(plan, view.firsts, view.groups, context.orders, step.fingerprint)

    def later_phase(name: str) -> Folder:
        longer = plan.then(name)
        return _phased_folder(context, step, longer, epochs and f"../../{epochs}/then/{name}")

    files = _files(context, step, run, partial(_describe_run, view, run, epochs))
    return Folder(
        files | {"then": Folder(on_demand=later_phase)}, on_demand=partial(explain_missing, {})
    )


def _files(
    context: Context, step: Step, plan: LanePlan, describe: Callable[[], Mapping[str, Any]]
) -> dict[str, Node]:
    order = PlanOrder(plan, context.lanes)
    files: dict[str, Node] = {
        "dataset.json": Lazy(lambda: json_bytes(step.describe(describe()))),
        "order.npy": order_file(step.view, order),
    }
    return files | four_trees(context, step.view, order)


def _describe_epoch(view: DatasetView, epoch: Epoch, epochs: str | None) -> dict[str, Any]:
    plan = epoch.plan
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
    windows = [_largest_window(view, pool.samples, plan.window) for pool in epoch.pools]
    return {
        "plan": keys,
        "epoch_path": epochs,
        "num_samples": epoch.count,
        "source_counts": counts or None,
        "working_set": _working_set([windows]),
    }


def _describe_run(view: DatasetView, run: Run, epochs: str | None) -> dict[str, Any]:
    plan = run.plan
    keys: dict[str, Any] = {
        "seed": plan.seed,
        "lanes": plan.lanes,
        "window": plan.window,
        "group": plan.group,
        "version": 3,
        "phases": [
            {"share": [float(figure) for figure in phase.share or (1,)], "until": phase.until}
            for phase in plan.phases
        ],
    }
    # Other plans go without this key, since a job may compare `plan` with the one that it saved.
    if plan.counts_epochs:
        keys["epoch"] = plan.epoch
    windows = {}
    for source in {source for phase in plan.phases for source in phase.sources()}:
        shards = view.groups[source]
        samples = range(view.firsts[shards.start], view.firsts[shards.stop])
        windows[source] = _largest_window(view, samples, plan.window)
    by_phase = [[windows[source] for source in phase.sources()] for phase in plan.phases]
    return {
        "plan": keys,
        "epoch_path": epochs,
        "num_samples": run.count,
        "source_counts": run.source_counts(),
        "working_set": _working_set(by_phase),
    }


def _working_set(by_phase: Sequence[Sequence[list[int]]]) -> dict[str, int]:
    """For each phase, `by_phase` has the raw sizes of each source's largest window."""
    sizes = [[size for window in windows for size in window] for windows in by_phase]
    return {
        "shards_per_lane": max(map(len, sizes)),
        "bytes_per_lane": max(sum(map(footprint, each)) for each in sizes),
    }


def _largest_window(view: DatasetView, samples: range, window: int) -> list[int]:
    """Returns the raw sizes of as many of these samples' largest shards as a window can have."""
    first, last = (view.locate(samples[end])[0] for end in (0, -1))
    sizes = view.dataset.raw_sizes[first : last + 1][np.diff(view.firsts[first : last + 2]) > 0]
    largest: list[int] = np.sort(sizes)[-window:].tolist()
    return largest
