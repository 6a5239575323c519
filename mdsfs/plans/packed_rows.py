"""Makes a shard's documents into rows. docs/orders.md specifies it, so it can never change.

With `length=6` and an end token `$`, three documents give two rows:

    documents   a a a $ | b b b b $ | c $
    fit=cut     a a a $ b b | b b $ c $ pad
    fit=best    b b b b $ pad | a a a $ c $

A span is the part of one document, with its `bos` and `eos`, that lies in one row.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mdsfs.formats.model import Ints, bounds_of
from mdsfs.plans.best_fit import Histogram, best_fit
from mdsfs.plans.hashing import argsort, derive_key, permute_with_one_key, splitmix
from mdsfs.plans.packing import Packing


class Spans(NamedTuple):
    """The spans of some rows, row after row."""

    counts: Ints
    """How many spans each row has."""
    padding: Ints
    """How many tokens each row lacks."""
    firsts: Ints
    """Bounds each row's spans. The arrays below have an element for each span."""
    samples: Ints
    """The document's place among the shard's samples."""
    stored_lengths: Ints
    """The document's tokens in the shard, and so without `bos` and `eos`."""
    offsets: Ints
    """How many of the document's tokens come before the span."""
    lengths: Ints


@dataclass(frozen=True, slots=True)
class CutShard:
    """`fit=cut`: the documents end to end. Those that add no token are left out."""

    packing: Packing
    samples: Ints
    bounds: Ints
    """Where each document starts and the last one ends, in tokens."""

    @property
    def num_tokens(self) -> int:
        return int(self.bounds[-1])

    @property
    def num_rows(self) -> int:
        return -(-self.num_tokens // self.packing.length)

    @property
    def nbytes(self) -> int:
        return self.samples.nbytes + self.bounds.nbytes

    def spans(self, rows: Ints) -> Spans:
        length = self.packing.length
        starts = rows * length
        stops = np.minimum(starts + length, self.bounds[-1])
        lowest = self.bounds.searchsorted(starts, "right") - 1
        counts = self.bounds.searchsorted(stops) - lowest
        firsts, documents = _ranges(lowest, counts)
        heads, tails = self.bounds.take(documents), self.bounds[1:].take(documents)
        begins = np.maximum(heads, starts.repeat(counts))
        ends = np.minimum(tails, stops.repeat(counts))
        return Spans(
            counts=counts,
            padding=starts + length - stops,
            firsts=firsts,
            samples=self.samples.take(documents),
            stored_lengths=tails - heads - self.packing.added_tokens,
            offsets=begins - heads,
            lengths=ends - begins,
        )


@dataclass(frozen=True, slots=True)
class FittedShard:
    """`fit=best`: the spans of all the rows."""

    every: Spans

    @property
    def num_tokens(self) -> int:
        return int(self.every.lengths.sum())

    @property
    def num_rows(self) -> int:
        return len(self.every.counts)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.every)

    def spans(self, rows: Ints) -> Spans:
        all_counts, padding, all_firsts, *of_spans = self.every
        counts = all_counts.take(rows)
        firsts, chosen = _ranges(all_firsts.take(rows), counts)
        return Spans(counts, padding.take(rows), firsts, *(each.take(chosen) for each in of_spans))


PackedShard = CutShard | FittedShard


class Parts(NamedTuple):
    """What `fit=best` keeps of each document."""

    whole_rows: Ints
    """The rows that it fills alone."""
    rests: Ints
    """The tokens after those, which share a row with other documents."""

    @classmethod
    def of(cls, packing: Packing, sizes: Ints) -> "Parts":
        """The sizes count `bos` and `eos`."""
        if packing.long == "truncate":
            sizes = np.minimum(sizes, packing.length)
        elif packing.long == "drop":
            sizes = np.where(sizes > packing.length, 0, sizes)
        whole_rows = sizes // packing.length
        return cls(whole_rows, sizes - whole_rows * packing.length)

    def histogram(self) -> Histogram:
        sizes, counts = np.unique(self.rests[self.rests > 0], return_counts=True)
        return sizes[::-1].tolist(), counts[::-1].tolist()


def pack_shard(packing: Packing, shard: int, samples: Ints, lengths: Ints) -> PackedShard:
    """`samples` are the shard's selected samples in order, and `lengths` count their tokens."""
    sizes = lengths + packing.added_tokens
    if packing.fit == "best" or packing.seed is not None:
        order = _shuffled(_key("pack", packing, shard), len(samples))
        samples, sizes = samples[order], sizes[order]
    if packing.fit == "best":
        return _fit(packing, shard, samples, sizes)
    return CutShard(packing, samples[sizes > 0], bounds_of(sizes[sizes > 0]))


def _fit(packing: Packing, shard: int, samples: Ints, sizes: Ints) -> FittedShard:
    length, parts = packing.length, Parts.of(packing, sizes)
    fitted = np.flatnonzero(parts.rests)
    fitted = fitted[argsort(length - parts.rests[fitted])]
    rests = parts.rests[fitted]
    shared_rows, takers, taken = best_fit(length, *parts.histogram())
    rows = np.array(takers, np.int64).repeat(np.array(taken, np.int64))
    _swap_neighbours(_key("swap", packing, shard), length, rests, rows)

    whole = np.arange(len(sizes)).repeat(parts.whole_rows)
    _, rows_before = _ranges(np.zeros_like(sizes), parts.whole_rows)
    documents = np.concatenate([fitted, whole])
    offsets = np.concatenate([parts.whole_rows[fitted], rows_before]) * length
    lengths = np.concatenate([rests, np.full(len(whole), length)])
    rows = np.concatenate([rows, shared_rows + np.arange(len(whole))])

    # A plan gives each lane, and each fraction of a pass, a run of consecutive rows. In the order
    # in which rows were opened, one lane would get the long documents and another the short ones.
    num_rows = shared_rows + len(whole)
    rows = _shuffled(_key("rows", packing, shard), num_rows).take(rows)
    order, counts = argsort(rows), np.bincount(rows, minlength=num_rows)
    documents, lengths, firsts = documents[order], lengths[order], bounds_of(counts)
    every = Spans(
        counts=counts,
        padding=length - np.diff(bounds_of(lengths).take(firsts)),
        firsts=firsts,
        samples=samples[documents],
        stored_lengths=sizes[documents] - packing.added_tokens,
        offsets=offsets[order],
        lengths=lengths,
    )
    return FittedShard(every)


def _swap_neighbours(key: np.uint64, length: int, sizes: Ints, rows: Ints) -> None:
    """Lets documents that are next to each other by size trade rows, at random and where they fit.

    The shuffle before the sort moves only documents of equal size, and long ones are rarely equal.
    """
    gaps = sizes[:-1] - sizes[1:]
    places = np.flatnonzero(gaps)
    places = places[splitmix(key, places) % np.uint64(2) == 1]
    used = np.zeros(len(rows), np.int64)
    np.add.at(used, rows, sizes)
    row_of, used_in = rows.data, used.data  # A memoryview is quicker to index than an array.
    for place, gap in zip(places.tolist(), gaps[places].tolist(), strict=True):
        larger, smaller = row_of[place], row_of[place + 1]
        if used_in[smaller] + gap <= length:
            row_of[place], row_of[place + 1] = smaller, larger
            used_in[smaller] += gap
            used_in[larger] -= gap


def _key(purpose: str, packing: Packing, shard: int) -> np.uint64:
    return derive_key(purpose, "none" if packing.seed is None else packing.seed, shard)


def _shuffled(key: np.uint64, count: int) -> Ints:
    return permute_with_one_key(key, count, np.arange(count)) if count else np.arange(0)


def _ranges(starts: Ints, counts: Ints) -> tuple[Ints, Ints]:
    """Lays ranges of numbers end to end. Returns their bounds, and the numbers."""
    bounds = bounds_of(counts)
    return bounds, np.arange(bounds[-1]) + (starts - bounds[:-1]).repeat(counts)
