"""Decides which version of each SOURCE is served: the store's or, offline, the last one cached."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import trio
import zstandard

from mdsfs.cache.saved_sources import (
    SavedFolder,
    SavedSource,
    pack_index,
    read_saved_source,
    saved_source_path,
)
from mdsfs.dataset.files_in_place import list_files
from mdsfs.dataset.joined import MAX_SOURCES, Dataset
from mdsfs.dataset.joined_columns import join_columns
from mdsfs.dataset.nearby import explain_missing_index, how_to_convert
from mdsfs.dataset.parquet_files import find_parquet_files
from mdsfs.dataset.parsing import parse_source_index, run_probe
from mdsfs.dataset.patterns import check_matches
from mdsfs.dataset.source import (
    Source,
    download_index,
    settling_time,
    version_of,
)
from mdsfs.errors import CacheError, DatasetError, MissingError, UsageError
from mdsfs.formats.limits import MAX_SHARDS
from mdsfs.formats.model import Index
from mdsfs.formats.probes import ProbeNeededError, add_probe
from mdsfs.options import INDEX_NAME, Options
from mdsfs.shards.blocking import Retries
from mdsfs.shards.retry import in_thread, retry_in_thread
from mdsfs.shards.together import together
from mdsfs.stores.file_names import is_json_lines
from mdsfs.stores.model import FileInfo, Store
from mdsfs.stores.settings import check_one_recipient
from mdsfs.stores.sources import endpoints_of, open_source
from mdsfs.stores.urls import earlier_index, locate, public_name
from mdsfs.watch.counters import Counters


async def read_dataset(sources: Sequence[str], options: Options) -> Dataset:
    """Reads only the indexes, and writes nothing."""
    return (await read_sources(sources, options, Counters()))[0]


async def read_sources(
    sources: Sequence[str], options: Options, counters: Counters
) -> tuple[Dataset, list[SavedSource]]:
    """Gives the dataset, and each SOURCE and then each --join in the form in which it is saved."""
    check_one_recipient([*sources, *options.join, *filter(None, [options.scan_file])], options)
    reader = _Reader(options, counters)
    if options.files:
        dataset = Dataset([await reader.read_files(sources)])
    elif options.order:
        raise UsageError(
            "--order is for --files. To shuffle a dataset, read shuffled/ in its mount."
        )
    else:
        dataset = Dataset([await reader.read(source) for source in sources])
    # --index-name is for a SOURCE only. It names an earlier version, which a join does not have.
    joins = _Reader(replace(options, index_name=INDEX_NAME), counters)
    others = [Dataset([await joins.read(other)]) for other in options.join]
    dataset = await in_thread(partial(join_columns, dataset, others, options.join_on))
    for name in options.column_dtype.keys() - dataset.columns.keys():
        names = ", ".join(map(repr, list(dataset.columns)[:20]))
        raise UsageError(f"--column-dtype names {name!r}, but the columns are: {names}.")
    expected = options.expect_fingerprint
    if expected is not None and expected.strip().lower() != dataset.fingerprint:
        raise DatasetError(
            f"The dataset's fingerprint is {dataset.fingerprint}, but {expected} is expected: "
            "it has been replaced, or is reached by another URL or endpoint."
        )
    return dataset, reader.saved + joins.saved


class _Reader:
    def __init__(self, options: Options, counters: Counters) -> None:
        self._options = options
        self._counters = counters
        self._parsing = trio.Lock()
        """Indexes are parsed one at a time, since each may take much memory."""
        self._index_name = options.index_name
        """That of the SOURCE which is being read."""
        self._folders = 0
        self._shards = 0
        self.saved: list[SavedSource] = []

    async def read(self, source: str) -> list[Source]:
        name = public_name(source)
        self._index_name = index_name = earlier_index(source) or self._options.index_name
        saved_name = name if index_name == INDEX_NAME else f"{name}/{index_name}"
        if self._options.offline:
            # The saved index is filed under the endpoint, which only an opened store knows. A `*`
            # would need a listing, so it is replaced.
            probe = await in_thread(lambda: open_source(source.replace("*", "_"), self._options))
            if probe[0].local_path(index_name) is None:
                return self._read_saved(saved_name, probe[0].endpoint)
        try:
            stores = await retry_in_thread(
                lambda reached: open_source(source, self._options), self._options, self._counters
            )
        except MissingError:
            if parquet := await self._read_parquet(source):
                return [parquet]
            if is_json_lines(name):
                raise MissingError(how_to_convert(name)) from None
            raise
        self._folders += len(stores)
        if self._folders > MAX_SOURCES:
            raise DatasetError(f"The sources match more than {MAX_SOURCES:,} folders, the limit.")
        outcomes = await self._read_all(stores)
        found = [outcome for outcome in outcomes if not isinstance(outcome, MissingError)]
        if not found:
            if parquet := await self._read_parquet(source):
                return [parquet]
            if "*" in name or not isinstance(outcomes[0], MissingError):
                raise MissingError(
                    f"No folder that matches {name} holds an {index_name} or a Parquet file."
                )
            explain = partial(explain_missing_index, stores[0], index_name, outcomes[0], seconds=4)
            with trio.move_on_after(5):
                raise await in_thread(explain)
            raise outcomes[0]
        if len(stores) > 1:
            without = [
                stores[n] for n, each in enumerate(outcomes) if isinstance(each, MissingError)
            ]
            check = partial(check_matches, [one.url for one, _ in found], without, self._options)
            await retry_in_thread(check, self._options, self._counters)
        self.saved.append(SavedSource(saved_name, stores[0].endpoint, [kept for _, kept in found]))
        return [one for one, _ in found]

    async def read_files(self, sources: Sequence[str]) -> list[Source]:
        """The files of all the SOURCEs make one source, as they make one dataset in `convert`."""
        options, places = self._options, [locate(source) for source in sources]
        if options.index_name != INDEX_NAME:
            raise UsageError("--files reads no index, so it takes no --index-name.")
        flags = "--files --order name" if options.order == "name" else "--files"
        name = " ".join([flags, *(place.url for place in places)])
        endpoint = " ".join(await in_thread(partial(endpoints_of, sources, options)))
        if options.offline and any((place.archive or place).scheme != "file" for place in places):
            return self._read_saved(name, endpoint)
        store, data, info, version = await in_thread(
            partial(list_files, sources, options, Retries(options.fetch_timeout))
        )
        parse = partial(self._parse_source, store, version, info, settling_time(info), data)
        read, kept = await in_thread(parse)
        self.saved.append(SavedSource(name, endpoint, [kept]))
        return [read]

    async def _read_parquet(self, source: str) -> Source | None:
        """Reads a SOURCE that has no index. Returns None if it has no Parquet files either."""
        options, name = self._options, public_name(source)
        if self._index_name != INDEX_NAME:
            return None
        found = await retry_in_thread(
            partial(find_parquet_files, source, options), options, self._counters
        )
        if found is None:
            return None
        # The import is here so that it does not slow the start of an MDS mount.
        from mdsfs.shards.versions.footers import index_from_footers

        earlier = await in_thread(partial(self._saved_index, name, found.store.endpoint))
        data, info, version = await index_from_footers(found, earlier, options, self._counters)
        parse = partial(self._parse_source, found.store, version, info, settling_time(info), data)
        read, kept = await in_thread(parse)
        self.saved.append(SavedSource(name, found.store.endpoint, [kept]))
        return read

    def _saved_index(self, name: str, endpoint: str) -> bytes:
        """The first index that the cache has of a SOURCE, or nothing."""
        with suppress(OSError, zstandard.ZstdError):
            saved = read_saved_source(saved_source_path(self._options.cache_dir, name, endpoint))
            if saved and saved.folders:
                return saved.folders[0].unpack_index()
        return b""

    async def _read_all(
        self, stores: Sequence[Store]
    ) -> list[tuple[Source, SavedFolder] | MissingError]:
        outcomes: dict[int, tuple[Source, SavedFolder] | MissingError] = {}

        async def read(number: int) -> None:
            try:
                outcomes[number] = await self._read_one(stores[number])
            except MissingError as error:
                outcomes[number] = error

        await together(range(len(stores)), read, self._options.max_downloads)
        return [outcomes[number] for number in range(len(stores))]

    async def _read_one(self, store: Store) -> tuple[Source, SavedFolder]:
        data, info = await retry_in_thread(
            partial(download_index, store, self._index_name), self._options, self._counters
        )
        settled = settling_time(info)
        version = await in_thread(partial(version_of, store, data, info))

        async def parse(index: bytes) -> tuple[Source, SavedFolder]:
            async with self._parsing:
                return await in_thread(
                    partial(self._parse_source, store, version, info, settled, index)
                )

        try:
            return await parse(data)
        except ProbeNeededError as needed:
            probe = partial(run_probe, needed, store, info.now)
        return await parse(
            add_probe(data, await retry_in_thread(probe, self._options, self._counters))
        )

    def _parse_source(
        self, store: Store, version: str, info: FileInfo, settled: float, data: bytes
    ) -> tuple[Source, SavedFolder]:
        index, modified = self._parse(store.url, data, can_probe=True), info.modified or 0
        is_local = store.local_path(self._index_name) is not None
        in_place = is_local and not self._options.copy_local
        source = Source(
            store.url,
            store,
            index,
            version,
            modified,
            info.tag,
            info.now,
            in_place,
            settled,
        )
        return source, SavedFolder(
            store.url, version, modified, len(index.samples), pack_index(data)
        )

    def _parse(self, url: str, data: bytes, can_probe: bool = False) -> Index:
        index = parse_source_index(url, data, self._options, can_probe)
        self._shards += len(index.samples)
        if self._shards > MAX_SHARDS:
            raise DatasetError(f"The sources have more than {MAX_SHARDS:,} shards, the limit.")
        return index

    def _read_saved(self, name: str, endpoint: str) -> list[Source]:
        root = self._options.cache_dir
        absent = f"The cache in {root} has no index of {name}"
        try:
            saved = read_saved_source(saved_source_path(root, name, endpoint))
            if saved is None:
                raise CacheError(f"{absent}. Mount or warm it once without --offline.")
            self.saved.append(saved)
            return [
                Source(f.url, None, self._parse(f.url, f.unpack_index()), f.version, f.modified)
                for f in saved.folders
            ]
        except (OSError, zstandard.ZstdError) as error:
            raise CacheError(f"{absent} that can be read: {error}") from error
