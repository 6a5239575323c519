"""Reads many spans of bytes with few reads, by merging the spans that lie close together."""

from collections.abc import Sequence

import numpy as np

from mdsfs.formats.model import Ints, Read
from mdsfs.relay.protocol import MAX_GAP

_MAX_WASTE = 16
"""A span is worth reading this many times its own size in unwanted bytes, at most."""


class MergedReads:
    """The reads that cover some spans, which may come in any order and may overlap."""

    def __init__(self, starts: Ints, lengths: Ints) -> None:
        order = starts.argsort(kind="stable")
        begins, sizes = starts.take(order), lengths.take(order)
        ends = np.maximum.accumulate(begins + sizes)
        is_first = np.ones(len(order), np.bool_)
        is_first[1:] = begins[1:] - ends[:-1] > np.minimum(_MAX_WASTE * sizes[1:], MAX_GAP)
        firsts = is_first.nonzero()[0]
        self.offsets = begins.take(firsts)
        """Of the reads, in rising order."""
        self.sizes = np.maximum.reduceat(ends, firsts) - self.offsets
        self._numbers = np.empty_like(order)
        self._numbers[order] = is_first.cumsum() - 1
        self._starts = starts - self.offsets.take(self._numbers)
        self._stops = self._starts + lengths

    def join(self, blocks: Sequence[memoryview]) -> bytes:
        """Returns the spans end to end, given the bytes of each read."""
        starts, stops = self._starts.tolist(), self._stops.tolist()
        if len(blocks) == 1:  # The usual case in a scan.
            return b"".join([blocks[0][a:b] for a, b in zip(starts, stops, strict=True)])
        cuts = zip(self._numbers.tolist(), starts, stops, strict=True)
        return b"".join([blocks[number][start:stop] for number, start, stop in cuts])


def read_spans(read: Read, starts: Ints, lengths: Ints) -> bytes:
    reads = MergedReads(starts, lengths)
    blocks = map(read, reads.offsets.tolist(), reads.sizes.tolist())
    return reads.join([memoryview(block) for block in blocks])
