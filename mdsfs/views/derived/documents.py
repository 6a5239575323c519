"""Finds the documents that a packing takes from each shard, and counts their tokens."""

from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import trio
import xxhash

from mdsfs.cache.token_counts import load_counts, save_counts
from mdsfs.errors import BadNameError
from mdsfs.formats.model import MALFORMED, Ints
from mdsfs.plans.subset import Subset
from mdsfs.scan.reader import Scan
from mdsfs.scan.token_columns import encoding_in
from mdsfs.views.context import Context
from mdsfs.views.dataset_view import DatasetView
from mdsfs.views.derived.selected import SelectedView
from mdsfs.views.derived.step import fingerprint_of

_UNKNOWN = -1


@dataclass(frozen=True, slots=True)
class Documents:
    """The values of one token column, in the mount or in a selection."""

    view: DatasetView
    column: str
    dtype: np.dtype[Any]

    @property
    def subset(self) -> Subset | None:
        return self.view.subset if isinstance(self.view, SelectedView) else None

    def counts(self) -> Ints:
        """Returns how many each shard gives. One that lacks the column gives none."""
        counts: Ints = np.diff(self.view.firsts) * self.view.dataset.shards_with(self.column)
        return counts

    def samples(self, shard: int) -> Ints:
        """Returns their places among the shard's samples."""
        if self.subset is None:
            return np.arange(self.view.dataset.samples[shard])
        return np.flatnonzero(self.subset.mask(shard))


class TokenCounter:
    """Takes each shard's count from the cheapest place: the index, the scan's totals, its sizes."""

    def __init__(self, context: Context) -> None:
        self._scans = context.scans
        self._cache_folder = context.opened.cache.path
        self._locks = WeakValueDictionary[str, trio.Lock]()
        self._limiter = trio.CapacityLimiter(4)

    async def count(self, documents: Documents) -> Ints:
        """Returns the tokens that each shard gives. Raises `BadNameError`."""
        dataset, subset = documents.view.dataset, documents.subset
        tokens = await trio.to_thread.run_sync(_from_index, documents)
        if not (tokens == _UNKNOWN).any():
            return tokens
        scan = await self._scan_of(documents.column)
        totals = np.diff(scan.token_bounds[documents.column]) // documents.dtype.itemsize
        if scan.tokens[documents.column].malformed is None:
            whole = np.diff(documents.view.firsts) == dataset.samples
            tokens = np.where((tokens == _UNKNOWN) & whole, totals, tokens)
        if len(shards := np.flatnonzero(tokens == _UNKNOWN)):
            # A scan that is made again may be of other shards, under the same index.
            tags = "\n".join(scan.tags).encode()
            scanned = xxhash.xxh3_128_hexdigest(shards.tobytes() + totals.tobytes() + tags)
            samples = subset.identity if subset else dataset.fingerprint
            key = fingerprint_of(samples, documents.column, documents.dtype.name, scanned)
            async with self._locks.setdefault(key, trio.Lock()):
                tokens[shards] = await trio.to_thread.run_sync(
                    self._load_or_count, documents, shards, scan, key,
                    abandon_on_cancel=True, limiter=self._limiter,
                )  # fmt: skip
        return tokens

    async def _scan_of(self, column: str) -> Scan:
        scan = await self._scans.current()
        if scan is None or column not in scan.tokens:
            raise BadNameError(
                f"packing needs the length of every document in {column!r}, which only a scan "
                f"knows: run `{self._scans.command}`, and this mount will take it up"
            )
        return scan

    def _load_or_count(self, documents: Documents, shards: Ints, scan: Scan, key: str) -> Ints:
        if (counts := load_counts(self._cache_folder, key, len(shards))) is None:
            counts = np.array([self._count(documents, shard, scan) for shard in shards.tolist()])
            save_counts(self._cache_folder, key, counts)
        return counts

    def _count(self, documents: Documents, shard: int, scan: Scan) -> int:
        trio.from_thread.check_cancelled()
        if (found := scan.sizes(shard, documents.column)) is None:
            raise BadNameError(f"the scan of shard {shard} is damaged: run `{self._scans.command}`")
        sizes = found.value_sizes
        if documents.subset is not None:
            sizes = sizes * documents.subset.mask(shard)
        if sizes.max() == MALFORMED:
            sample = documents.view.dataset.firsts[shard] + sizes.argmax()
            raise BadNameError(
                f"the tokens of sample {sample} are malformed: leave it out with select/except=LIST"
            )
        return int(sizes.sum(dtype=np.int64)) // documents.dtype.itemsize


def _from_index(documents: Documents) -> Ints:
    """Returns `_UNKNOWN` for the shards whose tokens the index does not count."""
    dataset, counts = documents.view.dataset, documents.counts()
    sizes, totals = [], []
    for index in (source.index for source in dataset.sources):
        encodings = [encoding_in(schema, documents.column) for schema in index.schemas]
        fixed = [_UNKNOWN if e is None or e.value_size is None else e.value_size for e in encodings]
        sizes.append(np.array(fixed, np.int64)[index.schema_numbers])
        stated = index.token_counts
        totals.append(np.full(len(index.samples), _UNKNOWN) if stated is None else stated)
    lengths = np.concatenate(sizes) // documents.dtype.itemsize
    tokens = np.where(counts == dataset.samples, np.concatenate(totals), _UNKNOWN)
    return np.where((lengths >= 0) | (counts == 0), lengths * counts, tokens)
