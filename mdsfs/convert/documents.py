"""Encodes a block of tokens at once, which is several times as fast as a sample at a time."""

import struct
from functools import lru_cache
from itertools import pairwise

import numpy as np

from mdsfs.convert.inputs.tokens import Documents
from mdsfs.formats.mds.encodings import shape_head
from mdsfs.formats.model import Ints, bounds_of


def encode_documents(documents: Documents, numbers: range) -> tuple[bytes, Ints] | None:
    """Returns the samples, end to end, and their bounds. Returns None if one lacks its eos."""
    data, width = memoryview(documents.read()), documents.dtype.itemsize
    bounds = documents.bounds[numbers.start : numbers.stop + 1]
    lengths = np.diff(bounds)
    if documents.eos is not None:
        tokens = np.frombuffer(data, documents.dtype)
        if not (lengths.all() and (tokens[bounds[1:] - 1] == documents.eos).all()):
            return None
    heads = [_head(length, width) for length in lengths.tolist()]
    pieces: list[bytes | memoryview] = [b""] * (2 * len(heads))
    pieces[::2] = heads
    pieces[1::2] = [data[start:stop] for start, stop in pairwise((bounds * width).tolist())]
    return b"".join(pieces), bounds_of(lengths * width + np.fromiter(map(len, heads), np.int64))


@lru_cache(1 << 16)
def _head(length: int, width: int) -> bytes:
    shape = shape_head((length,))
    return struct.pack("<I", len(shape) + length * width) + shape
