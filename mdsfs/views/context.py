"""What all the views of one mount share."""

import trio

from mdsfs.formats.model import ColumnTable
from mdsfs.plans.lanes import OrderCache
from mdsfs.prefetch.cache import ShardCache
from mdsfs.prefetch.lanes import LanePrefetcher
from mdsfs.scan.live import LiveScan
from mdsfs.scan.reader import Sizes
from mdsfs.shards.opening import OpenDataset
from mdsfs.shards.provider import Shards
from mdsfs.views.batches.maker import BatchMaker
from mdsfs.views.layouts import Layouts
from mdsfs.views.reader import PieceReader
from mdsfs.views.samples.large_rows import Converter


class Context:
    def __init__(
        self, opened: OpenDataset, shards: Shards, scans: LiveScan, nursery: trio.Nursery
    ) -> None:
        self.opened = opened
        self.dataset = dataset = opened.dataset
        self.shards = shards
        self.options = options = opened.options
        self.counters = counters = opened.counters
        self.scans = scans
        self.nursery = nursery
        self.layouts = Layouts()
        self.orders = OrderCache()
        self.cache = ShardCache(dataset, shards, counters)
        self.reader = PieceReader(shards, self.cache)
        self.converter = Converter(self.reader)
        self.lanes = LanePrefetcher(self.cache, fetch=options.prefetch_shards > 0)
        self.batches = BatchMaker(shards, self.reader, self.layouts)

    def known_sizes(self, shard: int, column: str) -> ColumnTable | Sizes | None:
        """Returns the sizes of a column's files in a shard, from its table or from the scan."""
        if (table := self.shards.table_now(shard, hold=False)) is not None:
            return table.columns.get(column)
        return scan.sizes_now(shard, column) if (scan := self.scans.now) else None

    async def look_for_scan(self, shard: int | None = None) -> None:
        """Takes up a newly finished scan, and fetches a shard's record, if that is quick."""
        await self.scans.look_briefly(self.nursery)
        if shard is not None:
            await self.scans.fetch_briefly(shard)
