"""`shuffled/<plan>/`: the sample trees and the batches, in a plan's order."""

from functools import cached_property
from typing import Any

import numpy as np

from mdsfs.cache.space import footprint
from mdsfs.formats.model import Ints
from mdsfs.plans.epoch import Epoch, OrderCache, Pool
from mdsfs.plans.plan import parse_plan
from mdsfs.prefetch.lanes import Prefetcher
from mdsfs.scan.reader import Scan
from mdsfs.shards.provider import Shards
from mdsfs.views.batch_maker import BatchMaker
from mdsfs.views.batches import batches_folder
from mdsfs.views.nodes import Constant, File, Folder
from mdsfs.views.order_file import OrderFile
from mdsfs.views.samples import sample_trees
from mdsfs.views.summary import describe, json_file


def shuffled_folder(shards: Shards, scan: Scan | None) -> Folder:
    dataset, orders, maker = shards.dataset, OrderCache(), BatchMaker(shards)
    prefetcher = Prefetcher(shards, fetch=shards.options.prefetch_shards > 0)

    def plan_folder(name: str) -> Folder:
        epoch = Epoch(parse_plan(name), dataset.firsts, dataset.groups, orders)
        order = _Shuffled(epoch, prefetcher)
        return Folder(
            {
                "dataset.json": _Summary(shards, epoch),
                "order.npy": OrderFile(order),
                **sample_trees(shards, order, scan),
                "batches": batches_folder(shards, order, maker),
            }
        )

    return Folder(on_demand=plan_folder)


class _Shuffled:
    """An epoch as an `Order`."""

    def __init__(self, epoch: Epoch, prefetcher: Prefetcher) -> None:
        self.count = epoch.count
        self.lanes = epoch.lanes
        self._epoch = epoch
        self._prefetcher = prefetcher

    def sample(self, position: int) -> int:
        return self._epoch.sample(position)

    def samples(self, positions: range) -> Ints:
        return self._epoch.samples(positions)

    def reading(self, positions: range) -> None:
        self._prefetcher.reading(self._epoch, positions)


class _Summary(File):
    """A plan's `dataset.json`. Most plans are never asked for it."""

    def __init__(self, shards: Shards, epoch: Epoch) -> None:
        self._dataset = shards.dataset
        self._epoch = epoch

    def size_now(self) -> int:
        return self._file.size_now()

    async def size(self) -> int:
        return self._file.size_now()

    async def open(self) -> bytes | None:
        return await self._file.open()

    async def read(self, offset: int, size: int) -> bytes:
        return await self._file.read(offset, size)

    @cached_property
    def _file(self) -> Constant:
        epoch, plan, whole = self._epoch, self._epoch.plan, describe(self._dataset)
        start, stop = plan.span
        counts = [0] * len(plan.repeat or ())
        for pool in epoch.pools if counts else ():
            counts[pool.source] = pool.count
        windows = [self._largest_window(pool) for pool in epoch.pools]
        facts: dict[str, Any] = {key: whole[key] for key in ("layout", "format", "fingerprint")}
        facts["plan"] = {
            "seed": plan.seed,
            "epoch": plan.epoch,
            "lanes": plan.lanes,
            "window": plan.window,
            "range": [start, whole["num_samples"] if stop is None else stop],
            "repeat": plan.repeat and [float(factor) for factor in plan.repeat],
            "version": plan.version,
        }
        facts["num_samples"] = epoch.count
        facts["num_shards"] = whole["num_shards"]
        facts["source_counts"] = counts or None
        facts["working_set"] = {
            "shards_per_lane": sum(map(len, windows)),
            "bytes_per_lane": sum(sum(map(footprint, sizes)) for sizes in windows),
        }
        return json_file(facts | {"columns": whole["columns"]})

    def _largest_window(self, pool: Pool) -> list[int]:
        """The raw sizes of as many of a pool's largest shards as a window can have."""
        dataset = self._dataset
        first, last = (dataset.locate(pool.samples[end])[0] for end in (0, -1))
        sizes = dataset.raw_sizes[first : last + 1][dataset.samples[first : last + 1] > 0]
        largest: list[int] = np.sort(sizes)[-self._epoch.plan.window :].tolist()
        return largest
