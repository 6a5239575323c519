"""Turns rows into the batches that a training loop gets.

The rows are those of a few batches. Each column becomes one array, which is then split, so that
small batches share the cost of making it and of sending it to a device.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mdsfs_loader.columns import INDEX, Column, ColumnType, Ints, Rows
from mdsfs_loader.decoders import decode_json, decode_json_leaf, decode_pixels, decode_text
from mdsfs_loader.frameworks import Numpy

Batch = dict[str, Any]


class Batcher:
    def __init__(self, types: Sequence[ColumnType], framework: Numpy) -> None:
        self._types = types
        self._keys = [INDEX, *(column.key for column in types)]
        self._framework = framework
        self._decoders: dict[str, Callable[[Any], Any]] = {
            "bytes": bytes,
            "text": decode_text,
            "json": decode_json,
            "json leaf": decode_json_leaf,
            "pixels": self._image,
        }

    def batches(self, rows: Rows, sizes: list[int]) -> Iterator[Batch]:
        """A value that cannot be decoded raises ValueError, but not before its batch is due."""
        framework, bounds = self._framework, list(accumulate(sizes, initial=0))
        cuts = list(map(slice, bounds, bounds[1:]))
        parts: list[Iterable[Any]] = [framework.split(framework.array(rows.indexes, "l"), sizes)]
        for of_type, column in zip(self._types, rows.columns, strict=True):
            if of_type.kind != "array":
                parts.append(self._decoded(of_type, column, rows.indexes, cuts))
            elif of_type.is_stacked:
                assert isinstance(column.content, np.ndarray) and of_type.dtype
                array = framework.array(column.content, of_type.dtype)
                if of_type.shape:
                    array = array.reshape(bounds[-1], *of_type.shape)
                parts.append(framework.split(array, sizes))
            else:
                parts.append(map(self._arrays(of_type, column).__getitem__, cuts))
        return map(dict, map(zip, repeat(self._keys), zip(*parts, strict=True)))

    def _arrays(self, of_type: ColumnType, column: Column) -> list[Any]:
        framework, (content, sizes, present, dtypes, shapes) = self._framework, column
        assert isinstance(content, np.ndarray)
        # An absent value has no dtype.
        chars = [] if dtypes is None else [chr(char or ord("B")) for char in dtypes.tolist()]
        if len(set(chars)) > 1:  # Each value is copied, since it may not be aligned for its dtype.
            contents = map(np.copy, Numpy().split(content, sizes.tolist()))
            values = list(map(framework.array, contents, chars))
        else:
            flat = framework.array(content, of_type.dtype or chars[0])
            values = list(framework.split(flat, (sizes // flat.itemsize).tolist()))
        if present is not None:
            values = [v if has else None for v, has in zip(values, present.tolist(), strict=True)]
        if of_type.shape is not None:
            return [None if value is None else value.reshape(of_type.shape) for value in values]
        if shapes is None or (shapes.shape[1] == 1 and shapes.min() >= 0):
            return values
        axes = ([length for length in shape if length >= 0] for shape in shapes.tolist())
        return [
            value if value is None or len(shape) == 1 else value.reshape(shape)
            for value, shape in zip(values, axes, strict=True)
        ]

    def _decoded(
        self, of_type: ColumnType, column: Column, indexes: Ints, cuts: list[slice]
    ) -> Iterator[list[Any]]:
        decode, content = self._decoders[of_type.kind], column.content
        contents: Sequence[Any]
        if isinstance(content, list):
            contents = content
        # In ASCII, a byte is a character, so all the values can be decoded at once.
        elif decode is decode_text and content.max(initial=0) < 128:
            contents, decode = Numpy().split(decode(content.data), column.sizes.tolist()), str
        else:
            contents = Numpy().split(content.data, column.sizes.tolist())
        if column.present is None and (decode is str or (decode is bytes and contents is content)):
            yield from (list(contents[cut]) for cut in cuts)
            return
        for cut in cuts:
            present = repeat(True) if column.present is None else column.present[cut].tolist()
            values: list[Any] = []
            try:
                for stored, has in zip(contents[cut], present, strict=False):
                    values.append(decode(stored) if has else None)
            except ValueError as error:
                raise ValueError(
                    f"sample {indexes[cut][len(values)]} is malformed in column {of_type.key!r}: "
                    f"{error}"
                ) from None
            yield values

    def _image(self, stored: Any) -> Any:
        pixels = decode_pixels(stored)
        native: NDArray[Any] = pixels.astype(pixels.dtype.newbyteorder("="))
        return self._framework.array(native.reshape(-1), native.dtype.char).reshape(native.shape)
