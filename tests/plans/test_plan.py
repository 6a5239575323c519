from fractions import Fraction

import pytest

from mdsfs.errors import BadNameError
from mdsfs.plans.plan import Plan, parse_plan
from tests.plans.epochs import epoch_of


def test_keys_that_are_left_out_have_their_defaults():
    assert parse_plan("seed=7") == parse_plan("seed=7,epoch=0,lanes=1,window=8,range=all,version=1")


@pytest.mark.parametrize(
    "name",
    [
        "seed=7,epoch=2,lanes=8,window=3,range=0:90,repeat=1+0.5+0.00001",
        "repeat=1.0+.50+1e-05,range=:90,window=3,lanes=8,epoch=002,seed=7,version=1",
        " Seed = 7, EPOCH=2, lanes=8, window=3, range=0 : 90, repeat=1. + 0.5 + 1E-5,",
    ],
)
def test_spellings_of_one_plan_agree(name):
    factors = (1, Fraction(1, 2), Fraction(1, 100_000))
    assert parse_plan(name) == Plan(7, 2, 8, 3, (0, 90), factors)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("epoch=1", "needs a seed"),
        (",", "needs a seed"),
        ("7", "not key=value"),
        ("seed=7,lane=2", "no key 'lane'"),
        ("seed=7,seed=7", "given twice"),
        ("seed=", "whole number"),
        ("seed=-1", "whole number"),
        ("seed=1.5", "whole number"),
        ("seed=\N{SUPERSCRIPT TWO}", "whole number"),
        ("seed=1\nx", r"'1\\nx'"),
        (f"seed={2**64}", "seed must be from 0 to"),
        ("seed=" + "1" * 5000, "at most 1,000 bytes"),
        ("seed=7,lanes=0", "from 1 to 65536"),
        ("seed=7,lanes=65537", "from 1 to 65536"),
        ("seed=7,window=0", "from 1 to 4096"),
        ("seed=7,window=4097", "from 1 to 4096"),
        ("seed=7,version=4", "no version 4"),
        ("seed=7,share=1", "one figure for each source as mounted: 2, not 1"),
        ("seed=7,share=70%+30%", "joined by"),
        ("seed=7,share=0+0.0", "above 0"),
        ("seed=7,share=1+1,repeat=1+1", "give one of them"),
        ("seed=7,size=5", "size needs share"),
        ("seed=7,share=1+1,size=100000000001", "size must be from 0 to 100000000000"),
        ("seed=7,share=1+1,size=2002", "figure 2 of share asks for 1001 positions from 10"),
        ("seed=7,share=1+1,range=0:20", "figure 2 of share is for a source that has no samples"),
        ("seed=7,range=5", "two sample numbers"),
        ("seed=7,range=1:2:3", "whole number"),
        ("seed=7,range=9:8", "not a run within the 30 samples"),
        ("seed=7,range=0:31", "not a run within the 30 samples"),
        ("seed=7,repeat=1", "one factor for each source as mounted: 2, not 1"),
        ("seed=7,repeat=1+", "joined by"),
        ("seed=7,repeat=1+nan", "joined by"),
        ("seed=7,repeat=1+-1", "joined by"),
        ("seed=7,repeat=1+1e-999999999", "joined by"),
        ("seed=7,repeat=1+100.5", "at most 100"),
    ],
)
def test_a_bad_name_is_refused_with_its_reason(name, reason):
    with pytest.raises(BadNameError, match=reason):
        epoch_of(name, [10, 10], [10])


def test_an_epoch_has_a_limit():
    assert epoch_of("seed=1,repeat=100", [10**9]).count == 10**11
    with pytest.raises(BadNameError, match="at most 100000000000 positions"):
        epoch_of("seed=1,repeat=100", [10**9 + 1])


def test_share_has_version_2_and_the_size_of_the_folder_by_default():
    epoch = epoch_of("seed=1,share=2e9+1e9+1e9", [7], [3], [20])
    assert epoch.plan.version == 2
    assert [pool.count for pool in epoch.pools] == [15, 8, 7]


def test_a_factor_is_an_exact_decimal():
    assert int(0.29 * 100) == 28
    assert epoch_of("seed=1,repeat=0.29", [100]).count == 29


@pytest.mark.parametrize(
    "million", ["1_000_000", "1e6", "1E+06", "1M", "1m", "0.001B", "1000000.0"]
)
def test_a_count_may_be_written_as_people_write_it(million):
    for name in "seed=1,until={}", "seed=1,range={0}:2B,share=1,size={0}":
        assert parse_plan(name.format(million)) == parse_plan(name.format(1_000_000))
    assert parse_plan("seed=1,until=1").then(f"until={million}").phases[1].until == 10**6
    assert parse_plan("seed=1,share=1.5B+3_000+0.5").share == (1_500_000_000, 3000, 0.5)


@pytest.mark.parametrize("text", ["4k", "1.5", "1__0", "_1", "1e-1", "0.0000001M", "1e6M", "-1M"])
def test_a_count_that_is_not_whole_or_is_ambiguous_is_refused(text):
    with pytest.raises(BadNameError, match="until must be a whole number"):
        parse_plan(f"seed=1,until={text}")
