"""A packing as a dataset: rows of a fixed number of tokens, each made from one shard."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import trio
from numpy.typing import NDArray

from mdsfs.errors import BadNameError, DamagedError, MalformedError
from mdsfs.formats.encodings.arrays import BareArray
from mdsfs.formats.encodings.npy import STANDARD_HEADER_SIZE
from mdsfs.formats.limits import MAX_SAMPLES
from mdsfs.formats.model import MALFORMED, Column, Ints, ShardTable, bounds_of
from mdsfs.plans.caches import GrowingCache
from mdsfs.plans.packed_rows import PackedShard, Spans, pack_shard
from mdsfs.plans.packing import Packing, PackingName, parse_packing
from mdsfs.plans.packing_defaults import fill_in
from mdsfs.views.context import Context
from mdsfs.views.dataset_view import DatasetView, Rows
from mdsfs.views.derived.documents import Documents, RowCounter, Totals
from mdsfs.views.derived.packed_columns import check_no_padding, packed_columns
from mdsfs.views.derived.step import Step, fingerprint_of, narrow_fingerprints
from mdsfs.views.pieces import LENGTH, LITERAL, SOURCE, START, FilePieces, Pieces
from mdsfs.views.summary import group_sizes

_LENGTHS, _DOCUMENTS = "lengths", "documents"
_SPAN_DTYPES: dict[str, np.dtype[Any]] = {_LENGTHS: np.dtype("<i4"), _DOCUMENTS: np.dtype("<i8")}
_PACKED_SHARDS_BYTES = 32 << 20


class Packer:
    """Opens the packings of one mount."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._counter = RowCounter(context)
        self._cache = GrowingCache[PackedShard](_PACKED_SHARDS_BYTES)

    async def open(self, above: Step, name: str) -> Step:
        """Raises `BadNameError`."""
        parsed = parse_packing(name)
        documents, packing = await trio.to_thread.run_sync(_settle, above.view, parsed)
        dtypes = documents.dtypes
        counted = await self._counter.count(documents, packing)
        if not parsed.partial and (scan := self._context.scans.now):
            check_no_padding(above.view, dtypes, scan.tokens)
        keys, types = packing.describe(list(dtypes)), "+".join(d.name for d in dtypes.values())
        fingerprint = fingerprint_of(above.fingerprint, types, keys)
        view = PackedView(self._context, documents, packing, counted, fingerprint, self._cache)
        if view.count > MAX_SAMPLES:
            raise BadNameError(
                f"a packing has at most {MAX_SAMPLES:,} rows, not {view.count:,}: raise length"
            )
        total = int(counted.tokens.sum())
        totals = {
            "num_tokens": total,
            "num_padding_tokens": view.count * packing.length - total,
            "source_tokens": group_sizes(bounds_of(counted.tokens), view.groups),
        }
        if packing.fit == "best":
            totals["num_long_documents"] = int(counted.long_documents.sum())
            totals["num_dropped_tokens"] = int(counted.dropped_tokens.sum())
        by_source = await trio.to_thread.run_sync(_fingerprints, above, documents, packing, view)
        return Step(view, fingerprint, *by_source, {**above.keys, "packing": keys}, totals)


def _settle(view: DatasetView, name: PackingName) -> tuple[Documents, Packing]:
    documents = Documents(view, packed_columns(view, name))
    sources = view.dataset.sources_with(bounds_of(documents.counts()))
    tokenizers = {source.url: documents.tokenizer(source) for source in sources}
    return documents, fill_in(name, documents.dtypes, tokenizers)


def _fingerprints(
    above: Step, documents: Documents, packing: Packing, view: DatasetView
) -> tuple[list[str], list[str | None]]:
    """An end that a SOURCE stores is left out, since later SOURCEs decide whether it is a key."""
    encodings, rules = [column.encoding.name for column in view.columns.values()], []
    for sources in view.dataset.given_for(view.groups):
        own = {packing.for_source(documents.tokenizer(source)) for source in sources}
        keys = (own.pop() if len(own) == 1 else packing).describe(list(documents.dtypes))
        rules.append((keys, encodings))
    return narrow_fingerprints(above.source_fingerprints, above.content_fingerprints, rules)


@dataclass(frozen=True, slots=True)
class _PackedColumn:
    stored_name: str
    width: int
    bos: bytes
    eos: bytes
    pad: bytes


class PackedView(DatasetView):
    def __init__(
        self,
        context: Context,
        documents: Documents,
        packing: Packing,
        totals: Totals,
        identity: str,
        cache: GrowingCache[PackedShard],
    ) -> None:
        self._packed_columns: dict[str, _PackedColumn] = {}
        columns = []
        for place, (stored_name, dtype) in enumerate(documents.dtypes.items()):
            # As in a batch file, a column whose name is taken gets underscores.
            name = stored_name
            while name in _SPAN_DTYPES or (name != stored_name and name in documents.dtypes):
                name += "_"
            figures = (packing.bos, packing.eos, packing.pad)
            added = (np.array(each[place : place + 1], dtype).tobytes() for each in figures)
            self._packed_columns[name] = _PackedColumn(stored_name, dtype.itemsize, *added)
            columns.append(_array_column(name, dtype, packing.length))
        columns += [_array_column(name, dtype) for name, dtype in _SPAN_DTYPES.items()]
        firsts, above = bounds_of(totals.rows), documents.view
        super().__init__(above.dataset, {c.name: c for c in columns}, firsts, above.groups)
        dropped = int(totals.long_documents.sum()) if packing.long == "drop" else 0
        self.parts_per_value = 1 + (above.count - dropped) // max(self.count, 1)
        self._known_sizes = context.known_sizes
        self._documents = documents
        self._packing = packing
        self._by_stored_ends: dict[object, Packing] = {}
        self._tokens = totals.tokens.copy()  # A view would keep the other totals in memory.
        self._identity = identity
        self._cache = cache

    def stored_bytes(self) -> int:
        widths = sum(column.width for column in self._packed_columns.values())
        return self.count * self._packing.length * widths

    def is_quick(self, shard: int) -> bool:
        return self._packing.fit == "cut" or self._cache.peek((self._identity, shard)) is not None

    def sizes_now(self, shard: int, rows: Rows, column: str, *, bare: bool) -> Rows | None:
        if column not in _SPAN_DTYPES or not self.is_quick(shard):
            return None
        if (known := self._known_sizes(shard, self._documents.column)) is None:
            return None
        try:
            counts = self._packed(shard, known.value_sizes).spans(np.atleast_1d(rows)).counts
        except (DamagedError, MalformedError):
            return None  # Making the file will fail too, and say why.
        sizes = counts * _SPAN_DTYPES[column].itemsize + (0 if bare else STANDARD_HEADER_SIZE)
        return int(sizes[0]) if isinstance(rows, int) else sizes

    def value_files(
        self, shard: int, table: ShardTable, rows: Ints, columns: Sequence[str]
    ) -> FilePieces:
        spans = self._packed(shard, table.columns[self._documents.column].value_sizes).spans(rows)
        packing, files = self._packing_of(shard), []
        for name in columns:
            if name == _LENGTHS:
                files.append(_span_files(spans, spans.lengths, name))
            elif name == _DOCUMENTS:
                files.append(_span_files(spans, spans.samples + self.dataset.firsts[shard], name))
            else:
                files.append(_row_files(packing, shard, table, spans, self._packed_columns[name]))
        return FilePieces.concatenate(files) if len(files) > 1 else files[0]

    def _packing_of(self, shard: int) -> Packing:
        facts = self._documents.tokenizer(self.dataset.source_of(shard))
        if (ends := facts and (facts.bos, facts.eos)) not in self._by_stored_ends:
            self._by_stored_ends[ends] = self._packing.for_source(facts)
        return self._by_stored_ends[ends]

    def _packed(self, shard: int, value_sizes: NDArray[np.uint32]) -> PackedShard:
        if (packed := self._cache.get((self._identity, shard))) is None:
            documents = self._documents
            samples = documents.samples(shard)
            sizes = value_sizes.take(samples).astype(np.int64)
            if sizes.max() == MALFORMED:
                sample = self.dataset.firsts[shard] + samples[sizes.argmax()]
                raise MalformedError(f"the tokens of the mount's sample {sample} are malformed")
            lengths = sizes // documents.dtypes[documents.column].itemsize
            packed = pack_shard(self._packing_of(shard), shard, samples, lengths)
            rows = self.firsts[shard + 1] - self.firsts[shard]
            if (packed.num_tokens, packed.num_rows) != (self._tokens[shard], rows):
                raise _disagreement(shard)
            self._cache.put((self._identity, shard), packed)
        return packed


def _row_files(
    packing: Packing, shard: int, table: ShardTable, spans: Spans, column: _PackedColumn
) -> FilePieces:
    """Each span is a piece for any `bos`, one from the shard, and one for `eos` and padding."""
    stored, width = table.columns[column.stored_name], column.width
    bos, eos = column.bos if packing.bos else b"", column.eos if packing.eos else b""
    sizes = spans.stored_lengths * width
    # The layout may have come from the scan or another column, and the bytes come from here.
    if (stored.value_sizes.take(spans.samples) != sizes).any():
        raise _disagreement(shard)
    skipped, lengths = spans.offsets * width, spans.lengths * width
    pieces = np.empty((len(lengths), 3 if bos else 2, 3), np.int64)
    if bos:
        added = np.where(skipped, 0, width)
        pieces[:, 0, SOURCE], pieces[:, 0, START], pieces[:, 0, LENGTH] = LITERAL, 0, added
        skipped += added - width
        lengths -= added
    from_shard = np.minimum(lengths, sizes - skipped)
    pieces[:, -2, SOURCE] = shard
    pieces[:, -2, START] = stored.starts.take(spans.samples) + skipped
    pieces[:, -2, LENGTH] = from_shard
    pieces[:, -1, SOURCE] = LITERAL
    pieces[:, -1, START] = len(bos)
    pieces[:, -1, LENGTH] = lengths - from_shard
    # Padding only ever follows the end of a document, so it shares a piece with the `eos`.
    if most_padding := int(spans.padding.max(initial=0)):
        pieces[spans.firsts[1:] - 1, -1, LENGTH] += spans.padding * width
    literal = bos + eos + column.pad * most_padding
    row_size, count = packing.length * width, len(spans.counts)
    all_pieces = Pieces(pieces.reshape(-1, 3), literal, count * row_size)
    return FilePieces(np.full(count, row_size), pieces.shape[1] * spans.firsts, all_pieces)


def _disagreement(shard: int) -> DamagedError:
    return DamagedError(f"shard {shard} does not have the tokens that its index or the scan counts")


def _array_column(name: str, dtype: np.dtype[Any], *shape: int) -> Column:
    spelling = ":".join(map(str, ("ndarray", dtype.name, *shape)))
    return Column(name, BareArray(spelling, dtype, shape or None))


def _span_files(spans: Spans, numbers: Ints, column: str) -> FilePieces:
    """Makes a file for each row, with a number for each of its spans."""
    dtype = _SPAN_DTYPES[column]
    starts, sizes = spans.firsts[:-1] * dtype.itemsize, spans.counts * dtype.itemsize
    content = numbers.astype(dtype).tobytes()
    return FilePieces.of_pieces(Pieces.of_arrays(LITERAL, starts, sizes, content))
