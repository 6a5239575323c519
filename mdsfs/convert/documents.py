"""Encodes a block of tokens at once, which is several times as fast as a sample at a time."""

import struct
from functools import lru_cache
from itertools import pairwise, repeat

import numpy as np

from mdsfs.convert.inputs.tokens import Documents
from mdsfs.convert.samples import READ, Samples
from mdsfs.formats.mds.encodings import shape_head
from mdsfs.formats.model import bounds_of


def encode_documents(documents: Documents, numbers: range) -> Samples | None:
    """Returns None if one lacks its eos."""
    offset, width = documents.offset, documents.dtype.itemsize
    data = memoryview(documents.read() if offset is None or documents.eos is not None else b"")
    bounds = documents.bounds[numbers.start : numbers.stop + 1]
    lengths = np.diff(bounds)
    if documents.eos is not None:
        tokens = np.frombuffer(data, documents.dtype)
        if not (lengths.all() and (tokens[bounds[1:] - 1] == documents.eos).all()):
            return None
    heads = list(map(_head, lengths.tolist(), repeat(width)))
    sizes, each = lengths * width, np.arange(numbers.start, numbers.stop)
    ends = bounds_of(sizes + np.fromiter(map(len, heads), np.int64))
    zeros = np.zeros_like(each)
    if offset is None:
        pieces: list[bytes | memoryview] = [b""] * (2 * len(heads))
        pieces[::2] = heads
        pieces[1::2] = [data[start:stop] for start, stop in pairwise((bounds * width).tolist())]
        joined, extents = b"".join(pieces), np.zeros((0, 4), np.int64)
    else:
        extents = np.column_stack([zeros, offset + bounds[:-1] * width, sizes, ends[1:] - sizes])
        joined, extents = b"".join(heads), extents[sizes > 0]
    return Samples(joined, extents, ends, each, zeros, {READ: each}, True)


@lru_cache(1 << 16)
def _head(length: int, width: int) -> bytes:
    shape = shape_head((length,))
    return struct.pack("<I", len(shape) + length * width) + shape
