import hashlib
import tracemalloc
from fractions import Fraction
from itertools import accumulate, chain, pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mdsfs.errors import BadNameError
from mdsfs.formats.model import bounds_of
from mdsfs.plans.caches import GrowingCache
from mdsfs.plans.hashing import derive_key, permute, permute_with_one_key, unpermute
from mdsfs.plans.selection import Selection, parse_selection
from mdsfs.plans.slices import entry_keys, make_slice
from mdsfs.plans.subset import Subset
from tests.plans import reference

seeded = settings(max_examples=100, derandomize=True, database=None, deadline=None)
UNEVEN = [300, 0, 17, 250, 1, 0, 411, 90]
datasets = st.lists(
    st.lists(st.sampled_from([0, 1, 2]) | st.integers(0, 60), max_size=8), min_size=1, max_size=3
)
cuts = st.sampled_from(["0", "0.01", "0.1", "0.25", "0.5", "0.333333333333333333333", "0.99", "1"])
seeds = st.integers(0, 2**64 - 1)
units = st.sampled_from(["sample", "shard"])


def entries_of(counts):
    return [(k, n, 1000 + 7 * n, f"shard.{k:05d}.mds") for k, n in enumerate(counts)]


def subset_of(name, *sources, listed=None, excepted=None):
    selection, sizes = parse_selection(name), np.array([*chain(*sources)], np.int64)
    groups = [range(*pair) for pair in pairwise([0, *accumulate(map(len, sources))])]
    groups = [groups[n] for n in sorted(selection.sources or range(len(groups)))]
    entries = entry_keys(chain(*map(entries_of, sources)))
    lists = [None if s is None else np.array(sorted(s), np.int64) for s in (listed, excepted)]
    sliced = make_slice(selection, sizes, groups, entries)
    return Subset(sliced, bounds_of(sizes), *lists, name, GrowingCache(1 << 20))


def kept(name, *sources, **lists):
    subset, firsts = subset_of(name, *sources, **lists), [0, *accumulate(chain(*sources))]
    return [
        firsts[shard] + row
        for shard, count in enumerate(np.diff(subset.firsts))
        for row in subset.rows(shard, np.arange(count)).tolist()
    ]


@seeded
@given(datasets, cuts, cuts, seeds, units, st.data())
def test_a_selection_agrees_with_the_plain_reference(sources, one, other, seed, by, data):
    start, stop = sorted([one, other], key=Fraction)
    total = sum(chain(*sources))
    numbers = st.sets(st.sampled_from(range(total))) if total else st.just(set())
    listed, excepted = data.draw(st.none() | numbers), data.draw(st.none() | numbers)
    only = data.draw(st.sets(st.sampled_from(range(len(sources))), min_size=1))
    name = f"slice={start}:{stop},seed={seed},by={by},sources={'+'.join(map(str, only))}"
    assert kept(name, *sources, listed=listed, excepted=excepted) == reference.selection(
        list(map(entries_of, sources)), (start, stop), seed, by, only, listed, excepted or ()
    )


@seeded
@given(datasets, st.lists(cuts, max_size=4), seeds, units)
def test_slices_that_meet_share_no_sample_and_lose_none(sources, bounds, seed, by):
    bounds = ["0", *sorted(bounds, key=Fraction), "1"]
    parts = [kept(f"slice={a}:{b},seed={seed},by={by}", *sources) for a, b in pairwise(bounds)]
    assert sorted(chain(*parts)) == list(range(sum(chain(*sources))))


@seeded
@given(datasets, cuts, cuts, seeds)
def test_every_shard_gives_its_share_to_within_one_sample(sources, one, other, seed):
    start, stop = sorted([one, other], key=Fraction)
    counts = np.diff(subset_of(f"slice={start}:{stop},seed={seed}", *sources).firsts).tolist()
    for count, size in zip(counts, chain(*sources), strict=True):
        assert abs(count - size * (Fraction(stop) - Fraction(start))) < 1


def test_shards_too_small_for_one_sample_each_still_give_the_fraction():
    assert 70 < len(kept("slice=0.99:", [5] * 2000)) < 130


def test_a_sample_stays_on_its_side_when_shards_and_sources_are_added():
    before = kept("slice=0.9:", UNEVEN)
    after = kept("slice=0.9:", [40, 60], [*UNEVEN, 500, 3], [77])
    assert [i - 100 for i in after if 100 <= i < 100 + sum(UNEVEN)] == before


def test_a_slice_by_shard_takes_few_shards_and_ignores_other_sources():
    found = kept("slice=0.5:0.53,by=shard", [100] * 200)
    assert len(found) == 600
    assert len({i // 100 for i in found}) == 6
    assert max(found) - min(found) > 5000
    assert kept("slice=0.5:0.53,by=shard,sources=1", [7], [100] * 200) == [i + 7 for i in found]


@pytest.mark.parametrize(
    ("name", "start", "digest"),
    [
        ("slice=0.99:1", [200, 247, 298, 354], "24a67c480f88ddef"),
        ("slice=0.25:0.9,seed=18446744073709551615", [0, 2, 4, 5], "85dabf7891df3809"),
        ("slice=0.3:0.45,by=shard,seed=3", [621, 622, 623, 624], "1b1538a050ed036f"),
    ],
)
def test_version_1_never_changes(name, start, digest):
    found = np.array(kept(name, UNEVEN, [70, 5, 120]), "<i8")
    assert (found[:4].tolist(), hashlib.sha256(found.tobytes()).hexdigest()[:16]) == (start, digest)


@pytest.mark.parametrize("size", [1, 2, 5, 99, 100, 101, 20_000, 2**30])
def test_the_three_forms_of_the_permutation_agree(size):
    key, numbers = derive_key("any", size), np.arange(max(size - 20_000, 0), size)
    keys, sizes = np.full(len(numbers), key), np.full(len(numbers), size)
    moved = permute(keys, sizes, numbers)
    assert moved[-1] == reference.permute(int(key), size, size - 1)
    assert np.array_equal(permute_with_one_key(key, size, numbers), moved)
    assert np.array_equal(unpermute(keys, sizes, moved), numbers)


def test_a_slice_of_a_billion_samples_needs_no_table_of_them():
    tracemalloc.start()
    try:
        subset = subset_of("slice=0:0.99", [12_000] * 100_000, excepted=range(0, 10**9, 10**4))
        assert tracemalloc.get_traced_memory()[1] < 60 << 20
    finally:
        tracemalloc.stop()
    assert abs(subset.firsts[-1] - (1_188_000_000 - 99_000)) < 200
    assert subset.rows(99_999, np.array([11_879])) > 11_990


@pytest.mark.parametrize(
    "name",
    [
        "columns=Text+a%2Cb%2B%3D+%,sources=0+2,slice=0:0.5,by=shard,seed=3,list=Mine,except=z+x y,"
        "version=1",
        " EXCEPT = x%20y + z+z,list=Mine, Seed=03,by=SHARD,slice= :.50,sources=2 + 0+2,version=1,"
        "columns=% + a%2cb%2b%3d+Text+Text,",
    ],
)
def test_spellings_of_one_selection_agree(name):
    assert parse_selection(name) == Selection(
        {"Text", "a,b+=", ""}, {0, 2}, (0, Fraction(1, 2)), 3, "shard", ("Mine",), ("x y", "z"), 1
    )


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("train", "not key=value; a selection looks like"),
        ("column=a", "no key 'column'; its keys are columns,"),
        ("columns=a,b", "'b' is not key=value"),
        ("columns=", "needs a name"),
        ("columns=a++b", "needs a name"),
        ("sources=-1", "whole number"),
        ("slice=0.5", "two fractions"),
        ("slice=0.6:0.5", "the smaller first"),
        ("slice=0:99", "from 0 to 1"),
        ("slice=0:99%", "from 0 to 1"),
        ("slice=0:1:2", "two fractions"),
        ("by=row", "sample or shard"),
        ("list=a+", "needs a name"),
        ("list=a,list=b", "given twice"),
        ("version=3", "no version 3 of a selection"),
    ],
)
def test_a_bad_name_is_refused_with_its_reason(name, reason):
    with pytest.raises(BadNameError, match=reason):
        parse_selection(name)
