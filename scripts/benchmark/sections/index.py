"""An index of 1.2 billion samples, and a new plan on it."""

import os
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from scripts.benchmark.bench import page_in, plan
from scripts.benchmark.runs import Run, WrongData, cpu_seconds, memory_mib, time_command
from scripts.benchmark.sheet import time_ratios
from tests.rig.peers import PEERS_PYTHON

_STREAMING = """
import sys, time, streaming
dataset = streaming.StreamingDataset(remote=sys.argv[1], local=sys.argv[2], batch_size=1)
print(time.monotonic(), dataset.num_samples)
"""


def _check_buckets(mount, samples: int) -> None:
    last = (samples - 1) // 10_000
    for bucket in (0, last // 2, last):
        indexes = range(bucket * 10_000, min(samples, (bucket + 1) * 10_000))
        names = os.listdir(mount / f"samples/input_ids/{bucket:06d}")
        if sorted(names) != [f"{index:010d}.npy" for index in indexes]:
            raise WrongData(f"bucket {bucket} does not list its samples")


def _new_plan(mount, samples: int) -> Run:
    """To its first sample's number, which the daemon finds by way of that sample's shard."""
    for pid in mount.pids:
        Path(f"/proc/{pid}/clear_refs").write_text("5")  # Forgets the peak so far.
    memory, cpu, start = memory_mib(mount.pid), cpu_seconds(mount.pid), time.monotonic()
    with open(mount / plan() / "order.npy", "rb", buffering=0) as file:
        np.lib.format.read_magic(file)
        shape, _, dtype = np.lib.format.read_array_header_1_0(file)
        (first,) = np.frombuffer(file.read(dtype.itemsize), dtype)
    seconds, cpu = time.monotonic() - start, cpu_seconds(mount.pid) - cpu
    if shape != (samples,) or not 0 <= first < samples:
        raise WrongData(f"the plan has shape {shape}, and begins with {first}")
    return Run(seconds, daemon_cpu=cpu, daemon_memory=memory_mib(mount.pid) - memory)


def _mount(bench, shards: int) -> tuple[Run, Run]:
    folder = bench.data.index_only(shards)
    page_in(folder)
    start = time.monotonic()
    with bench.mount(folder) as mount:
        run = Run(time.monotonic() - start, daemon_cpu=cpu_seconds(mount.pid))
        run = replace(run, daemon_memory=memory_mib(mount.pid))
        planned = _new_plan(mount, shards * 12_000)
        _check_buckets(mount, shards * 12_000)
    return run, planned


def _streaming(bench, shards: int) -> Run:
    with bench.folder() as cache:
        start = time.monotonic()
        run, printed = time_command(
            [PEERS_PYTHON, "-c", _STREAMING, bench.data.index_only(shards), cache]
        )
    end, samples = printed.split()[-2:]
    if int(samples) != shards * 12_000:
        raise WrongData(f"mosaicml-streaming counts {samples} samples")
    return replace(run, seconds=float(end) - start)


def measure(bench, sheet):
    many = bench.sizes.index_shards
    runs = bench.alternate(
        {
            (f"mdsfs, {n:,} shards", f"plan {n}"): partial(_mount, bench, n)
            for n in (many // 10, many)
        }
    )
    small, _, large, plans = runs.values()
    peer = _streaming(bench, many)
    sheet.table(
        f"Opening an index of {many:,} shards",
        "s",
        {"mdsfs": large, "mdsfs, a tenth of them": small, "mosaicml StreamingDataset": [peer]},
    )

    peaks = [run.daemon_memory for run in large]
    sheet.figure(f"Mounting {many:,} shards", [run.seconds for run in large], "s", "<", 3)
    sheet.figure("Daemon's peak for that", peaks, "MiB", "<", 300)
    sheet.figure(
        "Time against mosaicml-streaming's", [r.seconds / peer.seconds for r in large], "×"
    )
    sheet.figure("Peak against mosaicml-streaming's", [peak / peer.memory for peak in peaks], "×")
    sheet.figure("Time against a tenth of the shards", time_ratios(large, small), "×", "≤", 10)
    growth = [peak / run.daemon_memory for peak, run in zip(peaks, small, strict=True)]
    sheet.figure("Peak against a tenth of the shards", growth, "×", "≤", 10)
    sheet.figure("A new plan's first position", [run.seconds for run in plans], "s", "≤", 1)
    sheet.figure("Memory that the plan adds", [run.daemon_memory for run in plans], "MiB", "≤", 100)
