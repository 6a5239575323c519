"""`mdsfs explain`, checked against what the mount's files hold."""

import json
from collections import Counter

import numpy as np
import pytest

from mdsfs.cache.space import footprint
from mdsfs.cli.paths.steps import PathStep, open_path
from mdsfs.errors import MdsfsError
from tests.rig.docs import code_blocks
from tests.rig.environment import ROOT
from tests.rig.mds import read_index
from tests.views.derived import batches_of, split
from tests.views.facts import SOURCES, write_with_facts

SHARDS, TOKENS = (40, 10), (4, 8)
"""Each source's shards of 6 documents, and the tokens in each of its documents."""
RUN = "packed/length=8/shuffled/seed=7,lanes=4,share=3+1,until=1e2/then/share=1+1,until=3e2"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    top, columns = tmp_path_factory.mktemp("explain"), {"input_ids": "ndarray:uint16"}
    return [
        write_with_facts(
            top / name, columns, [{"input_ids": [999] * n}] * 6 * shards, SOURCES["eos"]
        )
        for name, shards, n in zip(("web", "code"), SHARDS, TOKENS, strict=True)
    ]


@pytest.fixture(scope="module")
def mounted(module_mount, mdsfs, folders, tmp_path_factory):
    cache = tmp_path_factory.mktemp("cache")
    mdsfs("scan", *folders, cache_dir=cache)
    return module_mount(*folders, cache_dir=cache, copy_local=True)


@pytest.fixture
def explained(mounted, mdsfs):
    return lambda path, **job: json.loads(mdsfs("explain", mounted / path, json=True, **job).stdout)


def test_each_phase_and_source_is_counted_with_no_shard_fetched(explained, mounted, folders):
    found = explained(RUN)
    assert mounted.status()["downloads"] == 0
    sources = (np.load(mounted / RUN / "order.npy") >= 120).tolist()
    for phase, (start, until) in zip(found["phases"], [(0, 100), (100, 300)], strict=True):
        counts = Counter(sources[start:until])
        assert (phase["start"], phase["until"]) == (start, until)
        assert phase["sources"] == [
            {"source": n, "samples": counts[n], "tokens": 8 * counts[n], "passes": counts[n] / rows}
            for n, rows in enumerate((120, 60))
        ]
    assert [each["urls"] for each in found["sources"]] == [[str(each)] for each in folders]
    assert [each["samples"] for each in found["sources"]] == np.bincount(sources).tolist()


def test_the_steps_are_printed_as_names_that_give_the_same_rows(mounted, mdsfs):
    for path in f"select/slice=0:0.5/{RUN}", "shuffled/seed=1,range=5:,repeat=0.5+2":
        said = mdsfs("explain", mounted / path).stdout
        steps = [line.split()[-1] for line in said.splitlines()[1:] if "=" in line]
        spelt = mounted / "/".join(steps)
        assert (spelt / "order.npy").read_bytes() == (mounted / path / "order.npy").read_bytes()
        assert "epoch=0" in said and "window=" in said and "stored with the eos 999" in said
    assert "each iteration of a Loader has a new order" in said


@pytest.mark.parametrize(
    ("path", "samples"),
    [
        ("", {0: 240, 1: 60}),
        ("select/sources=1,slice=:0.5", {1: 30}),
        ("shuffled/seed=1,range=200:250", {0: 40, 1: 10}),
    ],
)
def test_documents_are_counted_by_source(explained, path, samples):
    found = [(e["source"], e["samples"], e["tokens"]) for e in explained(path)["sources"]]
    assert found == [(source, count, count * TOKENS[source]) for source, count in samples.items()]


@pytest.mark.parametrize(
    "path",
    [
        "packed/length=8/shuffled/seed=1,lanes=4,window=2,share=2+1,until=180",
        "select/slice=0:0.5/shuffled/seed=1,lanes=6,window=3,range=:120",
    ],
)
def test_the_shards_of_batches_and_steps_are_those_of_the_batch_files(explained, mounted, path):
    batches = batches_of(mounted / path, 5)
    if "packed" in path:
        shards = [{row[0] // 6 for row in split(batch, "documents")} for batch in batches]
    else:
        shards = [set(batch["__index__"] // 6) for batch in batches]
    steps = [one | other for one, other in zip(shards[::2], shards[1::2], strict=True)]
    found = explained(f"{path}/batches/5", ranks=2)
    assert found["shards_per_batch"] == round(np.mean([*map(len, shards)]), 1)
    assert found["shards_per_step"] == round(np.mean([*map(len, steps)]), 1)
    assert explained(path, ranks=64)["shards_per_batch"] is None


def test_a_nodes_cache_holds_two_windows_of_its_lanes_or_all_the_data(explained, folders):
    shard = footprint(read_index(folders[0])[0]["raw_data"]["bytes"])
    plan = "select/sources=0/shuffled/seed=1,lanes=4,window="
    assert explained(f"{plan}2", ranks=4, nodes=2)["cache_bytes_per_node"] == 2 * 2 * 2 * shard
    assert explained(f"{plan}2", ranks=6, nodes=2)["cache_bytes_per_node"] == 2 * 4 * 2 * shard
    assert explained(f"{plan}100")["cache_bytes_per_node"] == SHARDS[0] * shard


@pytest.mark.parametrize(
    ("path", "step", "reason", "key"),
    [
        ("packed/lenght=8/shuffled/seed=1", "packed/lenght=8", "no key 'lenght'", "partial"),
        ("packed/length=8,eos=0", "packed/length=8,eos=0", "give eos=999", "fit"),
        ("select/sources=2/packed/x", "select/sources=2", "no source 2", "slice"),
        (f"{RUN}/then/until=1", "then/until=1", "greater than 300", "share"),
        ("shuffled/seed=1/batches/0", "batches/0", "from 1 to 65536", "shapes"),
        ("shuffled/seed=1/packed/length=8", "packed", "come in this order", None),
        ("shufled/seed=1", "shufled", "come in this order", None),
        ("packed/length=8/train", "train", "which has batches, dataset.json", None),
        ("packed", "packed", "a name must follow it", "length"),
    ],
)
def test_a_wrong_path_exits_1_and_names_the_step(mounted, mdsfs, path, step, reason, key):
    done = mdsfs("explain", mounted / path, json=True, check=False)
    error = json.loads(done.stdout)["error"]
    assert done.returncode == 1 and error["step"] == step and reason in error["reason"]
    assert key in error["keys"] if key else error["keys"] == []
    assert all(words in done.stderr for words in (repr(step), reason, key or ""))


def test_the_manuals_example_runs(mounted, mdsfs):
    (line,) = code_blocks("docs/inspecting.md", "console", "A path")
    said = mdsfs(*line.replace("/mnt/corpus", str(mounted)).replace("1M", "1e4").split()[2:]).stdout
    assert "7,000" in said and "A node reads 32 of 64 lanes" in said


@pytest.mark.parametrize(
    ("long", "fate"), [("cut", "cut into several rows"), ("drop", "480 tokens left out")]
)
def test_documents_that_are_longer_than_a_row_are_counted(mounted, mdsfs, long, fate):
    said = mdsfs(
        "explain", mounted / f"packed/length=6,fit=best,long={long}/shuffled/seed=1"
    ).stdout
    assert f"Longer than a row: 60 documents ({fate})." in said


def test_a_path_outside_a_mount_is_refused(mdsfs, folders):
    done = mdsfs("explain", folders[0], check=False)
    assert done.returncode == 1 and "is not in an mdsfs mount" in done.stderr


def test_a_mount_of_an_earlier_release_is_refused(mounted, monkeypatch):
    stored = (ROOT / "tests/loader/stored/state-1.json").read_text()
    monkeypatch.setattr(PathStep, "description", json.loads(stored)[0]["dataset.json"])
    with pytest.raises(MdsfsError, match=r"an earlier release of mdsfs serves .* mount it again"):
        open_path(str(mounted / RUN))
