"""What a batch file holds, as numpy arrays: how to parse it, and to cut and join its rows.

    u64 length | a JSON header of that length | the tensors' bytes

A flat column is its values end to end, with `<column>.offsets`. All other arrays have a row for
each sample.
"""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

INDEX = "__index__"
METADATA = "__metadata__"
OFFSETS, SHAPES, PRESENT, DTYPES = ".offsets", ".shapes", ".present", ".dtypes"

BFLOAT16 = np.dtype([("bfloat16", "<u2")])
"""numpy has no such type, so this stands for it until the array becomes a tensor."""

FILE_DTYPES: dict[str, np.dtype[Any]] = {
    **{f"U{8 * size}": np.dtype(f"<u{size}") for size in (1, 2, 4, 8)},
    **{f"I{8 * size}": np.dtype(f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"F{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    "BF16": BFLOAT16,
    "BOOL": np.dtype("?"),
    "C64": np.dtype("<c8"),
}


class Arrays(NamedTuple):
    """The arrays are writable, and belong to whoever is given them."""

    tensors: dict[str, NDArray[Any]]
    """A column's `.shapes` may be left out if each of its values has one axis."""
    metadata: dict[str, str]
    """`<column>.dtypes`, a JSON list, for a column that is bytes because its dtypes differ."""


def parse(content: NDArray[np.uint8]) -> Arrays:
    """The arrays share the memory of `content`."""
    view = content.data
    start = 8 + int.from_bytes(view[:8], "little")
    header = json.loads(str(view[8:start], "utf-8"))
    metadata = header.pop(METADATA, {})
    tensors: dict[str, NDArray[Any]] = {}
    for name, entry in header.items():
        offset = start + entry["data_offsets"][0]
        tensors[name] = np.ndarray(entry["shape"], FILE_DTYPES[entry["dtype"]], content, offset)
    return Arrays(tensors, metadata)


def dtype_named(name: str) -> np.dtype[Any]:
    """Returns a dtype that `<column>.dtypes` names."""
    return BFLOAT16 if name == "bfloat16" else np.dtype(name)


def cut(arrays: Arrays, start: int, stop: int) -> Arrays:
    """Returns some of the rows."""
    tensors = {name: array[start:stop] for name, array in arrays.tensors.items()}
    for name in _flat_columns(arrays):
        offsets = arrays.tensors[name + OFFSETS][start : stop + 1]
        tensors[name] = arrays.tensors[name][offsets[0] : offsets[-1]]
        tensors[name + OFFSETS] = offsets - offsets[0]
    metadata = {
        key: json.dumps(json.loads(text)[start:stop]) for key, text in arrays.metadata.items()
    }
    return Arrays(tensors, metadata)


def join(parts: Sequence[Arrays]) -> Arrays:
    """Returns the rows of all the parts, which come from one folder."""
    if len(parts) == 1:
        return parts[0]
    tensors, metadata = {}, {}
    for name in _flat_columns(parts[0]):
        values = [part.tensors[name] for part in parts]
        sizes = [np.diff(part.tensors[name + OFFSETS]) for part in parts]
        is_named = any(name + DTYPES in part.metadata for part in parts)
        if is_named or len({array.dtype for array in values}) > 1:
            metadata[name + DTYPES] = json.dumps([n for p in parts for n in _dtype_names(p, name)])
            sizes = [size * array.itemsize for size, array in zip(sizes, values, strict=True)]
            values = [array.view(np.uint8) for array in values]
        tensors[name] = np.concatenate(values)
        tensors[name + OFFSETS] = np.concatenate([[0], *sizes]).cumsum()
    for name in parts[0].tensors.keys() - tensors.keys():
        rows = [part.tensors[name] for part in parts]
        if len(widths := {array.shape[1:] for array in rows}) > 1:  # Only `.shapes` can differ.
            (axes,) = max(widths)
            rows = [np.pad(a, ((0, 0), (0, axes - a.shape[1])), constant_values=-1) for a in rows]
        tensors[name] = np.concatenate(rows)
    return Arrays(tensors, metadata)


def _flat_columns(arrays: Arrays) -> list[str]:
    tensors, rows = arrays.tensors, len(arrays.tensors[INDEX])

    def is_flat(name: str) -> bool:
        # A column may itself be named `x.offsets`, if `x` is not flat.
        offsets = tensors.get(name + OFFSETS)
        return offsets is not None and len(offsets) == rows + 1 and not is_flat(name + OFFSETS)

    return list(filter(is_flat, tensors))


def _dtype_names(arrays: Arrays, column: str) -> list[str | None]:
    if (text := arrays.metadata.get(column + DTYPES)) is not None:
        return list(json.loads(text))
    dtype = arrays.tensors[column].dtype
    return ["bfloat16" if dtype == BFLOAT16 else dtype.name] * len(arrays.tensors[INDEX])
