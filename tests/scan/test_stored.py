"""A scan in a store is read in blocks, which the cache keeps within its budget."""

import json
import os

import pytest
import trio

from mdsfs.cache.contents import clear_cache, list_cache
from mdsfs.errors import DamagedError, TryAgainError
from mdsfs.scan import stored
from tests.rig.corpus import Corpus
from tests.rig.mds import read_index, write_index
from tests.views.flat import npy, scan, with_tree

CORPUS = Corpus(shards=12, per_shard=200, mean_tokens=4)
LENGTHS = "tokens/input_ids/lengths.npy"
TRUTH = npy(CORPUS.lengths.astype("<i8"))


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(stored, "BLOCK", 1024)


@pytest.fixture
def data(tmp_path):
    return CORPUS.write(tmp_path / "data")


@pytest.fixture
def scans(tmp_path, data, faulty):
    """A server that has the scan as `it`, with its key index."""
    scan(data, tmp_path / "elsewhere", keys=["id"], scan_file=str(tmp_path / "scans/it"))
    return faulty(tmp_path / "scans")


@pytest.fixture
def use(tmp_path, data, scans):
    def use(work, **options):
        return with_tree(
            work, data, tmp_path / "cache", scan_file=f"{scans.http_url}/it", **options
        )

    return use


async def lengths(tree):
    await tree["tokens/input_ids"].refresh()
    return await tree.read(LENGTHS)


def cached_blocks(cache):
    return sum(s.cached_shards for s in list_cache(cache) if s.version.startswith(b"scan".hex()))


def test_a_mount_reads_the_summary_and_then_only_the_records_that_it_needs(tmp_path, scans, use):
    async def check(tree):
        at_start = cached_blocks(tmp_path / "cache")
        assert await tree["values/input_ids/1500"].size() == CORPUS.tokens(1500).nbytes
        assert not tree.context.shards.is_open(7)
        return at_start, cached_blocks(tmp_path / "cache")

    at_start, later = use(check)
    assert at_start <= 5 and at_start < later <= 16
    assert (scans.folder / "it").stat().st_size > 40 * 1024
    scans.requests.clear()
    use(check)
    assert not scans.gets("it")


def test_blocks_count_in_the_budget_and_are_cleared(tmp_path, use):
    assert use(lengths, cache_size=64 << 10) == TRUTH
    files = [*(tmp_path / "cache/v1").glob("s*/*")]
    assert cached_blocks(tmp_path / "cache") and sum(f.stat().st_blocks for f in files) <= 128
    clear_cache(tmp_path / "cache")
    assert not [*(tmp_path / "cache/v1").glob("s*/*")]


def test_a_full_disk_does_not_stop_a_scan_from_being_read(tmp_path, use, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "posix_fallocate", full)
    assert use(lengths) == TRUTH and not cached_blocks(tmp_path / "cache")


def test_a_block_that_was_damaged_in_transit_is_fetched_again(scans, use):
    async def check(tree):
        scans.inject("flip", "it", times=1)
        return await lengths(tree)

    assert use(check) == TRUTH and use(lengths, offline=True) == TRUTH


def test_a_silent_store_fails_in_time_and_sizes_come_from_the_shards(scans, use, monkeypatch):
    monkeypatch.setattr("mdsfs.scan.live._RECORD_SECONDS", 0.1)

    async def check(tree):
        scans.inject("silence", "it", times=99)
        assert await tree["values/input_ids/1500"].size() == CORPUS.tokens(1500).nbytes
        with pytest.raises(TryAgainError, match="fetch-timeout"):
            await lengths(tree)

    use(check, fetch_timeout=2)


def test_a_mount_outlives_the_scan_of_a_later_version(tmp_path, data, scans, use):
    async def check(tree):
        entries = read_index(data)
        write_index(data, entries[:2:-1])
        again = {"scan_file": str(scans.folder / "it")}
        await trio.to_thread.run_sync(lambda: scan(data, tmp_path / "elsewhere", **again))
        found = tree.context.scans.now
        sizes = await trio.to_thread.run_sync(found.sizes, 5, "input_ids")
        assert sizes.value_sizes.tolist() == (4 * CORPUS.lengths[1000:1200]).tolist()
        with pytest.raises(DamagedError, match="replaced"):
            await trio.to_thread.run_sync(found.sizes, 1, "input_ids")

    use(check)


def test_warm_keeps_the_scan_and_the_keys_for_offline(tmp_path, data, scans, mdsfs, mount):
    options = {"cache_dir": tmp_path / "cache", "scan_file": f"{scans.http_url}/it"}
    mdsfs("warm", data, **options)
    scans.requests.clear()
    m = mount(data, offline=True, **options)
    assert (m / LENGTHS).read_bytes() == TRUTH
    assert json.loads((m / "keys/id" / CORPUS.name(7)).read_text())["id"] == CORPUS.name(7)
    assert not scans.requests


def test_a_copy_that_the_last_release_cached_serves_offline(tmp_path, data):
    scan(data, tmp_path / "cache")
    options = {"offline": True, "scan_file": "http://127.0.0.1:9/it"}
    assert with_tree(lengths, data, tmp_path / "cache", **options) == TRUTH
