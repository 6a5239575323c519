"""Adds the columns of other datasets to a dataset, for --join, once they are shown to match."""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from mdsfs.dataset.joined import Dataset
from mdsfs.dataset.source import Source
from mdsfs.errors import DatasetError, UsageError
from mdsfs.formats.columns import check_column_count
from mdsfs.formats.conversion import converted
from mdsfs.formats.encodings.optional import Optional
from mdsfs.formats.encodings.plain import RawBytes
from mdsfs.formats.facts import TOKEN_COLUMN, Facts, TokenizerFacts, common_facts
from mdsfs.formats.framing import SizedFraming
from mdsfs.formats.join_key import JoinKey
from mdsfs.formats.joining import TOO_LARGE, JoinedSchema, Part, Rows, join_shard
from mdsfs.formats.limits import MAX_SHARD_BYTES
from mdsfs.formats.model import Column, Incoming, Ints, Schema, ShardEntry, Unpacked

_LAYOUT = 2
"""Part of the name of a cached shard. Change it if `formats.joining` lays shards out otherwise."""


@dataclass(frozen=True)
class _Join:
    other: Dataset
    names: frozenset[str]
    """The columns that it gives, which no later join replaces."""
    key: JoinKey | None
    """Set if it has the column that --join-on names."""

    def shards_of(self, samples: range) -> Iterator[tuple[int, range]]:
        """Yields each shard that holds some of these samples, and their rows in it."""
        while samples:
            shard, row = self.other.locate(samples.start)
            rows = range(row, int(self.other.samples[shard]))[: len(samples)]
            yield shard, rows
            samples = samples[len(rows) :]


def join_columns(first: Dataset, others: Sequence[Dataset], key: str | None) -> Dataset:
    """`key` is the column of --join-on. Raises `DatasetError`, or `UsageError`."""
    if key is not None and not (key in first.columns and any(key in o.columns for o in others)):
        shared = [name for name in first.columns if any(name in o.columns for o in others)]
        raise UsageError(
            f"--join-on {key!r} must be a column of both SOURCE and --join. "
            f"They share {', '.join(map(repr, shared[:20])) or 'none'}."
        )
    dataset = first
    known = _identities(first)
    for count, other in enumerate(others, 1):
        _check(dataset, other, key, known)
        dataset = _joined(first, others[:count], key)
        known |= _identities(dataset) | _identities(other)
    return dataset


def _identities(dataset: Dataset) -> set[str]:
    """Two datasets that share one of these have the same samples in the same order."""
    contents = dataset.content_fingerprints()
    found = {dataset.fingerprint, ",".join(filter(None, contents)) * all(contents)}
    if len(dataset.sources) == 1:
        found.update(dataset.sources[0].index.facts.made_from or ())
    return found - {""}


def _check(dataset: Dataset, other: Dataset, key: str | None, known: set[str]) -> None:
    url = other.sources[0].url
    if other.num_samples != dataset.num_samples:
        raise DatasetError(
            f"{url} has {other.num_samples:,} samples, so it cannot be joined to a dataset of "
            f"{dataset.num_samples:,}. A join needs one sample for each, in the same order."
        )
    if key not in other.columns and known.isdisjoint(_identities(other)):
        raise DatasetError(
            f"Nothing shows that the samples of {url} belong to these: `mdsfs convert` did not "
            "make it, one sample for one, from the top of a mount of this version of the dataset. "
            "If the dataset has changed since, convert it again. If the two do belong together, "
            "give --join-on COLUMN, with a column that both have and that tells samples apart."
        )
    for name in other.columns.keys() & dataset.columns.keys() - {key}:
        if _is_tokens(dataset.columns[name]):
            raise DatasetError(
                f"{url} would replace the token column {name!r}. Make it without that column, "
                "as with `mdsfs convert --columns`, or give the column another name."
            )


def _is_tokens(column: Column) -> bool:
    encoding = column.encoding
    return encoding.is_array and encoding.dtype is not None and encoding.dtype.kind in "iu"


def _joined(first: Dataset, others: Sequence[Dataset], key: str | None) -> Dataset:
    joins: list[_Join] = []
    taken: set[str] = set()
    for other in reversed(others):
        names = frozenset(other.columns.keys() - taken - {key})
        compared = JoinKey(key, other.sources[0].url) if key and key in other.columns else None
        joins.insert(0, _Join(other, names, compared))
        taken |= names
    check_column_count(len(taken | first.columns.keys()))
    starts = iter(first.firsts[first.first_shards].tolist())
    joiner = _Joiner(joins)
    given = [[joiner.source(source, next(starts)) for source in group] for group in first.given]
    return Dataset(given, others, first, joiner.taken)


class _Joiner:
    def __init__(self, joins: Sequence[_Join]) -> None:
        self._joins = joins
        self.taken = frozenset().union(*(join.names for join in joins))
        self._sources = [source for join in joins for source in join.other.sources]
        self._schema: Callable[..., Schema] = cache(self._make_schema)
        self._sizes_before = [np.cumsum([0, *join.other.raw_sizes]) for join in joins]
        variants = [(s.version, s.index.variant) for s in self._sources]
        keys = [(len(join.other.sources), join.key and join.key.name) for join in joins]
        self._described = _hash([_LAYOUT, variants, keys])
        self._adds_tokens = any(
            _is_tokens(join.other.columns[name]) for join in joins for name in join.names
        )

    def source(self, source: Source, start: int) -> Source:
        """`start` is the number of its first sample, which decides the rows that it is given."""
        index = source.index
        bounds = start + np.cumsum([0, *index.samples])
        firsts, numbers = bounds.tolist(), dict[Schema, int]()

        def schema_number(shard: int, own: int) -> int:
            samples = range(firsts[shard], firsts[shard + 1])
            theirs = tuple(
                tuple(dict.fromkeys(join.other.schema(n) for n, _ in join.shards_of(samples)))
                for join in self._joins
            )
            return numbers.setdefault(self._schema(index.schemas[own], theirs), len(numbers))

        own_numbers = enumerate(index.schema_numbers.tolist())
        schema_numbers = np.array([schema_number(*pair) for pair in own_numbers], np.int64)
        schemas, raw_sizes = list(numbers), index.raw_sizes + self._added_bytes(bounds)
        if raw_sizes.max(initial=0) > MAX_SHARD_BYTES:
            raise DatasetError(f"{source.url}: {TOO_LARGE}.")

        def entry(shard: int) -> ShardEntry:
            schema, samples = schemas[schema_numbers[shard]], range(*bounds[shard : shard + 2])
            found = converted(index.entry(shard), partial(self._unpack, schema, samples))
            return replace(found, schema=schema, raw_size=int(raw_sizes[shard]))

        joined = replace(
            index,
            raw_sizes=raw_sizes,
            exact_raw_sizes=False,
            schemas=schemas,
            schema_numbers=schema_numbers,
            entry=entry,
            token_counts=None if self._adds_tokens else index.token_counts,
            is_encrypted=any(s.index.is_encrypted for s in (source, *self._sources)),
            conversions={
                name: kind
                for each in (source, *self._sources)
                for name, kind in each.index.conversions.items()
            },
            variant="-" + _hash([index.variant, start, self._described]),
            facts=Facts(
                revision=index.facts.revision,
                tokenizer=self._tokenizer(index.tokenizer),
                inputs=index.facts.inputs,
            ),
        )
        return replace(source, index=joined)

    def _added_bytes(self, bounds: Ints) -> Ints:
        """Estimates each shard's share of the other datasets, as if samples had one size."""
        pairs = zip(self._joins, self._sizes_before, strict=True)
        before = np.sum([np.interp(bounds, join.other.firsts, sizes) for join, sizes in pairs], 0)
        return np.array(np.diff(before), np.int64)

    def _tokenizer(self, own: TokenizerFacts | None) -> TokenizerFacts | None:
        for join in self._joins:
            if TOKEN_COLUMN in join.names:
                each = [source.index.tokenizer for source in join.other.sources]
                if len({facts.vocabulary for facts in each if facts}) > 1:
                    raise DatasetError("The folders of --join differ in their tokenizers.")
                return common_facts(each)
        return own

    def _make_schema(self, own: Schema, theirs: Sequence[Sequence[Schema]]) -> Schema:
        added = {}
        for join, schemas in zip(self._joins, theirs, strict=True):
            each = [{column.name: column.encoding for column in s.columns} for s in schemas]
            for name in join.other.columns:
                if name in join.names and any(name in found for found in each):
                    added[name] = _one_encoding(name, [found.get(name) for found in each])
        return JoinedSchema(own, SizedFraming(list(added), list(added.values())), self.taken)

    def _unpack(
        self, schema: Schema, samples: range, own: ShardEntry, incoming: Incoming
    ) -> Unpacked:
        assert incoming.joined_rows
        parts = []
        for number, join in enumerate(self._joins):
            theirs: list[Rows] = []
            for shard, rows in join.shards_of(samples):
                content, bounds = incoming.joined_rows(number, shard, rows)
                theirs.append(Rows.of(join.other.schema(shard), content, bounds))
                if sum(len(each.content) for each in theirs) > MAX_SHARD_BYTES:
                    raise DatasetError(TOO_LARGE)
            parts.append(Part(theirs, [c for c in schema.columns if c.name in join.names]))
        pairs = zip(self._joins, parts, strict=True)
        checks = [join.key.check_for(part, samples) for join, part in pairs if join.key]
        return join_shard(own, incoming, parts, checks)


def _one_encoding(name: str, each: Sequence[object]) -> RawBytes:
    """Returns the encoding for values from several shards. None is for one without the column."""
    found = [encoding for encoding in each if isinstance(encoding, RawBytes)]
    plain = [encoding.present if isinstance(encoding, Optional) else encoding for encoding in found]
    if len({(type(e), e.name, e.dtype, e.shape) for e in plain}) > 1:
        names = " and ".join(dict.fromkeys(repr(encoding.name) for encoding in plain))
        raise DatasetError(
            f"The joined column {name!r} is stored as {names} in different shards. Swap the two "
            "datasets, or convert a mount of that one, which stores it in one way."
        )
    if len(found) < len(each) or any(encoding.is_nullable for encoding in found):
        return Optional(plain[0], nullable=True)
    return next((encoding for encoding in found if isinstance(encoding, Optional)), found[0])


def _hash(content: object) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16]
