"""A mount takes a converted dataset's totals from its index, or else adds up its records."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.convert.datasets import BYTE_TOKENIZER, records, write
from tests.views.flat import npy, with_tree

STORED = Path(__file__).with_name("stored")


async def lengths(tree):
    await tree["tokens/input_ids"].refresh()
    return await tree.read("tokens/input_ids/lengths.npy")


def token_lengths(rows):
    return [len(row["text"].encode()) + 1 for row in rows]


def test_totals_in_the_index_need_no_request_and_survive_appends(tmp_path, convert, faulty, out):
    rows = records(60)
    for n in range(3):
        part = write(tmp_path / f"{n}.jsonl", rows[20 * n : 20 * n + 20])
        convert(part, out, tokenizer=BYTE_TOKENIZER, append=bool(n))
    store = faulty(out)

    async def check(tree):
        assert tree.context.scans.now.token_bounds["input_ids"][-1] == 2 * sum(token_lengths(rows))
        assert not [request for request in store.requests if "scan" in request.name]
        return await lengths(tree)

    assert with_tree(check, store, tmp_path / "cache") == npy(np.array(token_lengths(rows)))

    # Another program reorders the shards, and leaves the totals as they were.
    index = json.loads((out / "index.json").read_text())
    first = index["shards"].pop(0)
    index["shards"].append(first)
    (out / "index.json").write_text(json.dumps(index))
    moved = np.roll(token_lengths(rows), -first["samples"])
    assert with_tree(lengths, store, tmp_path / "cache") == npy(moved)


@pytest.mark.parametrize("version", ["version-1", "version-2"])
def test_datasets_with_no_totals_are_read_and_then_serve_offline(tmp_path, faulty, version):
    store = faulty(shutil.copytree(STORED / version / "finished", tmp_path / "old"))

    async def check(tree):
        scanned = await lengths(tree)
        count = tree.context.dataset.num_samples
        values = [await tree.read(f"values/input_ids/{n}") for n in range(count)]
        assert scanned == npy(np.array([len(value) // 2 for value in values]))

    with_tree(check, store, tmp_path / "cache")
    with_tree(check, store, tmp_path / "cache", offline=True)
