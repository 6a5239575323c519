"""Packings with several columns, `bos` and `fit=best`, through real mounts and without."""

import json
import os
import shutil
import signal
import struct
import time
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load

from mdsfs.errors import BadNameError, MdsfsError
from mdsfs.plans import best_fit
from mdsfs.views.derived import documents
from mdsfs.views.derived.packed import Packer
from mdsfs.views.derived.selected import Selector
from tests.formats.specimens import chunk, write_litdata
from tests.plans import reference
from tests.rig import patches
from tests.rig.environment import wait_until
from tests.rig.mds import write_mds
from tests.views.derived import at, batches_of, entries_of, facts_of, packed_rows, refusal
from tests.views.flat import scan, with_context

STORED = Path(__file__).parents[1] / "cache/stored/best-fit-counts-1"
DTYPES = {"ids": "uint16", "labels": "int64", "weights": "float32"}
COLUMNS = {name: f"ndarray:{dtype}" for name, dtype in DTYPES.items()}
FIRSTS = [0, 40, 40, 41, 90]
FIGURES = {"bos": [1, -100, 0], "eos": [2, 2, 0.5], "pad": [0, -100, -1.5]}


def document(i):
    ids = [100 * i + n for n in range(i * i % 41)]
    return {"ids": ids, "labels": [-t for t in ids], "weights": [t / 4 for t in ids]}


def name_of(keys, figures):
    pairs = keys | {key: "+".join(map(str, FIGURES[key])) for key in figures}
    return "packed/columns=ids+labels+weights," + ",".join(f"{k}={v}" for k, v in pairs.items())


def truth_of(kept, keys, figures):
    """Each column's rows, from the reference."""
    shards = [[i for i in kept if a <= i < b] for a, b in pairwise(FIRSTS)]
    return {
        column: reference.packing(
            [[(i, document(i)[column]) for i in shard] for shard in shards],
            **keys,
            **{key: FIGURES[key][place] for key in figures},
        )
        for place, column in enumerate(DTYPES)
    }


def open_packing(source, cache, selection, name, fingerprint=None):
    async def run(context):
        context.dataset.fingerprint = fingerprint or context.dataset.fingerprint
        above = await Selector(context).open(selection)
        try:
            return await Packer(context).open(above, name)
        except MdsfsError as error:
            return error

    if isinstance(step := with_context(run, source, cache), Exception):
        raise step
    return step


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder, samples = tmp_path_factory.mktemp("tuning"), map(document, range(FIRSTS[-1]))
    return write_mds(folder, COLUMNS, samples, per_shard=np.diff(FIRSTS), compression="zstd")


@pytest.fixture(scope="module")
def mounted(module_mount, source, tmp_path_factory):
    scan(source, cache := tmp_path_factory.mktemp("cache"))
    return module_mount(source, cache_dir=cache)


@pytest.mark.parametrize(
    ("stop", "keys", "figures"),
    [
        ("1", {"length": 16}, ["bos", "eos", "pad"]),
        ("1", {"length": 1}, ["bos"]),
        ("0.8", {"length": 25, "seed": 3}, ["eos"]),
        ("1", {"length": 32, "fit": "best"}, []),
        ("1", {"length": 13, "fit": "best", "seed": 1}, ["bos", "eos", "pad"]),
        ("0.8", {"length": 24, "fit": "best", "long": "truncate"}, ["bos", "eos"]),
        ("0.8", {"length": 24, "fit": "best", "long": "drop", "seed": 0}, ["bos", "pad"]),
        ("1", {"length": 1, "fit": "best", "long": "drop"}, ["bos", "eos"]),
    ],
)
def test_every_column_is_packed_alike_and_the_totals_add_up(mounted, source, stop, keys, figures):
    kept = reference.selection([entries_of(source)], (0, stop))
    truth, length = truth_of(kept, keys, figures), keys["length"]
    folder = mounted / f"select/slice=0:{stop}" / name_of(keys, figures)
    facts, count = facts_of(folder), len(truth["ids"])
    # Before any batch, so that a single file is the first to need a shard's layout.
    for position in range(0, count, count // 5 + 1):
        row = {column: rows[position][0] for column, rows in truth.items()}
        row |= dict(zip(("lengths", "documents"), truth["ids"][position][1:], strict=True))
        if position % 2 == 0:
            assert json.loads(at(folder, "rows", position, "json").read_bytes()) == row
        for column, dtype in (DTYPES | {"lengths": "int32"}).items():
            array = np.load(at(folder, f"samples/{column}", position, "npy"))
            assert (array.dtype, array.tolist()) == (dtype, row[column])
    batches = batches_of(folder, 50)
    for column, rows in truth.items():
        assert [row for batch in batches for row in packed_rows(batch, column)] == rows

    sizes = [len(document(i)["ids"]) + len({"bos", "eos"} & {*figures}) for i in kept]
    tokens = sum(sum(lengths) for _, lengths, _ in truth["ids"])
    assert (facts["num_samples"], facts["num_tokens"]) == (count, tokens)
    assert facts["num_padding_tokens"] == count * length - tokens
    best = (sum(size > length for size in sizes), sum(sizes) - tokens)
    found = facts.get("num_long_documents"), facts.get("num_dropped_tokens")
    assert found == (best if "fit" in keys else (None, None))


def test_the_relay_serves_a_plan_of_fitted_rows_without_the_daemon(mounted):
    keys = {"length": 40, "fit": "best"}
    truth = truth_of(range(FIRSTS[-1]), keys, FIGURES)
    folder = mounted / name_of(keys, FIGURES) / "shuffled/seed=6"
    order, daemon = np.load(folder / "order.npy").tolist(), mounted.daemon_pid
    assert sorted(order) == [*range(len(truth["ids"]))]
    at(folder, f"batches/{len(order)}", 0, "safetensors").read_bytes()
    unread = list(range(len(order)))

    def is_answered_by_the_relay():
        number = unread.pop(0 if len(unread) == len(order) else -1)
        os.kill(daemon, signal.SIGSTOP)
        try:
            reading = pool.submit(at(folder, "batches/1", number, "safetensors").read_bytes)
            answered = bool(wait([reading], timeout=0.5).done)
        finally:
            os.kill(daemon, signal.SIGCONT)
        for column, rows in truth.items():
            assert packed_rows(load(reading.result()), column) == [rows[order[number]]]
        time.sleep(0 if answered else 0.2)  # The daemon may still be making the piece map.
        return answered

    with ThreadPoolExecutor(1) as pool:
        assert any(is_answered_by_the_relay() for _ in order)


def test_a_new_daemon_goes_on_with_the_same_rows_and_shards_come_once(
    mount, faulty, source, tmp_path
):
    store, keys = faulty(source), {"length": 40, "fit": "best", "seed": 4}
    scan(store, tmp_path / "scanner", scan_file=str(tmp_path / "scan"))
    before = len(store.gets())
    mounted, truth = mount(store, scan_file=tmp_path / "scan"), truth_of(range(90), keys, FIGURES)
    folder = mounted / name_of(keys, FIGURES) / "shuffled/seed=2,window=1"
    order = np.load(folder / "order.npy").tolist()
    assert len(store.gets()) == before
    at(folder, "batches/1", 0, "safetensors").read_bytes()
    wait_until(lambda: len(store.gets()) >= before + 2, "the next window's shard")
    batches_of(folder, 7)
    with at(folder, "batches/100", 0, "safetensors").open("rb", buffering=0) as file:
        shutil.rmtree(mounted.cache_dir / "v1/counts")
        mounted.kill_daemon()
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        assert packed_rows(load(file.read()), "labels") == [truth["labels"][n] for n in order]
    assert mounted.status()["restarts"] == 1
    assert len(store.gets()) == before + 3


def test_litdata_tokens_are_packed_with_their_mask(mount, tmp_path):
    def sample(i):
        values = np.array(document(i)["ids"], "<u2"), np.arange(i * i % 41) % 3 == 0
        return struct.pack("<2I", *(v.nbytes for v in values)) + b"".join(map(bytes, values))

    formats = ["no_header_numpy:5", "no_header_tensor:19"]
    stored = chunk(*map(sample, range(30)))
    write_litdata(tmp_path / "data", {"ids": 0, "mask": 0}, formats, stored, 30)
    scan(tmp_path / "data", tmp_path / "cache")
    mounted = mount(tmp_path / "data", cache_dir=tmp_path / "cache")
    (batch,) = batches_of(
        mounted / "packed/length=48,columns=ids+mask,eos=7+1,pad=0+0,fit=best", 99
    )
    ids = [(i, document(i)["ids"]) for i in range(30)]
    masks = [(i, [n % 3 == 0 for n in range(len(tokens))]) for i, tokens in ids]
    assert packed_rows(batch, "ids") == reference.packing([ids], 48, 7, 0, fit="best")
    assert packed_rows(batch, "mask") == reference.packing([masks], 48, 1, 0, fit="best")
    assert batch["mask"].dtype == bool


def test_a_document_whose_columns_differ_is_named_and_can_be_left_out(mount, tmp_path):
    samples = [document(i) for i in range(9)]
    samples[6]["weights"].pop()
    samples[7]["labels"] = b"?"
    sources = [
        write_mds(tmp_path / "all", COLUMNS, samples, per_shard=4),
        write_mds(tmp_path / "some", {"ids": COLUMNS["ids"]}, samples[:2]),
        write_mds(tmp_path / "none", {"n": "int"}, [{"n": 1}]),
    ]
    (tmp_path / "bad.txt").write_text("6\n7\n")
    mounted = mount(*sources, lists_dir=tmp_path)
    assert "mdsfs scan" in refusal(mounted, "packed/length=9,column=ids,fit=best,partial=true")
    scan(sources, mounted.cache_dir)
    assert "no column 'n' of arrays" in refusal(mounted, "packed/length=9,columns=ids+n")
    assert "no token column 'weights'" in refusal(mounted, "packed/length=9,columns=weights+ids")
    for fit in ("cut", "best"):
        packed = f"packed/length=9,fit={fit},partial=true,columns=ids"
        for path, reason in {
            f"select/sources=0/{packed}+weights": "sample 6 has the length 36 in 'ids' but 35 in",
            f"select/sources=0/{packed}+labels": "sample 7 are malformed in 'labels'",
            f"select/except=bad/{packed}+labels": "/some', lacks the column 'labels'",
        }.items():
            assert reason in refusal(mounted, path)
        facts = facts_of(mounted / f"select/except=bad,sources=0+2/{packed}+labels+weights")
        assert facts["num_tokens"] == sum(len(samples[i]["ids"]) for i in (0, 1, 2, 3, 4, 5, 8))


@pytest.fixture
def fixed(tmp_path):
    columns = {"lengths": "ndarray:uint8:5", "lengths_": "ndarray:int8:5", "y": "ndarray:int8:4"}
    sample = {"lengths": [1] * 5, "lengths_": [2] * 5, "y": [3] * 4}
    return write_mds(tmp_path / "data", columns, [sample] * 12, per_shard=[7, 0, 5])


def test_fixed_shapes_need_no_scan_and_every_key_is_in_the_fingerprint(fixed, tmp_path):
    def opened(name):
        return open_packing(fixed, tmp_path / "cache", "", f"length=11,{name}", "0" * 32)

    both = opened("columns=lengths+lengths_,bos=1+-1,fit=best,long=drop")
    assert list(both.view.columns) == ["lengths__", "lengths_", "lengths", "documents"]
    assert both.keys["packing"] == {
        "length": 11, "column": "lengths", "eos": None, "pad": [0, 0], "seed": None, "version": 1,
        "columns": ["lengths", "lengths_"], "bos": [1, -1], "fit": "best", "long": "drop",
    }  # fmt: skip
    assert (both.view.count, both.fingerprint) == (12, "adc50249032a008fd06f8285172237e1")
    names = ["", ",bos=0", ",fit=best", ",fit=best,long=drop", "+lengths_"]
    assert len({opened(f"columns=lengths{name}").fingerprint for name in names}) == len(names)
    assert opened("columns=y,fit=cut").fingerprint == opened("column=y").fingerprint
    with pytest.raises(BadNameError, match="sample 0 has the length 5 in 'lengths' but 4 in 'y'"):
        opened("columns=lengths+y")


def test_stored_row_counts_serve_any_seed_and_ids_but_no_other_length(fixed, tmp_path, monkeypatch):
    def opened(name):
        return open_packing(fixed, tmp_path / "cache", "", f"column=y,fit=best,{name}", "0" * 32)

    shutil.copytree(STORED, tmp_path / "cache/v1")
    # Nothing can be counted now, so what opens has come from the cache.
    monkeypatch.setattr(best_fit._count_rows, "__name__", "missing")
    step = opened("length=3,long=truncate,bos=9,seed=1")
    assert step.view.firsts.tolist() == [0, 7, 7, 12]
    assert step.totals == {
        "num_tokens": 36,
        "num_padding_tokens": 0,
        "source_tokens": [36],
        "num_long_documents": 12,
        "num_dropped_tokens": 24,
    }
    for name in ("length=4,long=truncate,eos=0", "length=3,eos=0", "length=3,long=truncate"):
        with pytest.raises(MdsfsError, match="the process that counts rows for fit=best failed"):
            opened(name)


@pytest.mark.parametrize(
    ("limit", "most", "reason"),
    [
        ("MAX_FITTED_DOCUMENTS", 12, "at most 11 documents, not 12"),
        ("MAX_FITTED_PARTS", 14, "at most 13 documents or parts of them in a shard, and shard 0"),
    ],
)
def test_best_fit_is_refused_past_its_limits(fixed, tmp_path, monkeypatch, limit, most, reason):
    monkeypatch.setattr(documents, limit, most - 1)
    with pytest.raises(BadNameError, match=reason):
        open_packing(fixed, tmp_path / "cache", "", "length=3,column=y,fit=best")
    monkeypatch.setattr(documents, limit, most)
    step = open_packing(fixed, tmp_path / "cache", "", "length=3,column=y,fit=best")
    assert step.view.count == 12 + 3 + 2


def test_rows_are_counted_once_while_other_reads_go_on(mount, fixed, tmp_path):
    patch = partial(patches.hold_row_counts, tmp_path / "counted", tmp_path / "go")
    mounted = mount(fixed, patch=patch)
    folders = [mounted / f"packed/length=9,column=y,fit=best,seed={seed}" for seed in range(3)]
    with ThreadPoolExecutor(3) as pool:
        opening = [pool.submit(facts_of, folder) for folder in folders]
        try:
            wait_until((tmp_path / "counted").exists, "the count to begin")
            (batch,) = batches_of(mounted / "packed/length=4,column=y", 12)
            assert batch["y"].tolist() == [[3] * 4] * 12
            assert not any(each.done() for each in opening)
        finally:
            (tmp_path / "go").touch()
        assert [each.result()["num_samples"] for each in opening] == [7] * 3
    assert (tmp_path / "counted").read_text() == "once"
