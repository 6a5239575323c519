"""The encodings that an MDS index names, and the layout of its arrays."""

import math
import re
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mdsfs.errors import MalformedError
from mdsfs.formats.encodings.arrays import BareArray, ShapedArray
from mdsfs.formats.encodings.images import ImageList, Pixels
from mdsfs.formats.encodings.numbers import NUMBER_DTYPES, Number
from mdsfs.formats.encodings.plain import Json, RawBytes, Text, Unknown

# A dtype's code is its width in bits, plus 0 if it is unsigned, 1 if signed and 2 if a float.
_DTYPES = {
    8 * dtype.itemsize + "uif".index(dtype.kind): dtype
    for dtype in (np.dtype(name).newbyteorder("<") for name in NUMBER_DTYPES)
}
_FIXED_SHAPE = re.compile(r"ndarray:(\w+):((?: *\d{1,10} *,){0,63} *\d{1,10} *)", re.ASCII)


class _Ndarray(ShapedArray):
    """u8 dtype code, unless the index fixes it | u8 `rank << 2 | w` | dimensions | elements.

    Each dimension takes `2**w` bytes.
    """

    def __init__(self, name: str, dtype: np.dtype[Any] | None) -> None:
        super().__init__(name, dtype, prefix_size=2 if dtype is None else 1)

    def parse_prefix(self, prefix: bytes) -> tuple[np.dtype[Any], str, int]:
        if (dtype := _DTYPES.get(prefix[0]) if self.dtype is None else self.dtype) is None:
            raise MalformedError(f"its dtype code, {prefix[0]}, is unknown")
        return dtype, "<" + "BHIQ"[prefix[-1] & 3], prefix[-1] >> 2


_PIL, _JPEG, _PNG = Pixels("pil"), RawBytes("jpeg", "jpg"), RawBytes("png", "png")

_NAMED: Mapping[str, RawBytes] = {
    encoding.name: encoding
    for encoding in (
        RawBytes("bytes", "bin"),
        RawBytes("pkl", "pkl"),
        Json("json"),
        Text("str"),
        Text("str_int", int),
        Text("str_float", float),
        Text("str_decimal"),
        Number("int", "int64"),
        *(Number(name, name) for name in NUMBER_DTYPES),
        _Ndarray("ndarray", None),
        _Ndarray("ndarray:", None),
        *(_Ndarray(f"ndarray:{dtype.name}", dtype) for dtype in _DTYPES.values()),
        _PIL,
        _JPEG,
        _PNG,
        *(ImageList(f"list[{item.name}]", item, padding=4) for item in (_PIL, _JPEG, _PNG)),
        ImageList("jpeg_array", _JPEG, padding=0),
        ImageList("jpegarray", _JPEG, padding=0),
    )
}


def mds_encoding(encoding_name: str, size: int | None) -> RawBytes:
    """Returns the encoding of a column whose values have `size` bytes, or any size if it is None.

    A known name with the wrong size counts as unknown, because people register a class of their
    own under a name such as `uint8` in order to store arrays.
    """
    if (fixed := _FIXED_SHAPE.fullmatch(encoding_name)) and fixed[1] in NUMBER_DTYPES:
        dtype = np.dtype(fixed[1]).newbyteorder("<")
        shape = tuple(map(int, fixed[2].split(",")))
        fits = size == math.prod(shape) * dtype.itemsize
        return BareArray(encoding_name, dtype, shape) if fits else Unknown(encoding_name, size)
    encoding = _NAMED.get(encoding_name)
    return encoding if encoding and encoding.value_size == size else Unknown(encoding_name, size)


def encoding_named(name: str) -> RawBytes:
    """Like `mds_encoding`, with the size that the name implies."""
    if (fixed := _FIXED_SHAPE.fullmatch(name)) and fixed[1] in NUMBER_DTYPES:
        count = math.prod(map(int, fixed[2].split(",")))
        return mds_encoding(name, count * np.dtype(fixed[1]).itemsize)
    return _NAMED.get(name) or Unknown(name)


def shape_head(shape: tuple[int, ...]) -> bytes:
    longest = max(shape)
    width = (longest >= 1 << 8) + (longest >= 1 << 16) + (longest >= 1 << 32)
    return struct.pack(f"<B{len(shape)}{'BHIQ'[width]}", len(shape) << 2 | width, *shape)


def array_head(encoding: RawBytes, array: NDArray[Any]) -> bytes:
    """What `_Ndarray` has before the elements."""
    code = bytes([8 * array.itemsize + "uif".index(array.dtype.kind)])
    return code * (encoding.dtype is None) + (b"" if encoding.shape else shape_head(array.shape))
