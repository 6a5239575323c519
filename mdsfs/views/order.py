"""The orders in which a tree can show its rows, and `order.npy`, which spells one out."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

import numpy as np
import trio

from mdsfs.formats.model import Ints
from mdsfs.plans.lanes import LanePlan
from mdsfs.prefetch.lanes import LanePrefetcher
from mdsfs.prefetch.sequential import SequentialPrefetcher
from mdsfs.views.computed import ComputedFile, int64_npy
from mdsfs.views.dataset_view import DatasetView


class Order(Protocol):
    """Maps positions to row numbers. Position `p` is step `p // lanes` of lane `p % lanes`."""

    count: int
    lanes: int

    def sample(self, position: int) -> int: ...

    def samples(self, positions: range) -> Ints:
        """The range has a step of 1 or of `lanes`."""

    def read_with(self, position: int, limit: int) -> range:
        """Returns this position and others that are likely to be read soon, `limit` at most."""

    def reading(self, positions: range) -> None:
        """Tells prefetch that a reader has come to these positions of one lane."""

    def abandoned(self, position: int) -> None:
        """Tells prefetch that the reader at this position has been killed."""


@contextmanager
def waiting_at(order: Order, positions: range) -> Iterator[None]:
    """Calls `reading`, and ends the prefetch that it starts if the wait is cancelled."""
    order.reading(positions)
    try:
        yield
    except BaseException:
        # Not `except trio.Cancelled`, since a wait for several shards raises a group of those.
        if trio.current_effective_deadline() == -math.inf:
            order.abandoned(positions.start)
        raise


class PlainOrder:
    lanes = 1

    def __init__(self, view: DatasetView, prefetcher: SequentialPrefetcher) -> None:
        self.count = view.count
        self._view = view
        self._prefetcher = prefetcher

    def sample(self, position: int) -> int:
        return position

    def samples(self, positions: range) -> Ints:
        return np.arange(positions.start, positions.stop, positions.step)

    def read_with(self, position: int, limit: int) -> range:
        """Readers may come in any order, so the rows of a shard are cut into fixed parts."""
        shard, row = self._view.locate(position)
        return range(position - row % limit, self._view.firsts[shard + 1])[:limit]

    def reading(self, positions: range) -> None:
        self._prefetcher.reading(positions)

    def abandoned(self, position: int) -> None:
        self._prefetcher.abandoned(position)


class PlanOrder:
    def __init__(self, plan: LanePlan, prefetcher: LanePrefetcher) -> None:
        self.count = plan.count
        self.lanes = plan.lanes
        self._plan = plan
        self._prefetcher = prefetcher

    def sample(self, position: int) -> int:
        return self._plan.sample(position)

    def samples(self, positions: range) -> Ints:
        return self._plan.samples(positions)

    def read_with(self, position: int, limit: int) -> range:
        return range(position, self.count, self.lanes)[:limit]

    def reading(self, positions: range) -> None:
        self._prefetcher.reading(self._plan, positions)

    def abandoned(self, position: int) -> None:
        self._prefetcher.abandoned(self._plan, position)


def order_file(view: DatasetView, order: Order) -> ComputedFile:
    return int64_npy(order.count, lambda a, b: view.indexes(order.samples(range(a, b))))
