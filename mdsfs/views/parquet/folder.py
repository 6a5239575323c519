"""The Parquet files as nodes. A file that is made again must come out as it did before."""

import logging
import math
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import msgspec
import trio

from mdsfs.cache.derived import DerivedFile
from mdsfs.errors import ReplacedError, TryAgainError
from mdsfs.prefetch.sequential import SequentialPrefetcher
from mdsfs.runtime.journal import MemoryJournal
from mdsfs.runtime.once import Once
from mdsfs.views.context import Context
from mdsfs.views.nodes import File, Folder, Naming, Series
from mdsfs.views.parquet.maker import ParquetMaker

log = logging.getLogger(__name__)
T = TypeVar("T")


class _Served(msgspec.Struct, frozen=True):
    """What a mount has shown of one file. It is kept in the journal, for the next daemon too."""

    tag: str
    xxh3: str
    sizes: list[int]
    """The size of each revision. Only the last can be read."""


def parquet_folder(context: Context, prefetcher: SequentialPrefetcher) -> Folder:
    return Folder(series=_ParquetFiles(context, prefetcher))


class _ParquetFiles(Series):
    is_revised = True

    def __init__(self, context: Context, prefetcher: SequentialPrefetcher) -> None:
        super().__init__(context.dataset.num_shards, Naming(6, ".parquet"), in_subfolders=False)
        self._samples = context.dataset.samples
        self._maker = ParquetMaker(context)
        self._prefetcher = prefetcher
        self._journal = context.opened.journal or MemoryJournal()
        self._timeout = context.options.fetch_timeout
        self._checked: dict[int, DerivedFile] = {}
        self._once = Once()

    def file(self, number: int) -> File | None:
        """An empty shard has no file, since Hugging Face datasets fails on an empty table."""
        revision, shard = divmod(number, self.count)
        return _ParquetFile(self, revision, shard) if self._samples[shard] else None

    def revised(self, number: int) -> int:
        served = self._served(number)
        return number + self.count * (len(served.sizes) - 1 if served else 0)

    def listing_now(self, start: int, stop: int) -> list[tuple[int, int | None]]:
        return [
            (shard, self.size_now(-1, shard))
            for shard in range(start, stop)
            if self._samples[shard]
        ]

    def size_now(self, revision: int, shard: int) -> int | None:
        served = self._served(shard)
        return served.sizes[revision] if served else None

    def is_checked(self, shard: int) -> bool:
        return shard in self._checked

    async def use(self, revision: int, shard: int, work: Callable[[DerivedFile], T | None]) -> T:
        """Runs `work` in a thread, and makes the file again for as long as that returns None."""
        deadline = math.inf
        while trio.current_time() < deadline:
            file = await self._once.get(
                shard, partial(self._checked.get, shard), partial(self._find_or_make, shard)
            )
            if self.revised(shard) != shard + revision * self.count:
                raise ReplacedError(f"the Parquet file of shard {shard} has changed: open it again")
            if (result := await trio.to_thread.run_sync(work, file)) is not None:
                return result
            if self._checked.get(shard) is file:
                del self._checked[shard]
            deadline = min(deadline, trio.current_time() + self._timeout)
        raise TryAgainError(
            f"the Parquet file of shard {shard} keeps being evicted. Raise --cache-size."
        )

    async def _find_or_make(self, shard: int) -> DerivedFile:
        served = self._served(shard)
        if served and (file := await self._maker.find(shard, served.tag)):
            tag = served.tag
        else:
            self._prefetcher.at_shard(shard)
            file, tag = await self._maker.make(shard)
        self._record(shard, tag, file)
        self._checked[shard] = file
        return file

    def _record(self, shard: int, tag: str, file: DerivedFile) -> None:
        served = self._served(shard)
        sizes = served.sizes if served else []
        if served is None or served.xxh3 != file.xxh3:
            if served is not None:
                log.warning(
                    "the Parquet file of shard %d came out differently, as it may after an "
                    "upgrade. Programs that have it open must open it again.",
                    shard,
                )
            sizes = [*sizes, file.size]
        self._journal.put(f"parquet/{shard}", msgspec.json.encode(_Served(tag, file.xxh3, sizes)))

    def _served(self, shard: int) -> _Served | None:
        saved = self._journal.items().get(f"parquet/{shard}")
        return None if saved is None else msgspec.json.decode(saved, type=_Served)


class _ParquetFile(File):
    __slots__ = ("_files", "_revision", "_shard")

    def __init__(self, files: _ParquetFiles, revision: int, shard: int) -> None:
        self._files = files
        self._revision = revision
        self._shard = shard

    def size_now(self) -> int | None:
        return self._files.size_now(self._revision, self._shard)

    async def size(self) -> int:
        if (size := self.size_now()) is None or self.waits_at_open():
            size = await self._use(lambda file: file.size)
        return size

    def waits_at_open(self) -> bool:
        """A new daemon may make the file differently, and only `open` can start over unnoticed."""
        return not self._files.is_checked(self._shard)

    async def read(self, offset: int, size: int) -> bytes:
        def read(file: DerivedFile) -> bytes | None:
            file.touch()
            return file.read(offset, size)

        return await self._use(read)

    async def _use(self, work: Callable[[DerivedFile], T | None]) -> T:
        return await self._files.use(self._revision, self._shard, work)
