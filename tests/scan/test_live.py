"""A mount takes up a scan that is finished while it runs."""

import json
import os

import pytest
import trio

from mdsfs.errors import ChangedError
from tests.rig.corpus import Corpus
from tests.rig.mds import write_mds
from tests.scan.specimens import flat
from tests.views.flat import scan, with_tree

CORPUS = Corpus(shards=3, per_shard=10)


def scan_meanwhile(*args, **options):
    return trio.to_thread.run_sync(lambda: scan(*args, **options))


def test_a_scan_on_another_machine_shows_in_a_live_mount(tmp_path, faulty, mount, mdsfs):
    store, shared = faulty(CORPUS.write(tmp_path / "data")), {"scan_file": str(tmp_path / "scan")}
    m = mount(store, **shared)
    tokens = m / "tokens/input_ids"
    assert os.listdir(tokens) == ["shards"] and not (tokens / "all.bin").exists()
    assert not os.listdir(m / "keys") and not (m / "keys/id").exists()
    assert f"mdsfs scan {store.url} " in m.status()["advice"][0] and " --key id`" in m.log
    before = (m / "dataset.json").read_bytes()
    with (m / "dataset.json").open("rb") as opened_before:
        scan(store, tmp_path / "elsewhere", keys=["id"], **shared)
        store.requests.clear()
        assert m.sample("input_ids", 25).stat().st_size == 128 + CORPUS.tokens(25).nbytes
        assert (m / "tar/000001.tar").stat().st_size and not store.gets()
        described = m.describe()["tokens"]
        assert described["input_ids"]["count"] == CORPUS.lengths.sum()
        assert (tokens / "all.bin").read_bytes() == flat(CORPUS)
        assert "all.idx" in os.listdir(tokens) and os.listdir(m / "keys") == ["id"]
        assert not any("does not exist" in advice for advice in m.status()["advice"])

        link = m / "keys/id" / CORPUS.name(17)
        assert json.loads(link.read_bytes())["id"] == CORPUS.name(17)
        info = mdsfs("info", store, json=True, cache_dir=tmp_path / "empty", **shared)
        assert json.loads(info.stdout)["tokens"] == described

        # The next daemon has the scan, the keys and the old dataset.json without their files.
        for path in tmp_path.glob("scan*"):
            path.unlink()
        m.kill_daemon()
        assert opened_before.read() == before
        assert os.readlink(m / "keys/id" / CORPUS.name(3)) == "../../rows/000000/0000000003.json"
        assert m.describe()["tokens"] == described


def test_a_scan_of_other_shards_than_were_served_is_not_taken_up(tmp_path, faulty):
    store, cache = faulty(CORPUS.write(tmp_path / "data", None)), tmp_path / "cache"
    other = Corpus(shards=3, per_shard=10, seed=1).write(tmp_path / "other", None)

    async def check(tree):
        assert await tree.read("tokens/input_ids/shards/1") == flat(CORPUS, range(10, 20))
        (other / "shard.00001.mds").replace(store.folder / "shard.00001.mds")
        await scan_meanwhile(store, tmp_path / "elsewhere", scan_file=str(tmp_path / "scan"))
        assert await tree.context.scans.current() is None
        assert "another version of shard 1" in tree.context.counters.advice["scan"]

    with_tree(check, store, cache, scan_file=str(tmp_path / "scan"))


def test_a_late_scan_holds_for_the_shards_that_are_read_after_it(tmp_path):
    data, cache = CORPUS.write(tmp_path / "data", None), tmp_path / "cache"
    other = Corpus(shards=3, per_shard=10, seed=1).write(tmp_path / "other", None)
    scan(data, tmp_path / "elsewhere", scan_file=str(tmp_path / "early"))
    (other / "shard.00002.mds").replace(data / "shard.00002.mds")

    async def check(tree):
        (tmp_path / "early").rename(tmp_path / "scan")
        assert await tree.context.scans.current() is not None
        with pytest.raises(ChangedError, match="not the file that was scanned"):
            await tree.read("tokens/input_ids/shards/2")

    with_tree(check, data, cache, scan_file=str(tmp_path / "scan"))


def test_a_scan_with_the_right_dtype_replaces_one_without(tmp_path):
    data = write_mds(tmp_path / "data", {"t": "bytes"}, [{"t": b"\1\0\2\0"}])
    options = {"column_dtype": {"t": "uint16"}}
    scan(data, tmp_path / "cache")

    async def check(tree):
        assert "--column-dtype=t=uint16" in tree.context.counters.advice["scan"]
        await scan_meanwhile(data, tmp_path / "cache", **options)
        await tree["tokens/t"].refresh()
        assert await tree.read("tokens/t/all.bin") == b"\1\0\2\0"
        assert "scan" not in tree.context.counters.advice

    with_tree(check, data, tmp_path / "cache", **options)


def test_a_silent_scan_store_does_not_hold_up_dataset_json(tmp_path, faulty):
    data = CORPUS.write(tmp_path / "data")
    (tmp_path / "scans").mkdir()
    scans = faulty(tmp_path / "scans")

    async def check(tree):
        scans.inject("silence", "*", method="HEAD", times=99)
        with trio.fail_after(30):
            assert json.loads(await tree.read("dataset.json"))["num_samples"] == 30
        tree.context.nursery.cancel_scope.cancel()

    with_tree(check, data, tmp_path / "cache", scan_file=f"{scans.http_url}/it")


DAMAGES = {
    "emptied": lambda data: b"",
    "cut in half": lambda data: data[: len(data) // 2],
    "start altered": lambda data: b"X" + data[1:],
    "end altered": lambda data: data[:-1] + b"X",
    "summary misplaced": lambda data: data[:-16] + b"\xff" * 8 + data[-8:],
}


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("suffix", ["scan", "keys"])
def test_a_scan_replaces_a_damaged_file_in_the_cache(damage, suffix, tmp_path):
    data, cache = CORPUS.write(tmp_path / "data", None), tmp_path / "cache"
    scan(data, cache, keys=["id"])
    (path,) = cache.glob(f"v1/scans/*.{suffix}")
    path.write_bytes(DAMAGES[damage](path.read_bytes()))
    scan(data, cache, keys=["id"])

    async def check(tree):
        assert tree.context.scans.now.token_bounds["input_ids"][-1] == len(flat(CORPUS))
        await tree["keys"].refresh()
        assert await tree["keys/id"].links.find(CORPUS.name(17)) == 17

    with_tree(check, data, cache)


@pytest.mark.parametrize("damage", ["emptied", "end altered"])
def test_a_mount_outlives_its_scan_and_takes_up_a_new_one(damage, tmp_path, mount):
    data, cache = CORPUS.write(tmp_path / "data", None), tmp_path / "cache"
    scan(data, cache, keys=["id"])
    m = mount(data, cache_dir=cache)
    assert (m / "keys/id" / CORPUS.name(1)).exists() and m.describe()["tokens"]
    (path,) = cache.glob("v1/scans/*.scan")
    for file in path, path.with_suffix(".scan.keys"):
        file.write_bytes(DAMAGES[damage](file.read_bytes()))
    m.kill_daemon()
    assert m.value("input_ids", 5).read_bytes() == CORPUS.tokens(5).tobytes()
    assert str(path) in m.status()["advice"][0]
    assert m.describe()["tokens"]["input_ids"]["count"] == CORPUS.lengths.sum()
    with pytest.raises(OSError, match="Input/output"):
        os.readlink(m / "keys/id" / CORPUS.name(2))
    assert f"{path}.keys" in m.log

    scan(data, cache, keys=["id"])
    assert (m / "tokens/input_ids/all.bin").read_bytes() == flat(CORPUS)
    assert os.readlink(m / "keys/id" / CORPUS.name(3)) == "../../rows/000000/0000000003.json"
    assert m.status()["advice"] == []


def test_a_shard_must_still_be_the_scanned_one_after_the_scan_is_lost(tmp_path, mount):
    data, cache = CORPUS.write(tmp_path / "data", None), tmp_path / "cache"
    scan(data, cache)
    os.utime(data / "shard.00002.mds", (1, 1))
    m = mount(data, cache_dir=cache)
    next(cache.glob("v1/scans/*.scan")).write_bytes(b"")
    m.kill_daemon()
    with pytest.raises(OSError, match="Input/output"):
        m.value("input_ids", 25).read_bytes()
    assert "not the file that was scanned" in m.log
