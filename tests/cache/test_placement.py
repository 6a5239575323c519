"""Caching what lies on shared storage, and caching on it."""

import errno
import fcntl
from pathlib import Path

import pytest

from mdsfs.errors import CacheError, ChangedError
from mdsfs.mounting.table import Mount
from tests.rig.corpus import Corpus
from tests.shards.client import Data, cached, replace
from tests.views.flat import scan


@pytest.fixture
def on_nfs(monkeypatch):
    nfs = Mount(Path("/"), "nfs4", "server:/", "0:1", frozenset())
    monkeypatch.setattr("mdsfs.cache.placement.mount_holding", lambda path: nfs)
    monkeypatch.setattr("socket.gethostname", lambda: "Node7.cluster")


def test_shared_storage_takes_only_a_folder_named_after_the_node(
    on_nfs, data, store, client, cache_dir
):
    for folder in cache_dir, cache_dir / "node8":
        with pytest.raises(CacheError, match=r"nfs4.*\$\(hostname\)"):
            client(store, cache_dir=folder)
    assert not cache_dir.exists()
    reader = client(store, cache_dir=cache_dir / "node7", cache_size=data.room_for(2))
    assert [reader.read(number) for number in range(8)] == data.raw
    assert reader.call(reader.shards.use_now, 7, id) is None, "the loop must not wait for NFS"


def test_shared_storage_without_locks_is_refused(on_nfs, store, client, cache_dir, monkeypatch):
    def flock(file, kind):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", flock)
    with pytest.raises(CacheError, match="localflock"):
        client(store, cache_dir=cache_dir / "node7.cluster")


def test_copy_local_caches_raw_shards_and_notices_changes(client, mdsfs, cache_dir, tmp_path):
    data = Data(Corpus(3, 20, 100), tmp_path / "raw", compression=None)
    mdsfs("warm", data.folder, copy_local=True, shards="0:2", cache_dir=cache_dir)
    assert cached(cache_dir).keys() == {0, 1}
    running = client(data.folder, copy_local=True)
    assert (running.read(0), running.counters.downloads) == (data.raw[0], 0)
    changed = [raw[:-4] + b"new!" for raw in data.raw]
    for path, content in zip(data.files, changed, strict=True):
        replace(path, content, later=0)
    assert running.read(0) == data.raw[0]
    with pytest.raises(ChangedError):
        running.read(1)
    assert client(data.folder, copy_local=True).read(0) == changed[0]


def test_copy_local_agrees_with_a_scan_of_the_raw_form(mount, cache_dir, tmp_path):
    data = Data(Corpus(2, 20, 100), tmp_path / "both", keep_raw=True)
    scan(data.folder, cache_dir)
    mounted = mount(data.folder, copy_local=True, cache_dir=cache_dir)
    tokens = b"".join(data.corpus.tokens(index).tobytes() for index in range(40))
    assert (mounted / "tokens/input_ids/all.bin").read_bytes() == tokens
    assert cached(cache_dir).keys() == {0, 1}
