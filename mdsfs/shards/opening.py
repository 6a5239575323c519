"""Sets up all that lends a dataset's shards, and takes it down again."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import partial

import trio

from mdsfs.cache.folder import CacheFolder
from mdsfs.cache.space import smallest_budget
from mdsfs.options import Options
from mdsfs.shards.provider import Shards
from mdsfs.shards.retry import in_thread
from mdsfs.shards.target import Holdings
from mdsfs.shards.versions import read_versions
from mdsfs.watch.counters import Counters
from mdsfs.watch.trace import Trace


@asynccontextmanager
async def open_shards(
    sources: Sequence[str], options: Options, counters: Counters, trace: Trace | None = None
) -> AsyncIterator[Shards]:
    versions = await read_versions(sources, options, counters)
    folder = CacheFolder(options.cache_dir, counters)
    try:
        minimum = smallest_budget(versions.dataset, range_reads=options.range_reads)
        await in_thread(partial(folder.join, options.cache_size, minimum))
        await in_thread(partial(versions.record, folder))
        held = Holdings(versions.dataset, folder, trace or Trace(None))
        del versions
        async with trio.open_nursery() as nursery:
            shards = Shards(held, options, counters, nursery)
            shards.spawn(shards.tidy)
            try:
                yield shards
            finally:
                nursery.cancel_scope.cancel()
                with trio.move_on_after(1, shield=True):
                    await shards.close()
    finally:
        folder.leave()
