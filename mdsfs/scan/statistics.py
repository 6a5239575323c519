"""The figures of `mdsfs stats`, from the index and the scan. Its memory use is fixed."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from mdsfs.dataset.joined import Dataset
from mdsfs.dataset.source import Source
from mdsfs.formats.encodings.optional import Optional
from mdsfs.formats.model import MALFORMED, Ints, is_absent
from mdsfs.scan.reader import Scan
from mdsfs.scan.token_columns import encoding_in, token_dtypes

PERCENTILES = {"min": 0, "p10": 10, "p50": 50, "p90": 90, "p99": 99, "max": 100}
_EXACT = 1 << 16
"""Shorter lengths are counted one by one, and longer ones in bins of this width."""


@dataclass
class _Tally:
    """What is known of one column in some shards."""

    samples: int = 0
    malformed: int = 0
    total_length: int | None = 0
    bins: Ints | None = field(default_factory=lambda: np.zeros(0, np.int64))
    ids: list[int] = field(default_factory=list)
    """The smallest and the largest token id, if they are known."""

    def add(self, other: "_Tally") -> None:
        self.samples += other.samples
        self.malformed += other.malformed
        self.ids = [pick(ids) for pick in (min, max) if (ids := self.ids + other.ids)]
        if self.total_length is None or other.total_length is None:
            self.total_length = None
        else:
            self.total_length += other.total_length
        if self.bins is None or other.bins is None:
            self.bins = None
        else:
            shorter, longer = sorted((self.bins, other.bins), key=len)
            self.bins = longer.copy()
            self.bins[: len(shorter)] += shorter


def statistics(dataset: Dataset, scan: Scan | None) -> dict[str, Any]:
    """The figures of each source and of the whole, as `--json` prints them."""
    if scan is not None:
        scan.open_files(np.flatnonzero(dataset.samples))
    bounds = dataset.first_shards
    spans = [range(start, stop) for start, stop in pairwise(bounds)]
    sources = [
        {"url": source.url, **_shard_figures(dataset, span, [source])}
        for source, span in zip(dataset.sources, spans, strict=True)
    ]
    total = _shard_figures(dataset, range(dataset.num_shards), dataset.sources)
    for name in dataset.columns:
        column, whole = _Column(dataset, scan, name), _Tally()
        for figures, span in zip(sources, spans, strict=True):
            if (tally := column.tally(span)).samples:
                figures["columns"][name] = column.figures(tally, span)
                whole.add(tally)
        total["columns"][name] = column.figures(whole, range(dataset.num_shards))
    return {"sources": sources, "total": total}


def _shard_figures(dataset: Dataset, shards: range, sources: Sequence[Source]) -> dict[str, Any]:
    is_exact = all(source.index.exact_raw_sizes for source in sources)
    span = slice(shards.start, shards.stop)
    stored = dataset.stored_sizes[span]
    return {
        "samples": int(dataset.samples[span].sum()),
        "shards": len(shards),
        "stored_bytes": None if -1 in stored else int(stored.sum()),
        "raw_bytes": int(dataset.raw_sizes[span].sum()) if is_exact else None,
        "columns": {},
    }


class _Column:
    """A length is in tokens for a token column, and in bytes for any other."""

    def __init__(self, dataset: Dataset, scan: Scan | None, name: str) -> None:
        self._dataset = dataset
        self._scan = None if scan is None or name in scan.differing else scan
        self._name = name
        self._dtype = token_dtypes([dataset.columns[name]]).get(name)
        self._unit = 1 if self._dtype is None else self._dtype.itemsize
        encoding = dataset.columns[name].encoding
        self._fixed_size = encoding.value_size
        # A scan records nothing of a column of fixed size, not even its nulls.
        hides_nulls = self._fixed_size is not None and isinstance(encoding, Optional)
        self._knows_malformed = self._scan is not None and not hides_nulls
        self._samples = dataset.samples * dataset.shards_with(name)

    def tally(self, shards: range) -> _Tally:
        samples = int(self._samples[shards.start : shards.stop].sum())
        if self._fixed_size is not None:
            tally = _Tally(samples, 0, samples * self._fixed_size // self._unit, None)
        elif self._scan is None:
            tally = _Tally(samples, 0, self._tokens_in_index(shards), None)
        else:
            tally = _Tally(malformed=samples)
            for lengths in self._lengths(shards):
                bins = np.bincount(np.minimum(lengths, _EXACT - 1 + lengths // _EXACT))
                tally.add(_Tally(0, -len(lengths), int(lengths.sum()), bins))
            tally.samples = samples
            if self._dataset.columns[self._name].encoding.is_nullable:
                absent = sum(map(self._count_absent, self._holders(shards)))
                tally.samples, tally.malformed = samples - absent, tally.malformed - absent
        if self._scan is not None and self._dtype is not None:
            for shard in self._holders(shards):
                found = self._scan.notes(shard).tokens[self._name]
                ids = [n for n in (*tally.ids, found.smallest, found.largest) if n is not None]
                tally.ids = [min(ids), max(ids)] if ids else []
        return tally

    def figures(self, tally: _Tally, shards: range) -> dict[str, Any]:
        total, counted = tally.total_length, tally.samples - tally.malformed
        figures: dict[str, Any] = {
            "samples": tally.samples,
            "malformed": tally.malformed if self._knows_malformed else None,
            "bytes": None if total is None else total * self._unit,
        }
        if self._dtype is not None:
            smallest, largest = tally.ids or (None, None)
            figures |= {"tokens": total, "smallest": smallest, "largest": largest}
        lengths = histogram = None
        if counted and self._fixed_size is not None:
            length = self._fixed_size // self._unit
            lengths = dict.fromkeys(PERCENTILES, length)
            histogram = [_bar(length.bit_length(), counted)]
        elif counted and tally.bins is not None:
            lengths = _percentiles(tally.bins, partial(self._lengths, shards))
            histogram = _histogram(tally.bins)
        return figures | {
            "unit": "bytes" if self._dtype is None else "tokens",
            "mean": total / counted if total is not None and counted else None,
            "lengths": lengths,
            "histogram": histogram,
        }

    def _holders(self, shards: range) -> list[int]:
        holders: list[int] = np.flatnonzero(self._samples[shards.start : shards.stop]).tolist()
        return [shards.start + n for n in holders]

    def _lengths(self, shards: range) -> Iterator[Ints]:
        assert self._scan is not None
        for shard in self._holders(shards):
            if found := self._scan.sizes(shard, self._name):
                sizes = found.value_sizes
                yield sizes[sizes != MALFORMED].astype(np.int64) // self._unit
            else:  # This shard's index fixes the size, though that of others does not.
                encoding = encoding_in(self._dataset.schema(shard), self._name)
                assert encoding and encoding.value_size is not None
                yield np.full(self._samples[shard], encoding.value_size // self._unit)

    def _count_absent(self, shard: int) -> int:
        assert self._scan is not None
        found = self._scan.sizes(shard, self._name)
        return int(is_absent(found.value_sizes, found.file_sizes).sum()) if found else 0

    def _tokens_in_index(self, shards: range) -> int | None:
        """LitData's token datasets give each chunk's count."""
        if not shards:
            return 0
        counts = self._dataset.source_of(shards.start).index.token_counts
        return None if counts is None or self._dtype is None else int(counts.sum())


def _percentiles(bins: Ints, lengths: Callable[[], Iterator[Ints]]) -> dict[str, int]:
    """Exact, by nearest rank. Those that fall in a wide bin take a second pass over the lengths."""
    below = np.cumsum(bins)
    ranks = [max(1, -(-percent * int(below[-1]) // 100)) for percent in PERCENTILES.values()]
    found: Sequence[int] = below.searchsorted(ranks).tolist()
    wide = {n: np.zeros(_EXACT, np.int64) for n in found if n >= _EXACT}
    for some in lengths() if wide else ():
        long = some[some >= _EXACT]
        for n, counts in wide.items():
            np.add.at(counts, long[long // _EXACT == n - _EXACT + 1] % _EXACT, 1)

    def exact(n: int, rank: int) -> int:
        if n < _EXACT:
            return n
        within = np.cumsum(wide[n]).searchsorted(rank - below[n - 1])
        return (n - _EXACT + 1) * _EXACT + int(within)

    return dict(zip(PERCENTILES, map(exact, found, ranks), strict=True))


def _histogram(bins: Ints) -> list[dict[str, int]]:
    """A bar for each power of two, from the first that has samples to the last."""
    used = np.flatnonzero(bins)
    lengths = np.where(used < _EXACT, used, (used - _EXACT + 1) * _EXACT)
    bits = np.frexp(lengths)[1]
    return [_bar(n, int(bins[used[bits == n]].sum())) for n in range(bits[0], bits[-1] + 1)]


def _bar(bits: int, samples: int) -> dict[str, int]:
    return {"from": 1 << bits >> 1, "to": (1 << bits) - 1, "samples": samples}
