"""One timed run, of forked readers or of a whole command, and what it cost."""

import json
import re
import subprocess
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tests.rig.environment import ROOT, environment_with
from tests.rig.peers import PEERS_PYTHON
from tests.rig.usage import family


@dataclass(frozen=True)
class Run:
    seconds: float
    amount: float = 1
    """Samples, unless its table says otherwise."""
    cpu: float = 0
    """Seconds, of the readers or the command."""
    memory: float = 0
    """MiB: what the readers grew by, or the command's peak."""
    daemon_cpu: float = 0
    daemon_memory: float = 0

    @property
    def rate(self) -> float:
        return self.amount / self.seconds


class WrongData(Exception):
    """A contender did not read what the dataset holds, so its time means nothing."""


class ReaderFailed(Exception):
    """A contender raised an error, or hung."""


def own_cpu_seconds(pid: int) -> float:
    """Of one process, by the clock that clock_getcpuclockid(3) names."""
    return time.clock_gettime(~pid << 3 | 2)


def cpu_seconds(pid: int) -> float:
    """Of a process and its descendants."""
    return sum(map(own_cpu_seconds, family(pid)))


def memory_mib(pid: int, field: str = "VmHWM") -> float:
    """Summed over a process and its descendants. By default each one's peak of all that is
    resident, shared libraries included."""
    return sum(_mib(each, _counted(each, field)) for each in family(pid))


def _counted(pid: int, field: str) -> str:
    """A filler's peak would count the shards that it maps. Those are page cache, which is in use
    with or without the mapping. The page tables for them are counted."""
    is_filler = b"mdsfs filler" in Path(f"/proc/{pid}/cmdline").read_bytes()
    return "RssAnon|VmPTE" if is_filler and field == "VmHWM" else field


def _mib(pid: int, fields: str) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return sum(map(int, re.findall(rf"(?:{fields}):\s+(\d+)", status))) / 1024


def check_sums(found: list[int], expected: np.ndarray, count: int | None = None) -> None:
    """Every sample's sum, in any order. With `count`, any so many of the expected ones."""
    if count is None:
        right = np.array_equal(np.sort(np.array(found, np.uint64)), np.sort(expected))
    else:
        right = len(found) == count and Counter(found) <= Counter(expected.tolist())
    if not right:
        raise WrongData(f"{len(found)} sums are not the {count or len(expected)} expected")


def time_command(command: list, amount: float = 1, env=None) -> tuple[Run, str]:
    """From its start to its exit. GNU time is between, since a child inherits our peak memory."""
    start = time.monotonic()
    done = subprocess.run(
        ["/usr/bin/time", "-f", "\n%U %S %M", *map(str, command)],
        env=environment_with(env),
        cwd=ROOT,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    seconds = time.monotonic() - start
    if done.returncode:
        raise RuntimeError(f"{command} exited with {done.returncode}\n{done.stderr}")
    user, system, peak = map(float, done.stderr.splitlines()[-1].split())
    return Run(seconds, amount, user + system, peak / 1024), done.stdout


class Forker:
    """Our end of forker.py."""

    def __init__(self, log: Path):
        self._log = log
        with log.open("wb") as output:
            self._process = subprocess.Popen(
                [PEERS_PYTHON, "-m", "scripts.benchmark.forker"],
                cwd=ROOT,
                env=environment_with(
                    {
                        "OMP_NUM_THREADS": "1",
                        "OPENBLAS_NUM_THREADS": "1",
                        "PYTHONPATH": ROOT / "loader",
                    }
                ),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=output,
                text=True,
            )

    def read(self, reader, expected, *, readers=1, daemon=None, count=None, **arguments) -> Run:
        """Run a function of readers.py or loaders.py, check its sums, and charge it with process
        `daemon`. The arguments `pace` and `peak` are for forker.py."""
        own = {name: arguments.pop(name, None) for name in ("pace", "peak")}
        self._say({"reader": reader, "readers": readers, "arguments": arguments} | own)
        self._hear()
        before = cpu_seconds(daemon) if daemon else 0
        self._say("go")
        self._hear()
        self._hear()
        daemon_cpu = cpu_seconds(daemon) - before if daemon else 0
        results = self._hear()
        if errors := [result["error"] for result in results if "error" in result]:
            raise ReaderFailed(f"{reader} failed\n{max(errors, key=len)}")
        sums = [value for result in results for value in result["sums"]]
        check_sums(sums, expected, count)
        return Run(
            seconds=max(r["end"] for r in results) - min(r["start"] for r in results),
            amount=len(sums),
            cpu=sum(r["cpu"] for r in results),
            memory=sum(r["memory"] for r in results),
            daemon_cpu=daemon_cpu,
            daemon_memory=memory_mib(daemon) if daemon else 0,
        )

    def close(self) -> None:
        self._process.communicate()

    def _say(self, what) -> None:
        print(json.dumps(what, default=str), file=self._process.stdin, flush=True)

    def _hear(self):
        if not (line := self._process.stdout.readline()):
            raise RuntimeError(f"the peers' process ended\n{self._log.read_text()[-3000:]}")
        return json.loads(line)
