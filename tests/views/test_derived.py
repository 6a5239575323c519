"""Selections, packings and their plans, through real mounts."""

import json
import os
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from itertools import accumulate, chain, pairwise

import numpy as np
import pytest
from safetensors.numpy import load

from mdsfs.views.derived.packed import Packer
from mdsfs.views.derived.selected import Selector
from tests.formats.specimens import chunk, litdata_index
from tests.plans import reference
from tests.rig import patches
from tests.rig.corpus import Corpus
from tests.rig.environment import wait_until
from tests.rig.mds import write_index, write_mds, write_shard
from tests.views.derived import at, batches_of, entries_of, facts_of, packed_rows, refusal, split
from tests.views.flat import with_context

SOURCES = [[13, 0, 21, 1, 9], [6, 17], [4]]
FIRSTS = [0, *accumulate(chain(*SOURCES))]
COLUMNS = {"Ids": "ndarray:uint16", "a,b": "str", "n": "int"}
LEAKED, CHOSEN = {3, 14, 15, 34, 50, 70}, {70, 2, 3, 20, 44, 45, 60}
WIDE = Corpus(shards=32, per_shard=96, mean_tokens=500)


def tokens_of(i):
    """The last source lacks the column."""
    return [100 * i + n for n in range(i * 7 % 23)] if i < 67 else None


def by_shard(numbers, firsts=FIRSTS):
    return [[i for i in numbers if a <= i < b] for a, b in pairwise(firsts)]


def by_source(counts, only=(0, 1, 2)):
    """As a plan sees them. A source that is left out keeps its shards' numbers, but no figure."""
    sources = [counts[:5], counts[5:7], counts[7:]]
    if 0 not in only:
        sources[1] = sources[0] + sources[1]
    return [sources[n] for n in only]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    rows = ({"Ids": tokens_of(i), "a,b": f"text {i}", "n": i} for i in range(FIRSTS[-1]))
    columns = [COLUMNS, COLUMNS, {"a,b": "str", "n": "int"}]
    return [
        write_mds(tmp_path_factory.mktemp("part"), c, rows, per_shard=s, compression="zstd")
        for c, s in zip(columns, SOURCES, strict=True)
    ]


@pytest.fixture(scope="module")
def joined(module_mount, mdsfs, folders, tmp_path_factory):
    lists, cache = tmp_path_factory.mktemp("lists"), tmp_path_factory.mktemp("cache")
    np.save(lists / "leaked.npy", [*LEAKED])
    (lists / "Chosen.txt").write_text("".join(f"{i}\n" for i in CHOSEN))
    mdsfs("scan", *folders, cache_dir=cache)
    return module_mount(*folders, lists_dir=lists, cache_dir=cache)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return WIDE.write(tmp_path_factory.mktemp("wide"))


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("slice=0:0.8,except=leaked", {"bounds": (0, "0.8"), "excepted": LEAKED}),
        ("slice=0.8:,seed=4", {"bounds": ("0.8", 1), "seed": 4}),
        (
            "slice=0.2:0.7,by=shard,sources=1+0",
            {"bounds": ("0.2", "0.7"), "by": "shard", "only": (0, 1)},
        ),
        ("list=Chosen,except=leaked", {"listed": CHOSEN, "excepted": LEAKED}),
        ("slice=0.5:0.5", {"bounds": ("0.5", "0.5")}),
    ],
)
def test_every_tree_of_a_selection_shows_its_samples(joined, folders, name, keys):
    truth, folder = (
        reference.selection([*map(entries_of, folders)], **keys),
        joined / f"select/{name}",
    )
    facts = facts_of(folder)
    assert np.load(folder / "order.npy").tolist() == truth
    assert facts["num_samples"] == len(truth)
    assert (
        facts["source_counts"]
        == [*map(len, by_shard(truth, [0, 44, 67, 71]))][: len(keys.get("only", SOURCES))]
    )
    for position, i in enumerate(truth):
        ids = folder / facts["columns"]["Ids"]["path"].format(bucket=0, index=position)
        assert (np.load(ids).tolist() if ids.exists() else None) == tokens_of(i)
        assert at(folder, "values/a,b", position, "bin").read_text() == f"text {i}"
        assert json.loads(at(folder, "rows", position, "json").read_bytes())["n"] == i
    assert not at(folder, "rows", len(truth), "json").exists()
    batches = batches_of(folder, 5)
    assert [i for batch in batches for i in batch["__index__"]] == truth
    assert [ids for b in batches for ids in split(b, "Ids")] == [tokens_of(i) or [] for i in truth]


def test_a_selection_of_columns_has_no_others(joined):
    folder = joined / "select/columns=n+a%2Cb"
    assert (
        sorted(os.listdir(folder / "samples"))
        == sorted(facts_of(folder)["columns"])
        == ["a,b", "n"]
    )
    assert json.loads(at(folder, "rows", 9, "json").read_bytes()) == {"a,b": "text 9", "n": 9}
    (batch,) = batches_of(joined / "select/columns=n", 100)
    assert {k: v.tolist() for k, v in batch.items()} == {
        "__index__": [*range(71)],
        "n": [*range(71)],
    }


@pytest.mark.parametrize(
    ("above", "selection", "keys"),
    [
        ("", {}, {"length": 16}),
        ("", {}, {"length": 1, "eos": 0}),
        ("", {}, {"length": 50, "pad": 9, "seed": 2}),
        (
            "select/slice=0:0.7,except=leaked/",
            {"bounds": (0, "0.7"), "excepted": LEAKED},
            {"length": 7, "eos": 65535, "seed": 0},
        ),
        (
            "select/slice=0.3:,by=shard,columns=Ids/",
            {"bounds": ("0.3", 1), "by": "shard"},
            {"length": 30, "eos": 1, "pad": 0},
        ),
    ],
)
def test_every_tree_of_a_packing_shows_its_rows(joined, folders, above, selection, keys):
    kept = reference.selection([*map(entries_of, folders)], **selection)
    shards = [[(i, tokens_of(i)) for i in shard if i < 67] for shard in by_shard(kept)]
    truth, length = reference.packing(shards, **keys), keys["length"]
    name = ",".join(f"{key}={value}" for key, value in keys.items())
    folder = joined / f"{above}packed/{name},partial=true"
    facts, tokens = facts_of(folder), sum(sum(lengths) for _, lengths, _ in truth)
    assert (facts["num_samples"], facts["num_tokens"]) == (len(truth), tokens)
    assert facts["num_padding_tokens"] == len(truth) * length - tokens
    assert facts["source_counts"] == [
        *map(len, by_shard([row[2][0] for row in truth], [0, 44, 67, 71]))
    ]
    assert facts["columns"]["Ids"]["shape"] == [length]
    dtypes = {"Ids": "uint16", "lengths": "int32", "documents": "int64"}
    for position, row in [*enumerate(truth)][:: len(truth) // 30 + 1]:
        for (name, dtype), numbers in zip(dtypes.items(), row, strict=True):
            path = folder / facts["columns"][name]["path"].format(bucket=0, index=position)
            assert path.stat().st_size == 128 + np.array(numbers, dtype).nbytes
            assert (np.load(path).dtype, np.load(path).tolist()) == (dtype, numbers)
            assert (
                np.fromfile(at(folder, f"values/{name}", position, "bin"), dtype).tolist()
                == numbers
            )
        whole = json.loads(at(folder, "rows", position, "json").read_bytes())
        assert whole == dict(zip(dtypes, row, strict=True))
    batches = batches_of(folder, 6)
    assert [row for batch in batches for row in packed_rows(batch, "Ids")] == truth
    assert [i for batch in batches for i in batch["__index__"]] == [*range(len(truth))]


def test_a_plan_of_a_selection_gives_the_mounts_sample_numbers(joined, folders):
    kept = reference.selection([*map(entries_of, folders)], (0, "0.9"), only=(1, 2))
    sources = by_source([*map(len, by_shard(kept))], only=(1, 2))
    order = reference.order(sources, 3, lanes=2, span=(1, len(kept)), repeat=["0.5", "2"])
    folder = joined / "select/sources=1+2,slice=0:0.9/shuffled/seed=3,lanes=2,range=1:,repeat=0.5+2"
    truth = [kept[position] for position in order]
    assert np.load(folder / "order.npy").tolist() == truth
    assert [batch["n"].tolist() for batch in batches_of(folder, 100)] == [truth[::2], truth[1::2]]
    assert at(folder, "samples/a,b", 5, "txt").read_text() == f"text {truth[5]}"


def test_a_whole_chain_mixes_packed_rows_by_share(joined, folders):
    kept = reference.selection([*map(entries_of, folders)], (0, "0.9"), excepted=LEAKED)
    rows = reference.packing(
        [[(i, tokens_of(i)) for i in s if i < 67] for s in by_shard(kept)], 8, 0
    )
    sources = by_source([*map(len, by_shard([row[2][0] for row in rows]))])
    order = reference.order(sources, 7, 1, lanes=2, share=["0.3", "0.7", "0"], size=120)
    selected = joined / "select/slice=0:0.9,except=leaked"
    packed = selected / "packed/length=8,eos=0,partial=true"
    folder = packed / "shuffled/seed=7,epoch=1,lanes=2,share=0.3+0.7+0,size=120"
    assert np.load(folder / "order.npy").tolist() == order
    for number, batch in enumerate(batches_of(folder, 4)):
        positions = order[number % 2 :: 2][number // 2 * 4 :][:4]
        assert batch["__index__"].tolist() == positions
        assert packed_rows(batch, "Ids") == [rows[position] for position in positions]
    assert number == 29
    facts = facts_of(folder)
    assert (facts["num_samples"], facts["source_counts"]) == (120, [36, 84, 0])
    assert facts["selection"] == {
        "columns": ["Ids", "a,b", "n"], "sources": [0, 1, 2], "slice": [0, 0.9], "seed": 0,
        "by": "sample", "list": None, "except": "leaked", "version": 1,
    }  # fmt: skip
    assert facts["packing"] == {
        "length": 8,
        "column": "Ids",
        "eos": 0,
        "pad": 0,
        "seed": None,
        "version": 1,
    }
    assert facts["plan"].items() >= {"share": [0.3, 0.7, 0], "size": 120, "version": 2}.items()
    fingerprints = [facts_of(each)["fingerprint"] for each in (joined, selected, packed, folder)]
    assert len(set(fingerprints)) == 3 and fingerprints[2] == fingerprints[3]
    respelt = joined / "select/EXCEPT=leaked, slice=:.90,seed=0/packed"
    respelt /= "eos=0,pad=0,column=Ids,length=8e0,partial=True"
    assert facts_of(respelt) == facts_of(packed)


def test_a_sources_fingerprint_covers_its_steps_and_no_later_source(
    joined, mount, mdsfs, folders, tmp_path
):
    lists, cache = tmp_path / "lists", tmp_path / "cache"
    lists.mkdir()
    np.save(lists / "leaked.npy", [i for i in LEAKED if i < 67])
    np.save(lists / "more.npy", [i for i in LEAKED | {51} if i < 67])
    mdsfs("scan", *folders[:2], cache_dir=cache)
    fewer = mount(*folders[:2], lists_dir=lists, cache_dir=cache)

    def sources_of(folder):
        return facts_of(folder)["source_fingerprints"]

    paths = [
        "", "select/except=leaked", "select/list=leaked", "select/slice=0:0.5",
        "select/slice=0:0.5,seed=1", "select/slice=0:0.5,by=shard", "select/columns=n",
        "packed/length=8,partial=true", "packed/length=8,eos=0,partial=true",
        "select/slice=0:0.5/packed/length=8,partial=true",
    ]  # fmt: skip
    for path in paths:
        assert sources_of(fewer / path) == sources_of(joined / path)[:2]
        assert sources_of(joined / path / "shuffled/seed=1") == sources_of(joined / path)
    assert len({each for path in paths for each in sources_of(joined / path)}) == 3 * len(paths)
    first, second = sources_of(fewer / "select/except=more")
    leaked = sources_of(fewer / "select/except=leaked")
    assert first == leaked[0] and second != leaked[1]
    assert sources_of(joined / "select/except=leaked,sources=1") == leaked[1:]
    assert sources_of(mount(folders[1]) / "") != sources_of(joined / "")[1:2]


def test_each_steps_name_may_have_1000_bytes(joined):
    steps = {"select": "slice=0:0.5", "packed": "length=8,partial=true", "shuffled": "seed=1"}
    short = joined / "/".join(f"{step}/{name}" for step, name in steps.items())
    long = joined / "/".join(f"{step}/{name:,>1000}" for step, name in steps.items())
    assert at(long, "rows", 3, "json").read_bytes() == at(short, "rows", 3, "json").read_bytes()
    for step, name in steps.items():
        assert "at most 1,000 bytes" in refusal(joined, f"{step}/{name:,>1001}")


def test_one_plan_name_keeps_its_own_order_in_each_folder(joined):
    above = ["", "select/sources=1/", "packed/length=5,partial=true/"]
    for folder in (joined / f"{each}shuffled/seed=1" for each in above):
        first = 44 * ("sources" in str(folder))
        (batch,) = batches_of(folder, 1000)
        assert sorted(batch["__index__"] - first) == [*range(facts_of(folder)["num_samples"])]


def test_lengths_npy_has_every_samples_tokens(joined):
    lengths = np.load(joined / "tokens/Ids/lengths.npy", mmap_mode="r")
    assert lengths.tolist() == [len(tokens_of(i) or []) for i in range(71)]


@pytest.mark.parametrize(
    ("path", "reason"),
    [
        ("select/columns=ids", "no column 'ids'; the columns are 'Ids', 'a,b', 'n'"),
        ("select/sources=3", "numbered from 0 to 2"),
        ("select/except=chosen", "neither 'chosen.npy' nor 'chosen.txt'"),
        ("select/sources=0+1/shuffled/seed=1,share=1+1+1", "one figure for each source"),
        ("select/columns=n/packed/length=4", "no column here holds arrays of integers"),
        ("packed/length=4,column=n", "the token columns are 'Ids'"),
        ("packed/length=4,eos=70000,partial=true", "uint16 holds the ids from 0 to 65535"),
        (
            "packed/length=4,partial=true/shuffled/seed=1,share=1+1+1",
            "figure 3 of share is for a source that has no",
        ),
    ],
)
def test_a_bad_name_is_not_there_and_its_folder_says_why(joined, path, reason):
    assert reason in refusal(joined, path)


def test_each_wrong_name_has_its_own_reason_however_many_there_are(mount, folders):
    mounted = mount(folders[0])
    for number in range(100):
        assert f"no key 'key{number}'" in refusal(mounted, f"shuffled/key{number}=1")
    assert "shuffled/key0=1" in mounted.log and "no key" in str(mounted.status()["last_errors"])
    assert len(json.loads((mounted / "shuffled/.why").read_bytes())) < 100
    assert os.listdir(mounted / "shuffled") == []


def test_the_steps_come_in_one_order(joined):
    assert os.listdir(joined / "select") == os.listdir(joined / "packed") == []
    for path in "packed/length=4,partial=true/select", "shuffled/seed=1/packed", "seed=1":
        assert "select/<selection>/packed/<packing>/shuffled/" in refusal(joined, path)


def test_a_packing_waits_for_a_scan_and_outlives_the_daemon(mount, mdsfs, folders, tmp_path):
    np.save(tmp_path / "out.npy", [1, 2, 20])
    mounted = mount(folders[0], lists_dir=tmp_path)
    path = "select/except=out/packed/length=9,eos=0"
    assert f"run `mdsfs scan {folders[0]} --cache-dir {mounted.cache_dir}`" in refusal(
        mounted, path
    )
    mdsfs("scan", folders[0], cache_dir=mounted.cache_dir)
    fingerprint = facts_of(mounted / path)["fingerprint"]
    assert len(list(mounted.cache_dir.glob("v1/counts/*"))) == 1

    with at(mounted / path, "batches/100", 0, "safetensors").open("rb", buffering=0) as file:
        np.save(tmp_path / "out.npy", [5])
        assert list(mounted.status()["edited_lists"]) == ["out"]
        shutil.rmtree(mounted.cache_dir)
        mounted.kill_daemon()
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        rows = packed_rows(load(file.read()), "Ids")
    kept = by_shard(sorted(set(range(44)) - {1, 2, 20}))
    assert rows == reference.packing([[(i, tokens_of(i)) for i in shard] for shard in kept], 9, 0)
    assert facts_of(mounted / f"{path},version=1")["fingerprint"] == fingerprint
    assert mounted.status()["restarts"] == 1


def test_other_folders_open_while_a_list_is_being_read(mount, folders, tmp_path):
    (tmp_path / "slow.txt").write_text("5")
    patch = partial(patches.hold_lists, tmp_path / "gate")
    mounted = mount(folders[0], lists_dir=tmp_path, patch=patch)
    with ThreadPoolExecutor(1) as pool:
        opening = pool.submit(np.load, mounted / "select/list=slow/order.npy")
        try:
            wait_until((tmp_path / "gate").exists, "the list to be read")
            assert at(mounted / "select/columns=n", "rows", 3, "json").read_text() == '{"n":3}\n'
            assert not opening.done()
        finally:
            (tmp_path / "gate").unlink()
        assert opening.result().tolist() == [5]


def test_fingerprints_never_change_and_follow_a_lists_content(tmp_path):
    source = write_mds(tmp_path / "data", {"x": "ndarray:uint8:2"}, [{"x": [1, 2]}] * 4)
    for name, content in {"a": "1\n2", "b": "2\n1\n1", "c": "3"}.items():
        (tmp_path / f"{name}.txt").write_text(content)

    async def fingerprints(context):
        context.dataset.fingerprint = "0" * 32
        selector = Selector(context)
        steps = [await selector.open(f"slice=0:0.9,except={name}") for name in "abc"]
        steps.append(await Packer(context).open(steps[0], "length=3,eos=0"))
        context.nursery.cancel_scope.cancel()
        return [step.fingerprint for step in steps]

    a, b, c, packed = with_context(fingerprints, source, tmp_path / "cache", lists_dir=tmp_path)
    assert a == b != c
    assert (a, packed) == ("fd32815a4732473bf193c581582968a5", "223c833c4270079f2363fe2ad9408899")


def test_litdata_tokens_are_packed_with_no_scan_and_a_wrong_count_is_eio(mount, tmp_path):
    shards = [[(i, tokens_of(i)) for i in range(a, b)] for a, b in pairwise([0, 9, 14, 20])]
    index = litdata_index(0, ["no_header_numpy:5"], item_loader="TokensLoader")
    for k, documents in enumerate(shards):
        stored = chunk(*(np.array(tokens, "<u2").tobytes() for _, tokens in documents))
        (tmp_path / f"chunk-0-{k}.bin").write_bytes(stored)
        dim = sum(len(tokens) for _, tokens in documents) - (k == 2)
        entry = {"chunk_size": len(documents), "chunk_bytes": len(stored), "dim": dim}
        index["chunks"].append(entry | {"filename": f"chunk-0-{k}.bin"})
    (tmp_path / "index.json").write_text(json.dumps(index))
    mounted, truth = mount(tmp_path), reference.packing(shards[:2], 10, eos=3)
    folder = mounted / "packed/length=10,eos=3"
    batch = load(at(folder, f"batches/{len(truth)}", 0, "safetensors").read_bytes())
    assert packed_rows(batch, "tokens") == truth
    with pytest.raises(OSError, match="Input/output error"):
        at(folder, "samples/tokens", len(truth), "npy").read_bytes()
    assert "shard 2 does not have the tokens that its index" in mounted.log

    entries = [
        (k, c["chunk_size"], c["chunk_bytes"], c["filename"]) for k, c in enumerate(index["chunks"])
    ]
    kept = reference.selection([entries], (0, "0.5"))
    assert np.load(mounted / "select/slice=0:0.5/order.npy").tolist() == kept
    assert "mdsfs scan" in refusal(mounted, "select/slice=0:0.5/packed/length=10")


def test_fixed_shapes_need_no_scan_and_a_malformed_document_can_be_left_out(mount, mdsfs, tmp_path):
    columns = {"lengths": "ndarray:int8:2,2", "x": "ndarray:uint16"}
    rows = [{"lengths": [[i, i], [i, -i]], "x": b"?" if i == 2 else [i] * i} for i in range(5)]
    source = write_index(
        tmp_path / "data", [write_shard(tmp_path / "data", "a.mds", columns, rows)]
    )
    (tmp_path / "bad.txt").write_text("2")
    mounted = mount(source, lists_dir=tmp_path)
    assert "with column=NAME: the token columns are 'lengths', 'x'" in refusal(
        mounted, "packed/length=6"
    )
    (batch,) = batches_of(mounted / "select/except=bad/packed/length=6,column=lengths,pad=-1", 9)
    assert batch["lengths_"].tolist() == [
        [0, 0, 0, 0, 1, 1],
        [1, -1, 3, 3, 3, -3],
        [4, 4, 4, -4, -1, -1],
    ]
    mdsfs("scan", source, cache_dir=mounted.cache_dir, check=False)
    assert "sample 2 are malformed" in refusal(mounted, "packed/length=6,column=x")
    (batch,) = batches_of(mounted / "select/except=bad/packed/length=8,column=x", 9)
    assert batch["x"].tolist() == [[1, 3, 3, 3, 4, 4, 4, 4]]


def test_sources_of_two_dtypes_are_packed_as_the_wider_one(mount, tmp_path):
    sources = [
        write_mds(tmp_path / dtype, {"x": f"ndarray:{dtype}:3"}, [{"x": [1, 2, top]}] * 2)
        for dtype, top in (("uint16", 65_535), ("uint32", 70_000))
    ]
    (batch,) = batches_of(mount(*sources, column_dtype="x=uint32") / "packed/length=8,eos=80000", 2)
    assert batch["x"].tolist() == [[1, 2, top, 80_000] * 2 for top in (65_535, 70_000)]


@pytest.mark.parametrize("tree", ["batches/3", "samples/lengths", "values/Ids"])
def test_the_relay_serves_a_chain_while_the_daemon_is_stopped(joined, tree):
    above = joined / "select/slice=0:0.9,sources=0+1/packed/length=11,eos=0"
    # The two names are one plan, in two folders that share no page in the kernel's cache.
    first, second = (sorted((above / f"shuffled/seed={n}/{tree}").glob("*/*")) for n in ("6", "06"))
    truth, daemon = [path.read_bytes() for path in first], joined.daemon_pid
    second[0].read_bytes()
    with ThreadPoolExecutor(1) as pool:
        for path, content in zip(second[:0:-1], truth[:0:-1], strict=True):
            os.kill(daemon, signal.SIGSTOP)
            try:
                reading = pool.submit(path.read_bytes)
                answered = wait([reading], timeout=1).done
            finally:
                os.kill(daemon, signal.SIGCONT)
            assert reading.result() == content
            if answered:
                return
            time.sleep(0.2)  # Its table is still being made.
    pytest.fail("every read went to the daemon")


def test_a_node_fetches_only_its_lanes_shards_once_each(mount, mdsfs, faulty, wide, tmp_path):
    store = faulty(wide)
    mdsfs("scan", store, cache_dir=tmp_path / "scanner", scan_file=tmp_path / "scan")
    before, third = len(store.gets()), sum(entry[2] for entry in entries_of(wide)) // 3
    mounted = mount(store, scan_file=tmp_path / "scan", cache_size=third)
    folder = mounted / "select/slice=0:0.9/packed/length=512,eos=0/shuffled/seed=5,lanes=4,window=2"
    count = facts_of(folder)["num_samples"]
    assert at(folder, "samples/documents", 9, "npy").stat().st_size > 128
    assert len(store.gets()) == before

    def read(lane):
        shards = set()
        for number in range(lane, count // 32 * 4, 4):
            batch = load(at(folder, "batches/8", number, "safetensors").read_bytes())
            for tokens, lengths, documents in packed_rows(batch, "input_ids"):
                shards.add(documents[0] // 96)
                assert (
                    len(documents) < 2
                    or tokens[: lengths[0]] == [*WIDE.tokens(documents[0]), 0][-lengths[0] :]
                )
        return shards

    with ThreadPoolExecutor(2) as pool:
        shards = set().union(*pool.map(read, (2, 3)))
    fetched = [int(request.name.split(".")[1]) for request in store.gets()[before:]]
    assert set(fetched) == shards
    assert 16 <= len(shards) <= 17 and len(fetched) <= len(shards) + 1


def test_a_batch_of_rows_counts_the_documents_in_them(mount, tmp_path):
    entry = write_shard(tmp_path, "a.mds", {"x": "ndarray:uint8:2"}, [{"x": [1, 2]}])
    entry |= {"samples": 10**8, "raw_data": entry["raw_data"] | {"bytes": 10**9}}
    mounted = mount(write_index(tmp_path, [entry]))
    assert (mounted / "packed/length=2000/batches/349").is_dir()
    assert "that is 349 samples" in refusal(mounted, "packed/length=2000/batches/350")


def test_reading_a_slice_in_order_prefetches_only_its_own_shards(mount, faulty, wide):
    store = faulty(wide)
    folder = mount(store, prefetch_shards=2) / "select/slice=0:0.25,by=shard"
    shards = np.unique(np.load(folder / "order.npy") // 96)
    assert len(shards) == 8 and store.gets() == []
    for position in range(8):
        at(folder, "values/input_ids", position, "bin").read_bytes()
    wanted = [f"shard.{k:05d}.mds.zstd" for k in shards[:3]]
    wait_until(
        lambda: sorted(request.name for request in store.gets()) == wanted, "two more shards"
    )
