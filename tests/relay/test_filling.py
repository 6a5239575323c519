"""On real mounts, files that are filled ahead are right, and no death of a process leaves a hang.

`RIG_KILLS=500` gives the test of kills that many, in place of a few.
"""

import contextlib
import inspect
import os
import random
import signal
import subprocess
import sys
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load

from mdsfs.relay import router
from mdsfs.relay.fill import filler, fills
from mdsfs.relay.process import fillers as fillers_module
from tests.relay.probes import fillers_of, patched_relay, requests_to_the_relay
from tests.rig import patches
from tests.rig.corpus import Corpus
from tests.rig.environment import wait_until
from tests.rig.patching import constant
from tests.rig.usage import open_files

CORPUS = Corpus(shards=6, per_shard=2000, mean_tokens=300)
PLAIN = range(len(CORPUS))
RACING_READER = Path(__file__).with_name("racing_reader.py")
KILLS = int(os.environ.get("RIG_KILLS", 9))
PATIENT = constant(fills, "_PATIENCE_SECONDS", 20)
"""On a loaded machine, readers would otherwise not wait for the fillers."""
ONE_FILLER = partial(patches.limit_fillers, 1)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return CORPUS.write(tmp_path_factory.mktemp("data"), compression=None)


def read(path) -> bytes:
    """A buffered `open` would ask the relay whether the file is a terminal."""
    with open(path, "rb", buffering=0) as file:
        return file.read()


def value(folder, number):
    return f"{folder}/values/input_ids/{number // 10_000:06d}/{number:010d}.bin"


def check(folder, numbers, order=PLAIN):
    for number in numbers:
        assert read(value(folder, number)) == CORPUS.tokens(order[number]).tobytes(), number


def stopping_filler(gate: Path, *places: str):
    """A patch for the relay. At each place its filler makes `gate`, and waits for it to go."""
    stop = f"""def stop():
    import os, time
    os.mkdir("{gate}")
    while os.path.isdir("{gate}"):
        time.sleep(0.01)
"""
    program = stop + inspect.getsource(filler)
    for place in places:
        assert program.count(place) == 1
        program = program.replace(place, f"stop(); {place}")
    return constant(fillers_module, "_PROGRAM", program.encode())


@pytest.mark.parametrize(
    ("plan", "workers", "patch"),
    [
        ("", 1, []),
        ("seed=1,window=2", 4, []),
        ("seed=2,lanes=4,window=1", 1, [patches.read_synchronously]),
    ],
    ids=["in order", "workers", "lanes, with synchronous reads"],
)
def test_readers_in_order_are_hardly_heard_and_not_at_all_the_second_time(
    mount, data, tmp_path, plan, workers, patch
):
    m = mount(data, program=patched_relay(tmp_path, PATIENT, *patch))
    folder = m / "shuffled" / plan if plan else m.path
    order = np.load(folder / "order.npy").tolist() if plan else PLAIN

    def requests_in_an_epoch():
        before, batches = requests_to_the_relay(m), np.arange(len(CORPUS)).reshape(-1, 100).tolist()
        with ThreadPoolExecutor(workers) as pool:
            list(pool.map(lambda batch: check(folder, batch, order), batches))
        return requests_to_the_relay(m) - before

    assert requests_in_an_epoch() < len(CORPUS) / 2, "each file would take two"
    status = m.status()
    assert 0.9 < status["opens"] / len(CORPUS) < 1.1
    assert 0.95 < status["served_bytes"] / (4 * CORPUS.lengths.sum()) < 1.5
    requests_in_an_epoch()
    assert requests_in_an_epoch() < len(CORPUS) / 100


def test_a_filled_file_looks_like_any_other_and_a_listing_leaves_it_alone(mount, data, tmp_path):
    m = mount(data, program=patched_relay(tmp_path, PATIENT))
    before = os.stat(value(m, 1501))
    check(m, range(2000))
    assert os.stat(value(m, 1501)) == before
    assert len(os.listdir(os.path.dirname(value(m, 0)))) == 10_000
    requests = requests_to_the_relay(m)
    check(m, range(1000, 2000))
    assert requests_to_the_relay(m) - requests < 200
    m.kill_daemon()
    with open(value(m, 1502), "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        m.status()
        assert file.read() == CORPUS.tokens(1502).tobytes()


def test_batch_files_are_filled_and_dropped_behind_their_reader(mount, data, tmp_path):
    small = constant(router, "MAX_BYTES_AHEAD", 2 << 20)
    m = mount(data, program=patched_relay(tmp_path, PATIENT, small))
    paths = sorted((m / "shuffled/seed=1/batches/100/000000").iterdir())

    def cached_files(paths):
        pages = subprocess.check_output(["fincore", "-nro", "PAGES", *paths]).split()
        return len(pages) - pages.count(b"0")

    for path in paths:
        batch = load(read(path))
        assert batch["input_ids"].tobytes() == b"".join(map(CORPUS.tokens, batch["__index__"]))
    wait_until(lambda: cached_files(paths[20:80]) < 30, "the drops")
    assert cached_files(paths[-5:]) >= 4


def test_no_filler_starts_for_random_readers(mount, data):
    m = mount(data)
    check(m, random.Random(1).sample(range(len(CORPUS)), 3000))
    assert not fillers_of(m)


def alter(path):
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))


@pytest.mark.parametrize(
    "damage", [alter, lambda path: os.truncate(path, 0)], ids=["alter", "empty"]
)
def test_a_shard_that_changes_during_a_fill_gives_no_wrong_byte(mount, tmp_path, damage):
    """The filler stops before it pushes, and again before it checks the shard."""
    gate = tmp_path / "gate"
    patch = stopping_filler(gate, "self._push_files(order", "return all(_is_intact")
    source = Corpus(shards=1, per_shard=2000, mean_tokens=300)
    m = mount(
        source.write(tmp_path / "data"),
        program=patched_relay(tmp_path, ONE_FILLER, patch),
    )

    def check_source(numbers):
        for number in numbers:
            assert read(value(m, number)) == source.tokens(number).tobytes(), number

    numbers = iter(range(len(source)))
    while not (fillers_of(m) or gate.exists()):
        check_source([next(numbers)])
    wait_until(gate.exists, "the first listing")
    damage(*m.cache_dir.rglob("*.shard"))
    gate.rmdir()
    wait_until(gate.exists, "the pushes")
    check_source(next(numbers) for _ in range(4))
    gate.rmdir()
    wait_until(gate.exists, "the next fill")
    check_source(range(500))


@pytest.mark.parametrize("signum", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.parametrize("victim", ["pusher", "lister"])
def test_a_filler_that_dies_or_hangs_is_replaced(mount, data, tmp_path, victim, signum):
    patch = constant(fillers_module, "_HUNG_SECONDS", 2)
    m = mount(data, program=patched_relay(tmp_path, ONE_FILLER, patch))
    check(m, range(300))
    pusher, lister = first = wait_until(lambda: len(found := fillers_of(m)) == 2 and found)
    assert "/dev/fuse" in open_files(pusher)
    wait_until(lambda: "/dev/fuse" not in open_files(lister))
    os.kill({"pusher": pusher, "lister": lister}[victim], signum)
    numbers = iter(range(300, len(CORPUS)))

    def is_replaced():
        check(m, [next(numbers) for _ in range(10)])
        time.sleep(0.02)
        return (found := fillers_of(m)) and not set(found) & set(first)

    wait_until(is_replaced, "a new filler")
    assert m.status()["failed_requests"] == 0


@pytest.mark.timeout(60 + 10 * KILLS)
def test_no_kill_leaves_a_reader_or_a_process_of_ours_hanging(mount, data, tmp_path):
    (sums := tmp_path / "sums").write_text(
        " ".join(str(zlib.crc32(CORPUS.tokens(n))) for n in range(len(CORPUS)))
    )
    rng, kills = random.Random(5), 0

    def has_ended(pid):
        with contextlib.suppress(OSError):
            return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] == "Z"
        return True

    while kills < KILLS:
        patch = [partial(patches.limit_fillers, 2), *rng.choice([[], [patches.read_synchronously]])]
        m = mount(data, program=patched_relay(tmp_path, *patch))
        command = [sys.executable, "-S", RACING_READER, m / "values/input_ids", sums]
        readers = [
            subprocess.Popen([*command, str(kills + n)], stdout=subprocess.DEVNULL)
            for n in range(3)
        ]
        try:
            for victims in ["a filler"] * rng.randrange(3) + [rng.choice(["the relay", "all"])]:
                fillers = wait_until(lambda m=m: fillers_of(m), "a filler")
                time.sleep(rng.uniform(0.02, 0.2))
                assert [reader.poll() for reader in readers] == [None] * 3
                ours = m.pids
                pids = {"a filler": [rng.choice(fillers)], "the relay": [m.pid], "all": ours}
                for pid in rng.sample(pids[victims], len(pids[victims])):
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)
                kills += 1
            assert [reader.wait(30) for reader in readers] == [0] * 3
            wait_until(lambda ours=ours: all(map(has_ended, ours)), "our processes to end")
        finally:
            for reader in readers:
                reader.kill()
            subprocess.run(["umount", "-f", "-l", m.path], capture_output=True)
        m.close()


@pytest.mark.parametrize("workers", [1, 4])
def test_a_cold_epoch_on_a_cache_of_two_windows_fetches_each_shard_once(
    mount, faulty, tmp_path, workers
):
    corpus = Corpus(shards=12, per_shard=1500, mean_tokens=100)
    store = faulty(corpus.write(tmp_path / "data", keep_raw=True))
    largest = max(path.stat().st_size for path in store.folder.glob("*.mds"))
    m = mount(store, cache_size=4 * (largest + 20_000))
    folder = m / "shuffled/seed=1,window=2"
    order = np.load(folder / "order.npy").tolist()

    def read_batch(numbers):
        for number in numbers:
            assert read(value(folder, number)) == corpus.tokens(order[number]).tobytes()

    with ThreadPoolExecutor(workers) as pool:
        list(pool.map(read_batch, np.arange(len(corpus)).reshape(-1, 50).tolist()))
    assert fillers_of(m) and len(store.gets()) == 12
    assert m.status()["evictions"] >= 8
