"""The peers read a converted dataset, and a mount packs it with no scan."""

import json
import math
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from mdsfs.errors import UsageError
from tests.convert.datasets import BYTE_TOKENIZER, GPT2, about, encodings, read, records, write
from tests.rig.command import MDSFS
from tests.rig.docs import code_blocks
from tests.rig.environment import environment_with, wait_until
from tests.rig.needs import need

STORED = Path(__file__).with_name("stored") / "version-1"
ROWS = records(200)
PEERS_READ = """
    import json, shutil, sys, litdata, streaming, tokenizers

    def plain(dataset):
        samples = (dataset[n].items() for n in range(len(dataset)))
        return [{k: v.tolist() if hasattr(v, "tolist") else v for k, v in s} for s in samples]

    (raw, zstd, simple), path, texts, recipe = json.loads(sys.argv[1])
    # litdata replaces the shards that it reads by decompressed ones.
    exec(recipe.replace('"corpus"', repr(shutil.copytree(zstd, zstd + "-copy"))))
    found = [plain(litdata.StreamingDataset(simple)), plain(dataset)]
    for folder in raw, zstd:
        found.append(plain(streaming.StreamingDataset(local=folder, validate_hash="xxh3_64")))
    theirs = tokenizers.Tokenizer.from_file(path)
    theirs.encode_special_tokens = True
    ids = [theirs.encode(text, add_special_tokens=False).ids for text in texts]
    print(json.dumps([found, ids]))
"""


def flat(rows):
    return [token for row in rows for token in [*row["text"].encode(), 256]]


def packed_tokens(top):
    folder = top / "packed/length=64,eos=256"
    found = []
    for n in range(json.loads((folder / "dataset.json").read_text())["num_samples"]):
        row = json.loads((folder / f"rows/000000/{n:010d}.json").read_text())
        found += row["input_ids"][: sum(row["lengths"])]
    return found


@pytest.fixture
def tokenized(tmp_path, convert, out):
    convert(write(tmp_path / "in.jsonl", ROWS), out, tokenizer=BYTE_TOKENIZER, shard_size=8192)
    return out


def test_the_peers_read_the_values_and_gpt2s_own_tokens(tmp_path, convert, peers):
    need(GPT2.exists(), "gpt2's tokenizer: run scripts/setup --all")
    source, folders = write(tmp_path / "in.jsonl", ROWS), [tmp_path / "raw", tmp_path / "zstd"]
    for folder, compression in zip(folders, [None, "zstd"], strict=True):
        outcome = convert(source, folder, tokenizer=GPT2, shard_size=8192, compression=compression)
    assert (outcome.eos, encodings(folder)["input_ids"]) == (50256, "ndarray:uint16")
    convert(source, tmp_path / "simple", columns=("id", "text", "meta"), shard_size=8192)
    (recipe,) = code_blocks("docs/convert.md", "python", "Reading it with litdata")
    given = [[*folders, tmp_path / "simple"], GPT2, [row["text"] for row in ROWS], recipe]
    (simple, *found), ids = peers.json(PEERS_READ, json.dumps(given, default=str))
    assert simple == [{name: row[name] for name in ("id", "text", "meta")} for row in ROWS]
    assert [] in ids
    ids = [[*tokens, 50256] for tokens in ids]
    kept = [{name: row[name] for name in ("id", "meta", "score")} for row in ROWS]
    assert found == [[row | {"input_ids": i} for row, i in zip(kept, ids, strict=True)]] * 3


def test_a_tokenizers_file_cannot_pad_or_truncate(tmp_path, convert, out):
    words = {"[S]": 0, "a": 1, "big": 70_000, "end": 5}
    start = {"SpecialToken": {"id": "[S]", "type_id": 0}}
    text = {"Sequence": {"id": "A", "type_id": 0}}
    settings = {
        "version": "1.0",
        "truncation": {
            "max_length": 2,
            "strategy": "LongestFirst",
            "stride": 0,
            "direction": "Right",
        },
        "padding": {
            "strategy": {"Fixed": 9},
            "direction": "Right",
            "pad_id": 0,
            "pad_type_id": 0,
            "pad_token": "[S]",
        },
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [start, text],
            "pair": [start, text, {"Sequence": {"id": "B", "type_id": 0}}],
            "special_tokens": {"[S]": {"id": "[S]", "ids": [0], "tokens": ["[S]"]}},
        },
        "model": {"type": "WordLevel", "vocab": words, "unk_token": "a"},
    }
    tokenizer = write(tmp_path / "tokenizer.json", [settings])
    write(tmp_path / "tokenizer_config.json", [{"eos_token": {"content": "end"}}])
    source = write(tmp_path / "in.jsonl", [{"body": "a big a big", "id": 1, "other": 2}])
    convert(source, out, tokenizer=tokenizer, text="body", columns=("id",), bos="none")
    assert encodings(out)["input_ids"] == "ndarray:uint32"
    assert read(out) == [{"id": 1, "input_ids": [1, 70_000, 1, 70_000, 5]}]


def test_the_command_shows_progress_and_ends_with_a_line_that_mounts(tmp_path, mdsfs):
    need("fuse")
    write(tmp_path / "in/a.txt", "\ufeffé".encode())
    done = mdsfs("convert", "in", "my data", files=True, tokenizer=BYTE_TOKENIZER, cwd=tmp_path)
    assert "/s, 0:00:00 left" in done.stderr
    assert "eos=256" in done.stdout
    point = "~/'mnt/my data'"
    script = f"{done.stdout.splitlines()[-1]}; cat {point}/rows/*/*; mdsfs unmount {point}"
    environment = environment_with({"HOME": tmp_path, "PATH": f"{MDSFS.parent}:/usr/bin:/bin"})
    shown = subprocess.check_output(["sh", "-c", script], env=environment, text=True)
    assert '{"input_ids":[195,169,256],"path":"a.txt"}' in shown


def test_copied_and_appended_sources_are_packed_with_no_scan(
    tmp_path, tokenized, convert, faulty, mount, mdsfs
):
    more = records(30, seed=1)
    shutil.copytree(tokenized, tmp_path / "bucket/copy")
    convert(write(tmp_path / "more.jsonl", more), tokenized, tokenizer=BYTE_TOKENIZER, append=True)
    store, cache = faulty(tmp_path / "bucket"), tmp_path / "cache"
    top = mount(store / "copy", tokenized, cache_dir=cache)
    count = len(flat(ROWS + ROWS + more))
    assert (top / "tokens/input_ids/all.bin").stat().st_size == 2 * count
    assert store.gets("*shard*") == []
    assert packed_tokens(top) == flat(ROWS + ROWS + more)
    top.kill_daemon()
    assert top.describe()["tokens"]["input_ids"]["count"] == count

    # A real scan finds the same, and the running mount takes it up for its key index.
    sources = store / "copy", tokenized
    figures = mdsfs("stats", *sources, json=True, cache_dir=tmp_path / "other").stdout
    assert (
        json.loads(mdsfs("info", *sources, json=True).stdout)["tokens"] == top.describe()["tokens"]
    )
    mdsfs("scan", *sources, key="id", cache_dir=cache)
    assert mdsfs("stats", *sources, json=True, cache_dir=cache).stdout == figures
    assert json.loads((top / "keys/id/1000007").read_text())["score"] == more[7]["score"]


@pytest.mark.parametrize("fault", ["missing", "denied", "stale", "damaged", "stalled"])
def test_a_mount_serves_whatever_lies_beside_the_index(
    tmp_path, tokenized, convert, faulty, mount, fault
):
    (name,) = about(tokenized)["scans"]
    store, beside = faulty(tokenized), tokenized / name
    if fault == "missing":
        beside.unlink()
    elif fault == "stale":
        convert(write(tmp_path / "b.jsonl", ROWS[::-1]), tmp_path / "b", tokenizer=BYTE_TOKENIZER)
        shutil.copy(tmp_path / "b" / about(tmp_path / "b")["scans"][0], beside)
    elif fault == "damaged":
        beside.write_bytes(beside.read_bytes().replace(b"longest", b"longer!"))
    elif fault == "denied":
        store.inject("denied", name, times=math.inf, method=None)
    with store.hold(name if fault == "stalled" else "nothing"):
        top = mount(store)
        assert top.describe()["num_samples"] == len(ROWS)
        assert np.load(top.sample("input_ids", 9)).tolist() == flat(ROWS[9:10])
        assert packed_tokens(top) == flat(ROWS)
    # Unlike fit=cut, this needs more than the totals in the index.
    assert (top / "packed/length=64,fit=best").exists() == (fault == "stalled")
    if fault != "stalled":
        wait_until(lambda: "mdsfs-scan" in top.log and "mdsfs scan" in top.log)


def test_a_warmed_dataset_is_packed_offline(tmp_path, tokenized, faulty, mdsfs, mount):
    mdsfs("warm", store := faulty(tokenized), cache_dir=tmp_path / "cache")
    assert packed_tokens(mount(store, cache_dir=tmp_path / "cache", offline=True)) == flat(ROWS)


def test_a_dataset_of_version_1_is_packed_and_appended_to(tmp_path, convert, mount, out):
    shutil.copytree(STORED / "finished", out)
    rows = [json.loads(line) for line in (STORED / "input.jsonl").read_text().splitlines()]
    assert packed_tokens(mount(out)) == flat(rows)
    more = [row | {"id": 100 + row["id"]} for row in rows[:2]]
    convert(write(tmp_path / "in.jsonl", more), out, tokenizer=BYTE_TOKENIZER, append=True)
    assert packed_tokens(mount(out)) == flat(rows + more)


def test_padded_documents_are_not_packed_unasked(tmp_path, convert, mount):
    for name, mask in ("plain", [1, 1]), ("padded", [1, 0]):
        source = write(tmp_path / f"{name}.jsonl", [{"input_ids": [5, 0], "attention_mask": mask}])
        convert(source, tmp_path / name)
        top = mount(tmp_path / name)
        assert (top / "packed/length=8").exists() == (name == "plain")
    assert "attention_mask has zeros" in (top / "packed/.why").read_text()
    assert (top / "packed/length=8,partial=true").exists()


def test_a_mixture_resumes_on_the_version_before_an_append(tmp_path, convert, mount, peers):
    def add(name, output, first):
        rows = [{"n": n} for n in range(first, first + 20)]
        convert(write(tmp_path / f"{name}.jsonl", rows), tmp_path / output, append=True)

    add("a", "fixed", 0)
    add("b", "growing", 100)
    first = mount(tmp_path / "fixed", tmp_path / "growing")
    first.describe()
    add("c", "growing", 200)
    later = mount(tmp_path / "fixed", tmp_path / "growing")
    as_before = mount(tmp_path / "fixed", tmp_path / "growing/index.1.json")
    code = """
        import json, sys
        from mdsfs_loader import Loader

        first, later, as_before = (
            Loader(f"{top}/shuffled/seed=1", 8, framework="numpy") for top in sys.argv[1:]
        )
        first.skip(2)
        try:
            later.load_state_dict(first.state_dict())
        except ValueError as error:
            as_before.load_state_dict(first.state_dict())
            print(json.dumps([str(error), [n for b in as_before for n in b["n"].tolist()]]))
    """
    said, rest = peers.json(code, first.path, later.path, as_before.path)
    assert "/index.1.json after the folder of source 1" in said
    order = np.load(first / "shuffled/seed=1/order.npy")[16:]
    assert rest == [n + 80 * (n >= 20) for n in order.tolist()]


def test_a_mount_that_has_grown_is_not_appended_again(tmp_path, convert, mount, out):
    convert(write(tmp_path / "0.jsonl", [{"n": 0}]), data := tmp_path / "data")
    convert(mount(data).path, out)
    assert convert(mount(data).path, out, append=True).passed_over == 1
    convert(write(tmp_path / "1.jsonl", [{"n": 1}]), data, append=True)
    with pytest.raises(UsageError, match="has changed since"):
        convert(mount(data).path, out, append=True)


def test_files_in_place_are_read_again_if_replaced_with_their_size_and_time(tmp_path, mount):
    for data in b"old", b"new":
        os.utime(write(tmp_path / "in/a.jpg", data), (1, 1))
        top = mount(tmp_path / "in", files=True, cache_dir=tmp_path / "cache")
        assert top.sample("data", 0, "bin").read_bytes() == data
