"""On real mounts, the relay's answers equal the daemon's, and are counted."""

import contextlib
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.relay.probes import (
    daemon_requests,
    read_afresh,
    served_by_the_relay,
)
from tests.rig import patches
from tests.rig.corpus import Corpus

CORPUS = Corpus(shards=6, per_shard=200, mean_tokens=600)
PLAN = "shuffled/seed=5,lanes=2,window=2"


def numbered(folder, suffix, count):
    return [f"{folder}/000000/{number:010d}.{suffix}" for number in range(count)]


VIEWS = {
    **{
        f"{above}{folder}": numbered(f"{above}{folder}", suffix, count)
        for above in ("", f"{PLAN}/")
        for folder, suffix, count in [
            ("samples/input_ids", "npy", 400),
            ("samples/id", "txt", 400),
            ("values/input_ids", "bin", 400),
            ("batches/4", "safetensors", 100),
            ("batches/50", "safetensors", 24),
        ]
    },
    "mds": [f"mds/shard.{number:06d}.mds" for number in range(3)],
    "tar": [f"tar/{number:06d}.tar" for number in range(3)],
    "tokens": [f"tokens/input_ids/{name}" for name in ("all.bin", "shards/000001.bin")],
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return CORPUS.write(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def scan(mdsfs, data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("scan")
    mdsfs("scan", data, scan_file=folder / "scan", cache_dir=folder / "cache")
    return folder / "scan"


@pytest.fixture(scope="module")
def expected(module_mount, data, scan):
    with module_mount(data, scan_file=scan, patch=patches.send_no_piece_maps) as m:
        return {name: (m / name).read_bytes() for names in VIEWS.values() for name in names}


@pytest.fixture(scope="module")
def warm(module_mount, mdsfs, data, scan):
    m = module_mount(data, scan_file=scan, patch=[patches.count_requests, patches.never_be_busy])
    mdsfs("warm", data, cache_dir=m.cache_dir)
    return m


@pytest.mark.parametrize("view", VIEWS)
def test_the_relay_alone_gives_what_the_daemon_gives(warm, expected, view):
    names = VIEWS[view]

    def check(read, names):
        for name in names:
            assert read(warm / name) == expected[name], name

    if len(names) > 3:
        served_by_the_relay(warm, lambda: check(Path.read_bytes, names[:24]))
    with (warm / names[-1]).open("rb"):
        served_by_the_relay(warm, lambda: check(read_afresh, names[-1:]))


def test_right_bytes_while_shards_are_evicted_altered_and_deleted_and_daemons_killed(
    mount, data, scan, expected
):
    m = mount(data, scan_file=scan, cache_size="2500K")
    done = False

    def read(seed):
        rng, reads = random.Random(seed), 0
        while not done:
            names = rng.choice(list(VIEWS.values()))
            first, step = rng.randrange(len(names)), rng.choice([1, 2, 7])
            for name in names[first::step][:30]:
                offset, size = rng.randrange(len(expected[name])), rng.choice([9, 70_000, 1 << 22])
                assert (m / name).read_bytes() == expected[name], name
                assert read_afresh(m / name, offset, size) == expected[name][offset:][:size], name
                reads += 1
        return reads

    def scribble(path):
        with path.open("r+b") as file:
            file.write(bytes(path.stat().st_size // 2))

    rng = random.Random(8)
    with ThreadPoolExecutor(3) as pool:
        readers = [pool.submit(read, seed) for seed in range(3)]
        try:
            for turn in range(40):
                time.sleep(0.1)
                with contextlib.suppress(OSError, IndexError):
                    shard = rng.choice(sorted(m.cache_dir.rglob("*.shard")))
                    rng.choice([scribble, os.remove, lambda path: os.truncate(path, 99)])(shard)
                if turn % 15 == 7:
                    m.kill_daemon()
                    m.status()
        finally:
            done = True
        assert all(reader.result() for reader in readers)
    assert m.status()["failed_requests"] == 0


def test_a_local_shard_that_is_replaced_is_never_served(mount, tmp_path):
    data = CORPUS.write(tmp_path / "data", compression=None)
    m = mount(data, patch=patches.count_requests)
    served_by_the_relay(m, lambda: read_afresh(m.value("input_ids", 1)))
    other = Corpus(shards=1, per_shard=200, mean_tokens=600, seed=4)
    newer = other.write(tmp_path / "new", compression=None) / "shard.00000.mds"
    newer.replace(data / newer.name)
    with pytest.raises(OSError, match="Input/output"):
        m.value("input_ids", 100).read_bytes()


def test_the_status_counts_what_the_relay_serves(warm):
    served_by_the_relay(warm, lambda: read_afresh(warm.value("input_ids", 1000)))
    before, indexes = warm.status(), range(1003, 1200, 3)
    requests = daemon_requests(warm)
    sizes = [len(warm.value("input_ids", i).read_bytes()) for i in indexes]
    assert daemon_requests(warm) == requests
    after = warm.status()
    assert after["opens"] - before["opens"] == len(sizes)
    assert after["served_bytes"] - before["served_bytes"] == sum(sizes)
    assert after["hits"] - before["hits"] >= len(sizes)
    assert (after["verdict"], after["detail"].split()[0]) == ("keeping up", "serving")


@pytest.mark.parametrize(
    ("folder", "suffix", "count"), [("values/id", "bin", 2400), ("batches/40", "safetensors", 60)]
)
def test_a_paced_plan_fetches_each_shard_once(mount, faulty, tmp_path, folder, suffix, count):
    """A shard that only the relay reads must count as in use."""
    store = faulty(Corpus(shards=12, per_shard=200, mean_tokens=600).write(tmp_path / "data"))
    m = mount(store, cache_size="2800K")
    for name in numbered(f"shuffled/seed=1,window=2/{folder}", suffix, count):
        (m / name).read_bytes()
        time.sleep(1 / count)
    assert len({get.name for get in store.gets()}) == 12
    assert m.status()["evictions"] >= 6
    assert m.status()["repeated_downloads"] == 0
