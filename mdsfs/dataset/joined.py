"""Joins sources into one dataset, with one numbering of its shards and samples."""

import hashlib
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from mdsfs.dataset.source import Source
from mdsfs.errors import DatasetError
from mdsfs.formats.columns import common_encoding, conflict_remedy
from mdsfs.formats.limits import MAX_COLUMNS, MAX_SAMPLES, MAX_SHARDS
from mdsfs.formats.model import Column, Ints, Schema, ShardEntry, bounds_of

MAX_SOURCES = 100_000


class Dataset:
    """`given` has, for each SOURCE on the command line, the folders that it matched.

    With --join, `joins` has the datasets that the columns `added` come from, and `first` is the
    dataset without them: see `joined_columns`.
    """

    def __init__(
        self,
        given: Sequence[Sequence[Source]],
        joins: Sequence["Dataset"] = (),
        first: "Dataset | None" = None,
        added: frozenset[str] = frozenset(),
    ) -> None:
        self.given, self.joins, self._first, self.added = given, joins, first, added
        self._joined = [f"+{other.fingerprint}" for other in joins]
        self.sources = [source for group in given for source in group]
        indexes = [source.index for source in self.sources]
        self.format = _one_format(self.sources)
        self.columns = _join_columns(self.sources)
        self.modified = max(source.modified for source in self.all_sources())
        self.settled = max(source.settled for source in self.all_sources())
        self.fingerprint: str = _digest([source.version for source in self.sources] + self._joined)

        self.samples = np.concatenate([index.samples for index in indexes])
        self.raw_sizes = np.concatenate([index.raw_sizes for index in indexes])
        self.stored_sizes = np.concatenate([index.stored_sizes for index in indexes])
        self.firsts = bounds_of(self.samples)
        self.num_shards = len(self.samples)
        self.num_samples = int(self.firsts[-1])
        if self.num_shards > MAX_SHARDS or self.num_samples > MAX_SAMPLES:
            raise DatasetError(
                f"The dataset has {self.num_shards:,} shards and {self.num_samples:,} samples; "
                f"the limits are {MAX_SHARDS:,} and {MAX_SAMPLES:,}. Mount it in parts."
            )

        self.first_shards = [0, *accumulate(len(index.samples) for index in indexes)]
        bounds = [self.first_shards[n] for n in [0, *accumulate(map(len, given))]]
        self.groups = [range(start, stop) for start, stop in pairwise(bounds)]
        # Searching a memoryview gives plain ints, at a fraction of the cost of a numpy call.
        self._firsts = self.firsts.data

    @property
    def first(self) -> "Dataset":
        return self._first or self

    def all_sources(self) -> list[Source]:
        """Its own, and then those of its joins."""
        return [source for dataset in (self, *self.joins) for source in dataset.sources]

    def source_fingerprints(self) -> list[str]:
        """One for each SOURCE, which the SOURCEs after it do not change.

        It covers the numbers of its first shard and sample, since orders and lists depend on them.
        """
        return [
            self._digest_at(shards, [source.version for source in sources] + self._joined)
            for sources, shards in zip(self.given, self.groups, strict=True)
        ]

    def content_fingerprints(self) -> list[str | None]:
        """Like `source_fingerprints`, but the same for a copy. None where a shard has no hash."""
        found, joined = [], self.all_sources()[len(self.sources) :]
        for own, shards in zip(self.given, self.groups, strict=True):
            sources = [*own, *joined]
            hashes = [each for source in sources if (each := source.index.content_hash)]
            found.append(self._digest_at(shards, hashes) if len(hashes) == len(sources) else None)
        return found

    def _digest_at(self, shards: range, words: Sequence[str]) -> str:
        return _digest([f"{shards.start} {self.firsts[shards.start]}", *words])

    def sources_with(self, firsts: Ints) -> list[Source]:
        """Returns the sources that a view has rows of. `firsts` bounds each shard's rows there."""
        counts = np.diff(firsts[self.first_shards])
        return [self.sources[number] for number in np.flatnonzero(counts).tolist()]

    def given_for(self, groups: Sequence[range]) -> list[Sequence[Source]]:
        """Returns the folders of each of some SOURCEs, which are named by their shards."""
        by_shards = dict(zip(self.groups, self.given, strict=True))
        return [by_shards[shards] for shards in groups]

    def beginnings(self) -> dict[str, int]:
        """The fingerprint and samples of the first source, of the first two, and so on.

        A join changes no sample's number, so these are without the joins, and the last with them.
        """
        found, digest = dict[str, int](), hashlib.sha256()
        for source, stop in zip(self.sources, self.first_shards[1:], strict=True):
            digest.update(f"{' ' if found else ''}{source.version}".encode())
            found[digest.hexdigest()[:32]] = int(self.firsts[stop])
        return found | {self.fingerprint: self.num_samples}

    def locate(self, sample: int) -> tuple[int, int]:
        """The shard that holds a sample, and its row there."""
        shard = bisect_right(self._firsts, sample) - 1
        return shard, sample - self._firsts[shard]

    def within_source(self, shard: int) -> tuple[Source, int]:
        """A shard's source, and its number there."""
        number = bisect_right(self.first_shards, shard) - 1
        return self.sources[number], shard - self.first_shards[number]

    def source_of(self, shard: int) -> Source:
        return self.within_source(shard)[0]

    def entry(self, shard: int) -> ShardEntry:
        source, number = self.within_source(shard)
        return source.index.entry(number)

    def schema(self, shard: int) -> Schema:
        source, number = self.within_source(shard)
        return source.index.schemas[int(source.index.schema_numbers[number])]

    def shards_with(self, column: str) -> NDArray[np.bool_]:
        found = []
        for source in self.sources:
            has = [any(c.name == column for c in schema.columns) for schema in source.index.schemas]
            found.append(np.array(has, np.bool_)[source.index.schema_numbers])
        return np.concatenate(found)


def _digest(words: Sequence[str]) -> str:
    return hashlib.sha256(" ".join(words).encode()).hexdigest()[:32]


def _one_format(sources: Sequence[Source]) -> str:
    """The shards of mosaicml-streaming may mix, and then give a name such as `json+mds`."""
    first = sources[0]
    for source in sources:
        if (source.index.format == "litdata") != (first.index.format == "litdata"):
            raise DatasetError(
                f"{first.url} is in the {first.index.format} format and {source.url} in "
                f"{source.index.format}. Mount them apart."
            )
    return "+".join(sorted({name for s in sources for name in s.index.format.split("+")}))


def _join_columns(sources: Sequence[Source]) -> dict[str, Column]:
    found: dict[str, tuple[Column, str]] = {}
    for source in sources:
        for schema in source.index.schemas:
            for column in schema.columns:
                first, url = found.setdefault(column.name, (column, source.url))
                ours, theirs = first.encoding, column.encoding
                if (common := common_encoding(ours, theirs)) is None:
                    raise DatasetError(
                        f"Column {column.name!r} is {ours.name!r} in {url} but {theirs.name!r} in "
                        f"{source.url}. {conflict_remedy(column.name, ours, theirs)}"
                    )
                if common is not ours:
                    found[column.name] = Column(column.name, common), url
        if len(found) > MAX_COLUMNS:
            raise DatasetError(f"The sources have more than {MAX_COLUMNS:,} columns, the limit.")
    return {name: column for name, (column, _) in found.items()}
