"""Chains the steps: `[select/<selection>/][packed/<packing>/][shuffled/<plan>/]`."""

from functools import partial

from mdsfs.views.context import Context
from mdsfs.views.dataset_view import DatasetView
from mdsfs.views.derived.packed import Packer
from mdsfs.views.derived.selected import Selector
from mdsfs.views.derived.shuffled import plan_folder
from mdsfs.views.derived.step import Step, explain_missing
from mdsfs.views.four_trees import four_trees, sequential_prefetcher
from mdsfs.views.hidden import FIRSTS, array_file
from mdsfs.views.nodes import Folder, Lazy, Node
from mdsfs.views.order import PlainOrder, order_file
from mdsfs.views.summary import absent_for_tokens, group_sizes, json_bytes

_SHARDS_PER_WEIGHT = 4000
"""A selection keeps about 40 bytes for each shard, so the live ones stay under 160 MiB."""


def derived_folders(context: Context, mount: DatasetView) -> dict[str, Node]:
    """Returns `select/`, `packed/` and `shuffled/`, for the top of the mount."""
    selector, packer = Selector(context), Packer(context)

    def shuffled(step: Step) -> dict[str, Node]:
        return {"shuffled": Folder(on_demand=partial(plan_folder, context, step))}

    def packed_and_shuffled(step: Step) -> dict[str, Node]:
        if "packed" in _absent(step):
            return shuffled(step)
        return {"packed": Folder(on_demand=partial(packing_folder, step))} | shuffled(step)

    async def selection_folder(name: str) -> Folder:
        step = await selector.open(name)
        return _step_folder(context, step, packed_and_shuffled(step))

    async def packing_folder(above: Step, name: str) -> Folder:
        step = await packer.open(above, name)
        return _step_folder(context, step, shuffled(step))

    dataset = context.dataset
    by_source = dataset.source_fingerprints(), dataset.content_fingerprints()
    top = Step(mount, dataset.fingerprint, *by_source)
    return {"select": Folder(on_demand=selection_folder)} | packed_and_shuffled(top)


def _step_folder(context: Context, step: Step, later_steps: dict[str, Node]) -> Folder:
    view = step.view
    order = PlainOrder(view, sequential_prefetcher(context, view))
    files = {"dataset.json": Lazy(partial(_summary, step)), "order.npy": order_file(view, order)}
    weight = 1 + view.dataset.num_shards // _SHARDS_PER_WEIGHT
    children = files | four_trees(context, view, order) | later_steps
    hidden, explain = {FIRSTS: array_file(view.firsts)}, partial(explain_missing, _absent(step))
    return Folder(children, hidden, on_demand=explain, weight=weight)


def _absent(step: Step) -> dict[str, str]:
    return absent_for_tokens(step.view.dataset, step.view.columns, step.view.firsts)


def _summary(step: Step) -> bytes:
    view = step.view
    counts = group_sizes(view.firsts, view.groups)
    own = {"num_samples": view.count, "source_counts": counts, **step.totals}
    return json_bytes(step.describe(own))
