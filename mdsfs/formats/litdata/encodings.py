"""The encodings behind litdata's serializer names, and the layout of its arrays and tensors."""

import math
import re
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np

from mdsfs.errors import MalformedError
from mdsfs.formats.block import Block
from mdsfs.formats.encodings.arrays import (
    BFLOAT16,
    ArrayHeader,
    BareArray,
    ShapedArray,
    dtype_named,
)
from mdsfs.formats.encodings.images import ImageList, Pixels
from mdsfs.formats.encodings.json_leaf import JsonLeaf
from mdsfs.formats.encodings.npy import MAX_RANK
from mdsfs.formats.encodings.numbers import Number
from mdsfs.formats.encodings.plain import RawBytes, Text, Unknown
from mdsfs.formats.model import Ints, Read

Dtypes = Mapping[int, np.dtype[Any]]


def _by_id(codes: str) -> Dtypes:
    return {n: np.dtype("<" + code) for n, code in enumerate(codes.split()) if code != "-"}


_NUMPY = _by_id("i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8 c8 c16 b1")
_OLD_LINUX_NUMPY = _by_id("- " * 12 + "c8 c16 - b1")
# Most of torch's dtypes have two names, and so two ids.
_TORCH = _by_id("f4 f4 f8 f8 c8 c8 c16 c16 f2 f2 - u1 i1 i2 i2 i4 i4 i8 i8 b1 u2")
_TORCH_BFLOAT16 = 10


class _Tensor(ShapedArray):
    """u32 dtype id | u32 rank | u32 dimensions | elements.

    A tensor's header is big-endian in recent releases, and little-endian in old ones. No release
    writes a tensor with the id 0, so the first byte tells which.
    """

    def __init__(self, name: str, dtypes: Dtypes, *, big_endian: bool) -> None:
        super().__init__(name, None, prefix_size=8)
        self._dtypes = dtypes
        self._big_endian = big_endian

    def with_bfloat16(self) -> ShapedArray:
        if self._dtypes is not _TORCH:
            return self
        dtypes = {**_TORCH, _TORCH_BFLOAT16: dtype_named(BFLOAT16)}
        return _Tensor(self.name, dtypes, big_endian=self._big_endian)

    def parse_prefix(self, prefix: bytes) -> tuple[np.dtype[Any], str, int]:
        word = ">I" if self._big_endian and not prefix[0] else "<I"
        number, rank = struct.unpack(word + "I", prefix)
        if number == _TORCH_BFLOAT16 and number not in self._dtypes:
            raise MalformedError("it is bfloat16, which needs --column-dtype NAME=bfloat16")
        if number not in self._dtypes:
            raise MalformedError(f"its dtype id, {number}, is not one that .npy can hold")
        if rank > MAX_RANK:
            raise MalformedError(f"it cannot have {rank} axes")
        return self._dtypes[number], word, rank


class _OldNumpy(_Tensor):
    """Before 0.2.17 the dtype ids depended on the platform, so the array's size has to decide.

    On Linux, numpy's list of types has a long double and its complex type, and later ids shift.
    """

    def __init__(self) -> None:
        super().__init__("numpy", {**_NUMPY, **_OLD_LINUX_NUMPY}, big_endian=False)

    def parse_header(self, read: Read, start: int, size: int) -> ArrayHeader:
        dtype, shape, skip = super().parse_header(read, start, size)
        if size != skip + math.prod(shape) * dtype.itemsize:
            dtype = _NUMPY.get(read(start, 1)[0], dtype)
        return dtype, shape, skip

    def kinds(self, block: Block, starts: Ints) -> set[tuple[np.dtype[Any], int]]:
        return set()  # A prefix alone does not tell the dtype.

    def dtype_chars(self, block: Block, starts: Ints, sizes: Ints) -> Ints:
        spans = zip(starts.tolist(), sizes.tolist(), strict=True)
        return np.array([ord(self.parse_header(block.read, *span)[0].char) for span in spans], int)


_NAMED: Mapping[str, RawBytes] = {
    encoding.name: encoding
    for encoding in (
        Text("str"),
        Text("text"),
        RawBytes("bytes", "bin"),
        Number("bool", "bool"),
        Number("int", "int64"),
        Number("float", "float64"),
        JsonLeaf(),
        RawBytes("pickle", "pkl"),
        RawBytes("graph", "bin"),
        RawBytes("graph:pickle", "pkl"),
        RawBytes("jpeg", "jpg"),
        RawBytes("pdf", "pdf"),
        RawBytes("tiff", "tiff"),
        RawBytes("tifffile", "tiff"),
        RawBytes("nifti:gz", "nii.gz"),
        Pixels("pil"),
        ImageList("jpeg_array", RawBytes("jpeg", "jpg"), padding=0),
        _Tensor("numpy", _NUMPY, big_endian=False),
        _Tensor("tensor", _TORCH, big_endian=True),
        *(BareArray(f"no_header_numpy:{number}", dtype) for number, dtype in _NUMPY.items()),
        *(BareArray(f"no_header_tensor:{number}", dtype) for number, dtype in _TORCH.items()),
    )
}
_UNCERTAIN = "names a dtype that depended on the writer's platform; give it with --column-dtype"
_BEFORE_0_2_17: Mapping[str, RawBytes] = {
    encoding.name: encoding
    for encoding in (
        _OldNumpy(),
        *(Unknown(f"no_header_numpy:{number}", reason=_UNCERTAIN) for number in (11, 12, 13)),
        BareArray("no_header_numpy:15", _OLD_LINUX_NUMPY[15]),
        RawBytes("json", "json"),  # A file with that extension. The `json` leaf came much later.
    )
}
_MEDIA = ("image", "video", "audio", "mesh", "nifti", "file")
_BARE_EXTENSION = re.compile(r"[a-z0-9]{1,5}")
_EXTENSION = re.compile(r"[a-z0-9_]{1,16}(\.[a-z0-9]{1,8})?")


def litdata_encoding(serializer: str, *, before_0_2_17: bool = False) -> RawBytes:
    if before_0_2_17 and serializer in _BEFORE_0_2_17:
        return _BEFORE_0_2_17[serializer]
    if serializer in _NAMED:
        return _NAMED[serializer]
    kind, _, suffix = serializer.lower().partition(":")
    if kind in _MEDIA:
        return RawBytes(serializer, suffix if _EXTENSION.fullmatch(suffix) else "bin")
    # The writers inside Lightning named a file by its extension alone.
    if before_0_2_17 and _BARE_EXTENSION.fullmatch(serializer):
        return RawBytes(serializer, serializer)
    return Unknown(serializer)
