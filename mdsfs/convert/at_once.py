"""Encodes a whole block of usual records at once, which is much faster than one at a time."""

import struct
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import chain, pairwise, repeat
from operator import itemgetter
from typing import Any

import numpy as np

from mdsfs.convert import columns
from mdsfs.convert.inputs.tokens import Documents
from mdsfs.convert.irregular import MAX_EXACT
from mdsfs.convert.samples import READ, Samples
from mdsfs.formats.mds.encodings import shape_head
from mdsfs.formats.model import bounds_of

_NO_EXTENTS = np.zeros((0, 4), np.int64)
_pack_int = struct.Struct("<q").pack


def encode_records(
    records: Sequence[Any], numbers: range, encodings: Mapping[str, str]
) -> Samples | None:
    """Returns None if one is blank or mended, or does not have exactly these columns and types."""
    if {*map(type, records)} != {dict} or {*map(len, records)} != {len(encodings)}:
        return None
    try:
        values = [_column([*map(itemgetter(name), records)], e) for name, e in encodings.items()]
    except (KeyError, *columns.MISFITS):
        return None
    lengths = np.array([[*map(len, column)] for column in values], np.int64)
    stated = lengths[[columns.fixed_size(e) is None for e in encodings.values()]]
    head = struct.Struct(f"<{len(stated)}I")
    heads = map(head.pack, *stated.tolist()) if len(stated) else repeat(b"")
    data = b"".join(chain.from_iterable(zip(heads, *values, strict=False)))
    bounds, each = bounds_of(lengths.sum(0) + head.size), np.arange(numbers.start, numbers.stop)
    return Samples(data, _NO_EXTENTS, bounds, each, np.zeros_like(each), {READ: each}, True)


def _column(values: Sequence[Any], encoding: str) -> list[bytes]:
    if encoding != "int":
        return [*map(columns.encoder(encoding), values)]
    # Large integers are counted, one by one.
    if {*map(type, values)} != {int} or max(max(values), -min(values)) > MAX_EXACT:
        raise ValueError
    return [*map(_pack_int, values)]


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
        joined, extents = b"".join(pieces), _NO_EXTENTS
    else:
        extents = np.column_stack([zeros, offset + bounds[:-1] * width, sizes, ends[1:] - sizes])
        joined, extents = b"".join(heads), extents[sizes > 0]
    return Samples(joined, extents, ends, each, zeros, {READ: each}, True)


@lru_cache(1 << 16)
def _head(length: int, width: int) -> bytes:
    shape = shape_head((length,))
    return struct.pack("<I", len(shape) + length * width) + shape
