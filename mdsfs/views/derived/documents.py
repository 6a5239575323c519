"""Finds the documents that a packing takes from each shard, and counts their tokens and rows."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import trio
import xxhash
from numpy.typing import NDArray

from mdsfs.cache.token_counts import load_counts, save_counts
from mdsfs.dataset.source import Source
from mdsfs.errors import BadNameError, DamagedError, MdsfsError, MissingError
from mdsfs.formats.facts import TOKEN_COLUMN, TokenizerFacts
from mdsfs.formats.model import MALFORMED, Ints
from mdsfs.plans.best_fit import Histogram, count_rows
from mdsfs.plans.packed_rows import Parts
from mdsfs.plans.packing import Packing
from mdsfs.plans.slices import Mask
from mdsfs.plans.subset import Subset
from mdsfs.runtime.once import Once
from mdsfs.scan.reader import Scan
from mdsfs.scan.token_columns import encoding_in
from mdsfs.shards.retry import in_thread
from mdsfs.views.context import Context
from mdsfs.views.dataset_view import DatasetView
from mdsfs.views.derived.selected import SelectedView
from mdsfs.views.derived.step import fingerprint_of

MAX_FITTED_DOCUMENTS = 250_000_000
MAX_FITTED_PARTS = 1 << 22
"""In one shard. Its layout takes 32 bytes for each part, and must fit the memory budget."""

_UNKNOWN = -1
_LEAVE_OUT = "leave it out with select/except=LIST"
_BEST_FIT_COUNTS = "best fit, version 1"
"""Part of the name of the counts in the cache. Change it if their layout changes."""


@dataclass(frozen=True, slots=True)
class Documents:
    """The values of the columns that are packed, in the mount or in a selection."""

    view: DatasetView
    dtypes: Mapping[str, np.dtype[Any]]
    """The columns, the token column first."""

    @property
    def column(self) -> str:
        return next(iter(self.dtypes))

    @property
    def subset(self) -> Subset | None:
        return self.view.subset if isinstance(self.view, SelectedView) else None

    def tokenizer(self, source: Source) -> TokenizerFacts | None:
        """Returns what a source says of the token column."""
        return source.index.tokenizer if self.column == TOKEN_COLUMN else None

    def added_tokens(self, packing: Packing) -> Ints:
        """Returns how many tokens `bos` and `eos` add to a document, in each shard."""
        dataset = self.view.dataset
        added = [packing.for_source(self.tokenizer(each)).added_tokens for each in dataset.sources]
        return np.repeat(added, np.diff(dataset.first_shards))

    def counts(self) -> Ints:
        """Returns how many each shard gives. One that has none of the columns gives none."""
        has_any = np.any([self.view.dataset.shards_with(name) for name in self.dtypes], axis=0)
        counts: Ints = np.diff(self.view.firsts) * has_any
        return counts

    def samples(self, shard: int) -> Ints:
        """Returns their places among the shard's samples."""
        if self.subset is None:
            return np.arange(self.view.dataset.samples[shard])
        return np.flatnonzero(self.subset.mask(shard))


class Totals(NamedTuple):
    """Each array has an element for each shard. The cache keeps them in this order."""

    rows: Ints
    tokens: Ints
    """Those in the rows, with `bos` and `eos`, and without padding."""
    long_documents: Ints
    dropped_tokens: Ints


class RowCounter:
    """Takes each shard's count from the cheapest place: the index, the scan's totals, its sizes."""

    def __init__(self, context: Context) -> None:
        self._scans = context.scans
        self._cache_folder = context.opened.cache.path
        self._once = Once()
        # With one limiter, a few long counts for fit=best would hold up every other packing.
        self._sum_limiter = trio.CapacityLimiter(4)
        self._fit_limiter = trio.CapacityLimiter(4)

    async def count(self, documents: Documents, packing: Packing) -> Totals:
        """Raises `BadNameError`."""
        if scan := self._scans.now:
            await trio.to_thread.run_sync(_check_scanned, documents, scan)
        counts = await trio.to_thread.run_sync(documents.counts)
        added = await trio.to_thread.run_sync(documents.added_tokens, packing)
        if packing.fit == "best":
            return await self._best_fit(documents, packing, counts, added)
        tokens = await self._tokens(documents, counts) + added * counts
        return Totals(-(-tokens // packing.length), tokens, *np.zeros((2, len(tokens)), np.int64))

    async def _tokens(self, documents: Documents, counts: Ints) -> Ints:
        dataset, column = documents.view.dataset, documents.column
        tokens = await trio.to_thread.run_sync(_from_index, documents, counts)
        if not (tokens == _UNKNOWN).any():
            return tokens
        scan = await self._scan_for(documents, np.flatnonzero(tokens == _UNKNOWN))
        # Several columns have to be compared document by document, so totals are not enough.
        if scan and len(documents.dtypes) == 1 and scan.tokens[column].malformed is None:
            whole = np.diff(documents.view.firsts) == dataset.samples
            tokens = np.where((tokens == _UNKNOWN) & whole, _token_totals(documents, scan), tokens)
        if len(shards := np.flatnonzero(tokens == _UNKNOWN)):

            def add_up() -> Ints:
                if scan:
                    scan.open_files(shards)
                found = (self._lengths(documents, scan, shard)[0] for shard in shards.tolist())
                return np.array([lengths.sum(dtype=np.int64) for lengths in found])

            key = _counts_key(documents, shards, scan)
            tokens[shards] = await self._kept(key, len(shards), add_up, self._sum_limiter)
        return tokens

    async def _best_fit(
        self, documents: Documents, packing: Packing, counts: Ints, added: Ints
    ) -> Totals:
        if counts.sum() > MAX_FITTED_DOCUMENTS:
            raise BadNameError(
                f"fit=best packs at most {MAX_FITTED_DOCUMENTS:,} documents, not {counts.sum():,}: "
                "select fewer, or use fit=cut"
            )
        totals = np.zeros((len(Totals._fields), len(counts)), np.int64)
        if len(shards := np.flatnonzero(counts)):
            scan = await self._scan_for(documents, shards)
            ends = added[shards].tolist() if np.ptp(added[shards]) else int(added[shards[0]])
            rules = _BEST_FIT_COUNTS, packing.length, ends, packing.long
            key = fingerprint_of(_counts_key(documents, shards, scan), *rules)
            fit = partial(self._fit, documents, packing, added, scan, shards)
            found = await self._kept(key, len(totals) * len(shards), fit, self._fit_limiter)
            totals[:, shards] = found.reshape(len(totals), -1)
        return Totals(*totals)

    async def _scan_for(self, documents: Documents, shards: Ints) -> Scan | None:
        """Returns None if the index fixes every length in these shards."""
        scan = None
        for column, dtype in documents.dtypes.items():
            lengths = await trio.to_thread.run_sync(_fixed_lengths, documents, column)
            if (lengths[shards] != _UNKNOWN).all():
                continue
            scan = scan or await self._scans.current()
            is_tokens = dtype.kind in "iu"
            if not scan or column in scan.differing or (is_tokens and column not in scan.tokens):
                raise BadNameError(
                    f"packing needs the length of every document in {column!r}, which only a scan "
                    f"knows: run `{self._scans.command}`, and this mount will take it up"
                )
        return scan

    async def _kept(
        self, key: str, length: int, count: Callable[[], Ints], limiter: trio.CapacityLimiter
    ) -> Ints:
        """Returns the counts from the cache, or else from `count`, which runs once for all."""

        async def load_or_count() -> Ints:
            counts = await trio.to_thread.run_sync(load_counts, self._cache_folder, key, length)
            if counts is None:
                try:
                    counts = await in_thread(count, limiter)
                except (DamagedError, MissingError) as error:
                    raise BadNameError(str(error)) from None
                await trio.to_thread.run_sync(save_counts, self._cache_folder, key, counts)
            return counts

        # The cache is on disk, so it is searched in a thread, and not by `Once`.
        return await self._once.get(key, lambda: None, load_or_count)

    def _fit(
        self, documents: Documents, packing: Packing, added: Ints, scan: Scan | None, shards: Ints
    ) -> Ints:
        totals = np.zeros((len(Totals._fields), len(shards)), np.int64)
        if scan:
            scan.open_files(shards)

        def histograms() -> Iterator[Histogram]:
            for place, shard in enumerate(shards.tolist()):
                lengths, kept = self._lengths(documents, scan, shard)
                sizes = lengths[kept].astype(np.int64) + added[shard]
                parts = Parts.of(packing, sizes)
                whole_rows, long = int(parts.whole_rows.sum()), (sizes > packing.length).sum()
                if (count := whole_rows + np.count_nonzero(parts.rests)) > MAX_FITTED_PARTS:
                    raise BadNameError(
                        f"fit=best places at most {MAX_FITTED_PARTS:,} documents or parts of them "
                        f"in a shard, and shard {shard} has {count:,}: use fit=cut"
                    )
                tokens = whole_rows * packing.length + parts.rests.sum()
                totals[:, place] = whole_rows, tokens, long, sizes.sum() - tokens
                yield parts.histogram()

        try:
            fitted_rows = count_rows(packing.length, histograms())
        except OSError as error:
            raise MdsfsError(f"the process that counts rows for fit=best failed: {error}") from None
        totals[0] += fitted_rows
        return totals.ravel()

    def _lengths(
        self, documents: Documents, scan: Scan | None, shard: int
    ) -> tuple[NDArray[np.uint32], Mask]:
        """Checks every column. Returns each sample's tokens, and which samples are selected.

        The others get 0 tokens, which is much quicker than leaving them out.
        """
        trio.from_thread.check_cancelled()
        dataset, subset = documents.view.dataset, documents.subset
        kept = np.ones(dataset.samples[shard], np.bool_) if subset is None else subset.mask(shard)

        def sample(place: np.intp) -> str:
            return f"sample {dataset.firsts[shard] + place}"

        lengths: list[NDArray[np.uint32]] = []
        for column, dtype in documents.dtypes.items():
            encoding = encoding_in(dataset.schema(shard), column)
            assert encoding is not None
            if encoding.value_size is not None:
                sizes = np.full(dataset.samples[shard], encoding.value_size, np.uint32)
            else:
                found = scan.sizes(shard, column) if scan else None
                assert found is not None, "`_scan_for` has made sure of the column"
                sizes = found.value_sizes
            sizes = sizes * kept
            if sizes.max() == MALFORMED:
                raise _without_tokens(int(dataset.firsts[shard] + sizes.argmax()), column)
            lengths.append(sizes // np.uint32(dtype.itemsize))
            if len(lengths) > 1 and (differs := lengths[0] != lengths[-1]).any():
                place = differs.argmax()
                raise BadNameError(
                    f"{sample(place)} has the length {lengths[0][place]} in {documents.column!r} "
                    f"but {lengths[-1][place]} in {column!r}: {_LEAVE_OUT}"
                )
        return lengths[0], kept


def _check_scanned(documents: Documents, scan: Scan) -> None:
    """Where the index fixes a column's length, only this shows a null that it did not announce."""
    for column in documents.dtypes.keys() & scan.tokens.keys():
        if (sample := scan.tokens[column].malformed) is not None:
            shard, row = documents.view.dataset.locate(sample)
            if row in documents.samples(shard):
                raise _without_tokens(sample, column)


def _without_tokens(sample: int, column: str) -> BadNameError:
    return BadNameError(
        f"the tokens of sample {sample} are malformed in {column!r}, or absent: {_LEAVE_OUT}, or "
        "drop all such samples with `mdsfs convert --map`"
    )


def _counts_key(documents: Documents, shards: Ints, scan: Scan | None) -> str:
    """Names counts in the cache, so the same documents must always give the same key."""
    counted = shards.tobytes()
    if scan is not None:
        # A scan that is made again may be of other shards, under the same index.
        counted += _token_totals(documents, scan).tobytes() + "\n".join(scan.tags).encode()
    subset, dataset = documents.subset, documents.view.dataset
    columns = (text for name, dtype in documents.dtypes.items() for text in (name, dtype.name))
    samples = subset.identity if subset else dataset.fingerprint
    return fingerprint_of(samples, *columns, xxhash.xxh3_128_hexdigest(counted))


def _token_totals(documents: Documents, scan: Scan) -> Ints:
    bounds = scan.token_bounds.get(documents.column, np.zeros(1, np.int64))
    totals: Ints = np.diff(bounds) // documents.dtypes[documents.column].itemsize
    return totals


def _fixed_lengths(documents: Documents, column: str) -> Ints:
    """Returns each shard's length: `_UNKNOWN` if that varies, and 0 if it lacks the column."""
    sizes = []
    for index in (source.index for source in documents.view.dataset.sources):
        encodings = [encoding_in(schema, column) for schema in index.schemas]
        stated = [e.value_size if e else 0 for e in encodings]
        fixed = [_UNKNOWN if size is None else size for size in stated]
        sizes.append(np.array(fixed, np.int64)[index.schema_numbers])
    lengths: Ints = np.concatenate(sizes) // documents.dtypes[column].itemsize
    return lengths


def _from_index(documents: Documents, counts: Ints) -> Ints:
    """Returns `_UNKNOWN` for the shards whose documents have to be looked at one by one."""
    dataset = documents.view.dataset
    lengths, *others = (_fixed_lengths(documents, column) for column in documents.dtypes)
    for other in others:
        lengths[(other != lengths) | (other == 0)] = _UNKNOWN
    totals = [
        np.full(len(index.samples), _UNKNOWN)
        if index.token_counts is None or others
        else index.token_counts
        for index in (source.index for source in dataset.sources)
    ]
    tokens = np.where(counts == dataset.samples, np.concatenate(totals), _UNKNOWN)
    return np.where((lengths >= 0) | (counts == 0), lengths * counts, tokens)
