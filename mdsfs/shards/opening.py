"""Opens and closes a dataset, and the shard provider for it."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import replace
from functools import partial

import msgspec
import trio

from mdsfs.cache.decrypted import DecryptedNote, remove_decrypted
from mdsfs.cache.folder import CacheFolder
from mdsfs.cache.saved_sources import SavedSource, save_source
from mdsfs.cache.space import smallest_budget
from mdsfs.dataset import join_start
from mdsfs.dataset.joined import Dataset
from mdsfs.options import Options
from mdsfs.runtime.journal import Journal
from mdsfs.shards.fetch.context import LoadContext, OpenDataset, ScanCheck
from mdsfs.shards.fetch.reuse import earlier_names
from mdsfs.shards.provider import Shards
from mdsfs.shards.retry import in_thread
from mdsfs.shards.versions.choice import read_sources
from mdsfs.shards.versions.restart import restore_dataset, save_dataset
from mdsfs.watch.counters import Counters
from mdsfs.watch.trace import Trace

__all__ = ["OpenDataset", "open_dataset", "open_shards"]


@asynccontextmanager
async def open_dataset(
    sources: Sequence[str],
    options: Options,
    counters: Counters,
    trace: Trace | None = None,
    *,
    journal: Journal | None = None,
    pin_times: Callable[[str, list[int]], list[int]] = lambda fingerprint, times: times,
) -> AsyncIterator[OpenDataset]:
    """Reads the indexes, and joins the users of the cache folder.

    If the journal holds a dataset, that version is opened, without the store or the cache.
    Otherwise `pin_times` is given the fingerprint and each source's `not_after`, and gives the
    times to use in their place.
    """
    cache = CacheFolder(options.cache_dir, counters)
    try:
        restored = None if journal is None else restore_dataset(journal, sources, options)
        if restored is None:
            dataset, saved = await read_sources(sources, options, counters)
            if options.join_on is not None:
                with trio.move_on_after(join_start.SECONDS):
                    await in_thread(partial(join_start.check_start, dataset, options.join_on))
            moments = [source.not_after for source in dataset.all_sources()]
            times = iter(pin_times(dataset.fingerprint, moments))
            for each in dataset, *dataset.joins:
                each.sources = [replace(source, not_after=next(times)) for source in each.sources]
            earlier = await in_thread(partial(_join_cache, cache, dataset, saved, options))
            if journal is not None:
                save_dataset(journal, dataset, saved, earlier)
            del saved
        else:
            dataset, earlier = restored
            await in_thread(partial(cache.rejoin, options.cache_size))
        with closing(_note_decrypted(dataset, options, journal)) as note:
            trace = trace or Trace(None)
            yield OpenDataset(dataset, cache, options, counters, trace, journal, earlier, note)
    finally:
        cache.leave()


def _note_decrypted(dataset: Dataset, options: Options, journal: Journal | None) -> DecryptedNote:
    """Under --offline the shards were kept on purpose, and could not be fetched again."""
    passing = [] if options.keep_decrypted else [s for s in dataset.all_sources() if s.store]
    versions = [source.version for source in passing if source.index.is_encrypted]
    note = DecryptedNote(options.cache_dir, versions, journal)
    with suppress(OSError):  # Each download tries again, and fails without it.
        note.write()
    return note


def _join_cache(
    cache: CacheFolder, dataset: Dataset, saved: Sequence[SavedSource], options: Options
) -> dict[str, str]:
    """Saves each SOURCE for --offline, and gives the earlier names of their shards."""
    remove_decrypted(cache.root)
    cache.join(options.cache_size, smallest_budget(dataset, range_reads=options.range_reads))
    found: dict[str, str] = {}
    owners = [dataset] * len(dataset.given) + list(dataset.joins)
    for source, owner in zip(saved, owners, strict=True):
        found |= (names := earlier_names(cache.root, source, owner, options))
        save_source(cache, msgspec.structs.replace(source, earlier_names=names))
    return found


@asynccontextmanager
async def open_shards(opened: OpenDataset, scan: ScanCheck | None = None) -> AsyncIterator[Shards]:
    context = LoadContext(opened, scan)
    async with trio.open_nursery() as nursery:
        try:
            yield Shards(context, nursery)
        finally:
            nursery.cancel_scope.cancel()
            with trio.move_on_after(1, shield=True):
                await context.uses.save()
