"""Makes one `json` column of a Python list whose items the index names as separate leaves.

litdata names a leaf for each item of the first sample's list, such as `frames.0` and `frames.1`,
unless it can store the whole list as JSON. A chunk of pytrees has exactly those leaves, but an
Arrow table has the list itself, of any length.
"""

import pickle
from collections.abc import Callable, Sequence

from mdsfs.errors import MalformedError
from mdsfs.formats.conversion import Row, collect
from mdsfs.formats.encodings.plain import RawBytes, dump_json
from mdsfs.formats.litdata.data_spec import Tree
from mdsfs.formats.model import StoredFile
from mdsfs.formats.probes import OpenFile

ARROW_MAGIC = b"LDARW01\0"
TABLES, PYTREES = b"tables", b"pytrees"
"""What `probe_layout` finds. The cache keeps it with the index."""

_PICKLED_NONES = {pickle.dumps(None, protocol) for protocol in range(2, 6)}


def probe_layout(file: StoredFile, open_file: OpenFile) -> bytes:
    """Only the end of a chunk tells whether it holds a table. No table is compressed as a whole."""
    if not file.size:
        return PYTREES
    with open_file(file.name, range(max(0, file.size - len(ARROW_MAGIC)), file.size)) as chunks:
        return TABLES if collect(chunks) == ARROW_MAGIC else PYTREES


def json_writer(tree: Tree, encodings: Sequence[RawBytes]) -> Callable[[Row], bytes]:
    """Returns a function that writes `tree` as JSON, given the stored leaves of one sample."""

    def write(node: Tree, leaves: Row) -> bytes:
        if isinstance(node, list):
            return b"[%b]" % b",".join([write(item, leaves) for item in node])
        if isinstance(node, dict):
            pairs = [b"%b:%b" % (dump_json(key), write(item, leaves)) for key, item in node.items()]
            return b"{%b}" % b",".join(pairs)
        if encodings[node].extension != "pkl":
            return encodings[node].to_json(leaves[node])
        if leaves[node] not in _PICKLED_NONES:
            raise MalformedError("an item is a pickle")
        return b"null"

    def write_or_mark(leaves: Row) -> bytes:
        try:
            return write(tree, leaves)
        except MalformedError:
            return b"\x80"  # The `json` encoding refuses this, as the first byte of a pickle.

    return write_or_mark
