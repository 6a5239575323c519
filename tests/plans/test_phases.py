"""What a plan with `until` promises, on sources that exist only as sample counts."""

import hashlib
import tracemalloc
from collections import Counter
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import accumulate, pairwise
from math import log2

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mdsfs.errors import BadNameError
from mdsfs.plans.phased.mixture import Mixture
from tests.plans import reference_phases
from tests.plans.epochs import check_windows, epoch_of, firsts_of, order_of, shards_of

seeded = settings(max_examples=60, derandomize=True, database=None, deadline=None)
UNEVEN = [300, 0, 17, 250, 1, 0, 411, 90, 333, 128, 64, 500]
FIGURES = st.sampled_from(["0", "1", "1", "2", "7", "0.3", "0.01", "1e-30"])


@dataclass(frozen=True)
class Case:
    sources: list
    seed: int
    phases: list
    lanes: int = 1
    window: int | None = None
    group: int = 1
    epoch: int = 0

    @property
    def name(self):
        keys = f"seed={self.seed},lanes={self.lanes},group={self.group},"
        keys += f"epoch={self.epoch}," if self.epoch else ""
        keys += f"window={self.window}," if self.window else ""
        return keys + "/then/".join(f"share={'+'.join(s)},until={u}" for s, u in self.phases)

    def plan(self):
        return epoch_of(self.name, *self.sources)

    def order(self):
        return order_of(self.name, *self.sources)

    def sources_of(self, samples):
        return firsts_of([*map(sum, self.sources)]).searchsorted(samples, "right") - 1


@st.composite
def shares(draw, sources):
    """It may leave out figures at the end. The first source is never empty."""
    figures = [draw(FIGURES) if sum(shards) else "0" for shards in sources]
    figures = figures[: draw(st.integers(1, len(figures)) | st.just(len(figures)))]
    return figures if set(figures) != {"0"} else ["1"]


@st.composite
def cases(draw, longest=250):
    """Sources may be empty, have empty shards, or have fewer samples than there are lanes."""
    sizes = st.sampled_from([0, 1, 2, 7, 20]) | st.integers(0, 40)
    sources = draw(st.lists(st.lists(sizes, max_size=10), min_size=1, max_size=7))
    sources[0] = [*sources[0], draw(st.integers(1, 30))]
    lengths = st.integers(1, 9) | st.integers(longest // 5, longest)
    untils = accumulate(draw(st.lists(lengths, min_size=1, max_size=4)))
    return Case(
        sources,
        seed=draw(st.integers(0, 2**64 - 1)),
        epoch=draw(st.sampled_from([0, 0, 1, 2**64 - 1])),
        phases=[(draw(shares(sources)), until) for until in untils],
        lanes=draw(st.sampled_from([1, 2, 3, 8, 17, 64])),
        window=draw(st.sampled_from([None, 1, 2, 3])),
        group=draw(st.sampled_from([1, 1, 2, 5])),
    )


@seeded
@given(cases())
def test_the_order_is_the_specified_one_however_it_is_asked_for(case):
    plan, truth = case.plan(), reference_phases.order(**vars(case))
    assert plan.samples(range(plan.count)).tolist() == truth
    assert [plan.sample(position) for position in range(0, plan.count, 7)] == truth[::7]
    for lane in {0, case.lanes - 1}:
        positions = range(lane, plan.count, case.lanes)[1:]
        assert plan.samples(positions).tolist() == truth[lane :: case.lanes][1:]
    counts = np.bincount(case.sources_of(truth), minlength=len(case.sources))
    assert plan.source_counts() == counts.tolist()


def test_another_epoch_has_a_new_order_in_which_each_lane_keeps_its_samples():
    name = "seed=7,lanes=4,until=800"
    plain, zero, one = (order_of(name + more, [50] * 16) for more in ("", ",epoch=0", ",epoch=1"))
    assert (plain == zero).all() and (zero == one).mean() < 0.05
    assert all(sorted(zero[lane::4]) == sorted(one[lane::4]) for lane in range(4))
    assert epoch_of(name, [50] * 16).following() is None
    assert (epoch_of(name + ",epoch=0", [50] * 16).following().samples(range(800)) == one).all()


def test_large_sources_and_many_lanes_are_worked_out_in_pieces_that_agree(monkeypatch):
    sources = [[3, 1, 4] * 50, [5], UNEVEN[:5], [2] * 90]
    case = Case(sources, 9, [(["5", "1", "2"], 700), (["1", "0", "1", "3"], 1501)], 21, 2, 2)
    monkeypatch.setattr("mdsfs.plans.phased.streams._CACHED_SHARDS", 5)
    monkeypatch.setattr("mdsfs.plans.phased.mixture._TABLE_ENTRIES", 40)
    monkeypatch.setattr("mdsfs.plans.phased.run._AT_A_TIME", 400)
    plan, truth = case.plan(), reference_phases.order(**vars(case))
    assert plan.samples(range(plan.count)).tolist() == truth
    assert plan.samples(range(13, plan.count, 21)).tolist() == truth[13::21]
    assert plan.source_counts() == np.bincount(case.sources_of(truth)).tolist()
    check_windows(plan, 13, sources, exact=False)


def test_released_orders_never_change():
    assert order_of("seed=7,until=14", [3, 2]).tolist() == [
        2,
        3,
        4,
        0,
        1,
        3,
        1,
        4,
        2,
        0,
        2,
        3,
        4,
        1,
    ]
    name = "seed=7,lanes=2,share=3+1,until=8/then/share=0+1+1,until=16"
    assert order_of(name, [3, 2], [4], [1, 1]).tolist() == [
        6,
        2,
        4,
        1,
        0,
        7,
        3,
        1,
        9,
        8,
        5,
        10,
        9,
        8,
        5,
        10,
    ]
    name = "seed=1,lanes=12,group=4,share=0.5+0.3+0+0.2,until=5000/then/share=1+2+3+4+5,until=30001"
    order = order_of(name, UNEVEN, [5], UNEVEN[::-1], [70] * 40, [1000])
    assert hashlib.sha256(order.astype("<i8").tobytes()).hexdigest()[:16] == "763e98e25e2e89fb"
    name = "seed=1,lanes=1024,share=7+2+1,until=9000000000/then/share=1+1+1,until=10000000000"
    plan = epoch_of(name, [10**6] * 3000, [10**5] * 100, [10**6])
    assert [plan.sample(p) for p in (0, 2**32, 9 * 10**9, 10**10 - 1)] == [
        2866454888,
        2866854881,
        3010500133,
        3010999267,
    ]


@seeded
@given(cases(), st.data())
def test_the_past_depends_on_no_later_end_phase_or_source(case, data):
    order = case.order()
    cut = data.draw(st.integers(1, len(order)))
    starts = [0, *(until for _, until in case.phases)]
    begun = [(s, min(u, cut)) for (s, u), at in zip(case.phases, starts, strict=False) if at < cut]
    assert np.array_equal(replace(case, phases=begun).order(), order[:cut])

    more = [*case.sources, [], [9, 30]]
    changed = replace(case, sources=more, phases=[*begun, (data.draw(shares(more)), cut + 99)])
    assert np.array_equal(changed.order()[:cut], order[:cut])
    longer = replace(case, phases=[*begun[:-1], (begun[-1][0], cut + 500)])
    assert np.array_equal(longer.order()[:cut], order[:cut])


@seeded
@given(cases(), st.data())
def test_a_phase_that_keeps_the_proportions_changes_nothing(case, data):
    *earlier, (share, until) = case.phases
    scaled = [f"{int(Fraction(figure) * 3 * 10**30)}e-7" for figure in share]
    padded = scaled + ["0"] * (len(case.sources) - len(share))
    stop = until + data.draw(st.integers(1, 200))
    truth = replace(case, phases=[*earlier, (share, stop)]).order()
    assert np.array_equal(order_of(f"{case.name}/then/until={stop}", *case.sources), truth)
    assert np.array_equal(replace(case, phases=[*earlier, (padded, stop)]).order(), truth)


@seeded
@given(cases(longest=3000))
def test_no_sample_comes_again_before_the_rest(case):
    order = case.order()
    drawn, firsts = case.sources_of(order), firsts_of([*map(sum, case.sources)])
    overlap = 2 * (1 + log2(len(case.sources))) * case.lanes * case.group * len(case.phases)
    for source in set(drawn.tolist()):
        size, positions = sum(case.sources[source]), np.flatnonzero(drawn == source)
        samples, lanes = order[positions] - firsts[source], positions % case.lanes
        numbers = np.empty_like(lanes)
        for lane in range(case.lanes):
            numbers[lanes == lane] = np.arange((lanes == lane).sum()) * case.lanes + lane
        # Whatever the phases, a pass has no sample twice, so a full one has each sample once.
        assert len(np.unique(numbers // size * size + samples)) == len(samples)
        assert np.abs(numbers - np.arange(len(numbers))).max() <= overlap
        times = np.bincount(samples, minlength=size)
        assert (len(samples) - overlap) // size <= times.min()
        assert times.max() <= (len(samples) + overlap) // size + 1


def test_a_new_mixture_and_a_longer_run_repeat_nothing_while_unseen_data_remains():
    name = "seed=3,lanes=8,share=8+2,until=4000/then/share=4+6,until=6000/then/until=8000"
    order = order_of(name, [100] * 49, [170] * 20)
    assert len(set(order.tolist())) == 8000


def test_each_pass_has_a_new_order():
    passes = order_of("seed=1,lanes=4,window=2,until=20000", [100] * 40).reshape(5, -1)
    for first, second in pairwise(passes):
        assert sorted(first) == sorted(second) == list(range(4000))
        assert (first == second).mean() < 0.01
        assert (first // 100 == second // 100).mean() < 0.3


@seeded
@given(cases(longest=3000))
def test_at_every_step_each_lane_is_near_its_shares_and_a_group_has_one_source(case):
    drawn = case.sources_of(case.order())
    for lane in range(min(case.lanes, len(drawn))):
        steps = drawn[lane :: case.lanes]
        turns = steps[:: case.group]
        assert np.array_equal(turns.repeat(case.group)[: len(steps)], steps)
        begins = np.arange(len(turns)) * case.group * case.lanes + lane
        phases = np.searchsorted([until for _, until in case.phases], begins, "right")
        for phase, (share, _) in enumerate(case.phases):
            weights, own = np.array([*map(float, share)]), turns[phases == phase]
            assert weights[own].all()
            counts = (own[:, None] == np.arange(len(share))).cumsum(axis=0)
            exact = np.arange(1, len(own) + 1)[:, None] * weights / weights.sum()
            assert (np.abs(counts - exact) <= 1 + log2(np.count_nonzero(weights))).all()


@pytest.mark.parametrize("seed", range(5))
def test_tiny_shares_are_met_over_all_the_lanes(seed):
    """Each lane has 10 steps, so on its own it would round these shares to nothing."""
    weights = [3, 5000, 1, 2, 10, 4000, 40, 7, 1177]
    name = f"seed={seed},lanes=1024,share={'+'.join(map(str, weights))},until=10240"
    counts = epoch_of(name, *[[5000]] * 9).source_counts()
    assert np.abs(np.subtract(counts, weights)).max() <= 8
    assert np.abs(np.subtract(counts, weights))[[0, 2, 3, 4, 7]].max() <= 3


def test_two_sources_have_their_shares_at_each_step_and_in_neighbouring_lanes():
    small = order_of("seed=5,lanes=64,share=3+1,until=6400", [9000], [9000]) >= 9000
    assert set(small.reshape(-1, 64).sum(axis=1)) == {16}
    assert set(small.reshape(-1, 8).sum(axis=1)) <= {1, 2, 3}


@pytest.mark.parametrize("lanes", [2, 7, 40])
def test_a_lane_keeps_its_samples_from_pass_to_pass_but_for_its_ends(lanes):
    size = sum(UNEVEN) + 3
    order = order_of(f"seed=3,lanes={lanes},until={12 * size}", [*UNEVEN, 3])
    for lane in range(lanes):
        own = np.arange(lane, 12 * size, lanes)
        passes = [set(order[own[own // size == k]].tolist()) for k in range(12)]
        assert len(set.union(*passes) - set.intersection(*passes)) <= lanes


def test_neighbouring_lanes_reach_a_shared_shard_together():
    source = [100] * 83
    order = order_of("seed=4,lanes=8,window=1,until=16600", source)
    for one_pass in order[:8296], order[8304:]:
        for left, right in pairwise(shards_of(one_pass, source).reshape(-1, 8).T):
            for shard in set(left.tolist()) & set(right.tolist()):
                assert abs((left == shard).argmax() - (right == shard).argmax()) <= 200


@settings(seeded, max_examples=40)
@given(cases(longest=100))
def test_the_windows_that_prefetch_follows_are_those_that_are_read(case):
    check_windows(case.plan(), case.seed % case.lanes, case.sources, exact=False)


def test_the_last_steps_of_the_longest_lane_do_not_overflow():
    share, steps = ["0.6180339887", "1e-9", "0.31", "0.07"], np.arange(10**11 - 200, 10**11)
    plan = Case([[10**7]] * 4, 2**64 - 1, [(share, 10**11)]).plan()
    mixture = Mixture(plan.plan, range(1))
    sources, draws = (each.tolist() for each in mixture.draws(np.zeros_like(steps), steps))
    assert sources == [
        reference_phases.source_of(s, share, 0, 2**64 - 1, 0, 1) for s in steps.tolist()
    ]
    assert [mixture.step_of(0, *pair) for pair in zip(sources, draws, strict=True)] == [*steps]
    exact = np.array([*map(float, share)]) / sum(map(float, share)) * 10**11
    assert np.abs(plan.source_counts() - exact).max() < 2


def test_a_source_may_be_read_10000_times_and_a_plan_may_have_32_phases():
    order = order_of("seed=1,lanes=2,until=30000", [2, 1])
    assert Counter(order.tolist()) == {0: 10_000, 1: 10_000, 2: 10_000}
    case = Case([[9]] * 3, 1, [(["1", str(n), str(n % 3)], 10 * n + 10) for n in range(32)], 3)
    assert case.order().tolist() == reference_phases.order(**vars(case))
    with pytest.raises(BadNameError, match="at most 32 phases"):
        case.plan().plan.then("until=999")


def test_as_many_sources_as_fit_in_a_name_all_get_their_share():
    name = "seed=1,until=976,share=" + "+".join(["1"] * 488)
    truth = reference_phases.order([[2]] * 488, 1, [(["1"] * 488, 40)])
    order = order_of(name, *[[2]] * 488)
    assert order[:40].tolist() == truth
    assert np.abs(np.bincount(order // 2, minlength=488) - 2).max() <= 2


def test_the_end_of_a_huge_run_needs_no_table_of_what_came_before():
    phases = [([str(1 + s * n % 13) for s in range(41)], n * 10**9) for n in range(1, 9)]
    case = Case([[12_000] * 2440] * 40 + [[90_000]], 1, phases, lanes=1024)
    tracemalloc.start()
    try:
        plan = case.plan()
        last = plan.samples(range(plan.count - 1, 0, -1024)[:4096][::-1])
        assert tracemalloc.get_traced_memory()[1] < 30 << 20
    finally:
        tracemalloc.stop()
    assert set(case.sources_of(last).tolist()) == set(range(41))


@pytest.mark.parametrize(("share", "window"), [("1", 8), ("1+0+1", 4), ("1+1+1", 3)])
def test_the_default_window_is_shared_among_the_first_phases_sources(share, window):
    name = f"seed=1,share={share},until=5/then/share=1+1+1+1,until=9"
    assert epoch_of(name, *[[5]] * 4).window == window


def test_spellings_of_one_run_agree():
    names = (
        "seed=7,share=8+2,until=90/then/share=8+2,until=100",
        " UNTIL = 090, Share=8.0 + 2,seed=7,version=3,group=1,lanes=1,window=4,/then/Until=100,",
    )
    assert len({epoch_of(name, [10], [10]).identity for name in names}) == 1


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("seed=7,until=9", "3 sources here, so until needs share"),
        ("seed=7,share=1,until=0", "until must be from 1 to 100000000000"),
        ("seed=7,share=1,until=1e-6", "whole number"),
        ("seed=7,share=1,until=9,size=9", "has no size"),
        ("seed=7,repeat=1+1+1,until=9", "has no repeat"),
        ("seed=7,share=1,until=9,range=0:5", "has no range"),
        ("seed=7,share=1,until=9,version=2", "version 3 if it has the key until"),
        ("seed=7,version=3", "version 3 if it has the key until"),
        ("seed=7,group=4", "group needs until"),
        ("seed=7,share=1,until=9,group=0", "from 1 to 65536"),
        pytest.param("seed=7,until=9,share=" + "9" * 400, "too large", id="share of 400 digits"),
        ("seed=7,share=1+0+1+0,until=9", "share has 4 figures"),
        ("seed=7,share=1+1e-9,until=9", "figure 2 of share is for a source that has no samples"),
        ("seed=7,share=1+0+1,until=60001", "figure 3 of share asks for 30001 positions from 3"),
        ("seed=7,share=0+0+1,until=30000/then/until=30001", "at most 10,000 times"),
        ("seed=7,share=1,until=9/then/share=1", "needs until"),
        ("seed=7,share=1,until=9/then/until=9", "must be greater than 9"),
        ("seed=7,share=1,until=9/then/until=10,share=0", "above 0"),
        ("seed=7,share=1,until=9/then/until=10,share=0+1", "has no samples"),
        ("seed=7,share=1,until=9/then/until=10,seed=8", "later phase has no key 'seed'"),
    ],
)
def test_a_bad_name_is_refused_with_its_reason(name, reason):
    with pytest.raises(BadNameError, match=reason):
        epoch_of(name, [10, 10], [0], [3])
