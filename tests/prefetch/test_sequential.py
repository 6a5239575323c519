"""Which ways of reading start a prefetch, and how far it goes."""

import random

import numpy as np
import pytest

from mdsfs.prefetch.sequential import SequentialPrefetcher
from tests.prefetch.cache import Cache

PER_SHARD = 10_000


def prefetched(positions, *, fits=100):
    cache = Cache(fits)
    order = SequentialPrefetcher(cache, np.arange(21) * PER_SHARD, depth=4)
    for position in positions:
        order.reading(range(position, position + 1))
    return set(cache.downloads)


@pytest.mark.parametrize(
    "positions",
    [
        range(10),
        range(3, 800, 64),
        [i for i in range(10) for _column in range(3)],
        [worker * 256 + i for i in range(10) for worker in range(8)],
    ],
    ids=["plain", "one rank of many", "several columns", "several workers"],
)
def test_reading_in_order_asks_for_the_next_shards(positions):
    assert prefetched(positions) == {1, 2, 3, 4}


def test_random_reads_ask_for_nothing():
    assert prefetched(random.Random(0).sample(range(20 * PER_SHARD), 50_000)) == set()


@pytest.mark.parametrize(("fits", "expected"), [(1, set()), (2, {2}), (3, {2}), (5, {2, 3, 4})])
def test_a_prefetch_leaves_room_for_what_is_being_read(fits, expected):
    assert prefetched(range(PER_SHARD, PER_SHARD + 10), fits=fits) == expected


def test_ranks_that_each_read_their_own_part_all_get_prefetch():
    positions = [rank * 10 * PER_SHARD + row for row in range(10) for rank in range(2)]
    assert prefetched(positions) == {1, 2, 3, 4, 11, 12, 13, 14}


def test_a_shard_file_stays_claimed_while_a_slower_worker_reads_it():
    cache = Cache(8)
    order = SequentialPrefetcher(cache, np.arange(21) * PER_SHARD, depth=4)
    for shard in 0, 1, 2, 3, 0, 4:
        order.at_shard(shard)
    assert cache.awaited == {0, 3, 4, 5, 6, 7, 8}
    cache.now += 10
    order.at_shard(5)
    assert cache.awaited == {4, 5, 6, 7, 8, 9}
