"""Makes the headers of many files at once."""

from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mdsfs.formats.encodings.npy import STANDARD_HEADER_SIZE, npy_header
from mdsfs.formats.model import Ints
from mdsfs.views.pieces import LITERAL, FilePieces, Pieces

_POWERS_OF_TEN = 10 ** np.arange(1, 12)


def digits_of(numbers: Ints, base: int, width: int) -> NDArray[np.uint8]:
    """Returns a row of up to 12 digits for each number, with leading zeros."""
    high, rest = np.divmod(numbers, base**8)
    groups = np.stack((high, *np.divmod(rest, base**4)), axis=1)
    return _four_digits(base).take(groups).view(np.uint8)[:, -width:]


@cache
def _four_digits(base: int) -> NDArray[np.uint32]:
    """Element `n` has the digits of `n` as its four bytes."""
    digits = np.arange(base**4)[:, None] // base ** np.arange(3, -1, -1) % base
    return digits.astype(np.uint8).view(np.uint32).ravel()


def copies_of(template: bytes, count: int) -> NDArray[np.uint8]:
    return np.frombuffer(template, np.uint8)[None].repeat(count, axis=0)


def header_files(headers: NDArray[np.uint8], chosen: Ints) -> FilePieces:
    """Makes a file of each of the chosen rows of `headers`."""
    size = headers.shape[1]
    lengths = np.full(len(chosen), size)
    return FilePieces.of_pieces(
        Pieces.of_arrays(LITERAL, size * chosen, lengths, headers.tobytes())
    )


def npy_files(
    values: FilePieces, dtype: np.dtype[Any], shape: tuple[int, ...] | None
) -> FilePieces:
    """Puts a `.npy` header before each array. With no `shape`, the arrays have one axis."""
    if shape is not None:
        headers, chosen = copies_of(npy_header(dtype, shape), 1), np.zeros_like(values.sizes)
    else:
        lengths, chosen = np.unique(values.sizes.clip(0) // dtype.itemsize, return_inverse=True)
        # The lengths are sorted. Those with one number of digits differ only in these digits.
        digits, edges = digits_of(lengths, 10, 12) + ord("0"), lengths.searchsorted(_POWERS_OF_TEN)
        headers = np.empty((len(lengths), STANDARD_HEADER_SIZE), np.uint8)
        for width, (start, stop) in enumerate(pairwise([0, *edges.tolist()]), 1):
            if start < stop:
                template, at = _flat_header(dtype, width)
                headers[start:stop] = template
                headers[start:stop, at : at + width] = digits[start:stop, -width:]
    return FilePieces.side_by_side([header_files(headers, chosen), values])


@cache
def _flat_header(dtype: np.dtype[Any], width: int) -> tuple[NDArray[np.uint8], int]:
    """Returns the header of an array whose length has `width` digits, and where those stand."""
    header = npy_header(dtype, (10 ** (width - 1),))
    return np.frombuffer(header, np.uint8), header.index(b"(") + 1
