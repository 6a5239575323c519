"""The encodings behind litdata's serializer names, and the layout of its arrays and tensors."""

import re
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np

from mdsfs.errors import MalformedError
from mdsfs.formats.encodings.arrays import BareArray, ShapedArray
from mdsfs.formats.encodings.images import ImageList, Pixels
from mdsfs.formats.encodings.npy import MAX_RANK
from mdsfs.formats.encodings.numbers import Number
from mdsfs.formats.encodings.plain import RawBytes, Text
from mdsfs.formats.litdata.json_leaf import JsonLeaf

Dtypes = Mapping[int, np.dtype[Any]]


def _by_id(codes: str) -> Dtypes:
    return {n: np.dtype("<" + code) for n, code in enumerate(codes.split()) if code != "-"}


_NUMPY = _by_id("i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8 c8 c16 b1")
# Most of torch's dtypes have two names, and so two ids. Id 10 is bfloat16, which numpy lacks.
_TORCH = _by_id("f4 f4 f8 f8 c8 c8 c16 c16 f2 f2 - u1 i1 i2 i2 i4 i4 i8 i8 b1 u2")


class _Tensor(ShapedArray):
    """u32 dtype id | u32 rank | u32 dimensions | elements.

    A tensor's header is big-endian in recent releases, and little-endian in old ones. No release
    writes a tensor with the id 0, so the first byte tells which.
    """

    def __init__(self, name: str, dtypes: Dtypes, *, big_endian: bool) -> None:
        super().__init__(name, None, prefix_size=8)
        self._dtypes = dtypes
        self._big_endian = big_endian

    def parse_prefix(self, prefix: bytes) -> tuple[np.dtype[Any], str, int]:
        word = ">I" if self._big_endian and not prefix[0] else "<I"
        number, rank = struct.unpack(word + "I", prefix)
        if number not in self._dtypes:
            raise MalformedError(f"its dtype id, {number}, is not one that .npy can hold")
        if rank > MAX_RANK:
            raise MalformedError(f"it cannot have {rank} axes")
        return self._dtypes[number], word, rank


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
_MEDIA = ("image", "video", "audio", "mesh", "nifti", "file")
_EXTENSION = re.compile(r"[a-z0-9_]{1,16}(\.[a-z0-9]{1,8})?")


def litdata_encoding(serializer: str) -> RawBytes | None:
    """Returns None for a serializer that the dataset's author wrote."""
    kind, _, suffix = serializer.partition(":")
    if serializer in _NAMED or kind not in _MEDIA:
        return _NAMED.get(serializer)
    return RawBytes(serializer, suffix.lower() if _EXTENSION.fullmatch(suffix.lower()) else "bin")
