"""`tar/`: each shard as a WebDataset archive, made as it is read."""

from collections.abc import Sequence
from functools import lru_cache, partial

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from mdsfs.errors import DamagedError, MalformedError
from mdsfs.formats.model import Schema
from mdsfs.prefetch.sequential import InOrder
from mdsfs.scan.reader import Scan
from mdsfs.shards.provider import Shards
from mdsfs.shards.shard import OpenShard
from mdsfs.views.archive import (
    END_MARK,
    Archive,
    Member,
    Rendered,
    checked_sizes,
    member_sizes,
    size_bound,
)
from mdsfs.views.nodes import File, Folder, Naming, Series

_KEPT_BYTES = 8 << 20
_KEPT_MEMBERS = 1 << 14


def tar_folder(shards: Shards, ahead: InOrder, scan: Scan | None) -> Folder:
    return Folder(series=_Archives(shards, ahead, scan))


class _Archives(Series):
    def __init__(self, shards: Shards, ahead: InOrder, scan: Scan | None) -> None:
        self.dataset = shards.dataset
        super().__init__(self.dataset.num_shards, Naming(6, ".tar"), bucketed=False)
        self.shards = shards
        self.ahead = ahead
        self._scan = scan
        self._member = lru_cache(_KEPT_MEMBERS)(
            partial(Member, modified=self.dataset.modified // 10**9)
        )
        self._sizes = np.zeros(self.count, np.int64)
        # An open file holds on to its own layout, so this only spares those who open it again.
        self._kept = LRUCache[int, Archive](_KEPT_BYTES, lambda a: min(a.nbytes, _KEPT_BYTES))

    def file(self, number: int) -> File:
        return _ArchiveFile(self, number)

    def shards_behind(self, start: int, stop: int) -> Sequence[int]:
        return [number for number in range(start, stop) if self.size_now(number) is None]

    def members(self, schema: Schema) -> list[Member]:
        return list(map(self._member, schema.columns))

    def size_now(self, number: int) -> int | None:
        if not self._sizes[number]:
            self._sizes[number] = self._find_size(number) or 0
        return int(self._sizes[number]) or None

    def _find_size(self, number: int) -> int | None:
        dataset, schema = self.dataset, self.dataset.schema(number)
        members = self.members(schema)
        # Some LitData indexes only estimate a shard's size.
        raw_size = (
            int(dataset.raw_sizes[number])
            if dataset.source_of(number).index.exact_raw_sizes
            else None
        )
        bound = size_bound(members, int(dataset.samples[number]), raw_size)
        if bound is not None or (sizes := self._file_sizes(number, schema)) is None:
            return bound
        try:
            rows = checked_sizes(schema.columns, int(dataset.firsts[number]), sizes)
        except MalformedError:
            # A listing must not fail for one file. Its own `stat` will.
            return None
        return int(member_sizes(members, rows).sum()) + END_MARK

    def _file_sizes(self, number: int, schema: Schema) -> list[NDArray[np.uint32]] | None:
        if self._scan:
            found = [self._scan.sizes(number, column.name) for column in schema.columns]
            if all(found):
                return [sizes.file_sizes for sizes in found if sizes]
        if (table := self.shards.peek_table(number)) is None:
            return None
        return [table.columns[column.name].file_sizes for column in schema.columns]

    async def archive(self, number: int) -> Archive:
        archive = self._kept.get(number)
        if archive is None:
            schema, first = self.dataset.schema(number), int(self.dataset.firsts[number])
            members = self.members(schema)

            def lay_out(shard: OpenShard) -> Archive:
                return Archive(members, first, schema, shard.table(), shard.read)

            archive = await self.shards.use(number, lay_out, whole=True)
            size = self.size_now(number) or archive.size
            if archive.size > size:
                raise DamagedError(f"shard {number} makes a tar archive of over {size} bytes")
            self._sizes[number], self._kept[number] = size, archive
        return archive


class _ArchiveFile(File):
    __slots__ = ("_archive", "_archives", "_is_light", "_number", "_rendered")

    def __init__(self, archives: _Archives, number: int) -> None:
        self._archives = archives
        self._number = number
        self._archive: Archive | None = None
        self._is_light = False
        self._rendered = Rendered()

    def size_now(self) -> int | None:
        return self._archives.size_now(self._number)

    async def size(self) -> int:
        return self.size_now() or (await self._archives.archive(self._number)).size

    async def open(self) -> bytes | None:
        if self.size_now() == END_MARK:
            return bytes(END_MARK)
        await self.read(0, 0)
        return None

    async def read(self, offset: int, size: int) -> bytes:
        archives, number = self._archives, self._number
        archives.ahead.at_shard(number)
        if self._archive is None:
            if self.size_now() == END_MARK:
                return bytes(size)
            self._archive = await archives.archive(number)
            # Unpacking an image would hold up the serving loop.
            columns = archives.dataset.schema(number).columns
            self._is_light = all(column.encoding.max_growth is not None for column in columns)
        archive = self._archive

        def work(shard: OpenShard) -> bytes:
            return archive.read(shard.read, offset, size, self._rendered)

        data = archives.shards.use_now(number, work) if self._is_light else None
        return await archives.shards.use(number, work, whole=True) if data is None else data
