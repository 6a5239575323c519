"""A packing as a dataset: rows of a fixed number of tokens, each cut from one shard."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mdsfs.errors import BadNameError, DamagedError, MalformedError
from mdsfs.formats.encodings.arrays import BareArray
from mdsfs.formats.encodings.npy import STANDARD_HEADER_SIZE
from mdsfs.formats.limits import MAX_SAMPLES
from mdsfs.formats.model import MALFORMED, Column, Ints, ShardTable, bounds_of
from mdsfs.plans.caches import GrowingCache
from mdsfs.plans.names import quote_names
from mdsfs.plans.packing import PackedShard, Packing, Spans, parse_packing
from mdsfs.scan.token_columns import token_dtypes
from mdsfs.views.context import Context
from mdsfs.views.dataset_view import DatasetView, Rows
from mdsfs.views.derived.documents import Documents, TokenCounter
from mdsfs.views.derived.step import Step, fingerprint_of
from mdsfs.views.pieces import LENGTH, LITERAL, SOURCE, START, FileTable, Pieces

_LENGTHS, _DOCUMENTS = "lengths", "documents"
_SPAN_DTYPES: dict[str, np.dtype[Any]] = {_LENGTHS: np.dtype("<i4"), _DOCUMENTS: np.dtype("<i8")}
_PACKED_SHARDS_BYTES = 32 << 20


class Packer:
    """Opens the packings of one mount."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._counter = TokenCounter(context)
        self._cache = GrowingCache[PackedShard](_PACKED_SHARDS_BYTES)

    async def open(self, above: Step, name: str) -> Step:
        """Raises `BadNameError`."""
        packing = parse_packing(name)
        column, dtype = _token_column(above.view, packing.column)
        packing.check_ids(dtype)
        documents = Documents(above.view, column, dtype)
        tokens = await self._counter.count(documents) + packing.end_tokens * documents.counts()
        keys = asdict(replace(packing, column=column))
        fingerprint = fingerprint_of(above.fingerprint, dtype.name, keys)
        view = PackedView(self._context, documents, packing, tokens, fingerprint, self._cache)
        if view.count > MAX_SAMPLES:
            raise BadNameError(
                f"a packing has at most {MAX_SAMPLES:,} rows, not {view.count:,}: raise length"
            )
        total = int(tokens.sum())
        totals = {"num_tokens": total, "num_padding_tokens": view.count * packing.length - total}
        return Step(view, fingerprint, {**above.keys, "packing": keys}, totals)


def _token_column(view: DatasetView, name: str | None) -> tuple[str, np.dtype[Any]]:
    dtypes = token_dtypes(view.columns.values())
    if name is None and len(dtypes) == 1:
        (name,) = dtypes
    if name is not None and name in dtypes:
        return name, dtypes[name]
    declare = "for tokens that are bytes or arrays of no fixed dtype, mount with --column-dtype"
    if not dtypes:
        raise BadNameError(f"no column here holds arrays of integers; {declare} NAME=DTYPE")
    choices = f"the token columns are {quote_names(list(dtypes))}"
    if name is None:
        raise BadNameError(f"say which column to pack, with column=NAME: {choices}")
    hint = f"; {declare}" if name in view.columns else ""
    raise BadNameError(f"there is no token column {name!r} here: {choices}{hint}")


class PackedView(DatasetView):
    def __init__(
        self,
        context: Context,
        documents: Documents,
        packing: Packing,
        tokens: Ints,
        identity: str,
        cache: GrowingCache[PackedShard],
    ) -> None:
        """`tokens` has each shard's count, with the end tokens."""
        # As in a batch file, a column whose name is taken gets an underscore.
        name = documents.column + "_" * (documents.column in _SPAN_DTYPES)
        columns = [_array_column(name, documents.dtype, packing.length)]
        columns += [_array_column(name, dtype) for name, dtype in _SPAN_DTYPES.items()]
        firsts, above = bounds_of(-(-tokens // packing.length)), documents.view
        super().__init__(above.dataset, {c.name: c for c in columns}, firsts, above.groups)
        self.parts_per_value = 1 + above.count // max(self.count, 1)
        self._known_sizes = context.known_sizes
        self._documents = documents
        self._packing = packing
        self._tokens = tokens
        self._identity = identity
        self._cache = cache
        self._width = documents.dtype.itemsize
        self._end = np.array([packing.eos] * packing.end_tokens, documents.dtype).tobytes()
        self._pad = np.array(packing.pad, documents.dtype).tobytes()

    def stored_bytes(self) -> int:
        return self.count * self._packing.length * self._width

    def sizes_now(self, shard: int, rows: Rows, column: str, *, bare: bool) -> Rows | None:
        known = self._known_sizes(shard, self._documents.column)
        if known is None or column not in _SPAN_DTYPES:
            return None
        try:
            counts = self._packed(shard, known.value_sizes).spans(np.atleast_1d(rows)).counts
        except (DamagedError, MalformedError):
            return None  # Making the file will fail too, and say why.
        sizes = counts * _SPAN_DTYPES[column].itemsize + (0 if bare else STANDARD_HEADER_SIZE)
        return int(sizes[0]) if isinstance(rows, int) else sizes

    def value_files(
        self, shard: int, table: ShardTable, rows: Ints, columns: Sequence[str]
    ) -> FileTable:
        stored = table.columns[self._documents.column]
        packed = self._packed(shard, stored.value_sizes)
        spans = packed.spans(rows)
        samples = packed.samples.take(spans.documents)
        files = []
        for name in columns:
            if name == _LENGTHS:
                files.append(_span_files(spans, spans.lengths, name))
            elif name == _DOCUMENTS:
                files.append(_span_files(spans, samples + self.dataset.firsts[shard], name))
            else:
                starts, sizes = stored.starts.take(samples), stored.value_sizes.take(samples)
                self._check_sizes(shard, packed, spans, sizes)
                files.append(self._token_files(shard, rows, spans, starts, sizes))
        return FileTable.concatenate(files) if len(files) > 1 else files[0]

    def _token_files(
        self, shard: int, rows: Ints, spans: Spans, starts: NDArray[Any], sizes: NDArray[Any]
    ) -> FileTable:
        """Each span is two pieces: tokens from the shard, and then any end token and padding."""
        skipped, lengths = spans.offsets * self._width, spans.lengths * self._width
        pieces = np.zeros((len(lengths), 2, 3), np.int64)
        pieces[:, 0, SOURCE] = shard
        pieces[:, 0, START] = starts + skipped
        pieces[:, 0, LENGTH] = np.minimum(lengths, sizes - skipped)
        pieces[:, 1, LENGTH] = lengths - pieces[:, 0, LENGTH]
        padding, length = 0, self._packing.length
        last_row, rest = divmod(self._tokens.item(shard), length)
        if rest and rows.max() == last_row:
            padding = length - rest
            pieces[spans.firsts[1:][rows == last_row] - 1, 1, LENGTH] += padding * self._width
        # Even zeros are literal, since the relay is slower on a table that has `ZEROS` pieces.
        pieces[:, 1, SOURCE] = LITERAL
        literal = self._end + self._pad * padding
        sizes = np.full(len(rows), length * self._width)
        return FileTable(sizes, 2 * spans.firsts, Pieces(pieces.reshape(-1, 3), literal))

    def _packed(self, shard: int, value_sizes: NDArray[np.uint32]) -> PackedShard:
        if (packed := self._cache.get((self._identity, shard))) is None:
            samples = self._documents.samples(shard)
            sizes = value_sizes.take(samples).astype(np.int64)
            if sizes.max() == MALFORMED:
                sample = self.dataset.firsts[shard] + samples[sizes.argmax()]
                raise MalformedError(f"the tokens of the mount's sample {sample} are malformed")
            packed = PackedShard.of(self._packing, shard, samples, sizes // self._width)
            if packed.bounds[-1] != self._tokens[shard]:
                raise _disagreement(shard)
            self._cache.put((self._identity, shard), packed)
        return packed

    def _check_sizes(
        self, shard: int, packed: PackedShard, spans: Spans, sizes: NDArray[Any]
    ) -> None:
        """The layout may have come from the scan, and the bytes come from the shard."""
        lengths = packed.bounds.take(spans.documents + 1) - packed.bounds.take(spans.documents)
        if ((lengths - self._packing.end_tokens) * self._width != sizes).any():
            raise _disagreement(shard)


def _disagreement(shard: int) -> DamagedError:
    return DamagedError(f"shard {shard} does not have the tokens that its index or the scan counts")


def _array_column(name: str, dtype: np.dtype[Any], *shape: int) -> Column:
    spelling = ":".join(map(str, ("ndarray", dtype.name, *shape)))
    return Column(name, BareArray(spelling, dtype, shape or None))


def _span_files(spans: Spans, numbers: Ints, column: str) -> FileTable:
    """Makes a file for each row, with a number for each of its spans."""
    dtype = _SPAN_DTYPES[column]
    starts, sizes = spans.firsts[:-1] * dtype.itemsize, spans.counts * dtype.itemsize
    content = numbers.astype(dtype).tobytes()
    return FileTable.of_pieces(Pieces.of_arrays(LITERAL, starts, sizes, content))
