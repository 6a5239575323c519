"""Opens and closes a dataset, and the shard provider for it."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial

import trio

from mdsfs.cache.folder import CacheFolder
from mdsfs.cache.saved_sources import save_source
from mdsfs.cache.space import smallest_budget
from mdsfs.options import Options
from mdsfs.shards.provider import Shards
from mdsfs.shards.retry import in_thread
from mdsfs.shards.versions import read_sources
from mdsfs.shards.wanted import LoadContext, OpenDataset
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
    pin_times: Callable[[str, list[int]], list[int]] = lambda fingerprint, times: times,
) -> AsyncIterator[OpenDataset]:
    """Reads the indexes, and joins the users of the cache folder.

    `pin_times` is given the fingerprint and each source's `not_after`, and gives the times to use.
    """
    dataset, to_save = await read_sources(sources, options, counters)
    times = pin_times(dataset.fingerprint, [source.not_after for source in dataset.sources])
    dataset.sources = [replace(s, not_after=t) for s, t in zip(dataset.sources, times, strict=True)]
    cache = CacheFolder(options.cache_dir, counters)
    try:
        minimum = smallest_budget(dataset, range_reads=options.range_reads)
        await in_thread(partial(cache.join, options.cache_size, minimum))
        while to_save:
            await in_thread(partial(save_source, cache, to_save.pop(0)))
        yield OpenDataset(dataset, cache, options, counters, trace or Trace(None))
    finally:
        cache.leave()


@asynccontextmanager
async def open_shards(
    opened: OpenDataset, scanned_tag: Callable[[int], str] | None = None
) -> AsyncIterator[Shards]:
    """`scanned_tag` gives the tag that a scan recorded for a shard, which must then match."""
    context = LoadContext(opened, scanned_tag)
    async with trio.open_nursery() as nursery:
        try:
            yield Shards(context, nursery)
        finally:
            nursery.cancel_scope.cancel()
            with trio.move_on_after(1, shield=True):
                await context.uses.save()
