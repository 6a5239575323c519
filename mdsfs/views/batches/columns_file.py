"""`.columns` in a folder of batches, which tells the loader what each column's values are.

It is a JSON list in the order of `dataset.json`. A loader outlives an upgrade of its mount, so a
key keeps its meaning, and only new keys may be added.
"""

import json
from collections.abc import Sequence
from typing import Any

from mdsfs.formats.encodings.arrays import BareArray
from mdsfs.formats.encodings.images import Pixels
from mdsfs.formats.encodings.json_leaf import JsonLeaf
from mdsfs.formats.encodings.optional import Optional
from mdsfs.formats.model import Encoding
from mdsfs.views.batches.tensors import INDEX, BatchColumn
from mdsfs.views.dataset_view import DatasetView

COLUMNS_FILE = ".columns"


def describe_columns(view: DatasetView, columns: Sequence[BatchColumn]) -> bytes:
    by_name = {column.column: column for column in columns}
    described = [_describe(by_name[name], each.encoding) for name, each in view.columns.items()]
    return json.dumps(described).encode()


def _describe(column: BatchColumn, encoding: Encoding) -> dict[str, Any]:
    if isinstance(encoding, Optional):
        encoding = encoding.present
    is_flat = isinstance(encoding, BareArray)
    return {
        "key": column.tensor if column.column == INDEX else column.column,
        "tensor": column.tensor,
        "kind": _kind(encoding),
        "dtype": None if column.dtype is None else column.dtype.char,
        "shape": encoding.shape,
        "is_stacked": column.row_shape is not None,
        "may_lack": column.may_lack,
        "has_shapes": encoding.is_array and encoding.shape is None and not is_flat,
    }


def _kind(encoding: Encoding) -> str:
    if encoding.is_array or encoding.dtype is not None:
        return "array"
    if isinstance(encoding, Pixels):
        return "pixels"
    if isinstance(encoding, JsonLeaf):
        return "json leaf"
    if encoding.name.lower() == f"file:{encoding.extension}":
        return "bytes"
    return {"txt": "text", "json": "json"}.get(encoding.extension, "bytes")
