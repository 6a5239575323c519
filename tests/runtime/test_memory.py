import gc
import random

import pytest

from mdsfs.runtime import memory
from mdsfs.runtime.memory import MemoryBudget, MemoryCache, cgroup_memory_limit


def cache_of(usual, budget):
    return MemoryCache(usual, len, budget)


def kept(cache, keys):
    return [key for key in keys if cache.peek(key) is not None]


def test_the_least_recently_used_entry_goes_first():
    cache = cache_of(20, MemoryBudget(1000))
    for key in "abc":
        cache.put(key, bytes(10))
    cache.get("a")
    cache.put("d", bytes(10))
    assert kept(cache, "abcd") == ["a", "c", "d"]


def test_held_entries_outgrow_the_usual_size_until_they_are_released():
    cache = cache_of(20, MemoryBudget(1000))
    for key in range(9):
        cache.put(key, bytes(10))
        cache.hold(key)
    assert cache.used_bytes == 90
    for key in range(9):
        cache.release(key)
    cache.put("new", bytes(10))
    assert cache.used_bytes == 30


def test_a_hold_that_nobody_renews_ends(monkeypatch):
    cache = cache_of(5, MemoryBudget(1000))
    cache.put("old", bytes(10))
    cache.hold("old")
    monkeypatch.setattr(memory, "_HOLD_SECONDS", -1)
    cache.put("new", bytes(10))
    assert kept(cache, ["old", "new"]) == ["new"]


def test_all_caches_together_keep_to_the_budget():
    rng, budget = random.Random(1), MemoryBudget(500)
    caches = [cache_of(300, budget) for _ in range(5)]
    for _ in range(3000):
        cache, key = rng.choice(caches), rng.randrange(40)
        value = bytes(rng.randrange(1, 100))
        cache.put(key, value)
        assert cache.peek(key) is value
        rng.choice([cache.hold, cache.release, cache.drop, cache.get])(rng.randrange(40))
        assert sum(len(c.peek(k) or b"") for c in caches for k in range(40)) <= 500


def test_a_cache_that_is_gone_gives_its_memory_back():
    budget = MemoryBudget(500)
    cache_of(300, budget).put("a", bytes(200))
    gc.collect()
    assert budget.used_bytes() == 0


@pytest.mark.parametrize("released", [False, True])
def test_holds_that_end_do_not_keep_unused_entries_alive(released, monkeypatch):
    now = 0
    monkeypatch.setattr(memory.time, "monotonic", lambda: now)
    cache = MemoryCache(1000, len, MemoryBudget(1000), idle_seconds=60)
    cache.put("unused", b"1")
    cache.put("in use", b"1")
    cache.hold("in use")
    for now in range(0, 1000, 25):
        assert cache.get("in use")
        cache.put(now, b"1")
        cache.hold(now)
        if released:
            cache.release(now)
    assert kept(cache, ["unused", *range(0, 900, 25)]) == []


def test_an_entry_that_nobody_uses_goes_when_another_comes(monkeypatch):
    now = 0
    monkeypatch.setattr(memory.time, "monotonic", lambda: now)
    cache = MemoryCache(1000, len, MemoryBudget(1000), idle_seconds=60)
    cache.put("used", b"1")
    cache.put("unused", b"1")
    now = 50
    cache.get("used")
    now = 70
    cache.put("new", b"1")
    assert kept(cache, ["used", "unused", "new"]) == ["used", "new"]


@pytest.mark.parametrize(
    ("groups", "files", "limit"),
    [
        ("0::/job/step", {"job/memory.max": "700", "job/step/memory.max": "max"}, 700),
        ("0::/", {"memory.max": "500"}, 500),
        ("4:memory:/job\n0::/", {"memory/job/memory.limit_in_bytes": "300"}, 300),
        ("0::/job", {"other/memory.max": "100"}, float("inf")),
    ],
)
def test_the_memory_limit_is_the_lowest_of_the_cgroups_above_us(tmp_path, groups, files, limit):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert cgroup_memory_limit(tmp_path) == limit
