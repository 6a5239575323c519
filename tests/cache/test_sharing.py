"""One download a shard, one budget, and a reader's shard before any prefetch."""

import math
import os
import stat
import threading

import pytest
import trio

from mdsfs.errors import CacheError, TryAgainError
from mdsfs.shards.fetch.checking import Checker
from mdsfs.shards.together import together
from tests.rig.corpus import Corpus
from tests.rig.environment import wait_until
from tests.rig.needs import need
from tests.rig.usage import disk_use
from tests.shards.client import Data, cached, fetched, litter, send_up_to, trickle


def test_many_readers_of_three_clients_cause_one_download(data, store, client):
    clients = [client(store) for _ in range(3)]
    with store.hold(halfway=True):
        readings = [one.start(3) for one in clients for _ in range(20)]
        wait_until(lambda: all(len(one.counters.waits) == 20 for one in clients) and store.gets())
    assert {reading.result(30) for reading in readings} == {data.raw[3]}
    assert fetched(store) == [3]


def test_a_later_client_confirms_each_shard_once_and_fetches_nothing(data, store, client):
    with client(store) as first:
        assert [first.read(number) for number in range(8)] == data.raw
    store.requests.clear()
    second = client(store)
    assert [second.read(number % 8) for number in range(24)] == data.raw * 3
    assert (len(store.gets()), len(store.heads())) == (0, 8)


@pytest.mark.parametrize("listing_seconds", [0.01, 60])
def test_a_listing_and_a_reader_check_a_cached_shard_once(
    listing_seconds, data, store, client, monkeypatch
):
    with client(store) as first:
        first.read(0)
    checks, may_end, check_file = [], threading.Event(), Checker.check_file

    def held_check(*args):
        checks.append(args)
        may_end.wait(60)
        return check_file(*args)

    monkeypatch.setattr(Checker, "check_file", held_check)
    second = client(store)
    second.call(second.nursery.start_soon, second.shards.open_cached, [0], listing_seconds)
    wait_until(lambda: checks, "the listing's check")
    reading = second.start(0)
    wait_until(lambda: second.counters.waits, "the reader")
    may_end.set()
    assert reading.result(30) == data.raw[0]
    assert (len(checks), len(store.heads()), len(store.gets())) == (1, 1, 1)


def test_a_download_ends_with_its_last_reader_unless_it_is_claimed(data, store, client, cache_dir):
    reader = client(store, max_downloads=4)
    reader.call(reader.shards.claim, "plan", [1])

    async def read_all(scope):
        with scope:
            await together(range(8), reader.shards.table, at_once=8)

    with store.hold(halfway=True):
        staying = reader.start(0)
        reader.prefetch(1)
        wait_until(lambda: len(store.gets()) == 2)
        reader.call(reader.nursery.start_soon, read_all, scope := trio.CancelScope())
        wait_until(lambda: len(store.gets()) == 4)
        reader.call(scope.cancel)
        wait_until(lambda: reader.counters.transfers.keys() == {0, 1}, "the others to end")
        assert len(reader.counters.waits) == 1
    assert staying.result(30) == data.raw[0]
    wait_until(lambda: cached(cache_dir).keys() == {0, 1} and not litter(cache_dir))
    assert len(store.gets()) == 4


def test_when_a_downloader_goes_another_client_takes_over(data, store, client, cache_dir):
    first, second = client(store), client(store)
    with store.hold(halfway=True):
        first.start(0)
        wait_until(store.gets)
        reading = second.start(0)
        first.close()
        wait_until(lambda: len(store.gets()) == 2, "the second client's own download")
    assert reading.result(30) == data.raw[0]
    assert litter(cache_dir) == []


def test_the_least_recently_used_shard_goes_first(faulty, client, cache_dir, tmp_path):
    data = Data(Corpus(5, 1_000, 100), tmp_path / "even")
    reader = client(faulty(data.folder), cache_size=data.room_for(3))
    for number in 0, 1, 2, 0, 3:
        reader.read(number)
    assert cached(cache_dir).keys() == {0, 2, 3}
    reader.read(2)
    reader.close()
    client(faulty(data.folder), cache_size=data.room_for(1))
    assert cached(cache_dir).keys() == {2}


def test_downloads_under_way_count_against_the_limit(faulty, client, cache_dir, tmp_path):
    data = Data(Corpus(6, 1_000, 100), tmp_path / "even")
    store, limit = faulty(data.folder), data.room_for(2)
    clients = [client(store, cache_size=limit) for _ in range(2)]
    with store.hold(halfway=True):
        readings = [clients[number % 2].start(number) for number in range(6)]
        wait_until(lambda: len(store.gets()) >= 2)
        wait_until(lambda: sum(one.waiting_for("no room") for one in clients) == 4, "the others")
        assert len(store.gets()) == 2
        assert disk_use(cache_dir, [os.getpid()]) <= limit
    assert [reading.result(30) for reading in readings] == data.raw


def test_no_more_than_max_downloads_run_at_once(data, store, client):
    reader = client(store, max_downloads=3)
    with store.hold(halfway=True):
        readings = [reader.start(number) for number in range(8)]
        queue = reader.shards._context.slots._queue
        wait_until(lambda: len(store.gets()) >= 3 and len(queue) == 5, "the others to queue")
        assert len(store.gets()) == 3
    assert [reading.result(30) for reading in readings] == data.raw


def test_a_reader_does_not_queue_behind_prefetches(data, store, client, cache_dir):
    reader = client(store, max_downloads=2)
    with store.hold("shard.0000[0-5].*", halfway=True):
        reader.prefetch(*range(6))
        wait_until(lambda: len(store.gets()) == 2)
        assert reader.read(7) == data.raw[7]
        assert fetched(store)[2] == 7
    wait_until(lambda: cached(cache_dir).keys() == {0, 1, 2, 3, 4, 5, 7}, "the prefetches")


def test_a_reader_takes_the_room_that_a_prefetch_holds(faulty, client, tmp_path):
    data = Data(Corpus(3, 1_000, 100), tmp_path / "even")
    store = faulty(data.folder)
    reader = client(store, cache_size=data.room_for(2))
    with store.hold("shard.0000[01].*", halfway=True):
        reader.prefetch(0, 1)
        wait_until(lambda: len(store.gets()) == 2)
        assert reader.start(2).result(10) == data.raw[2]


def test_a_prefetch_that_gave_way_starts_with_a_clean_slate(data, store, client):
    """Otherwise a slow link could not bring it back to where it was in time."""
    reader, size = client(store, max_downloads=1), data.files[0].stat().st_size
    reader.stop_clock()
    store.limit_bodies(0)
    reader.prefetch(0)
    send_up_to(store, size * 9 // 10, reader)
    with store.hold("shard.00000.*"):
        reading = reader.start(1)
        wait_until(lambda: store.gets("shard.00001.*"), "the prefetch to give way")
        store.limit_bodies(math.inf)
        assert reading.result(30) == data.raw[1]
        store.limit_bodies(0)
    reading = reader.start(0)
    trickle(store, size, reader)
    assert reading.result(30) == data.raw[0]


def test_a_prefetch_evicts_nothing_that_is_claimed(faulty, client, cache_dir, tmp_path):
    data = Data(Corpus(4, 1_000, 100), tmp_path / "even")
    store = faulty(data.folder)
    reader = client(store, cache_size=data.room_for(2))
    reader.read(0)
    reader.call(reader.shards.claim, "another owner", [0])
    reader.prefetch(1, 2, 3)
    wait_until(lambda: len(cached(cache_dir)) == len(reader.loads()) == 2)
    wait_until(lambda: reader.waiting_for("no room") == 2, "the other two to find no room")
    assert 0 in cached(cache_dir)
    assert len(store.gets()) == 2


def test_a_failed_prefetch_does_not_fail_a_later_reader(data, store, client):
    reader = client(store)
    store.inject("denied", times=2)
    reader.prefetch(4)
    wait_until(lambda: len(store.gets()) == 2 and not reader.counters.transfers)
    assert reader.read(4) == data.raw[4]


def test_a_failure_is_remembered_for_the_kernels_repeats(data, store, client):
    reader = client(store)
    reader.stop_clock()
    with store.outage():
        reading = reader.start(0)
        wait_until(lambda: reader.counters.retries, "the first failure")
        reader.pass_time(121)
        assert isinstance(reading.exception(30), TryAgainError)
    with pytest.raises(TryAgainError):
        reader.read(0)
    reader.pass_time(3)
    assert reader.read(0) == data.raw[0]


def test_a_limit_below_one_shard_is_refused_naming_one_that_works(
    data, store, mdsfs, mount, tmp_path
):
    (tmp_path / "point").mkdir()
    options = {"cache_dir": tmp_path / "cache", "cache_size": "10K"}
    done = mdsfs("mount", store, tmp_path / "point", check=False, **options)
    assert done.returncode == 1
    options["cache_size"] = done.stderr.split("--cache-size ")[1].split()[0]
    mounted = mount(store, **options)
    for index in range(0, len(data.corpus), 7):
        assert mounted.value("input_ids", index).read_bytes() == data.corpus.tokens(index).tobytes()
        assert len(cached(tmp_path / "cache")) == 1


@pytest.mark.parametrize("place", [".", "..", "below"])
def test_only_our_own_files_are_ever_deleted(place, data, client, mdsfs):
    folder = (data.folder / place).resolve()
    strangers = [
        "notes.part",
        "v1/notes",
        "v1/shards/a.shard",
        "v1/shards/b.part",
        "v1/sources/c.source",
    ]
    for name in strangers:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(bytes(100_000))
    before = {path: path.read_bytes() for path in data.folder.parent.rglob("*") if path.is_file()}
    reader = client(data.folder, cache_dir=folder, cache_size=data.room_for(2))
    assert [reader.read(number) for number in range(8)] == data.raw
    assert reader.counters.evictions
    assert len(list(folder.glob("v1/shards/*-*.shard"))) >= 2, "they are not ours to count either"
    mdsfs("cache", "clear", cache_dir=folder)
    assert {path: path.read_bytes() for path in before} == before


def test_local_shards_are_cached_only_if_compressed(data, client, cache_dir, tmp_path):
    raw = Data(data.corpus, tmp_path / "raw", compression=None)
    assert client(raw.folder).read(2) == raw.raw[2]
    assert cached(cache_dir) == {}
    assert client(data.folder).read(2) == data.raw[2]
    assert cached(cache_dir).keys() == {2}


def test_the_folder_is_private(store, client, cache_dir):
    client(store).read(0)
    assert stat.S_IMODE(cache_dir.stat().st_mode) == 0o700
    assert not any(path.stat().st_mode & 0o077 for path in cache_dir.rglob("*"))


def test_a_shared_folder_keeps_its_mode(store, client, cache_dir):
    cache_dir.mkdir()
    cache_dir.chmod(0o1777)
    client(store).read(0)
    assert stat.S_IMODE(cache_dir.stat().st_mode) == 0o1777
    assert not any(path.stat().st_mode & 0o077 for path in cache_dir.rglob("*"))


@pytest.mark.parametrize("content", [b"owes 5", b"owes 5\n" * 20], ids=len)
def test_a_users_own_ledger_is_left_alone(content, store, client, mdsfs, cache_dir):
    (cache_dir / "v1/shards").mkdir(parents=True)
    (cache_dir / "v1/ledger").write_bytes(content)
    before = {path: path.stat()[:7] for path in cache_dir.rglob("*")}
    with pytest.raises(CacheError, match="ledger is not a file of mdsfs"):
        client(store)
    assert mdsfs("cache", "clear", cache_dir=cache_dir, check=False).returncode == 1
    assert (cache_dir / "v1/ledger").read_bytes() == content
    assert {path: path.stat()[:7] for path in cache_dir.rglob("*")} == before


def test_another_users_folder_is_refused(store, client, cache_dir):
    need("root")
    cache_dir.mkdir()
    os.chown(cache_dir, 12345, 12345)
    with pytest.raises(CacheError, match="uid 12345"):
        client(store)
    assert list(cache_dir.iterdir()) == []
