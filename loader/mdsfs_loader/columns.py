"""Turns the arrays of a batch file into the batch that a training loop gets."""

import json
from collections.abc import Callable, Collection, Iterable, Mapping
from itertools import pairwise, repeat
from operator import sub
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from mdsfs_loader import arrays as layout
from mdsfs_loader.arrays import INDEX, Arrays
from mdsfs_loader.values import decode_image, decode_json, decode_text

Batch = dict[str, Any]

_RESERVED = (INDEX, layout.METADATA)
_SUFFIXES = (layout.OFFSETS, layout.SHAPES, layout.PRESENT)


class _Column(NamedTuple):
    key: str
    tensor: str
    offsets: str | None
    shapes: str | None
    present: str | None
    """Those four are names in the file."""
    decode: Callable[[memoryview], Any] | None
    """None for numbers and arrays."""
    shape: list[int] | None
    """The shape of every value, if the index fixes it."""


class Columns:
    """`described` is `columns` in the folder's `dataset.json`."""

    def __init__(self, described: Mapping[str, Mapping[str, Any]]) -> None:
        self._described = described
        self._columns: list[_Column] | None = None

    def batch(self, arrays: Arrays) -> Batch:
        tensors = arrays.tensors
        if self._columns is None:  # All the batches of a folder have the same tensors.
            self._columns = _find_columns(self._described, tensors)
        batch: Batch = {INDEX: torch.from_numpy(tensors[INDEX])}
        for column in self._columns:
            if column.decode is not None:
                batch[column.key] = _decoded(column, column.decode, tensors)
            elif column.offsets is None:
                batch[column.key] = _tensor(tensors[column.tensor])
            else:
                batch[column.key] = _split(column, tensors[column.offsets].tolist(), arrays)
        return batch


def stores_shapes(facts: Mapping[str, Any]) -> bool:
    """Whether each of a column's values has a shape of its own, which may have several axes."""
    kinds = {name.partition(":")[0] for name in facts["encoding"].split("+")}
    is_shaped = bool(kinds & {"ndarray", "numpy", "tensor"})
    return is_shaped and "shape" not in facts and facts["path"].endswith(".npy")


def decoded_columns(described: Mapping[str, Mapping[str, Any]]) -> set[str]:
    """Returns the columns whose values are not tensors, so may come as an array of `bytes`."""
    return {name for name, facts in described.items() if _decoder(facts) is not None}


def _decoder(facts: Mapping[str, Any]) -> Callable[[memoryview], Any] | None:
    encoding, extension = facts["encoding"].lower(), facts["path"].rpartition(".")[2]
    if "dtype" in facts or stores_shapes(facts):
        return None
    if encoding == "pil":
        return decode_image
    if encoding != f"file:{extension}" and extension in ("txt", "json"):
        return decode_text if extension == "txt" else decode_json
    return bytes


def _find_columns(
    described: Mapping[str, Mapping[str, Any]], in_file: Collection[str]
) -> list[_Column]:
    # The mount adds underscores to a column's name if the file needs that name for something else.
    tensors = {name: name for name in described}
    for name in sorted(described, key=lambda name: (len(name), name)):
        if name in _RESERVED or name.endswith(_SUFFIXES):
            moved = name + "_"
            while moved in described or moved in tensors.values():
                moved += "_"
            if moved in in_file:
                tensors[name] = moved
    extras = set(in_file) - set(tensors.values())
    columns = []
    for name, facts in described.items():
        tensor = tensors[name]
        offsets, shapes, present = (tensor + s if tensor + s in extras else None for s in _SUFFIXES)
        shape = facts.get("shape") if facts["path"].endswith(".npy") else []
        key = tensor if name == INDEX else name
        columns.append(_Column(key, tensor, offsets, shapes, present, _decoder(facts), shape))
    return columns


def _tensor(array: NDArray[Any]) -> torch.Tensor:
    if array.dtype.kind == "V":  # BFLOAT16 is the only structured dtype.
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _split(column: _Column, offsets: list[int], arrays: Arrays) -> list[torch.Tensor | None]:
    tensors, metadata = arrays
    flat = tensors[column.tensor]
    values: list[Any]
    if metadata and (dtypes := metadata.get(column.tensor + layout.DTYPES)):
        # Each value is copied, since it may not be aligned for its dtype.
        values = [
            _tensor(flat[start:stop].copy().view(layout.dtype_named(name or "uint8")))
            for (start, stop), name in zip(pairwise(offsets), json.loads(dtypes), strict=True)
        ]
    else:
        # This is "unsafe" only for autograd, and takes two thirds of the time of `split`.
        values = list(_tensor(flat).unsafe_split_with_sizes(list(map(sub, offsets[1:], offsets))))
    if column.present is not None:
        present = tensors[column.present].tolist()
        values = [value if has else None for value, has in zip(values, present, strict=True)]
    if column.shape is not None:
        return [None if value is None else value.view(column.shape) for value in values]
    if column.shapes is None or (
        (shapes := tensors[column.shapes]).shape[1] == 1 and shapes.min() >= 0
    ):
        return values
    return [
        None if value is None else value.view([size for size in shape if size >= 0])
        for value, shape in zip(values, shapes.tolist(), strict=True)
    ]


def _decoded(
    column: _Column, decode: Callable[[memoryview], Any], tensors: Mapping[str, NDArray[Any]]
) -> list[Any]:
    stored = tensors[column.tensor]
    contents: Iterable[memoryview] = stored
    if stored.dtype != np.object_:
        if column.offsets is None:  # The index fixes the values' size.
            offsets = [row * stored.shape[1] for row in range(len(stored) + 1)]
        else:
            offsets = tensors[column.offsets].tolist()
        cuts = map(slice, offsets, offsets[1:])
        # In ASCII, a byte is a character, so all the values can be decoded at once.
        if decode is decode_text and column.present is None and stored.max(initial=0) < 128:
            return list(map(decode(stored.ravel().data).__getitem__, cuts))
        contents = map(stored.ravel().data.__getitem__, cuts)
    present = repeat(True) if column.present is None else tensors[column.present].tolist()
    values = []
    try:
        for content, has in zip(contents, present, strict=False):
            values.append(decode(content) if has else None)
    except ValueError as error:
        sample = tensors[INDEX][len(values)]
        raise ValueError(
            f"sample {sample} is malformed in column {column.key!r}: {error}"
        ) from None
    return values
