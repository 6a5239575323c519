import hashlib
import tracemalloc
from collections import Counter
from fractions import Fraction
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mdsfs.plans.blend import Blend
from mdsfs.plans.hashing import derive_key, permute, splitmix
from mdsfs.plans.lanes import PASS_BYTES, OrderCache
from mdsfs.plans.passes import make_pass
from tests.plans import reference
from tests.plans.epochs import check_windows, epoch_of, firsts_of, order_of, shards_of

seeded = settings(max_examples=150, derandomize=True, database=None, deadline=None)
UNEVEN = [300, 0, 17, 250, 1, 0, 411, 90, 333, 128, 64, 500]


@st.composite
def plans(draw):
    """A plan's name, the sources' shards, and the plan as the reference takes it."""
    shards = st.lists(st.sampled_from([0, 1, 2, 7, 20]) | st.integers(0, 40), max_size=12)
    sources = draw(st.lists(shards, min_size=1, max_size=5))
    keys = {
        "seed": draw(st.integers(0, 2**64 - 1)),
        "epoch": draw(st.integers(0, 9) | st.just(2**64 - 1)),
        "lanes": draw(st.integers(1, 5) | st.integers(1, 70)),
        "window": draw(st.integers(1, 5)),
    }
    name = ",".join(f"{key}={value}" for key, value in keys.items())
    if draw(st.booleans()):
        ends = st.integers(0, sum(map(sum, sources)))
        keys["span"] = sorted([draw(ends), draw(ends)])
        name += ",range={}:{}".format(*keys["span"])
    if draw(st.booleans()):
        factors = st.sampled_from(["0", "0.1", "0.5", "0.99", "1", "1.5", "2", "3.3", "7"])
        keys["repeat"] = [draw(factors) for _ in sources]
        name += ",repeat=" + "+".join(keys["repeat"])
    return name, sources, keys


@st.composite
def mixes(draw):
    """As `plans`, with version 2 or `share`."""
    name, sources, keys = draw(plans())
    start, stop = keys.get("span", (0, sum(map(sum, sources))))
    firsts = firsts_of(list(map(sum, sources))).clip(start, stop)
    if "repeat" not in keys and start < stop:
        weights = st.sampled_from(["0.1", "0.25", "1", "3"])
        keys["share"] = [draw(weights) if count else "0" for count in np.diff(firsts)]
        keys["size"] = draw(st.integers(0, 100))
        name += f",share={'+'.join(keys['share'])},size={keys['size']}"
    keys["version"] = draw(st.sampled_from([2, 2, 1])) if "share" in keys else 2
    return f"{name},version={keys['version']}", sources, keys


@seeded
@given(plans())
def test_an_epoch_is_exactly_the_samples_asked_for(plan):
    name, sources, keys = plan
    start, stop = keys.get("span", (0, sum(map(sum, sources))))
    wanted, first = Counter(), 0
    for number, source in enumerate(sources):
        samples = range(max(first, start), min(first + sum(source), stop))
        first += sum(source)
        factor = Fraction(keys["repeat"][number]) if "repeat" in keys else 1
        extra = int(factor * len(samples)) - int(factor) * len(samples)
        wanted.update(list(samples) * int(factor))
        wanted.update(samples[(keys["epoch"] * extra + i) % len(samples)] for i in range(extra))
    assert Counter(order_of(name, *sources).tolist()) == wanted


@seeded
@given(plans() | mixes(), st.randoms(use_true_random=False))
def test_every_way_of_asking_agrees_with_the_plain_reference(plan, random):
    name, sources, keys = plan
    epoch, truth = epoch_of(name, *sources), reference.order(sources, **keys)
    assert epoch.samples(range(epoch.count)).tolist() == truth
    assert [epoch.sample(position) for position in range(epoch.count)] == truth
    start = random.randint(0, epoch.count)
    assert (
        epoch.samples(range(start, epoch.count, epoch.lanes)).tolist()
        == truth[start :: epoch.lanes]
    )


@pytest.mark.parametrize("lanes", [1, 3, 17])
def test_positions_agree_across_the_blocks_that_are_remembered(lanes):
    name, source = f"seed=5,lanes={lanes},window=2", [3000] * 25
    epoch, truth = epoch_of(name, source), order_of(name, source).tolist()
    assert [epoch.sample(position) for position in range(epoch.count)] == truth
    lane = range(lanes - 1, epoch.count, lanes)
    batches = [epoch.samples(lane[start : start + 300]) for start in range(0, len(lane), 300)]
    assert np.concatenate(batches).tolist() == truth[lanes - 1 :: lanes]


@pytest.mark.parametrize(
    ("name", "start", "digest"),
    [
        ("seed=0", [617, 2154, 1769, 1662, 905, 1543], "bead54bb97b3a1a2"),
        ("seed=7,epoch=1,lanes=3,window=2", [402, 1914, 664, 545, 2041, 1390], "4bd4cf65320236af"),
        ("seed=7,lanes=50,range=100:2200", [1538, 1588, 2131, 327, 356, 414], "a28df8c5bfe201d6"),
        (
            "seed=1,epoch=3,lanes=4,repeat=0.3+2.5+7",
            [1984, 330, 2269, 2158, 2176, 2228],
            "5fd3f6b47bbc5bbd",
        ),
        (
            "seed=18446744073709551615,window=1",
            [1290, 1228, 1082, 1294, 1200, 1195],
            "8eef042587feca13",
        ),
    ],
)
def test_version_1_never_changes(name, start, digest):
    order = order_of(name, UNEVEN, [70, 5, 120], [9])
    assert order[:6].tolist() == start
    assert hashlib.sha256(order.astype("<i8").tobytes()).hexdigest()[:16] == digest


@pytest.mark.parametrize(
    ("name", "start", "digest"),
    [
        (
            "seed=1,epoch=3,lanes=4,repeat=0.3+2.5+7,version=2",
            [1228, 992, 2269, 2158],
            "7075ec4449803c25",
        ),
        (
            "seed=7,epoch=5,lanes=3,window=2,share=0.7+0.2+0.1",
            [315, 2293, 1208, 1649],
            "fee0cf87e18a9ac3",
        ),
        ("seed=7,share=1+1+1,size=1000", [1362, 2289, 2261, 1114], "223c3c26a040c192"),
    ],
)
def test_version_2_never_changes(name, start, digest):
    order = order_of(name, UNEVEN, [70, 5, 120], [9])
    found = hashlib.sha256(order.astype("<i8").tobytes()).hexdigest()[:16]
    assert (order[:4].tolist(), found) == (start, digest)


def test_version_2_differs_only_in_fractions():
    name = "seed=3,epoch=2,lanes=3,repeat=1+2"
    first, second = (order_of(f"{name},version={v}", UNEVEN, [70, 5]) for v in (1, 2))
    assert np.array_equal(first, second)


def test_version_2_takes_a_fraction_from_all_over_and_repeats_no_sample_before_the_rest():
    epochs = [order_of(f"seed=1,epoch={e},share=1,size=300", [10] * 100) for e in range(4)]
    assert len(set(epochs[0] // 10)) == 30
    assert len(set(epochs[0] // 250)) == 4
    assert len(set(np.concatenate(epochs[:3]))) == 900
    assert Counter(Counter(np.concatenate(epochs).tolist()).values()) == {1: 800, 2: 200}


@seeded
@given(st.lists(st.integers(0, 10**6), min_size=1, max_size=9).filter(any), st.integers(0, 10**11))
def test_shares_and_sizes_are_exact(weights, size):
    name = f"seed=1,size={size},share={'+'.join(map(str, weights))}"
    epoch = epoch_of(name, *[[10**8] * 10] * len(weights))
    counts = {pool.source: pool.count for pool in epoch.pools}
    errors = [counts.get(n, 0) - Fraction(size * w, sum(weights)) for n, w in enumerate(weights)]
    assert epoch.count == size
    # By largest remainder, no position could move to another source and be nearer its share.
    assert max(errors) - min(errors) <= 1
    assert max(map(abs, errors)) < 1


def test_the_hash_is_splitmix64():
    """These are the first outputs of its author's C program for the seed 1234567."""
    assert splitmix(np.uint64(1234567), np.arange(1, 4)).tolist() == [
        6457827717110365317,
        3203168211198807973,
        9817491932198370423,
    ]


def test_the_largest_windows_and_lanes_do_not_overflow():
    size, key = 10**10 - 7, derive_key("any")
    numbers = np.array([0, 1, 2**32, size - 1])
    moved = permute(np.full(4, key), np.full(4, size), numbers)
    assert moved.tolist() == [reference.permute(int(key), size, n) for n in numbers.tolist()]

    blend, steps = Blend([size - 4 * 10**9, 4 * 10**9], 1, key), np.arange(size - 50, size)
    for pool, chosen, draws in blend.split(np.zeros(50, np.int64), steps):
        (pace,) = blend.paces(0)[pool]
        assert list(map(pace.step_of, draws.tolist())) == steps[chosen].tolist()


@pytest.mark.parametrize("size", [2, 3, 5, 12])
def test_even_in_a_tiny_window_any_two_samples_come_first_equally_often(size):
    trials = 400 * size * (size - 1)
    keys, sizes = splitmix(derive_key("any"), np.arange(trials)), np.full(trials, size)
    pairs = zip(*(permute(keys, sizes, np.full(trials, n)).tolist() for n in (0, 1)), strict=True)
    counts = Counter(pairs)
    assert len(counts) == size * (size - 1)
    assert min(counts.values()) > 300
    assert max(counts.values()) < 500


@pytest.mark.parametrize("repeat", ["", ",repeat=1+1", ",repeat=3+2"])
@pytest.mark.parametrize("lanes", [2, 5, 40])
def test_a_lane_keeps_its_samples_and_shares_two_shards_at_most(lanes, repeat):
    sources = UNEVEN * 2, UNEVEN[::-1]
    first, second = (order_of(f"seed=3,epoch={e},lanes={lanes}{repeat}", *sources) for e in (0, 1))
    assert (first == second).mean() < 0.05
    held = [set(shards_of(first[lane::lanes], *sources).tolist()) for lane in range(lanes)]
    users = Counter(shard for shards in held for shard in shards)
    for lane, shards in enumerate(held):
        assert sorted(first[lane::lanes]) == sorted(second[lane::lanes])
        shared = [shard for shard in shards if users[shard] > 1]
        pools = Counter(bool(repeat) and shard >= len(sources[0]) for shard in shared)
        assert max(pools.values(), default=0) <= 2


def test_an_epoch_knows_the_next_one_and_the_shards_of_its_positions():
    following = epoch_of("seed=1,epoch=4,share=1,size=90", UNEVEN).following()
    shards = shards_of(order_of("seed=1,epoch=5,share=1,size=90", UNEVEN), UNEVEN).tolist()
    assert following.shards_at(range(90)) == sorted(set(shards), key=shards.index)
    assert following.identity == epoch_of("seed=1,epoch=5,share=1,size=90", UNEVEN).identity


def test_another_seed_deals_the_shards_anew():
    first, second = (order_of(f"seed={seed},lanes=2", [10] * 100)[::2] // 10 for seed in (0, 1))
    assert 15 < len(set(first) & set(second)) < 35


def test_a_fractional_run_moves_on_and_leaves_the_whole_copies_where_they_are():
    runs, wholes = [], []
    for epoch in range(4):
        lanes = order_of(f"seed=1,epoch={epoch},lanes=2,repeat=1.25", [50] * 8).reshape(-1, 2).T
        wholes.append([sorted(lane[:200]) for lane in lanes])
        runs += sorted(lanes[:, 200:].ravel())
    assert runs == list(range(400))
    assert wholes == wholes[:1] * 4


@pytest.mark.parametrize("window", [1, 3, 8])
def test_a_lane_mixes_a_window_of_shards_at_a_time(window):
    source = [200] * 50
    for lane in (
        shards_of(order_of(f"seed=9,lanes=2,window={window}", source), source).reshape(-1, 2).T
    ):
        live = np.zeros(len(lane), int)
        for shard in set(lane.tolist()):
            steps = np.flatnonzero(lane == shard)
            live[steps[0] : steps[-1] + 1] += 1
        # 25 shards part evenly into windows of 7, 6, 6 and 6, not of 8, 8, 8 and 1.
        assert live.max() == {1: 1, 3: 3, 8: 7}[window]
        assert live[-100] >= min(window, 2)


def test_neighbouring_lanes_reach_a_shared_shard_together():
    source = [100] * 83
    lanes = shards_of(order_of("seed=4,lanes=8,window=1", source)[:8296], source).reshape(-1, 8).T
    for left, right in pairwise(lanes):
        for shard in set(left.tolist()) & set(right.tolist()):
            assert abs((left == shard).argmax() - (right == shard).argmax()) <= 200


@settings(seeded, max_examples=25)
@given(
    st.lists(
        st.tuples(st.integers(1, 900), st.sampled_from(["0.01", "0.3", "1", "2.5", "10"])),
        min_size=1,
        max_size=20,
    ),
    st.integers(1, 4),
)
def test_any_thousand_steps_of_a_lane_hold_each_source_in_proportion(mix, lanes):
    sources = [[4000, 5000], *([size] * 3 for size, _ in mix)]
    factors = ["1", *(factor for _, factor in mix)]
    order = order_of(f"seed=2,lanes={lanes},repeat={'+'.join(factors)}", *sources)
    drawn = firsts_of(list(map(sum, sources))).searchsorted(order, "right") - 1
    for source, factor in enumerate(factors):
        share = int(Fraction(factor) * sum(sources[source])) / len(order)
        for lane in range(lanes):
            running = np.append(0, (drawn[lane::lanes] == source).cumsum())
            assert np.abs((running[1000:] - running[:-1000]) / 1000 - share).max() < 0.02


def test_lanes_do_not_all_turn_to_a_small_source_at_once():
    steps = order_of("seed=1,lanes=64,repeat=1+1", [6336] * 10, [640]).reshape(-1, 64)
    assert (steps >= 63360).sum(axis=1).max() <= 6


@seeded
@given(plans() | mixes())
def test_the_windows_that_prefetch_follows_are_those_that_are_read(plan):
    name, sources, _ = plan
    epoch = epoch_of(name, *sources)
    for lane in range(min(epoch.lanes, epoch.count, 3)):
        check_windows(epoch, lane, sources)


def test_a_billion_samples_need_no_table_and_many_plans_no_more_memory():
    source, cache = np.full(100_000, 12_000), OrderCache()
    tracemalloc.start()
    try:
        for seed in range(25):
            epoch = epoch_of(f"seed={seed},lanes=1024", source, cache=cache)
            assert epoch.sample(0) != epoch.sample(epoch.count - 1)
            if not seed:
                assert tracemalloc.get_traced_memory()[1] < 30 << 20
        assert tracemalloc.get_traced_memory()[0] < PASS_BYTES + (5 << 20)
    finally:
        tracemalloc.stop()


def test_plans_that_are_read_in_turn_are_not_dealt_again_for_each_read(monkeypatch):
    monkeypatch.setattr("mdsfs.plans.lanes.PASS_BYTES", 400_000)
    dealt, cache = [], OrderCache()
    monkeypatch.setattr("mdsfs.plans.epoch.make_pass", lambda *a: dealt.append(1) or make_pass(*a))
    epochs = [epoch_of(f"seed={seed},lanes=8", [100] * 2000, cache=cache) for seed in range(40)]
    for start in range(10):
        for epoch in epochs:
            epoch.samples(range(start, start + 16))
    assert 40 < len(dealt) <= 80
