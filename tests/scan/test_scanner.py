"""Making scans, and which of them a mount will use."""

import math
import os
import subprocess

import numpy as np
import pytest
from exceptiongroup import ExceptionGroup

from mdsfs.errors import ChangedError, DamagedError, DeniedError, MdsfsError, UsageError
from tests.rig.command import MDSFS, arguments
from tests.rig.corpus import Corpus
from tests.rig.environment import wait_until
from tests.rig.mds import write_mds
from tests.scan.specimens import all_bin, flat
from tests.views.flat import scan, with_tree

CORPUS = Corpus(shards=8, per_shard=30)


async def refusal(tree):
    assert tree.context.scans.now is None and "all.bin" not in tree["tokens/input_ids"].children
    return tree.context.counters.advice["scan"]


@pytest.fixture
def store(tmp_path, faulty):
    return faulty(CORPUS.write(tmp_path / "data"))


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


def fetched(store):
    """The shards downloaded since the last call."""
    numbers = sorted(int(get.name.split(".")[1]) for get in store.gets())
    store.requests.clear()
    return numbers


def test_with_a_scan_listing_fetches_nothing(store, cache, mdsfs, mount):
    done = mdsfs("scan", store, cache_dir=cache, cache_size="400K")
    assert "scanning: 8 of 8 shards" in done.stderr and "is complete" in done.stdout
    assert fetched(store) == [*range(8)]
    m = mount(store, cache_dir=cache, cache_size="400K")
    subprocess.run(["ls", "-lR", m / "samples/id", m / "tokens"], check=True, capture_output=True)
    for i in range(len(CORPUS)):
        assert m.sample("input_ids", i).stat().st_size == 128 + CORPUS.tokens(i).nbytes
        assert m.value("input_ids", i).stat().st_size == CORPUS.tokens(i).nbytes
        assert m.sample("id", i, "txt").stat().st_size == len(CORPUS.name(i))
    assert len((m / "tokens/input_ids/all.idx").read_bytes()) == 42 + 20 * len(CORPUS)
    assert not store.gets()


def test_a_killed_scan_goes_on_where_it_stopped(store, cache, tmp_path):
    command = [MDSFS, "scan", *arguments(store, cache_dir=cache, max_downloads=1)]
    with store.hold("shard.00005.*"), subprocess.Popen(command) as process:
        try:
            wait_until(lambda: store.gets("shard.00005.*"))
        finally:
            process.kill()
    assert "is incomplete" in with_tree(refusal, store, cache)
    # As a loss of power would leave it: the last record is torn.
    (journal,) = cache.rglob("*.unfinished")
    os.truncate(journal, journal.stat().st_size - 7)
    assert scan(store, cache).shards_read == 4
    assert with_tree(all_bin, store, cache) == flat(CORPUS)


def test_a_bad_shard_leaves_the_scan_incomplete_and_the_rest_done(store, cache, caplog):
    store.inject("denied", "shard.00002.*", times=math.inf)
    with pytest.raises(ExceptionGroup) as raised:
        scan(store, cache)
    assert raised.group_contains(MdsfsError, match="incomplete, as 1 shard ")
    assert "shard 2 " in caplog.text
    assert "is incomplete" in with_tree(refusal, store, cache)
    store.heal()
    assert scan(store, cache).shards_read == 1


def test_machines_share_the_work_through_s3(tmp_path, s3, mdsfs):
    source = s3.upload(CORPUS.write(tmp_path / "data"))
    shared = {"scan_file": source.url + ".scan"}
    assert "does not exist" in with_tree(refusal, source, tmp_path / "node", **shared)
    done = mdsfs("scan", source, part=" 3 / 3", cache_dir=tmp_path / "3", **shared)
    assert "read 3 shards" in done.stdout and "waits for 1/3, 2/3" in done.stdout
    assert scan(source, tmp_path / "1", (1, 3), **shared).missing_parts == [2]
    assert "not all of its 3 parts" in with_tree(refusal, source, tmp_path / "node", **shared)
    last = scan(source, tmp_path / "2", (2, 3), **shared)
    assert (last.shards_read, last.missing_parts) == (3, [])
    assert with_tree(all_bin, source, tmp_path / "node", **shared) == flat(CORPUS)
    assert with_tree(all_bin, source, tmp_path / "node", offline=True, **shared) == flat(CORPUS)


def test_parts_that_run_at_once_in_one_cache_make_one_scan(store, cache):
    commands = [arguments("scan", store, cache_dir=cache, part=f"{k}/3") for k in (1, 2, 3)]
    processes = [subprocess.Popen([MDSFS, *command]) for command in commands]
    assert [process.wait(60) for process in processes] == [0, 0, 0]
    assert fetched(store) == [*range(8)]
    assert with_tree(all_bin, store, cache) == flat(CORPUS)


def test_a_whole_scan_takes_over_the_parts_that_are_done(store, tmp_path):
    shared = {"scan_file": str(tmp_path / "new folder" / "scan")}
    for k in (1, 5, 20):
        scan(store, tmp_path / f"{k}", (k, 20), **shared)
    assert fetched(store) == [1, 7]
    scan(store, tmp_path / "rest", **shared)
    assert fetched(store) == [0, 2, 3, 4, 5, 6]
    assert with_tree(all_bin, store, tmp_path / "node", **shared) == flat(CORPUS)


def test_a_sound_scan_is_neither_made_nor_written_again(store, tmp_path):
    path = tmp_path / "scan"
    scan(store, tmp_path / "one", scan_file=str(path))
    before = path.stat()
    assert scan(store, tmp_path / "two", scan_file=str(path)).shards_read == 0
    assert os.path.samestat(before, path.stat())


@pytest.mark.parametrize("shared", [False, True])
def test_a_scan_of_another_version_is_refused(store, cache, tmp_path, shared):
    options = {"scan_file": str(tmp_path / "scan")} if shared else {}
    scan(store, cache, **options)
    other = Corpus(shards=8, per_shard=30, seed=1)
    other.write(store.folder)
    os.utime(store.folder / "index.json", (1e9, 1e9))
    assert "another version" in with_tree(refusal, store, cache, **options)
    assert scan(store, cache, **options).shards_read == 8
    assert with_tree(all_bin, store, cache, **options) == flat(other)


def test_a_replaced_shard_fails_until_it_alone_is_scanned_again(tmp_path, cache, faulty):
    store = faulty(CORPUS.write(tmp_path / "data", compression=None))
    scan(store, cache)
    other = Corpus(shards=8, per_shard=30, seed=1)
    other.write(tmp_path / "other", compression=None)
    (tmp_path / "other/shard.00007.mds").replace(store.folder / "shard.00007.mds")

    async def check(tree):
        assert await tree.read("tokens/input_ids/shards/6") == flat(CORPUS, range(180, 210))
        with pytest.raises(ChangedError, match="mdsfs scan"):
            await all_bin(tree)

    with_tree(check, store, cache)
    assert scan(store, cache).shards_read == 1
    mixed = flat(CORPUS, range(210)) + flat(other, range(210, 240))
    assert with_tree(all_bin, store, cache) == mixed


@pytest.mark.parametrize("scanned_as", [None, "int32"])
@pytest.mark.parametrize("mounted_as", [None, "int64"])
def test_a_column_dtype_that_differs_is_not_trusted(tmp_path, cache, scanned_as, mounted_as):
    rows = [{"t": np.arange(i, dtype="<i8").tobytes(), "s": "s" * i} for i in range(5)]
    data = write_mds(tmp_path / "data", {"t": "bytes", "s": "str"}, rows, compression="zstd")
    scan(data, cache, column_dtype={"t": scanned_as} if scanned_as else {})
    dtypes = {"t": mounted_as} if mounted_as else {}

    async def check(tree):
        assert tree.context.scans.now.sizes(0, "s").file_sizes.tolist() == [0, 1, 2, 3, 4]
        if scanned_as == mounted_as:
            return
        assert tree.context.scans.now.sizes(0, "t") is None
        assert "another --column-dtype" in tree.context.counters.advice["scan"]
        if mounted_as:
            assert [*tree["tokens/t"].children] == ["shards"]
            assert await tree.read("tokens/t/shards/0") == b"".join(row["t"] for row in rows)

    async def sizes(tree):
        return tree.context.scans.now.sizes(0, "t").file_sizes.tolist()

    with_tree(check, data, cache, column_dtype=dtypes)
    scan(data, cache, column_dtype=dtypes)
    header = 128 if mounted_as else 0
    assert with_tree(sizes, data, cache, column_dtype=dtypes) == [header + 8 * i for i in range(5)]


def test_damage_gives_no_wrong_size_and_a_new_scan_mends_it(store, cache, tmp_path):
    scan(store, cache, max_downloads=1)
    (path,) = cache.rglob("*.scan")
    data = bytearray(path.read_bytes())
    data[data.index((4 * CORPUS.lengths[210:]).astype("<u4").tobytes())] ^= 4
    path.write_bytes(data)
    (tmp_path / "copy").write_bytes(data)

    async def check(tree):
        assert tree.context.scans.now.sizes_now(7, "input_ids") is None
        with pytest.raises(DamagedError, match="shard 7"):
            await tree.read("tokens/input_ids/all.idx")
        assert "is damaged" in tree.context.counters.advice["scan"]

    with_tree(check, store, cache)
    with_tree(check, store, tmp_path / "b", scan_file=str(tmp_path / "copy"))
    assert scan(store, cache).shards_read == 1


@pytest.mark.parametrize(
    ("content", "message"), [(b"notes", "not a scan file"), (b"MDSFSCAN\2\0\0\0", "version 2")]
)
def test_a_file_of_another_kind_is_left_alone(store, cache, tmp_path, content, message):
    (path := tmp_path / "file").write_bytes(content)
    with pytest.raises(ExceptionGroup) as raised:
        scan(store, cache, scan_file=str(path))
    assert raised.group_contains(UsageError, match=message)
    assert path.read_bytes() == content
    assert message in with_tree(refusal, store, cache, scan_file=str(path))


def test_a_place_that_cannot_be_written_fails_before_any_work(store, cache, tmp_path):
    with pytest.raises(ExceptionGroup) as raised:
        scan(store, cache, scan_file=str(store.folder))
    assert raised.group_contains(DeniedError, match="cannot write")
    assert not store.gets()


@pytest.mark.parametrize("part", ["0/4", "5/4", "2"])
def test_a_wrong_part_is_a_usage_error(tmp_path, mdsfs, part):
    done = mdsfs("scan", tmp_path, part=part, check=False)
    assert done.returncode == 2 and "K from 1 to N" in done.stderr
