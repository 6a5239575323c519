"""The schedule's promises, over many lanes, world sizes, batch sizes and stopping points."""

import runpy
from functools import partial
from itertools import cycle, groupby

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.rig.environment import ROOT

# Importing the package would import torch, which the schedule does not need.
MODULE = runpy.run_path(str(ROOT / "loader/mdsfs_loader/schedule.py"))
Schedule = partial(MODULE["Schedule"], stand_ins=False)

seeded = settings(max_examples=300, derandomize=True, deadline=None, database=None)
SAMPLES, LANES = st.integers(0, 300), st.sampled_from([1, 2, 3, 4, 6, 12, 40])
WORLDS, SIZES = st.sampled_from([1, 2, 3, 4, 5, 6, 12]), st.sampled_from([1, 2, 3, 4, 8, 25])
GROUPS = st.sampled_from([1, 8, 12])
RUNS = st.lists(st.tuples(WORLDS, SIZES, st.booleans(), st.floats(0, 1)), max_size=4)


def steps_of(schedule, world, lanes):
    """For each step, each rank's positions, or None for a stand-in."""

    def positions(rank, step):
        spans = schedule.spans(rank, step)
        found = [
            n * lanes + lane for lane, first, count in spans for n in range(first, first + count)
        ]
        assert found
        return None if step in schedule.stand_in_steps(rank) else found

    return [[positions(rank, step) for rank in range(world)] for step in range(schedule.steps)]


def flat(steps):
    return [position for step in steps for batch in step for position in batch or ()]


def after(runs, samples, lanes, group):
    """Stops each run part of the way. Returns the lanes' counts, and the positions given."""
    counts, seen = [0] * lanes, []
    for world, size, drop_last, fraction in runs:
        schedule = Schedule(samples, counts, size, world, group=group, drop_last=drop_last)
        stop = round(fraction * schedule.steps)
        seen += flat(steps_of(schedule, world, lanes)[:stop])
        counts = schedule.given_after(stop)
        assert sorted(seen) == sorted(n * lanes + i for i in range(lanes) for n in range(counts[i]))
    return counts, seen


@seeded
@given(SAMPLES, LANES, GROUPS, RUNS, WORLDS, SIZES)
def test_after_any_resumes_every_rank_gets_real_samples_and_each_comes_once(
    samples, lanes, group, runs, world, size
):
    counts, seen = after(runs, samples, lanes, group)
    schedule = Schedule(samples, counts, size, world, group=group, drop_last=False)
    steps = steps_of(schedule, world, lanes)
    assert sorted(seen + flat(steps)) == list(range(samples))
    left = samples - len(seen)
    assert schedule.is_too_short == (left < schedule.steps * world)
    assert schedule.is_too_short == (not all(map(all, steps)))
    if group == 1:
        assert schedule.is_too_short == bool(left % world if size == 1 else 0 < left < world)
    if schedule.is_too_short:
        return
    batches = [batch for step in steps for batch in step]
    assert all(len(batch) <= size for batch in batches)
    if group == 1:
        assert len(steps) == -(-left // (world * size))
        assert all(len(batch) == size for batch in batches[: -2 * world])
    else:
        assert all(len({position % lanes for position in batch}) == 1 for batch in batches)
    if lanes % world == 0 and not seen:
        assert all(p % world == rank for step in steps for rank in range(world) for p in step[rank])


@seeded
@given(SAMPLES, LANES, GROUPS, RUNS, WORLDS, SIZES)
def test_with_stand_ins_no_batch_is_shortened(samples, lanes, group, runs, world, size):
    counts, seen = after(runs, samples, lanes, group)
    schedule = Schedule(samples, counts, size, world, group=group, drop_last=False, stand_ins=True)
    steps = steps_of(schedule, world, lanes)
    assert sorted(seen + flat(steps)) == list(range(samples))
    assert all(any(step) for step in steps)
    for rank, batches in enumerate(zip(*steps, strict=True)):
        real = list(filter(None, batches))
        assert list(batches[: len(real)]) == real
        assert all(len(batch) <= size for batch in real)
        if group == 1:
            assert all(len(batch) == size for batch in real[:-1])
        else:
            assert all(len({position % lanes for position in batch}) == 1 for batch in real)
        if lanes % world == 0:
            assert all(position % world == rank for position in flat([real]))
        for step in range(len(real), len(steps)):
            ((lane, first, count),) = schedule.spans(rank, step)
            assert first >= 0 and (first + count - 1) * lanes + lane < samples


@seeded
@given(SAMPLES, LANES, GROUPS, RUNS, WORLDS, SIZES, st.booleans(), st.floats(0, 1))
def test_an_unchanged_resume_has_the_unbroken_runs_batches(
    samples, lanes, group, runs, world, size, drop_last, fraction
):
    options = {"group": group, "drop_last": drop_last}
    counts, _ = after(runs, samples, lanes, group)
    options["stand_ins"] = Schedule(samples, counts, size, world, **options).is_too_short
    unbroken = Schedule(samples, counts, size, world, **options)
    stop = round(fraction * unbroken.steps)
    resumed = Schedule(samples, unbroken.given_after(stop), size, world, **options)
    assert steps_of(resumed, world, lanes) == steps_of(unbroken, world, lanes)[stop:]
    for rank in range(world):
        for step in range(resumed.steps):
            assert resumed.spans(rank, step) == unbroken.spans(rank, stop + step)


@seeded
@given(SAMPLES, LANES, st.sampled_from([1, 7]), RUNS, WORLDS, SIZES)
def test_drop_last_keeps_exactly_the_steps_that_are_full(samples, lanes, group, runs, world, size):
    counts, _ = after(runs, samples, lanes, group)
    whole, kept = (
        steps_of(Schedule(samples, counts, size, world, group=group, **options), world, lanes)
        for options in ({"drop_last": False, "stand_ins": True}, {"drop_last": True})
    )
    assert kept == [step for step in whole if len(flat([step])) == world * size]


@seeded
@given(SAMPLES, LANES, WORLDS, SIZES, WORLDS, st.floats(0, 1))
def test_only_the_last_step_has_stand_ins(samples, lanes, world, size, first_world, fraction):
    for runs in [], [(first_world, size, True, fraction / 2)]:
        counts, _ = after(runs, samples, lanes, 1)
        schedule = Schedule(samples, counts, size, world, group=1, drop_last=False, stand_ins=True)
        # A resume can leave one rank a batch ahead, on top of the lanes' one extra sample.
        assert all(all(step) for step in steps_of(schedule, world, lanes)[: -1 - len(runs)])


@seeded
@given(SAMPLES, LANES, RUNS, WORLDS, st.sampled_from([2, 4, 8]))
def test_a_finished_run_that_is_made_longer_keeps_each_batch_in_one_group(
    samples, lanes, runs, world, size
):
    counts, seen = after([*runs, (world, size, False, 1)], samples, lanes, 8)
    longer = Schedule(samples + 200, counts, size, world, group=8, drop_last=False)
    steps = steps_of(longer, world, lanes)
    assert sorted(seen + flat(steps)) == list(range(samples + 200))
    for batch in (batch for step in steps for batch in step if batch):
        assert len({(position % lanes, position // lanes // 8) for position in batch}) == 1


CLUSTERS = st.tuples(st.sampled_from([1, 2, 3, 4, 8]), st.sampled_from([1, 2, 4]))


@seeded
@given(
    st.integers(0, 1500),
    st.sampled_from([1, 2, 3, 4, 8, 24]),
    st.sampled_from([1, 4]),
    st.lists(CLUSTERS, min_size=1, max_size=4),
    st.booleans(),
)
def test_an_optimizer_step_has_the_same_samples_on_any_cluster(
    samples, lanes, group, clusters, stand_ins
):
    """It resumes on the next of the clusters after each step."""
    per_step, counts = 96, [0] * lanes
    for first, (world, size) in zip(range(0, samples, per_step), cycle(clusters)):
        if not stand_ins and 0 < samples - first - per_step < world:
            return  # This step must leave some of its samples for the last.
        options = {"group": group, "drop_last": False, "stand_ins": stand_ins}
        schedule = Schedule(samples, counts, size, world, **options)
        taken = min(per_step // (world * size), schedule.steps)
        found = flat(steps_of(schedule, world, lanes)[:taken])
        if group > 1 and samples - first < 2 * per_step:
            return  # The lanes' short last batches are not joined.
        assert sorted(found) == list(range(first, min(first + per_step, samples)))
        counts = schedule.given_after(taken)


def test_batches_are_the_mounts_batch_files_in_turn():
    schedule = Schedule(10**10, [0] * 64, 8, 16, group=1, drop_last=False)
    for rank, step in (0, 0), (3, 5), (15, 70_000_000):
        turn, lane = divmod(step * 16 + rank, 64)
        assert schedule.spans(rank, step) == ((lane, turn * 8, 8),)


def test_the_counts_of_many_lanes_stay_a_few_runs_after_many_resumes():
    counts = [0] * 4096
    for world, size in (64, 8), (512, 3), (24, 16), (128, 5), (4096, 1), (8, 7):
        schedule = Schedule(10**9, counts, size, world, group=1, drop_last=False)
        counts = schedule.given_after(10_007)
    assert len(list(groupby(counts))) < 50
