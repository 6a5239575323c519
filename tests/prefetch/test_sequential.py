"""Which ways of reading start a prefetch, and how far it goes."""

import random
from types import SimpleNamespace

import numpy as np
import pytest

from mdsfs.prefetch.sequential import SequentialPrefetcher

PER_SHARD = 10_000


def prefetched(positions, *, fits=100):
    asked = set()
    cache = SimpleNamespace(
        budget=fits, room=lambda shard: 1, release=lambda shard: None, prefetch=asked.update
    )
    order = SequentialPrefetcher(cache, np.arange(21) * PER_SHARD, depth=4)
    for position in positions:
        order.reading(range(position, position + 1))
    return asked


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


@pytest.mark.parametrize(("fits", "expected"), [(1, set()), (2, {1}), (3, {1}), (5, {1, 2, 3})])
def test_a_prefetch_leaves_room_for_what_is_being_read(fits, expected):
    assert prefetched(range(10), fits=fits) == expected
