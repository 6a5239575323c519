"""Prefetch across the passes and phases of a plan, with a cache in which a shard takes one unit."""

from collections import Counter

import pytest

from tests.plans.epochs import epoch_of, shards_of
from tests.prefetch.node import Node

LARGE, SMALL = [200] * 24, [100] * 16


def passes_begun(name, *sources):
    """For each shard that is read, how often its most read sample is."""
    plan = epoch_of(name, *sources)
    times = Counter(plan.samples(range(plan.count)).tolist())
    begun = Counter()
    for shard, count in zip(shards_of([*times], *sources).tolist(), times.values(), strict=True):
        begun[shard] = max(begun[shard], count)
    return begun


@pytest.mark.parametrize(
    ("seed", "lanes", "window", "group"), [(0, 1, 4, 1), (1, 2, 2, 1), (2, 4, 1, 10)]
)
def test_two_windows_fetch_each_shard_once_a_pass_and_ahead_of_need(seed, lanes, window, group):
    name = f"seed={seed},lanes={lanes},window={window},group={group},share=19+1,until=3003"
    name += "/then/share=1+3,until=7001/then/share=3+1,until=12000"
    node = Node(budget=2 * window * 2 * lanes)
    node.read(name, LARGE, SMALL, size=10)
    # The run ends in the middle of windows, which were fetched whole.
    begun = passes_begun(name + "/then/until=12400", LARGE, SMALL)
    assert begun.total() > 2 * len(begun)
    assert Counter(node.cache.downloads) <= begun
    assert node.cache.misses == []
    assert node.cache.counters.advice == {}


def test_the_window_after_a_sliver_of_a_shard_is_asked_for_with_it():
    """Lane 0 has four shards and one sample of a fifth."""
    source, name = [100] * 8 + [2], "seed=3,lanes=2,window=1,until=4000"
    plan, node = epoch_of(name, source), Node(budget=4)
    slivers = 0
    for lane in range(2):
        shards = shards_of(plan.samples(range(lane, 4000, 2)), source).tolist()
        for turn in range(196):
            node.read(name, source, lanes=[lane], turns=[turn], size=10)
            soon = set(shards[turn * 10 :][:40])
            slivers += len(soon) > 2
            assert soon <= node.cache.awaited
        node = Node(budget=4)
    assert slivers


def test_a_source_that_begins_or_pauses_is_ready_when_its_phase_comes():
    name = "seed=1,window=2,share=1+1,until=500/then/share=1,until=2500/then/share=0+1+1,until=3000"
    node, sources = Node(budget=12), (LARGE, SMALL, [50] * 9)
    plan = epoch_of(name, *sources)
    for turn in range(300):
        if turn in (50, 250):
            first = shards_of(plan.samples(range(turn * 10, turn * 10 + 40)), *sources)
            assert set(first.tolist()) <= node.cache.awaited & set(node.cache.held)
        node.read(name, *sources, turns=[turn], size=10)
    assert len(node.cache.downloads) == len(set(node.cache.downloads))
    assert node.cache.awaited.isdisjoint(range(24))


def test_a_source_that_waits_for_a_later_phase_takes_no_room_that_is_needed_now():
    node = Node(budget=8)
    node.read("seed=1,window=4,share=1,until=4800/then/share=0+1,until=6400", LARGE, SMALL)
    assert sorted(node.cache.downloads) == list(range(40))
    assert node.cache.misses == []


def test_a_tiny_source_is_fetched_once_and_its_passes_are_not_followed(monkeypatch):
    name, node, updates = "seed=1,lanes=4,window=2,share=1+1,until=9600", Node(budget=20), []
    move = node.cache.readers.move
    monkeypatch.setattr(node.cache.readers, "move", lambda *a: updates.append(1) or move(*a))
    node.read(name, LARGE, [3, 2], size=2)
    assert sorted(node.cache.downloads) == list(range(26))
    assert len(updates) <= 4 * 3 * 10


def test_the_advice_counts_the_windows_of_all_sources():
    node = Node(budget=9)
    node.read("seed=1,window=8,share=1+1,until=4000", LARGE, SMALL, turns=range(3))
    assert "window=2 would fit" in node.cache.counters.advice["plan"]
