"""A scan after the dataset has grown or been copied."""

import os
import shutil
import subprocess

import msgspec
import numpy as np
import pytest

from mdsfs.errors import ChangedError
from mdsfs.scan.file_format import MAGIC, ScanFile
from mdsfs.scan.writer import ScanWriter
from tests.rig.corpus import Corpus
from tests.rig.mds import read_index, write_index, write_mds, write_shard
from tests.scan.specimens import all_bin, flat
from tests.views.flat import scan, with_tree

COLUMNS = {"id": "str", "input_ids": "ndarray:uint32"}


def add_shard(folder, name, tokens, at=None):
    rows = [{"id": f"{name}-{n}", "input_ids": ids} for n, ids in enumerate(tokens)]
    entries = read_index(folder) if (folder / "index.json").exists() else []
    entry = write_shard(folder, name, COLUMNS, rows)
    entries.insert(len(entries) if at is None else at, entry)
    write_index(folder, entries)


def ids(*numbers):
    return np.array(numbers, np.uint32).tobytes()


def as_release_0_1_wrote_it(path):
    """Drop the fields that it did not have."""
    with path.open("rb") as file:
        old = ScanFile.of(file)
    path.unlink()
    with path.open("a+b") as file:
        writer = ScanWriter(file, old.header()[0], MAGIC)
        for record in old.records():
            notes = msgspec.structs.replace(record.notes, entry="", first=None, xxh3="")
            writer.add(notes, record.frames)
        writer.complete(writer.scan_summary({"input_ids": None}))
    assert b'"entry"' not in path.read_bytes()


@pytest.mark.parametrize("old_release", [False, True])
@pytest.mark.parametrize("shared", [False, True])
def test_only_new_and_changed_shards_are_read(tmp_path, faulty, shared, old_release):
    data, cache = tmp_path / "data", tmp_path / "cache"
    for n in range(4):
        add_shard(data, f"{n}.mds", [[n] * (n + 1)])
    store, options = faulty(data), {"scan_file": str(tmp_path / "it.scan")} if shared else {}
    scan(store, cache, **options)
    if old_release:
        for path in tmp_path.rglob("*.scan"):
            as_release_0_1_wrote_it(path)
    add_shard(data, "last.mds", [[9]])
    add_shard(data, "first.mds", [[8], [8]], at=0)
    write_shard(data, "2.mds", COLUMNS, [{"id": "2.mds-0", "input_ids": [7, 7, 70]}])
    cache = tmp_path / "another node" if shared else cache
    assert scan(store, cache, **options).shards_read == 3

    async def check(tree):
        assert tree.context.scans.now.tokens["input_ids"].largest == 70
        return await all_bin(tree)

    assert with_tree(check, store, cache, **options) == ids(8, 8, 0, 1, 1, 7, 7, 70, 3, 3, 3, 3, 9)


def test_parts_on_other_machines_reuse_the_old_scan_and_its_keys(tmp_path):
    data, options = tmp_path / "data", {"scan_file": str(tmp_path / "it.scan")}
    for n in range(4):
        add_shard(data, f"{n}.mds", [[n]])
    scan(data, tmp_path / "a", keys=["id"], **options)
    add_shard(data, "4.mds", [[4]])
    first = scan(data, tmp_path / "b", (1, 3), **options)
    assert (first.shards_read, first.missing_parts) == (0, [2, 3])
    assert scan(data, tmp_path / "c", (3, 3), **options).shards_read == 1
    rest = scan(data, tmp_path / "d", **options)
    assert (rest.shards_read, list(rest.keys)) == (0, ["id"])

    async def check(tree):
        await tree["keys"].refresh()
        assert [await tree["keys/id"].links.find(f"{n}.mds-0") for n in range(5)] == [*range(5)]
        return await all_bin(tree)

    assert with_tree(check, data, tmp_path / "node", **options) == ids(0, 1, 2, 3, 4)


def test_a_source_that_is_put_in_front_renumbers_the_others_records(tmp_path):
    add_shard(tmp_path / "a", "0.mds", [[1], [2], [3]])
    add_shard(tmp_path / "b", "0.mds", [[4], b"\x04\x09"])
    scan(tmp_path / "b", tmp_path / "cache")
    both = [tmp_path / "a", tmp_path / "b"]
    assert scan(both, tmp_path / "cache").shards_read == 1

    async def malformed(tree):
        return tree.context.scans.now.tokens["input_ids"].malformed

    assert with_tree(malformed, both, tmp_path / "cache") == 4


@pytest.mark.parametrize("old_release", [False, True])
def test_shards_with_one_tag_are_not_taken_for_each_other(tmp_path, monkeypatch, old_release):
    """nginx makes an ETag from a file's size and the second in which it was written."""
    monkeypatch.setattr("mdsfs.stores.local.file_tag", lambda status: f"{status.st_size}")
    data, cache = tmp_path / "data", tmp_path / "cache"
    add_shard(data, "0.mds", [[1], [2, 2, 2]])
    add_shard(data, "1.mds", [[3, 3], [4, 4]])
    scan(data, cache)
    if old_release:
        as_release_0_1_wrote_it(next(cache.rglob("*.scan")))
    add_shard(data, "2.mds", [[5, 5, 5], [6]], at=0)
    assert scan(data, cache).shards_read == (3 if old_release else 1)

    async def sizes(tree):
        return [tree.context.scans.now.sizes(k, "input_ids").value_sizes[0] for k in range(3)]

    assert with_tree(sizes, data, cache) == [12, 4, 8]


def test_a_shard_that_the_index_now_describes_otherwise_is_read_again(tmp_path):
    rows = [{"t": [1, 2, 3, 4]}]
    data = write_mds(tmp_path / "data", {"t": "ndarray:uint8"}, rows)
    scan(data, tmp_path / "cache")
    write_index(data, [read_index(data)[0] | {"column_encodings": ["ndarray:int8"]}])
    assert scan(data, tmp_path / "cache").shards_read == 1


@pytest.mark.parametrize("old_release", [False, True])
@pytest.mark.parametrize("compression", [None, "zstd"])
def test_a_restored_dataset_is_read_and_a_changed_file_is_caught(
    tmp_path, compression, old_release
):
    corpus, data, cache = Corpus(shards=3, per_shard=5), tmp_path / "data", tmp_path / "cache"
    scan(corpus.write(data, compression), cache)
    if old_release:
        as_release_0_1_wrote_it(next(cache.rglob("*.scan")))
    data.rename(tmp_path / "backup")
    subprocess.run(["cp", "-a", tmp_path / "backup", data], check=True)
    assert with_tree(all_bin, data, cache) == flat(corpus)
    if compression:
        return

    # The same size, and for the first even the same time.
    Corpus(shards=3, per_shard=5, seed=1).write(tmp_path / "other", None)
    before = (data / "shard.00001.mds").stat()
    for name in ("shard.00001.mds", "shard.00002.mds"):
        shutil.move(tmp_path / "other" / name, data / name)
    os.utime(data / "shard.00001.mds", ns=(before.st_atime_ns, before.st_mtime_ns))

    async def check(tree):
        assert await tree.read("tokens/input_ids/shards/0") == flat(corpus, range(5))
        for shard in (1, 2):
            with pytest.raises(ChangedError, match=f"shard {shard} .* Run `mdsfs scan`"):
                await tree.read(f"tokens/input_ids/shards/{shard}")

    with_tree(check, data, cache)
