"""Readers check every byte from two mounts on one small cache, while the store misbehaves, the
cache's disk fills up, the scan is damaged, and other readers and one mount's daemon are killed.

Exits 1 on a wrong byte, a hang, an error with no long outage to explain it, a cache past its
limit, or memory, threads or descriptors that grow.
"""

import argparse
import contextlib
import errno
import io
import math
import multiprocessing
import os
import pickle
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import safetensors.numpy

from tests.rig.command import run_mdsfs
from tests.rig.corpus import Corpus
from tests.rig.environment import enter_safe_environment, wait_until
from tests.rig.faulty import FaultyStore
from tests.rig.mds import read_index
from tests.rig.mounts import Mount
from tests.rig.peers import PEERS_PYTHON, peers_environment
from tests.rig.usage import disk_use, resources

BATCH = 80
LOADERS = 2
FETCH_TIMEOUT = 20
HANG = 6 * FETCH_TIMEOUT
"""One read is several requests, and the kernel repeats those that fail."""
FAULT_CHANCES = {
    **dict.fromkeys(["500", "503", "429", "reset", "cut", "flip", "expired"], 0.015),
    **dict.fromkeys(["stall", "silence"], 0.002),
}
ALLOWED_GROWTH = {"memory": 8, "threads": 4, "descriptors": 8}
FORK = multiprocessing.get_context("fork")


class Board:
    """What the readers and the parent tell one another."""

    def __init__(self, readers: int):
        self.reads = FORK.RawArray("q", readers)
        self.direct = FORK.RawArray("q", readers)
        self.refused = FORK.RawArray("q", readers)
        self.slowest = FORK.RawArray("d", readers)
        self.last_done = FORK.RawArray("d", readers)
        self.errors_allowed_until = FORK.RawValue("d", 0)
        self.start = FORK.Event()
        self.stop = FORK.RawValue("b", False)


def check_sample(mount: Path, corpus: Corpus, index: int, view: int) -> None:
    name, tokens = f"{index // 10_000:06d}/{index:010d}", corpus.tokens(index)
    path = [
        f"samples/input_ids/{name}.npy",
        f"values/input_ids/{name}.bin",
        f"samples/id/{name}.txt",
    ]
    with open(mount / path[view], "rb", buffering=0) as file:
        data = file.read()
        # Otherwise the kernel, not the daemon, would answer the next reader.
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if view == 0:
        right = len(data) == 128 + tokens.nbytes and np.array_equal(
            np.load(io.BytesIO(data)), tokens
        )
    else:
        right = data == (tokens.tobytes() if view == 1 else corpus.name(index).encode())
    if not right:
        sys.exit(f"WRONG BYTES in {mount / path[view]}")


def check_batch(mount: Path, corpus: Corpus, number: int) -> None:
    path = mount / f"batches/{BATCH}/000000/{number:010d}.safetensors"
    tokens = np.concatenate([corpus.tokens(number * BATCH + row) for row in range(BATCH)])
    if not np.array_equal(safetensors.numpy.load(path.read_bytes())["input_ids"], tokens):
        sys.exit(f"WRONG BYTES in {path}")


def file_reader(mount: Path, corpus: Corpus, dice: random.Random, *, in_order: bool):
    """Reads runs of samples: in order, which prefetches, or at random within a shard."""
    index = dice.randrange(len(corpus))

    def read_next() -> None:
        nonlocal index
        if dice.random() < 0.01:
            index = dice.randrange(len(corpus))
        elif in_order:
            index = (index + 1) % len(corpus)
        else:
            index += dice.randrange(corpus.per_shard) - index % corpus.per_shard
        check_sample(mount, corpus, index, dice.randrange(3))
        if dice.random() < 0.02:
            for batch in range(max(0, index // BATCH - 3), index // BATCH + 1):
                check_batch(mount, corpus, batch)

    return read_next


def direct_reader(mount: Path, corpus: Corpus, board: Board, number: int):
    """Reads shuffled epochs with the loader, in a process that ends when this one does."""
    command = [PEERS_PYTHON, Path(__file__).with_name("soak_loader.py"), mount]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    loader, seen = subprocess.Popen(command, env=peers_environment({}), **pipes), set()

    def read_next() -> None:
        os.write(loader.stdin.fileno(), b"\n")
        if isinstance(answer := pickle.load(loader.stdout), OSError):
            raise answer
        for index, *values in answer[0]:
            if index in seen or values != [corpus.name(index), corpus.tokens(index).tobytes()]:
                sys.exit(f"WRONG OR REPEATED SAMPLE {index} from the loader on {mount}")
            seen.add(index)
        if len(seen) == len(corpus):
            seen.clear()
        board.direct[number] += answer[1]

    return read_next


def read(number: int, mount: Path, corpus: Corpus, board: Board, settings) -> None:
    dice, parent = random.Random(f"{settings.seed}/{number}"), os.getppid()
    board.start.wait(120)
    if number < settings.readers:
        read_next = file_reader(mount, corpus, dice, in_order=number % 4 < 2)
    else:
        read_next = direct_reader(mount, corpus, board, number)
    while not board.stop.value and os.getppid() == parent:
        began = time.monotonic()
        try:
            read_next()
            board.reads[number] += 1
        except OSError as error:
            if error.errno != errno.EIO or began > board.errors_allowed_until.value:
                sys.exit(f"UNEXPLAINED ERROR: {error}")
            board.refused[number] += 1
        board.last_done[number] = time.monotonic()
        board.slowest[number] = max(board.slowest[number], time.monotonic() - began)
        time.sleep(dice.expovariate(settings.pace))


class Weather:
    """Takes the store down about once a minute; every fifth time, past the fetch timeout."""

    def __init__(self, store: FaultyStore, board: Board, seed: int):
        self.store, self.board, self.dice = store, board, random.Random(seed)
        self.outage: contextlib.ExitStack | None = None
        self.calm = threading.Lock()
        """Held during an outage or a full disk. Together they could pass the fetch timeout."""
        self.outages = self.long_outages = self.full_disks = 0
        self.next_change = time.monotonic() + 10
        for fault, chance in FAULT_CHANCES.items():
            store.inject(fault, times=math.inf, chance=chance)

    def change(self) -> None:
        now = time.monotonic()
        if now < self.next_change:
            return
        if self.outage:
            self.clear()
            self.next_change = now + self.dice.uniform(40, 70)
            return
        if not self.calm.acquire(blocking=False):
            self.next_change = now + FETCH_TIMEOUT
            return
        self.outage = contextlib.ExitStack()
        self.outage.callback(self.calm.release)
        self.outage.enter_context(self.store.outage())
        self.outages += 1
        self.next_change = now + self.dice.uniform(0.5, 4)
        if self.outages % 5 == 2:
            self.long_outages += 1
            self.next_change += FETCH_TIMEOUT + 3
            # A failure is remembered for a few seconds.
            self.board.errors_allowed_until.value = self.next_change + 10

    def clear(self) -> None:
        if self.outage:
            self.outage.close()
        self.outage = None


class Killer:
    """Ends a mount's daemon three times a minute, in all the ways that it can end.

    Every third daemon inherits a damaged scan, and the scan is restored for the one after it.
    """

    WAYS = (*[signal.SIGKILL] * 5, signal.SIGSEGV, signal.SIGTERM, signal.SIGSTOP, "restart")

    def __init__(self, mount: Mount, seed: int):
        self.mount, self.dice, self.kills = mount, random.Random(seed), Counter()
        self.stop = threading.Event()
        (self.scan,) = mount.cache_dir.glob("v1/scans/*.scan")
        self.whole_scan, self.damages = self.scan.read_bytes(), 0

    def run(self) -> None:
        """In a thread, since a wait for the next daemon must not make an outage last longer."""
        while not self.stop.wait(self.dice.uniform(1, 40)):
            self._strike()

    def _strike(self) -> None:
        way = self.dice.choice(self.WAYS)
        # This waits until one serves. Two strikes at a suspended daemon would be one restart.
        daemon = self.mount.daemon_pid
        turn = self.kills.total() % 3
        if turn == 0:
            os.truncate(self.scan, self.dice.choice([0, self.dice.randrange(len(self.whole_scan))]))
            self.damages += 1
        elif turn == 1:
            advice = wait_until(lambda: self.mount.status()["advice"], "advice on the scan", HANG)
            assert any(str(self.scan) in line for line in advice), advice
            self.scan.with_suffix(".new").write_bytes(self.whole_scan)
            self.scan.with_suffix(".new").replace(self.scan)
            wait_until(lambda: self.mount.describe().get("tokens"), "the restored scan", HANG)
        if way == "restart":
            run_mdsfs("restart", self.mount, timeout=HANG)
        else:
            os.kill(daemon, way)
        self.kills[getattr(way, "name", way)] += 1


class Nuisance:
    """Runs `act` again and again in a thread, with a pause of up to `seconds` before each time."""

    def __init__(self, act, seconds: float, seed: float):
        self.count, self.stop, dice = 0, threading.Event(), random.Random(seed)

        def run() -> None:
            while not self.stop.wait(dice.uniform(seconds / 2, seconds)):
                act(dice)
                self.count += 1

        self.thread = threading.Thread(target=run, daemon=True)
        self.thread.start()

    def end(self) -> bool:
        """Whether every `act` went well."""
        was_alive = self.thread.is_alive()
        self.stop.set()
        self.thread.join()
        return was_alive


def kill_a_reader(mounts, dice: random.Random) -> None:
    """Its batch needs many shards, most of them cold."""
    folder = dice.choice(["batches/4000", "shuffled/seed=1,window=16/batches/4000"])
    path = dice.choice(mounts) / folder / f"000000/{dice.randrange(10):010d}.safetensors"
    reader = subprocess.Popen(["cat", path], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    time.sleep(dice.uniform(0, 0.3))
    reader.kill()
    reader.wait(HANG)


def fill_the_disk(disk: Path, weather: Weather, dice: random.Random) -> None:
    """For up to half the fetch timeout, this also takes the room that evictions free."""
    if not weather.calm.acquire(blocking=False):
        return
    with contextlib.ExitStack() as stack, open(disk / "filler", "wb", buffering=0) as filler:
        stack.callback(weather.calm.release)
        weather.full_disks += 1
        until = time.monotonic() + dice.uniform(2, FETCH_TIMEOUT / 2)
        while time.monotonic() < until:
            try:
                filler.write(bytes(1 << 16))
            except OSError:
                time.sleep(0.001)
        os.unlink(filler.name)


@contextlib.contextmanager
def small_disk(folder: Path, size: int):
    """A tmpfs that can be filled up, or None without the right to mount one."""
    folder.mkdir()
    command = ["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", folder]
    if subprocess.run(command, capture_output=True).returncode:
        print("NOT TESTED: a full disk, since a tmpfs cannot be mounted. Run this as root.")
        yield None
        return
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def growth(history: list[dict[str, float]], label: str) -> list[str]:
    """Compare the second quarter of the run, when all is warm, with the last."""
    quarter, problems = max(1, len(history) // 4), []
    for what, allowed in ALLOWED_GROWTH.items():
        series = [moment[what] for moment in history]
        early = statistics.median(series[quarter : 2 * quarter] or series)
        late = statistics.median(series[-quarter:])
        print(f"{label} {what}: {early:.1f} early, {late:.1f} late, {max(series):.1f} at most")
        if late > early + allowed:
            problems.append(f"{label}'s {what} grew from {early:.1f} to {late:.1f}")
    return problems


def watch(mounts, readers, weather: Weather, board: Board, limit: int, seconds: float) -> list[str]:
    watched = {"relay a": mounts[0].pid, "relay b": mounts[1].pid, "daemon b": mounts[1].daemon_pid}
    histories, fullest, problems = {name: [] for name in watched}, 0, []
    killer = Killer(mounts[0], weather.dice.random())
    killing = threading.Thread(target=killer.run, daemon=True)
    killing.start()
    began = reported = time.monotonic()
    board.last_done[:] = [began] * len(readers)
    board.start.set()
    while not problems and (now := time.monotonic()) < began + seconds:
        time.sleep(0.5)
        weather.change()
        if any(mount.process.poll() is not None for mount in mounts):
            return ["a relay ended"]
        if watched["daemon b"] not in mounts[1].pids:
            return ["a daemon ended by itself"]
        for name, pid in watched.items():
            histories[name].append(resources(pid))
        fullest = max(fullest, disk_use(mounts[0].cache_dir, [mount.pid for mount in mounts]))
        if not all(reader.is_alive() for reader in readers):
            problems.append("a reader failed")
        if now - min(board.last_done) > HANG:
            problems.append(f"a read hung for {HANG} s")
        if now > reported + 60:
            reported = now
            last = histories["daemon b"][-1]
            figures = ", ".join(f"{value:.0f} {what}" for what, value in last.items())
            print(f"{(now - began) / 60:.0f} min: {sum(board.reads):,} reads; {figures}")
    weather.clear()
    if not killing.is_alive():
        problems.append("a restart failed, or a daemon mishandled the scan")
    killer.stop.set()
    killing.join()
    for name, history in histories.items():
        problems += growth(history, name)
    print("daemons ended by", ", ".join(f"{way}: {n}" for way, n in killer.kills.items()))
    print(f"{killer.damages} of the next daemons inherited a damaged scan")
    if (restarts := mounts[0].status()["restarts"]) != killer.kills.total():
        problems.append(f"{restarts} restarts for {killer.kills.total()} kills")
    print(f"the cache took at most {fullest:,} of {limit:,} bytes")
    if fullest > limit:
        problems.append("the cache passed its limit")
    return problems


def soak(folder: Path, settings) -> list[str]:
    corpus = Corpus(shards=160, per_shard=250, mean_tokens=256, seed=settings.seed)
    # With a hash in the index, a flipped byte can be noticed.
    data = corpus.write(folder / "data", hashes=["xxh64"])
    limit = sum(entry["raw_data"]["bytes"] for entry in read_index(data)) // 4
    board, seconds = Board(settings.readers + LOADERS), settings.minutes * 60
    points = [folder / "a" / "mount", folder / "b" / "mount"]
    with contextlib.ExitStack() as stack:
        # Forked before the server's threads exist.
        readers = [
            FORK.Process(target=read, args=(n, points[n % 2], corpus, board, settings), daemon=True)
            for n in range(settings.readers + LOADERS)
        ]
        for reader in readers:
            reader.start()
            stack.callback(reader.kill)
        store = stack.enter_context(FaultyStore(data, settings.seed))
        disk = stack.enter_context(small_disk(folder / "disk", 2 * limit))
        options = {
            "cache_dir": folder / "disk" / "cache",
            "cache_size": limit,
            "fetch_timeout": FETCH_TIMEOUT,
        }
        # Scans are outside the cache's limit, so they are kept where they are not counted.
        run_mdsfs("scan", store, cache_dir=folder / "scanner", timeout=HANG)
        (options["cache_dir"] / "v1").mkdir(parents=True)
        (options["cache_dir"] / "v1/scans").symlink_to(folder / "scanner/v1/scans")
        mounts = [
            stack.enter_context(Mount(point.parent, store, timeout=seconds + 600, **options))
            for point in points
        ]
        weather = Weather(store, board, settings.seed)
        killing = Nuisance(partial(kill_a_reader, mounts), 5, weather.dice.random())
        filling = disk and Nuisance(partial(fill_the_disk, disk, weather), 50, settings.seed)
        problems = watch(mounts, readers, weather, board, limit, seconds)
        if not killing.end() or (filling and not filling.end()):
            problems.append("a killed reader did not end, or the disk could not be filled")
        weather.clear()
        board.stop.value = True
        deadline = time.monotonic() + HANG
        for reader in readers:
            reader.join(max(0, deadline - time.monotonic()))
        if any(reader.exitcode != 0 for reader in readers) or not all(board.reads):
            problems.append("not every reader read and ended well")
        if not all(board.direct[-LOADERS:]):
            problems.append("a loader read nothing directly")
        if not problems:
            wait_until(
                lambda: not any(mount.status()["waiting_readers"] for mount in mounts),
                "killed readers to stop counting as waiting",
                HANG,
            )

        print(f"{killing.count} readers were killed; the disk was full {weather.full_disks} times")
        print(f"{sum(board.reads):,} reads were right; the slowest took {max(board.slowest):.1f} s")
        batches = sum(board.reads[-LOADERS:])
        print(f"{batches:,} of them were a loader's batches, {sum(board.direct):,} read directly")
        print(f"{len(store.gets()):,} GETs, {sum(bool(r.fault) for r in store.gets()):,} faulted")
        print(f"{weather.outages} outages, {weather.long_outages} of them past the fetch timeout,")
        print(f"in which {sum(board.refused):,} reads got EIO")
        if problems:
            for mount in mounts:
                print(*mount.log.splitlines()[-40:], sep="\n")
    return problems


def main() -> None:
    parser = argparse.ArgumentParser("scripts/soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--readers", type=int, default=16)
    parser.add_argument("--pace", type=float, default=10, help="reads a second, for each reader")
    parser.add_argument("--seed", type=int, default=0)
    settings = parser.parse_args()
    if min(settings.minutes, settings.readers, settings.pace) <= 0:
        parser.error("minutes, readers and pace must be above zero")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory(prefix="mdsfs-soak-") as name:
        enter_safe_environment(Path(name) / "home")
        problems = soak(Path(name).resolve(), settings)
    if problems:
        sys.exit("FAILED: " + "; ".join(problems))
    print("passed")


if __name__ == "__main__":
    main()
