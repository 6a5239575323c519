"""The root of the mount: one line for each view."""

from collections.abc import Callable
from functools import partial

from mdsfs.views.context import Context
from mdsfs.views.dataset_json import DatasetJson
from mdsfs.views.derived.folders import derived_folders
from mdsfs.views.derived.step import explain_missing
from mdsfs.views.four_trees import four_trees, sequential_prefetcher
from mdsfs.views.hidden import hidden_at_top
from mdsfs.views.keys import keys_folder
from mdsfs.views.mds import mds_folder
from mdsfs.views.nodes import Folder, Live, Node
from mdsfs.views.order import PlainOrder
from mdsfs.views.parquet.folder import parquet_folder
from mdsfs.views.stored_view import StoredView
from mdsfs.views.summary import absent_views
from mdsfs.views.tar.folder import tar_folder
from mdsfs.views.tokens.folder import tokens_folder


def build_tree(context: Context, status: Callable[[], bytes]) -> Folder:
    dataset = context.dataset
    view = StoredView(context, dataset.columns, dataset.firsts, dataset.groups)
    prefetcher = sequential_prefetcher(context, view)
    children: dict[str, Node] = {
        "dataset.json": DatasetJson(context),
        **four_trees(context, view, PlainOrder(view, prefetcher)),
        **derived_folders(context, view),
        "status.json": Live(status, refresh=context.counters.refresh_edited_lists),
        "keys": keys_folder(context),
        "parquet": parquet_folder(context, prefetcher),
        "tar": tar_folder(context, view, prefetcher),
    }
    absent = absent_views(dataset)
    if "tokens" not in absent:
        children["tokens"] = tokens_folder(context, view, prefetcher)
    if "mds" not in absent:
        children["mds"] = mds_folder(context, prefetcher)
    return Folder(children, hidden_at_top(dataset), on_demand=partial(explain_missing, absent))
