"""What goes wrong: the store, the daemon, the scan, the disk, the fillers, and other readers."""

import contextlib
import math
import os
import random
import signal
import subprocess
import threading
import time
from collections import Counter
from pathlib import Path

from scripts.programs.soak.readers import Board
from tests.relay.probes import fillers_of
from tests.rig.command import run_mdsfs
from tests.rig.environment import wait_until
from tests.rig.faulty import FaultyStore
from tests.rig.mounts import Mount

FETCH_TIMEOUT = 20
HANG = 6 * FETCH_TIMEOUT
"""One read is several requests, and the kernel repeats those that fail."""
FAULT_CHANCES = {
    **dict.fromkeys(["500", "503", "429", "reset", "cut", "flip", "expired"], 0.015),
    **dict.fromkeys(["stall", "silence"], 0.002),
}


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


def kill_a_filler(mounts, dice: random.Random) -> None:
    if fillers := fillers_of(dice.choice(mounts)):
        with contextlib.suppress(ProcessLookupError):
            os.kill(dice.choice(fillers), dice.choice([signal.SIGKILL] * 4 + [signal.SIGSTOP]))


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
