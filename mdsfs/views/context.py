"""What all the views of one mount share."""

import trio

from mdsfs.dataset.joined import Dataset
from mdsfs.formats.model import ColumnTable
from mdsfs.options import Options
from mdsfs.plans.epoch import OrderCache
from mdsfs.prefetch.cache import ShardCache
from mdsfs.prefetch.lanes import LanePrefetcher
from mdsfs.scan.reader import Scan, Sizes
from mdsfs.shards.provider import Shards
from mdsfs.views.batches.maker import BatchMaker
from mdsfs.views.layouts import Layouts
from mdsfs.views.reader import PieceReader
from mdsfs.watch.counters import Counters


class Context:
    def __init__(
        self,
        dataset: Dataset,
        shards: Shards,
        options: Options,
        counters: Counters,
        scan: Scan | None,
        nursery: trio.Nursery,
    ) -> None:
        self.dataset = dataset
        self.shards = shards
        self.options = options
        self.counters = counters
        self.scan = scan
        self.reader = PieceReader(shards)
        self.layouts = Layouts()
        self.orders = OrderCache()
        self.cache = ShardCache(dataset, shards, counters)
        self.lanes = LanePrefetcher(self.cache, fetch=options.prefetch_shards > 0)
        self.batches = BatchMaker(shards, self.reader, self.layouts, nursery)

    def known_sizes(self, shard: int, column: str) -> ColumnTable | Sizes | None:
        """Returns the sizes of a column's files in a shard, from its table or from the scan."""
        if (table := self.shards.table_now(shard, hold=False)) is not None:
            return table.columns.get(column)
        return self.scan.sizes(shard, column) if self.scan else None
