"""`all.idx`: the index by which Megatron reads `all.bin`, computed for any offset.

    "MMIDIDX\\0\\0" | u64 1 | u8 dtype code | u64 N | u64 N+1
    i32 lengths[N], in tokens | i64 starts[N], in bytes | i64 documents[N+1]

Each sample is one sequence and one document.
"""

import struct
from typing import Any

import numpy as np

from mdsfs.formats.facts import Tokens
from mdsfs.views.computed import ComputedFile, Section
from mdsfs.views.tokens.lengths import ScannedTokens

_HEADER = struct.Struct("<9sQBQQ")
_CODES = {"uint8": 1, "int8": 2, "int16": 3, "int32": 4, "int64": 5, "uint16": 8}


def declared_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Megatron has no uint32 or uint64. Ids that fit the signed type have the same bytes in it."""
    return dtype if dtype.name in _CODES else np.dtype(f"<i{dtype.itemsize}")


def why_no_index(dtype: np.dtype[Any], tokens: Tokens) -> str | None:
    declared = declared_dtype(dtype)
    if (tokens.largest or 0) > np.iinfo(declared).max:
        return f"Megatron has no {dtype}, and the largest id, {tokens.largest}, exceeds {declared}"
    if tokens.longest > np.iinfo(np.int32).max:
        return f"Megatron's lengths are int32, and one sample has {tokens.longest} tokens"
    return None


def megatron_index(tokens: ScannedTokens) -> ComputedFile:
    count, code = tokens.dataset.num_samples, _CODES[declared_dtype(tokens.dtype).name]
    sections = [
        Section(np.dtype("<i4"), count, tokens.lengths),
        Section(np.dtype("<i8"), count, tokens.starts),
        Section(np.dtype("<i8"), count + 1, np.arange),
    ]
    return ComputedFile(_HEADER.pack(b"MMIDIDX", 1, code, count, count + 1), sections)
