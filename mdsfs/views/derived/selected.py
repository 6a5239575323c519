"""A selection as a dataset: some of the mount's samples and columns, in the mount's order."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property
from typing import Any

import numpy as np
import trio
import xxhash

from mdsfs.errors import BadNameError
from mdsfs.formats.model import Column
from mdsfs.plans.caches import GrowingCache
from mdsfs.plans.hashing import Hashes, hash_texts
from mdsfs.plans.names import quote_names
from mdsfs.plans.selection import WHOLE, Selection, parse_selection
from mdsfs.plans.slices import entry_keys, files_in_slice, is_numbered, make_slice, needs_entry_keys
from mdsfs.plans.subset import KeptRows, Subset
from mdsfs.runtime.journal import MemoryJournal
from mdsfs.views.context import Context
from mdsfs.views.dataset_view import Rows
from mdsfs.views.derived.lists import Lists, SampleList
from mdsfs.views.derived.step import Step, fingerprint_of, narrow_fingerprints
from mdsfs.views.stored_view import StoredView

_KEPT_ROWS_BYTES = 32 << 20


class SelectedView(StoredView):
    def __init__(
        self,
        context: Context,
        columns: Mapping[str, Column],
        groups: Sequence[range],
        subset: Subset,
    ) -> None:
        super().__init__(context, columns, subset.firsts, groups)
        self.subset = subset

    def stored_rows(self, shard: int, rows: Rows) -> Rows:
        if isinstance(rows, int):
            return int(self.subset.rows(shard, np.array([rows]))[0])
        return self.subset.rows(shard, rows)

    def stored_bytes(self) -> int:
        if len(self.columns) == len(self.dataset.columns):
            return super().stored_bytes()
        # The index does not say how much of a sample its columns of variable size take.
        return self.count * sum(column.encoding.value_size or 0 for column in self.columns.values())


class Selector:
    """Opens the selections of one mount."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._dataset = context.dataset
        self._kept_rows = GrowingCache[KeptRows](_KEPT_ROWS_BYTES)
        self._lists = Lists(
            context.options.lists_dir,
            context.dataset.beginnings() if context.options.lists_dir else {},
            context.dataset.columns,
            context.opened.journal or MemoryJournal(),
            context.counters,
        )
        self._entry_keys = cache(self._hash_entries)
        # Each takes tens of megabytes while it opens, and more threads would only share the GIL.
        self._limiter = trio.CapacityLimiter(2)

    async def open(self, name: str) -> Step:
        """Raises `BadNameError`."""
        selection = parse_selection(name)
        columns, sources = self._columns(selection), self._sources(selection)
        if selection.version is None:
            self._refuse_unstable_slice(selection, sources)
            selection = replace(selection, version=1)
        listed = await self._lists.union(selection.listed, keep=selection.excepted)
        excepted = await self._lists.union(selection.excepted, keep=selection.listed)
        samples_key = fingerprint_of(
            self._dataset.fingerprint,
            selection.version,
            sources,
            [str(fraction) for fraction in selection.slice],
            selection.seed,
            selection.by,
            listed and listed.digest,
            excepted and excepted.digest,
        )
        groups = [self._dataset.groups[source] for source in sources]
        subset = await trio.to_thread.run_sync(
            self._subset, selection, groups, listed, excepted, samples_key,
            abandon_on_cancel=True, limiter=self._limiter,
        )  # fmt: skip
        keys: dict[str, Any] = {
            "columns": list(columns),
            "sources": sources,
            "slice": [float(fraction) for fraction in selection.slice],
            "seed": selection.seed,
            "by": selection.by,
            "list": _one_or_several(selection.listed),
            "except": _one_or_several(selection.excepted),
            "version": selection.version,
        }
        view = SelectedView(self._context, columns, groups, subset)
        by_source = await trio.to_thread.run_sync(
            self._source_fingerprints, selection, sources, (listed, excepted),
            abandon_on_cancel=True, limiter=self._limiter,
        )  # fmt: skip
        fingerprint = fingerprint_of(samples_key, sorted(columns))
        return Step(view, fingerprint, *by_source, {"selection": keys})

    def _source_fingerprints(
        self, selection: Selection, sources: Sequence[int], lists: Sequence[SampleList | None]
    ) -> tuple[list[str], list[str | None]]:
        """Each covers only that SOURCE's columns and its part of each list.

        A SOURCE that is added later may bring new columns, a longer list, or the first `except`.
        """
        dataset, rules = self._dataset, []
        for source in sources:
            shards = dataset.groups[source]
            bounds = dataset.firsts[[shards.start, shards.stop]]
            listed, excepted = (
                None if each is None else each.numbers[slice(*each.numbers.searchsorted(bounds))]
                for each in lists
            )
            if excepted is not None and not len(excepted):
                excepted = None
            digests = [
                None if part is None else xxhash.xxh3_128_hexdigest(part.data)
                for part in (listed, excepted)
            ]
            schemas = (
                schema for folder in dataset.given[source] for schema in folder.index.schemas
            )
            columns = {column.name for schema in schemas for column in schema.columns}
            kept = sorted(columns & (selection.columns or columns))
            cut = [str(fraction) for fraction in selection.slice], selection.seed, selection.by
            rules.append((selection.version, *cut, *digests, kept))
        wholes, contents = dataset.source_fingerprints(), dataset.content_fingerprints()
        return narrow_fingerprints(
            [wholes[n] for n in sources], [contents[n] for n in sources], rules
        )

    def _columns(self, selection: Selection) -> Mapping[str, Column]:
        known = self._dataset.columns
        if selection.columns is None:
            return known
        if unknown := selection.columns - known.keys():
            raise BadNameError(
                f"there is no column {min(unknown)!r}; the columns are {quote_names(list(known))}"
            )
        return {name: column for name, column in known.items() if name in selection.columns}

    def _sources(self, selection: Selection) -> list[int]:
        count = len(self._dataset.groups)
        sources = sorted(selection.sources or range(count))
        if sources[-1] >= count:
            raise BadNameError(
                f"there is no source {sources[-1]}: those on the command line are numbered from 0 "
                f"to {count - 1}, and one with a * counts once"
            )
        return sources

    def _refuse_unstable_slice(self, selection: Selection, sources: Sequence[int]) -> None:
        """Version 2 cannot be the default: it would change the slices of runs that have begun."""
        for number in sources if needs_entry_keys(selection) else ():
            index = self._dataset.given[number][0].index
            if index.format == "parquet" and not is_numbered(index.names()):
                raise BadNameError(
                    f"the Parquet files of source {number} are not numbered from 0, so a new "
                    "file could move held-out samples into training. Add version=2 to each slice, "
                    "which prevents that. If you have already trained on slices of this mount, add "
                    "version=1 instead, and give any newer files as a source of their own"
                )

    def _subset(
        self,
        selection: Selection,
        groups: Sequence[range],
        listed: SampleList | None,
        excepted: SampleList | None,
        key: str,
    ) -> Subset:
        only, without = (None if each is None else each.numbers for each in (listed, excepted))
        if needs_entry_keys(selection) and self._path_keys is not None:
            files = files_in_slice(selection, self._path_keys)
            only = files if only is None else np.intersect1d(only, files, assume_unique=True)
            selection = replace(selection, slice=WHOLE)
        entries = None
        if needs_entry_keys(selection):
            entries = self._entry_keys(selection.version)
        sliced = make_slice(selection, self._dataset.samples, groups, entries)
        return Subset(sliced, self._dataset.firsts, only, without, key, self._kept_rows)

    @cached_property
    def _path_keys(self) -> Hashes | None:
        """With --files, all SOURCEs make one source."""
        paths = self._dataset.sources[0].index.paths
        return hash_texts(paths()) if paths else None

    def _hash_entries(self, version: int | None) -> Hashes:
        return entry_keys(
            (0 if version == 2 and index.format == "parquet" else place, *entry)
            for index in (source.index for source in self._dataset.sources)
            for place, entry in enumerate(
                zip(index.samples.tolist(), index.stated_sizes.tolist(), index.names(), strict=True)
            )
        )


def _one_or_several(names: Sequence[str]) -> str | list[str] | None:
    return list(names) if len(names) > 1 else names[0] if names else None
