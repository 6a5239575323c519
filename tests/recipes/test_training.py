"""The training guide's own code, on two ranks with a mount each."""

import json
import re
import subprocess
from contextlib import ExitStack, suppress
from itertools import zip_longest
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from tests.rig.docs import code_blocks
from tests.rig.environment import ROOT, environment_with
from tests.rig.faulty import FaultyStore
from tests.rig.mds import write_mds

pytestmark = pytest.mark.timeout(700)

PAGE = "docs/training.md"
HEADINGS = ["The reader", "Hugging Face's Trainer", "A torchrun loop", "Batching by length"]
RECIPES = ["loop", "trainer"]
LANES, SAVE_EVERY, STOP_AFTER = 4, 4, 6
SMALLER = {
    "length=4096": "length=64",
    "lanes=64": f"lanes={LANES}",
    "size=1000000": "size=113",
    "0.99": "0.9",
    "1000": str(SAVE_EVERY),
    "64 * size": "3 * size",
}
SOURCES = {
    "web": [21, 30, 0, 25, 18, 23, 29, 21, 26, 17, 25, 20, 24],
    "code": [19, 26, 22, 17, 28, 12],
}
TOTAL = sum(map(sum, SOURCES.values()))
# Every token has an id of its own, so a token says which document and shard it came from.
LENGTHS = np.random.default_rng(0).integers(3, 80, TOTAL)
DOCUMENTS = np.split(np.arange(1, LENGTHS.sum() + 1), LENGTHS.cumsum()[:-1])
DOCUMENT_OF = np.concatenate([[-1], np.repeat(np.arange(TOTAL), LENGTHS)])
SHARD_OF = [
    f"{source}/shard.{number:05d}.mds.zstd"
    for source, counts in SOURCES.items()
    for number, count in enumerate(counts)
    for _ in range(count)
]


def scaled_down(text):
    for large, small in SMALLER.items():
        text = text.replace(large, small)
    return text


def write_corpus(folder):
    samples = iter({"input_ids": document} for document in DOCUMENTS)
    for source, counts in SOURCES.items():
        own = [next(samples) for _ in range(sum(counts))]
        columns = {"input_ids": "ndarray:uint32"}
        write_mds(folder / source, columns, own, per_shard=counts, compression="zstd")
    return folder


def torchrun(peers, folder):
    # With files for the rendezvous and the group, nothing listens but gloo, and that on loopback.
    command = [peers.python, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--rdzv-id=job"]
    command += [f"--rdzv-endpoint={folder}/rendezvous", "--local-addr=127.0.0.1"]
    command += [Path(__file__).with_name("under_torchrun.py"), folder]
    settings = {
        "ACCELERATE_USE_CPU": "true",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
    }
    with subprocess.Popen(command, env=environment_with(settings)) as process:
        try:
            assert process.wait(540) == 0
        finally:
            with suppress(ProcessLookupError):
                process.terminate()
    return [json.loads((folder / f"report.{rank}.json").read_text()) for rank in range(2)]


@pytest.fixture(scope="module")
def job(peers, mdsfs, module_mount, tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    corpus = write_corpus(folder / "corpus")
    (folder / "lists").mkdir()
    (folder / "lists/leaked.txt").write_text("3\n5\n")
    columns = {"a": "int8", "b": "ndarray:float16:2", "c": "str", "d": "ndarray:uint16"}
    sample = {"a": -1, "b": [0.5, 2], "c": "", "d": [65_535]}
    varied = module_mount(
        write_mds(folder / "all", columns, [sample]),
        write_mds(folder / "some", {name: columns[name] for name in "abc"}, [sample]),
    )
    blocks = {heading: code_blocks(PAGE, "python", heading) for heading in HEADINGS}
    assert [code for some in blocks.values() for code in some] == code_blocks(PAGE, "python")
    table = (ROOT / PAGE).read_text().partition("| For |")[2].partition("\n\n")[0]
    paths = [scaled_down(path) for path in re.findall(r"`((?:select|packed|shuffled)/\S+)`", table)]

    with ExitStack() as stack:
        stores = [stack.enter_context(FaultyStore(corpus)) for _ in range(2)]
        mounts = []
        for rank, store in enumerate(stores):
            sources, scan = [store / name for name in SOURCES], folder / f"{rank}.scan"
            mdsfs("scan", *sources, scan_file=scan, cache_dir=folder / "scan cache")
            store.requests.clear()
            # With fewer downloads than shards, a reader may cancel a prefetch, which is repeated.
            options = {"lists_dir": folder / "lists", "max_downloads": len(set(SHARD_OF))}
            mounts.append(module_mount(*sources, scan_file=scan, **options))
        settings = {
            "mounts": list(map(str, mounts)),
            "varied": str(varied),
            "code": {heading: list(map(scaled_down, some)) for heading, some in blocks.items()},
            "paths": paths,
            "stop_after": STOP_AFTER,
        }
        (folder / "job.json").write_text(json.dumps(settings))
        ranks = torchrun(peers, folder)
    held_out = np.load(mounts[0] / "select/slice=0.9:1/order.npy")
    assert 0.05 < len(held_out) / TOTAL < 0.15
    training = sorted(set(range(TOTAL)) - set(held_out.tolist()))
    return SimpleNamespace(ranks=ranks, stores=stores, mount=mounts[0], training=training)


def inputs_of(run, key="input_ids"):
    """Every row that a run trained on, in order. A step with no label trains on nothing."""
    return np.concatenate([step[key] for step in run["steps"] if np.max(step["labels"]) >= 0])


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_token_of_the_split_is_trained_on_exactly_once(job, recipe):
    runs = [rank[f"{recipe} unbroken"] for rank in job.ranks]
    assert len(inputs_of(runs[0])) % 8 == 1, "the last step should have a batch for one rank only"
    rows = np.concatenate([inputs_of(run) for run in runs])
    wanted = np.concatenate([DOCUMENTS[number] for number in job.training])
    assert np.array_equal(np.sort(rows[rows > 0]), wanted)
    assert runs[0]["weights"] == runs[1]["weights"] != job.ranks[0]["untrained"]
    assert np.isfinite(runs[0]["weights"]).all()


@pytest.mark.parametrize("run", ["loop unbroken", "trainer unbroken", "by length"])
def test_each_rank_reads_only_its_lanes(job, run):
    for number, rank in enumerate(job.ranks):
        opened = rank[run]["opened"]
        assert {batch % LANES for batch in opened} == {number, number + 2}


def test_each_node_fetches_only_the_shards_that_it_trains_on_and_each_once(job):
    for rank, store in zip(job.ranks, job.stores, strict=True):
        rows = inputs_of(rank["loop unbroken"])
        needed = {SHARD_OF[number] for number in DOCUMENT_OF[rows[rows > 0]]}
        fetched = [get.name for get in store.gets() if get.time < rank["packed_until"]]
        assert sorted(fetched) == sorted(needed)
        assert len(needed) <= len(set(SHARD_OF)) / 2 + LANES


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_resumed_run_sees_and_learns_what_an_unbroken_one_did(job, recipe):
    for rank in job.ranks:
        unbroken, stopped, resumed = (
            rank[f"{recipe} {name}"] for name in ("unbroken", "stopped", "resumed")
        )
        assert stopped["steps"] == unbroken["steps"][:STOP_AFTER]
        assert resumed["steps"] == unbroken["steps"][SAVE_EVERY:]
        assert min(resumed["opened"]) >= 2 * SAVE_EVERY
        np.testing.assert_allclose(resumed["weights"], unbroken["weights"], rtol=0, atol=1e-6)


def test_a_run_resumed_on_one_rank_keeps_the_global_order(job):
    later = (rank["loop unbroken"]["steps"][SAVE_EVERY:] for rank in job.ranks)
    in_order = [step for pair in zip_longest(*later) for step in pair if step]
    assert job.ranks[0]["shrunk"]["steps"] == in_order


def test_positions_restart_with_each_document_and_padding_has_no_label(job):
    run = job.ranks[0]["loop unbroken"]
    tokens, positions, labels = (
        inputs_of(run, key) for key in ("input_ids", "position_ids", "labels")
    )
    # The end token and the padding are both 0, so a token continues a document unless 0 precedes.
    continues = tokens[:, :-1] > 0
    assert not positions[:, 0].any()
    assert np.array_equal(positions[:, 1:], np.where(continues, positions[:, :-1] + 1, 0))
    assert np.array_equal(labels[:, 1:], np.where(continues, tokens[:, 1:], -100))
    assert (tokens[:, -2:] == 0).all(axis=1).any(), "some row should have padding"


def test_no_document_attends_to_another(job):
    leaks = job.ranks[0]["leaks"]
    assert leaks["mask"] < 1e-5 and leaks["position ids"] < 1e-5 and leaks["neither"] > 1e-3


def test_batching_by_length_takes_each_document_once_and_pads_little(job):
    runs = [rank["by length"]["steps"] for rank in job.ranks]
    assert len(runs[0]) == len(runs[1])
    rows = [row for run in runs for step in run for row in step]
    documents = sorted([token for token in row if token] for row in rows)
    assert documents == [DOCUMENTS[number].tolist() for number in job.training]
    # Unsorted batches of these lengths would be nearly half padding.
    assert sum(map(len, documents)) > 0.7 * sum(map(len, rows))


def test_batching_by_length_resumes_where_it_stopped(job):
    for rank in job.ranks:
        assert rank["by length resumed"] == rank["by length"]["steps"][STOP_AFTER:] != []


def test_one_class_reads_every_path_of_the_table_to_its_end(job):
    assert len(job.ranks[0]["paths"]) == 8
    for path, sizes in job.ranks[0]["paths"].items():
        info = json.loads((job.mount / path / "dataset.json").read_text())
        assert sum(sizes) == info["num_samples"] > 0, path


def test_torch_maps_a_batch_of_narrow_empty_and_absent_values(job):
    assert job.ranks[0]["varied"] == {
        "__index__": ["torch.int64", [0, 1]],
        "a": ["torch.int8", [-1, -1]],
        "b": ["torch.float16", [[0.5, 2], [0.5, 2]]],
        "c": ["torch.uint8", []],
        "c.offsets": ["torch.int64", [0, 0, 0]],
        "d": ["torch.uint16", [65_535]],
        "d.offsets": ["torch.int64", [0, 1, 1]],
        "d.present": ["torch.bool", [True, False]],
    }
