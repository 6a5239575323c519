"""Readers check every byte from two mounts on one small cache, while the store misbehaves, the
cache's disk fills up, the scan is damaged, and other readers, fillers and a daemon are killed.

Exits 1 on a wrong byte, a hang, an error with no long outage to explain it, a cache past its
limit, or memory, threads or descriptors that grow.
"""

import argparse
import contextlib
import signal
import statistics
import sys
import tempfile
import threading
import time
from functools import partial
from pathlib import Path

from scripts.programs.soak.faults import (
    FETCH_TIMEOUT,
    HANG,
    Killer,
    Nuisance,
    Weather,
    fill_the_disk,
    kill_a_filler,
    kill_a_reader,
    small_disk,
)
from scripts.programs.soak.readers import FORK, Board, read
from tests.relay.probes import fillers_of
from tests.rig.command import run_mdsfs
from tests.rig.corpus import Corpus
from tests.rig.environment import enter_safe_environment, wait_until
from tests.rig.faulty import FaultyStore
from tests.rig.mds import read_index
from tests.rig.mounts import Mount
from tests.rig.usage import disk_use, open_files, resources

LOADERS = 2
ALLOWED_GROWTH = {"memory": 8, "threads": 4, "descriptors": 8}


def relay_resources(pid: int) -> dict[str, float]:
    """Leaves out piece maps and cached shards, whose number rises and falls with what is read.

    A piece map that leaks still shows, since its shards stay open after they are evicted.
    """
    targets = open_files(pid)
    others = [name for name in targets if not (name.endswith(".shard") or "mdsfs-payload" in name)]
    return resources(pid) | {"descriptors": len(others)}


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
            histories[name].append(relay_resources(pid) if "relay" in name else resources(pid))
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
        hindering = Nuisance(partial(kill_a_filler, mounts), 20, weather.dice.random())
        filling = disk and Nuisance(partial(fill_the_disk, disk, weather), 50, settings.seed)
        problems = watch(mounts, readers, weather, board, limit, seconds)
        if not (killing.end() and hindering.end()) or (filling and not filling.end()):
            problems.append("a killed reader did not end, or the disk could not be filled")
        weather.clear()
        board.stop.value = True
        deadline = time.monotonic() + HANG
        for reader in readers:
            reader.join(max(0, deadline - time.monotonic()))
        if any(reader.exitcode != 0 for reader in readers) or not all(board.reads):
            problems.append("not every reader read and ended well")
        if not any(map(fillers_of, mounts)):
            problems.append("no file was filled ahead, or no filler was replaced")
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
