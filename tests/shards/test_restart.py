"""A daemon that is given its predecessor's journal serves the same bytes, and lends its files."""

import os
import shutil
import subprocess
import sys
import time

import msgspec
import pytest
import trio

from mdsfs.errors import ChangedError
from mdsfs.runtime.journal import MemoryJournal
from mdsfs.scan.live import load_scan
from mdsfs.shards.versions.updates import has_newer_version
from tests.rig.corpus import Corpus
from tests.rig.environment import wait_until
from tests.shards.client import Data, cached, replace
from tests.views.flat import scan


@pytest.fixture
def data(tmp_path):
    return Data(Corpus(4, 20, 100, seed=1), tmp_path / "old", compression=None)


@pytest.fixture
def new(tmp_path):
    return Data(Corpus(4, 20, 100, seed=2), tmp_path / "new", compression=None)


@pytest.fixture
def journal():
    return MemoryJournal()


def test_cached_shards_are_served_with_no_request(data, store, client, journal):
    with client(store, journal=journal) as first:
        assert first.read(0) == data.raw[0]
    store.requests.clear()
    second = client(store, journal=journal)
    assert second.dataset.fingerprint == first.dataset.fingerprint
    assert (second.read(0), store.requests) == (data.raw[0], [])
    assert second.read(1) == data.raw[1]


def test_a_replaced_dataset_is_not_served_even_without_the_cache(
    data, new, store, client, journal, cache_dir
):
    with client(store, journal=journal) as first:
        first.read(0)
    shutil.rmtree(cache_dir)
    (data.folder / "index.json").write_text("{}")
    replace(data.files[0], new.raw[0], later=-1000)
    replace(data.files[1], new.raw[1])
    store.clock_ahead = 10
    second = client(store, journal=journal)
    for number in 0, 1:
        with pytest.raises(ChangedError):
            second.read(number)
    assert second.read(2) == data.raw[2]


def test_a_local_folder_that_was_swapped_is_not_served(data, new, client, journal, tmp_path):
    client(data.folder, journal=journal).close()
    data.folder.rename(tmp_path / "away")
    new.folder.rename(data.folder)
    with pytest.raises(ChangedError):
        client(data.folder, journal=journal).read(1)


def test_a_pattern_keeps_the_folders_that_it_matched(data, new, faulty, client, journal, tmp_path):
    store = faulty(tmp_path)
    client(store / "*", journal=journal, cache_dir=tmp_path / ".cache").close()
    shutil.copytree(data.folder, tmp_path / "added")
    second = client(store / "*", journal=journal, cache_dir=tmp_path / ".cache")
    assert [second.read(number) for number in range(8)] == new.raw + data.raw
    assert second.dataset.num_shards == 8


def test_an_offline_mount_outlives_its_saved_index(data, store, client, journal, cache_dir):
    with client(store) as first:
        first.read(0)
    client(store, journal=journal, offline=True).close()
    shutil.rmtree(cache_dir / "v1/sources")
    assert client(store, journal=journal, offline=True).read(0) == data.raw[0]


def test_a_restart_does_not_import_boto3(data, store, client, journal, cache_dir):
    with client(store, journal=journal) as first:
        first.read(0)
    code = f"""
import sys, msgspec, pathlib
from mdsfs.runtime.journal import MemoryJournal
from tests.shards.client import Client
journal = MemoryJournal()
journal.items().update(msgspec.msgpack.decode(sys.stdin.buffer.read()))
with Client({store.url!r}, journal, cache_dir=pathlib.Path({str(cache_dir)!r})) as client:
    print(len(client.read(0)), "botocore" in sys.modules)
"""
    saved = msgspec.msgpack.encode(journal.items())
    said = subprocess.check_output([sys.executable, "-c", code], input=saved, timeout=60)
    assert said.decode() == f"{len(data.raw[0])} False\n"


def test_a_scan_stays_in_use_in_an_outage(data, faulty, client, journal, cache_dir, tmp_path):
    scan(data.folder, tmp_path / "other cache", scan_file=str(tmp_path / "scans/it"))
    scans = faulty(tmp_path / "scans")
    options = {"journal": journal, "scan_file": f"{scans.http_url}/it"}
    with client(data.folder, **options) as first:
        assert first.call(load_scan, first.opened).now is not None
    shutil.rmtree(cache_dir)
    with scans.outage():
        second = client(data.folder, **options)
        found = second.call(load_scan, second.opened).now
    assert found.token_bounds["input_ids"][-1] == 4 * data.corpus.lengths.sum()
    sizes = second.call(trio.to_thread.run_sync, found.sizes, 1, "input_ids").value_sizes
    assert sizes.tolist() == [data.corpus.tokens(20 + row).nbytes for row in range(20)]


def test_a_lent_file_shows_its_eviction_and_is_called_back(data, store, client, cache_dir):
    reader, dropped = client(store, cache_size=data.room_for(2)), []
    assert reader.call(reader.shards.lend, 0, dropped.append) is None
    assert [reader.read(0), reader.read(1)] == data.raw[:2]
    lent = [reader.call(reader.shards.lend, number, dropped.append) for number in (0, 1)]
    copies = [os.dup(file.fd) for file in lent]
    reader.call(reader.shards.mark_read, [0])
    reader.read(2)
    assert cached(cache_dir).keys() == {0, 2}
    seen = [(status.st_size, status.st_mtime_ns) for status in map(os.fstat, copies)]
    assert seen[0] == (lent[0].size, lent[0].mtime_ns)
    assert seen[1] != (lent[1].size, lent[1].mtime_ns)
    assert os.pread(copies[0], len(data.raw[0]), 0) == data.raw[0]
    wait_until(lambda: dropped == [1], "the callback")
    for fd in copies:
        os.close(fd)


def test_a_newer_index_is_noticed_with_one_request(data, store, client):
    reader = client(store)

    def is_newer():
        return reader.call(has_newer_version, [store.url], reader.dataset, reader.opened.options)

    store.requests.clear()
    assert not is_newer()
    assert [request.method for request in store.requests] == ["HEAD"]
    os.utime(data.folder / "index.json", (time.time() + 5,) * 2)
    with store.outage():
        assert not is_newer()
    assert is_newer()
