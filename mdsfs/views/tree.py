"""The root of the mount: one line for each view."""

from collections.abc import Callable

from mdsfs.prefetch.sequential import InOrder
from mdsfs.scan.reader import Scan
from mdsfs.shards.provider import Shards
from mdsfs.views.batches import batches_folder
from mdsfs.views.mds import mds_folder
from mdsfs.views.nodes import Folder, Live, Node
from mdsfs.views.samples import sample_trees
from mdsfs.views.shuffled import shuffled_folder
from mdsfs.views.summary import describe, json_file
from mdsfs.views.tar import tar_folder
from mdsfs.views.tokens import describe_tokens, tokens_folder


def build_tree(shards: Shards, status: Callable[[], bytes], scan: Scan | None) -> Folder:
    dataset, in_order = shards.dataset, InOrder(shards)
    children: dict[str, Node] = {
        "dataset.json": json_file(describe(dataset) | {"tokens": describe_tokens(dataset, scan)}),
        "status.json": Live(status),
        **sample_trees(shards, in_order, scan),
        "batches": batches_folder(shards, in_order),
        "shuffled": shuffled_folder(shards, scan),
        "tar": tar_folder(shards, in_order, scan),
        "tokens": tokens_folder(shards, in_order, scan),
    }
    if dataset.format == "mds":
        children["mds"] = mds_folder(shards, in_order)
    return Folder(children)
