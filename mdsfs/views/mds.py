"""`mds/`: the dataset as a local, uncompressed MDS folder."""

import msgspec
import trio

from mdsfs.dataset.joined import Dataset
from mdsfs.prefetch.sequential import InOrder
from mdsfs.shards.provider import Shards
from mdsfs.shards.shard import OpenShard
from mdsfs.views.nodes import File, Folder, Naming, Series


def mds_folder(shards: Shards, ahead: InOrder) -> Folder:
    return Folder({"index.json": _IndexFile(shards.dataset)}, _RawShards(shards, ahead))


def raw_index(dataset: Dataset) -> bytes:
    """MDSReader takes each entry as its arguments, so it must have exactly these keys."""
    index = bytearray(b'{"shards":[')
    encode = msgspec.json.Encoder().encode_into
    for number in range(dataset.num_shards):
        entry = dataset.entry(number)
        columns, hashes = entry.schema.columns, dict(entry.raw_hashes)
        described = {
            "column_encodings": [column.encoding.name for column in columns],
            "column_names": [column.name for column in columns],
            "column_sizes": [column.encoding.value_size for column in columns],
            "compression": None,
            "format": "mds",
            "hashes": sorted(hashes),
            "raw_data": {
                "basename": f"shard.{number:06d}.mds",
                "bytes": entry.raw_size,
                "hashes": hashes,
            },
            "samples": entry.samples,
            "size_limit": None,
            "version": 2,
            "zip_data": None,
        }
        index += b"," * bool(number)
        encode(described, index, -1)
    return bytes(index + b'],"version":2}')


class _IndexFile(File):
    """Made when it is first wanted, which takes a second for 100,000 shards."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        self._content: bytes | None = None
        self._making = trio.Lock()

    async def _made(self) -> bytes:
        async with self._making:
            if self._content is None:
                self._content = await trio.to_thread.run_sync(raw_index, self._dataset)
            return self._content

    def size_now(self) -> int | None:
        return None if self._content is None else len(self._content)

    async def size(self) -> int:
        return len(await self._made())

    async def open(self) -> None:
        await self._made()

    async def read(self, offset: int, size: int) -> bytes:
        return (await self._made())[offset : offset + size]


class _RawShards(Series):
    def __init__(self, shards: Shards, ahead: InOrder) -> None:
        super().__init__(shards.dataset.num_shards, Naming(6, ".mds", "shard."), bucketed=False)
        self._shards = shards
        self._ahead = ahead

    def file(self, number: int) -> File:
        return _RawShard(self._shards, self._ahead, number)


class _RawShard(File):
    __slots__ = ("_ahead", "_number", "_shards")

    def __init__(self, shards: Shards, ahead: InOrder, number: int) -> None:
        self._shards = shards
        self._ahead = ahead
        self._number = number

    def size_now(self) -> int:
        return int(self._shards.dataset.raw_sizes[self._number])

    async def size(self) -> int:
        return self.size_now()

    async def open(self) -> None:
        if not self._shards.options.range_reads:
            await self.read(0, 0)

    async def read(self, offset: int, size: int) -> bytes:
        def work(shard: OpenShard) -> bytes:
            return shard.read(offset, size)

        self._ahead.at_shard(self._number)
        data = self._shards.use_now(self._number, work)
        return await self._shards.use(self._number, work) if data is None else data
