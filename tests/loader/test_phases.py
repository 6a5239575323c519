"""The manual's recipes for phases, and a run that changes its mind at a checkpoint."""

import json
from collections import Counter

import numpy as np
import pytest

from tests.rig.docs import code_blocks
from tests.rig.mds import write_mds

SHARDS = {"web": [40, 55, 0, 47, 60, 52, 38, 44], "code": [50, 61, 45, 58], "new": [70, 66]}
FIRSTS = np.cumsum([0, *map(sum, SHARDS.values())])
SMALLER = {
    "4096": "16", "32768": "64", "lanes=64": "lanes=6",
    "900000": "301", "1000000": "500", "1500000": "650", "5120": "18",
}  # fmt: skip
RECIPES, CHANGE = code_blocks("docs/pretraining.md", "python", "Mixing sources")


@pytest.fixture(scope="module")
def mounts(module_mount, mdsfs, tmp_path_factory):
    """One has two SOURCEs, and the other a third too. Every token has an id of its own."""
    folder, lengths = tmp_path_factory.mktemp("corpus"), np.arange(FIRSTS[-1]) * 7 % 41 + 20
    documents = np.split(np.arange(1, lengths.sum() + 1), lengths.cumsum()[:-1])
    rows, columns = ({"input_ids": each} for each in documents), {"input_ids": "ndarray:uint16"}
    sources = [write_mds(folder / name, columns, rows, per_shard=s) for name, s in SHARDS.items()]
    for count in 2, 3:
        mdsfs("scan", *sources[:count], scan_file=folder / f"{count}.scan", cache_dir=folder / "c")
    return [module_mount(*sources[:n], scan_file=folder / f"{n}.scan") for n in (2, 3)]


def on_ranks(code, name, world_size, state=None, steps=None):
    """Runs where torch is. Gives the real batches of the code's loader `name`, and its state."""
    from functools import partial
    from itertools import islice

    import mdsfs_loader

    batches, states, loader_class = [], [], mdsfs_loader.Loader
    for rank in range(world_size):
        mdsfs_loader.Loader = partial(loader_class, rank=rank, world_size=world_size)
        exec(code, names := {"state": state})
        for batch in islice(names[name], steps):
            if batch["__index__"][0] >= 0:
                batches.append({key: plain(value) for key, value in batch.items()})  # noqa: F821
        states.append(names[name].state_dict())
    assert states == states[:1] * world_size
    return batches, states[0]


@pytest.fixture
def run(with_torch):
    def run(code, mount, *args, **options):
        for large, small in SMALLER.items():
            code = code.replace(large, small)
        batches, state = with_torch(
            on_ranks, code.replace("/mnt/corpus", str(mount)), *args, **options
        )
        return batches, json.loads(json.dumps(state))

    return run


def tokens_of(batches):
    return [token for batch in batches for token in batch["input_ids"].ravel().tolist() if token]


def sources_of(batches):
    firsts = [documents[0] for batch in batches for documents in batch["documents"]]
    return (FIRSTS.searchsorted(firsts, "right") - 1).tolist()


def rows_of(batches):
    return [row for batch in batches for row in batch["__index__"].tolist()]


def assert_shares(batches, *expected):
    counts = Counter(sources_of(batches))
    assert counts.total() == sum(expected)
    assert all(abs(counts[source] - count) <= 4 for source, count in enumerate(expected))


def test_annealing_changes_the_mixture_and_repeats_nothing(run, mounts):
    batches, _ = run(RECIPES, mounts[0], "annealing", 2)
    assert_shares(batches, 241 + 80, 60 + 119)
    assert max(Counter(tokens_of(batches)).values()) == 1


def test_a_finished_run_goes_on_in_a_longer_one(run, mounts):
    shorter = RECIPES + 'shorter = Loader(f"{RUN},until=1000000", 8)'
    first, state = run(shorter, mounts[0], "shorter", 3)
    rest, _ = run(RECIPES + "longer.load_state_dict(state)", mounts[0], "longer", 2, state)
    assert_shares(rest, 120, 30)
    assert len(set(rows_of(first + rest))) == 650


def test_with_a_group_each_batch_has_one_source(run, mounts):
    batches, _ = run(RECIPES, mounts[0], "one_source_a_batch", 2)
    assert {frozenset(sources_of([batch])) for batch in batches} == {frozenset([0]), frozenset([1])}
    assert len(set(rows_of(batches))) == 500


def test_the_last_stage_has_long_rows_of_documents_that_were_held_back(run, mounts):
    earlier = np.load(mounts[0] / "select/slice=0:0.95/order.npy").tolist()
    batches, _ = run(RECIPES, mounts[0], "last_stage", 2)
    assert [batch["input_ids"].shape for batch in batches] == [(1, 64)] * 18
    assert_shares(batches, 9, 9)
    assert set(earlier).isdisjoint(np.concatenate([batch["documents"][0] for batch in batches]))


def test_a_run_is_cut_short_and_resumes_on_other_ranks_with_a_new_mixture_and_source(run, mounts):
    before, state = run(RECIPES, mounts[0], "annealing", 2, steps=7)
    cut = state["position"]
    assert len(rows_of(before)) == 2 * 7 * 8 < cut < 301

    after, _ = run(RECIPES + CHANGE, mounts[1], "changed", 3, state)
    rows = rows_of(before + after)
    assert len(rows) == len(set(rows)) == 500
    assert max(Counter(tokens_of(before + after)).values()) == 1
    old_plan = "select/slice=0:0.95/packed/length=16/shuffled/seed=7,lanes=6,share=8+2,until=301"
    assert set(np.load(mounts[0] / old_plan / "order.npy")[:cut].tolist()) <= set(rows)
    assert abs(Counter(sources_of(after))[2] - 0.4 * (500 - cut)) <= 4

    too_early = CHANGE.replace("state['position']", "state['position'] - 1")
    with pytest.raises(AssertionError, match=f"until={cut} is the earliest"):
        run(RECIPES + too_early, mounts[1], "changed", 3, state)
