"""The four trees that show any dataset view, in any order."""

from mdsfs.prefetch.sequential import SequentialPrefetcher
from mdsfs.views.batches.folder import batches_folder
from mdsfs.views.context import Context
from mdsfs.views.dataset_view import DatasetView
from mdsfs.views.nodes import Node
from mdsfs.views.order import Order
from mdsfs.views.samples.rows import rows_folder
from mdsfs.views.samples.values import values_folder


def four_trees(context: Context, view: DatasetView, order: Order) -> dict[str, Node]:
    return {
        "samples": values_folder(context, view, order, bare=False),
        "values": values_folder(context, view, order, bare=True),
        "rows": rows_folder(context, view, order),
        "batches": batches_folder(context.batches, view, order),
    }


def sequential_prefetcher(context: Context, view: DatasetView) -> SequentialPrefetcher:
    return SequentialPrefetcher(context.cache, view.firsts, context.options.prefetch_shards)
