"""Which states a folder accepts, and the stored forms of a state."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.loader.numbered import SAMPLES, indexes, numbered

STORED = Path(__file__).with_name("stored")
PLAN = "shuffled/seed=1,lanes=4"


@pytest.mark.parametrize("change", [{}, {"order": None}])
@pytest.mark.parametrize(
    ("other", "reason"),
    [
        ("shuffled/seed=2,lanes=4", "has seed=1, and this has seed=2"),
        ("shuffled/seed=1,lanes=2", "has lanes=4, and this has lanes=2"),
        (f"{PLAN},epoch=1", "has epoch=0"),
        (f"{PLAN},range=0:90", "has range="),
        (f"select/slice=0:0.9/{PLAN}", "another order|another selection"),
        (f"select/columns=n/{PLAN}", "only one of the two folders has a selection"),
        ("", "only one of the two folders is shuffled"),
    ],
)
def test_a_state_from_another_order_is_refused(data, load, other, reason, change):
    _, state = load(data / PLAN, 3, stop=2)
    with pytest.raises(AssertionError, match=f"ValueError: the state does not fit .*({reason})"):
        load(data / other, 3, state | change)


def test_another_slice_of_the_same_size_is_refused_whatever_the_user_vouches_for(data, load):
    _, state = load(data / "select/slice=0:0.5,by=shard", 3, stop=2)
    with pytest.raises(AssertionError, match="another selection, which has seed=0, and this has"):
        load(data / "select/slice=0:0.5,by=shard,seed=1", 3, state | {"order": None})


def test_a_copy_without_hashes_needs_the_users_word_and_as_many_samples(load, mount, tmp_path):
    plan = "shuffled/seed=1,until=50"
    first, copy, longer = (
        mount(numbered(tmp_path / name, count=count, hashes=())) / plan
        for name, count in (("first", SAMPLES), ("copy", SAMPLES), ("longer", SAMPLES + 1))
    )
    _, state = load(first, 3, stop=2)
    with pytest.raises(AssertionError, match=r'set state\["order"\] = None'):
        load(copy, 3, state)
    state["order"] = None
    assert indexes(load(copy, 3, state)[0]) == np.load(first / "order.npy")[6:].tolist()
    with pytest.raises(AssertionError, match=r"sources have \[101\] samples, and these have \[102"):
        load(longer, 3, state)


def test_a_copy_with_the_same_hashes_is_accepted_and_other_hashes_never(load, mount, tmp_path):
    first, copy, other = (
        mount(numbered(tmp_path / name, start, hashes=["xxh64"]))
        for name, start in (("first", 0), ("copy", 0), ("other", 1))
    )
    _, state = load(first, 3, stop=2)
    assert indexes(load(copy, 3, state)[0]) == list(range(6, SAMPLES))
    for change in {}, {"order": None}:
        with pytest.raises(AssertionError, match="the hashes of the shards differ"):
            load(other, 3, state | change)


def test_after_an_append_the_error_names_the_index_that_resumes(load, mount, tmp_path):
    source = numbered(tmp_path / "data", hashes=["xxh64"])
    whole = json.loads((source / "index.json").read_text())
    (source / "index.json").write_text(json.dumps(whole | {"shards": whole["shards"][:7]}))
    before, state = load(mount(source) / PLAN, 3, stop=2)
    shutil.move(source / "index.json", source / "index.1.json")
    (source / "index.json").write_text(json.dumps(whole | {"mdsfs": {"version": 1, "revision": 2}}))
    grown = mount(source)
    with pytest.raises(AssertionError, match=r"with --index-name index\.1\.json(?!,)"):
        load(grown / PLAN, 3, state)
    kept = mount(source, index_name="index.1.json")
    after, _ = load(kept / PLAN, 3, state)
    assert sorted(indexes(before + after)) == list(range(70))

    old = {key: state[key] for key in ("position", "given")} | {"version": 1}
    old["order"] = state["order"] | {"plan": json.loads(state["folder"])["plan"]}
    with pytest.raises(AssertionError, match=r'index\.1\.json, and set state\["order"\] = None'):
        load(grown / PLAN, 3, old)
    assert indexes(load(kept / PLAN, 3, old | {"order": None})[0]) == indexes(after)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"version": 3}, "it is of version 3"),
        ({"given": 7}, "not what Loader.state_dict returns"),
        ({"folder": "{"}, "not what Loader.state_dict returns"),
        ({"position": 5}, "counts do not fit"),
        ({"epoch": -1}, "counts do not fit"),
        ({"given": [[1, 200]], "position": 200}, "this folder ends at 101"),
    ],
)
def test_a_state_that_was_altered_is_refused(data, load, change, reason):
    with pytest.raises(AssertionError, match=reason):
        load(data, 3, load(data, 3, stop=2)[1] | change)


def test_phases_with_the_same_shares_are_one_phase(data, load):
    whole = data / f"{PLAN},share=2,until=90"
    split = data / f"{PLAN},until=7/then/share=0.3,until=90"
    _, state = load(split, 3, stop=5)
    np.testing.assert_equal(load(whole, 3, state), load(split, 3, state))


def test_stored_states_are_read_and_the_latest_are_written_as_they_were(with_torch):
    def read_and_write(first, second):
        from mdsfs_loader.state import make_state, read_state

        for case in first:
            state, described = case["state"], case["dataset.json"]
            assert read_state(state, described, "plan" in described) == (0, case["given"])
            if "plan" in described:  # The name has gained epoch=0.
                described["plan"]["epoch"] = 0
                assert read_state(state, described, False) == (0, case["given"])
            assert read_state(state | {"order": None}, described, False) == (0, case["given"])
        for case in second:
            state, described = case["state"], case["description"]
            follows_epoch = bool(described.get("epoch_path"))
            place = read_state(state, described, follows_epoch)
            assert place == (case["epoch"], case["given"])
            assert make_state(described, place, follows_epoch) == state
        return len(first), len(second)

    stored = (json.loads((STORED / f"state-{version}.json").read_text()) for version in (1, 2))
    assert with_torch(read_and_write, *stored) == (3, 3)
