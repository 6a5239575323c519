"""Which tensors a batch file has, and the safetensors header that declares them.

    u64 length | JSON, padded with spaces | the tensors' bytes, with no gaps

The header fills a multiple of eight bytes and wider types come first, so every tensor is aligned.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
import numpy as np

from mdsfs.formats.encodings.arrays import BFLOAT16
from mdsfs.views.dataset_view import DatasetView

INDEX = "__index__"
OFFSETS = ".offsets"
PRESENT = ".present"
SHAPES = ".shapes"
BYTES = np.dtype(np.uint8)

_METADATA = "__metadata__"
_KINDS = {"u": "U", "i": "I", "f": "F", "c": "C"}


@dataclass(frozen=True, slots=True)
class BatchColumn:
    column: str
    tensor: str
    dtype: np.dtype[Any] | None
    """None if each value has a dtype of its own, or one that safetensors lacks."""
    row_shape: tuple[int, ...] | None
    """None for a flat tensor with offsets."""
    may_lack: bool
    """Whether a row may have no value, so that the batch has `PRESENT`."""
    has_shapes: bool


class Tensor(NamedTuple):
    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    nbytes: int


def batch_columns(view: DatasetView, shapes: bool) -> list[BatchColumn]:
    """They are the same for every batch, so that a reader meets no new keys in mid-epoch."""
    columns = []
    taken = {INDEX, _METADATA}
    # Shorter names go first, so the column `x` keeps `x.offsets`, and a column of that name moves.
    for name in sorted(view.columns, key=lambda name: (len(name), name)):
        encoding = view.columns[name].encoding
        may_lack = view.may_lack(name)
        dtype, shape = encoding.dtype, encoding.shape
        if dtype is None and not encoding.is_array:
            dtype, shape = BYTES, None if encoding.value_size is None else (encoding.value_size,)
        elif dtype is not None and type_name(dtype) is None:
            dtype = None
        if may_lack or dtype is None:
            shape = None
        suffixes = ["", *[OFFSETS] * (shape is None), *[PRESENT] * may_lack]
        has_shapes = shapes and encoding.is_array and encoding.shape is None
        suffixes += [SHAPES] * has_shapes
        tensor = name
        while any(tensor + suffix in taken for suffix in suffixes) or (
            tensor != name and tensor in view.columns
        ):
            tensor += "_"
        taken.update(tensor + suffix for suffix in suffixes)
        columns.append(BatchColumn(name, tensor, dtype, shape, may_lack, has_shapes))
    return columns


def type_name(dtype: np.dtype[Any]) -> str | None:
    """Returns the dtype's name in safetensors, or None if safetensors lacks it."""
    if dtype.kind == "b":
        return "BOOL"
    if dtype.name == BFLOAT16:
        return "BF16"
    known = dtype.kind in _KINDS and dtype.itemsize <= 8
    return f"{_KINDS[dtype.kind]}{8 * dtype.itemsize}" if known else None


def header(tensors: Iterable[Tensor], metadata: Mapping[str, str]) -> bytes:
    """The tensors' bytes must follow it in the order given."""
    entries: dict[str, object] = {_METADATA: metadata} if metadata else {}
    offset = 0
    for tensor in tensors:
        entries[tensor.name] = {
            "dtype": type_name(tensor.dtype),
            "shape": tensor.shape,
            "data_offsets": (offset, offset + tensor.nbytes),
        }
        offset += tensor.nbytes
    text = msgspec.json.encode(entries)
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
