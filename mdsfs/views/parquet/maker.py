"""Makes a shard's Parquet file in the cache, with a small pool of workers."""

import os
import random
from collections.abc import AsyncIterator, Generator
from contextlib import asynccontextmanager, closing
from functools import partial

import trio
import xxhash
from trio.from_thread import check_cancelled

from mdsfs import __version__
from mdsfs.cache.derived import BusyError, DerivedFile, find_derived, write_derived
from mdsfs.cache.files import PARQUET_PREFIX
from mdsfs.cache.folder import cache_failure, shard_name
from mdsfs.cache.space import footprint, room_for
from mdsfs.errors import CacheError, MdsfsError, TryAgainError
from mdsfs.shards.retry import in_thread
from mdsfs.shards.shard import FileShard, OpenShard
from mdsfs.views.context import Context
from mdsfs.views.parquet.columns import Job, parquet_columns, stored_columns
from mdsfs.views.parquet.worker import ParquetWorker, WorkerDiedError

_MAX_WORKERS = 3
"""Each takes one of the provider's threads, and the others must be left for reads."""
_IDLE_SECONDS = 10.0
_MAX_DEATHS = 2


class ParquetMaker:
    def __init__(self, context: Context) -> None:
        self._dataset = context.dataset
        self._shards = context.shards
        self._cache = context.opened.cache
        self._timeout = context.options.fetch_timeout
        self._nursery = context.nursery
        self._columns = parquet_columns(context.dataset.columns)
        variants = [source.index.variant for source in context.dataset.sources]
        described = repr((__version__, context.dataset.fingerprint, variants, self._columns))
        self._version = PARQUET_PREFIX + xxhash.xxh3_128_hexdigest(described.encode())[:24]
        self._limiter = trio.CapacityLimiter(min(_MAX_WORKERS, len(os.sched_getaffinity(0))))
        self._idle: dict[object, ParquetWorker] = {}

    async def find(self, shard: int, tag: str) -> DerivedFile | None:
        """The cached file, if it was made from the shard with this tag."""
        return await in_thread(partial(find_derived, self._cache, self._name(shard), _origin(tag)))

    async def make(self, shard: int) -> tuple[DerivedFile, str]:
        """Returns the file, which another mount may have made already, and the shard's tag."""
        # This fetches the shard before a worker is taken, so a cold one holds up no other.
        tag = await self._shards.use(shard, lambda s: s.tag, whole=True)
        deadline, pause, deaths = trio.current_time() + self._timeout, 0.05, 0
        while (file := await self.find(shard, tag)) is None:
            try:
                async with self._worker() as worker:
                    convert = partial(self._convert, worker, tag)
                    file = await self._shards.use(shard, convert, whole=True)
                break
            except WorkerDiedError:
                if (deaths := deaths + 1) == _MAX_DEATHS:
                    raise
            except BusyError as busy:
                self._check_room(shard, busy.size, deadline)
            # Two files that are being made can each hold the room that the other needs.
            await trio.sleep(random.uniform(0, pause := min(2 * pause, 2)))
        # The Parquet file is the smaller, and is all that a query needs from now on.
        self._shards.release(shard, finished=True)
        return file, tag

    def _name(self, shard: int) -> str:
        return f"{self._version}-{shard:06d}.shard"

    def _check_room(self, shard: int, size: int, deadline: float) -> None:
        if room_for(self._dataset, shard) + footprint(size) > self._cache.budget:
            raise CacheError(
                f"shard {shard} and its Parquet file do not fit in the cache together. "
                "Raise --cache-size."
            )
        if trio.current_time() > deadline:
            raise TryAgainError(
                f"the cache had no room for the Parquet file of shard {shard} in "
                f"{self._timeout:g} s. Raise --cache-size, or free space on its disk."
            )

    def _convert(self, worker: ParquetWorker, tag: str, shard: OpenShard) -> DerivedFile:
        assert isinstance(shard, FileShard), "a whole shard is always in a file"
        first = int(self._dataset.firsts[shard.number])
        stored = stored_columns(shard.entry.schema, shard.table())
        job = Job(self._columns, stored, range(first, first + shard.entry.samples))

        def blocks() -> Generator[bytes, None, None]:
            try:
                yield from worker.convert(job, shard.fd, self._timeout, check_cancelled)
            except MdsfsError as error:
                raise type(error)(f"shard {shard.number}: {error}") from error
            shard.confirm()  # A file that was made from a stale shard must never be published.

        name, keep = self._name(shard.number), {shard_name(self._dataset, shard.number)}
        try:
            with closing(blocks()) as made:
                return write_derived(self._cache, name, _origin(tag), made, keep)
        except (TryAgainError, FileNotFoundError):
            raise BusyError(0) from None  # The disk is full, or the cache was emptied.
        except OSError as error:
            failure = cache_failure(f"cannot write in {self._cache.root}", error)
            raise (BusyError(0) if isinstance(failure, TryAgainError) else failure) from error

    @asynccontextmanager
    async def _worker(self) -> AsyncIterator[ParquetWorker]:
        async with self._limiter:
            worker = self._idle.popitem()[1] if self._idle else ParquetWorker()
            # After a failure it is not used again, since an abandoned thread may still hold it.
            yield worker
            self._idle[key := object()] = worker
            self._nursery.start_soon(self._stop_if_idle, key)

    async def _stop_if_idle(self, key: object) -> None:
        await trio.sleep(_IDLE_SECONDS)
        if (worker := self._idle.pop(key, None)) is not None:
            await in_thread(worker.stop)


def _origin(tag: str) -> str:
    """No shard has such a tag, so nothing can take the file for a shard."""
    return f"parquet of {tag}"
