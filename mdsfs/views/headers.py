"""Makes the headers of many files at once."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from mdsfs.formats.encodings.npy import npy_header
from mdsfs.formats.model import Ints
from mdsfs.views.pieces import LITERAL, FileTable, Pieces

_POWERS_OF_TEN = 10 ** np.arange(1, 12)


def digits_of(numbers: Ints, base: int, width: int) -> Ints:
    """Returns a row of digits for each number, with leading zeros."""
    digits = np.empty((width, len(numbers)), np.int64)
    for place in reversed(range(width)):
        rest = numbers // base
        digits[place], numbers = numbers - base * rest, rest
    return digits.T


def copies_of(template: bytes, count: int) -> NDArray[np.uint8]:
    return np.frombuffer(template, np.uint8)[None].repeat(count, axis=0)


def header_files(headers: NDArray[np.uint8], chosen: Ints) -> FileTable:
    """Makes a file of each of the chosen rows of `headers`."""
    size = headers.shape[1]
    lengths = np.full(len(chosen), size)
    return FileTable.of_pieces(Pieces.of_arrays(LITERAL, size * chosen, lengths, headers.tobytes()))


def npy_files(values: FileTable, dtype: np.dtype[Any], shape: tuple[int, ...] | None) -> FileTable:
    """Puts a `.npy` header before each array. With no `shape`, the arrays have one axis."""
    if shape is not None:
        headers, chosen = copies_of(npy_header(dtype, shape), 1), np.zeros_like(values.sizes)
    else:
        lengths, chosen = np.unique(values.sizes.clip(0) // dtype.itemsize, return_inverse=True)
        widths = _POWERS_OF_TEN.searchsorted(lengths, "right") + 1
        headers = np.concatenate(
            [_flat_headers(dtype, lengths[widths == w], w) for w in np.unique(widths).tolist()]
        )
    return FileTable.side_by_side([header_files(headers, chosen), values])


def _flat_headers(dtype: np.dtype[Any], lengths: Ints, width: int) -> NDArray[np.uint8]:
    """All the lengths have `width` digits, so their headers differ only in those."""
    template = npy_header(dtype, (10 ** (width - 1),))
    headers, at = copies_of(template, len(lengths)), template.index(b"(") + 1
    headers[:, at : at + width] = digits_of(lengths, 10, width) + ord("0")
    return headers
