"""A mount takes up a scan that is finished while it runs."""

import json
import os

import pytest
import trio

from mdsfs.errors import ChangedError
from tests.rig.corpus import Corpus
from tests.rig.mds import write_mds
from tests.scan.test_scanner import flat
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
