"""`mds/`: the dataset as a local, uncompressed MDS folder."""

from functools import partial

import msgspec

from mdsfs.dataset.joined import Dataset
from mdsfs.prefetch.sequential import SequentialPrefetcher
from mdsfs.views.context import Context
from mdsfs.views.nodes import Folder, Lazy, Naming
from mdsfs.views.pieces import Extent, Pieces
from mdsfs.views.shard_series import ShardSeries


def mds_folder(context: Context, prefetcher: SequentialPrefetcher) -> Folder:
    shards = _RawShards(context, prefetcher, Naming(6, ".mds", "shard."))
    return Folder({"index.json": Lazy(partial(raw_index, context.dataset))}, series=shards)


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


class _RawShards(ShardSeries):
    @property
    def needs_whole_shards(self) -> bool:
        return False

    def size_now(self, shard: int) -> int:
        return int(self.dataset.raw_sizes[shard])

    async def extent(self, shard: int, offset: int) -> Extent:
        return Extent(0, Pieces.of_shard(shard, 0, self.size_now(shard)))
