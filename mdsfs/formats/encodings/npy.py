"""The header of a `.npy` file, version 1.0.

    \\x93NUMPY  01 00  u16 length  {'descr': …, 'fortran_order': False, 'shape': …, }  spaces  \\n

The length of numpy's own header varies between its releases. Ours takes 128 bytes whenever the text
fits, and readers may rely on that.
"""

import math
from typing import Any

import numpy as np

from mdsfs.errors import MalformedError

STANDARD_HEADER_SIZE = 128
MAX_HEADER_SIZE = 320
MAX_RANK = 64

MAX_STANDARD_RANK = 16
"""Up to this many axes, a non-empty array that fits in a shard has the standard header size."""


def npy_header(dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    if len(shape) > MAX_RANK or math.prod(filter(None, shape)) * dtype.itemsize >= 1 << 63:
        raise MalformedError(f"no array can have the shape {shape!s:.200}")
    text = f"{{'descr': '{dtype.str}', 'fortran_order': False, 'shape': {shape}, }}".encode()
    length = max(STANDARD_HEADER_SIZE, (10 + len(text) + 1 + 63) // 64 * 64) - 10
    return b"\x93NUMPY\x01\x00%b%b\n" % (length.to_bytes(2, "little"), text.ljust(length - 1))
