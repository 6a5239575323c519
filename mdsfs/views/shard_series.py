"""A series with one large file for each shard, as in `mds/`, `tar/` and `tokens/`."""

from abc import abstractmethod
from collections.abc import Sequence
from contextlib import suppress

from mdsfs.errors import MdsfsError
from mdsfs.prefetch.sequential import SequentialPrefetcher
from mdsfs.views.context import Context
from mdsfs.views.nodes import File, Naming, Series
from mdsfs.views.pieces import Extent


class ShardSeries(Series):
    """A subclass gives each file's size and extents. Reading them is done here."""

    def __init__(self, context: Context, prefetcher: SequentialPrefetcher, naming: Naming) -> None:
        super().__init__(context.dataset.num_shards, naming, in_subfolders=False)
        self.context = context
        self.dataset = context.dataset
        self.prefetcher = prefetcher

    @property
    def needs_whole_shards(self) -> bool:
        """False if --range-reads may serve the pieces from the store."""
        return True

    @abstractmethod
    def size_now(self, shard: int) -> int | None:
        """It must not give None once `extent` has returned for this shard."""

    @abstractmethod
    async def extent(self, shard: int, offset: int) -> Extent:
        """Returns a range of the file that includes `offset`.

        If it is cached under the key `(self, shard, start)`, reading it to its end drops it.
        """

    def file(self, number: int) -> File | None:
        return _ShardFile(self, number)

    def shards_behind(self, start: int, stop: int) -> Sequence[int]:
        return [number for number, size in self.listing_now(start, stop) if size is None]

    async def size(self, shard: int) -> int:
        if self.size_now(shard) is None:
            await self.context.look_for_scan(shard)
        if (size := self.size_now(shard)) is None:
            await self.extent(shard, 0)
            size = self.size_now(shard)
        assert size is not None
        return size

    async def read(self, shard: int, offset: int, size: int) -> bytes:
        self.prefetcher.at_shard(shard)
        reader, parts, stop = self.context.reader, [], offset + size
        while offset < stop:
            extent = await self.extent(shard, offset)
            pieces = extent.cut(offset, stop)
            assert pieces.size, "a read past the end of the file"
            parts.append(await reader.read_shard(shard, pieces, whole=self.needs_whole_shards))
            offset += pieces.size
            if offset == extent.stop:
                self.context.layouts.drop((self, shard, extent.start))
        return b"".join(parts)

    async def describe_file(self, shard: int, offset: int) -> Extent | None:
        reader = self.context.reader
        if await reader.cached([shard]):
            with suppress(MdsfsError):
                if offset < await self.size(shard):
                    extent = await self.extent(shard, offset)
                    part = await reader.if_cached(extent, offset)
                    if part is not None and part.stop == extent.stop:
                        self.context.layouts.drop((self, shard, extent.start))
                    return part
        return None


class _ShardFile(File):
    __slots__ = ("_series", "_shard")

    def __init__(self, series: ShardSeries, shard: int) -> None:
        self._series = series
        self._shard = shard

    def size_now(self) -> int | None:
        return self._series.size_now(self._shard)

    async def size(self) -> int:
        return await self._series.size(self._shard)

    async def read(self, offset: int, size: int) -> bytes:
        return await self._series.read(self._shard, offset, size)

    async def describe(self, offset: int) -> Extent | None:
        return await self._series.describe_file(self._shard, offset)

    def was_read(self, offset: int, size: int) -> None:
        self._series.prefetcher.at_shard(self._shard)
