"""A run of 8 phases over 41 sources and 1,024 lanes: opening it, and reading at any position."""

import json
import os
import random
import time
from pathlib import Path

from safetensors.numpy import load

from scripts.benchmark.bench import page_in
from scripts.benchmark.datasets import kept
from scripts.benchmark.runs import Run, WrongData, cpu_seconds, memory_mib
from tests.rig.mds import write_index, write_shard

SOURCES, LANES, PHASES, PER_SHARD = 41, 1024, 8, 12_000
BATCH, JUMPS = 256, 40


@kept
def linked_sources(data, folder, shards):
    """Each source has one small shard under many names. A sample is its row's number."""
    for source in range(SOURCES):
        own, rows = folder / f"{source:02d}", ({"row": row} for row in range(PER_SHARD))
        model = write_shard(own, "shard.00000.mds", {"row": "uint16"}, rows)
        names = [f"shard.{n:05d}.mds" for n in range(len(range(source, shards, SOURCES)))]
        for name in names[1:]:
            os.link(own / names[0], own / name)
        write_index(own, [model | {"raw_data": model["raw_data"] | {"basename": n}} for n in names])


def _path(positions: int) -> str:
    """The shares differ in each phase, and some sources pause."""
    names = [
        f"share={'+'.join(str((s + 1) * phase % 13) for s in range(SOURCES))},"
        f"until={positions * phase // PHASES}"
        for phase in range(1, PHASES + 1)
    ]
    return f"shuffled/seed=7,lanes={LANES}," + "/then/".join(names)


def _read_batch(folder: Path, number: int) -> float:
    start = time.monotonic()
    path = folder / f"batches/{BATCH}/{number // 10_000:06d}/{number:010d}.safetensors"
    batch, seconds = load(path.read_bytes()), time.monotonic() - start
    if len(batch["row"]) != BATCH or (batch["row"] != batch["__index__"] % PER_SHARD).any():
        raise WrongData(f"batch {number} does not have the samples that it names")
    return seconds


def _open_and_jump(bench, sources: list[Path], positions: int) -> tuple[Run, Run]:
    with bench.mount(sources) as mount:
        for pid in mount.pids:
            Path(f"/proc/{pid}/clear_refs").write_text("5")  # Forgets the peak so far.
        memory = memory_mib(mount.pid)

        def measured(seconds: float, cpu: float) -> Run:
            return Run(seconds, daemon_cpu=cpu, daemon_memory=memory_mib(mount.pid) - memory)

        folder, cpu, start = mount / _path(positions), cpu_seconds(mount.pid), time.monotonic()
        counts = json.loads((folder / "dataset.json").read_bytes())["source_counts"]
        opening = measured(time.monotonic() - start, cpu_seconds(mount.pid) - cpu)
        if sum(counts) != positions:
            raise WrongData(f"the sources have {sum(counts)} positions, and not {positions}")

        batches, cpu = positions // (LANES * BATCH) * LANES, cpu_seconds(mount.pid)
        numbers = [batches - 1, *random.Random(7).sample(range(batches), JUMPS - 1)]
        slowest = max(_read_batch(folder, number) for number in numbers)
        return opening, measured(slowest, (cpu_seconds(mount.pid) - cpu) / JUMPS)


def measure(bench, sheet):
    shards = bench.sizes.index_shards
    sources = sorted(linked_sources(bench.data, shards).iterdir())
    page_in(*sources)
    names = ("mdsfs, opening the run", f"mdsfs, the slowest of {JUMPS} batches at random positions")
    runs = bench.alternate({names: lambda: _open_and_jump(bench, sources, 2 * shards * PER_SHARD)})
    sheet.table(f"{PHASES} phases over {SOURCES} sources and {shards:,} shards", "s", runs)
    opening, jumps = (runs[name] for name in names)
    sheet.figure(f"Opening a run of {PHASES} phases", [run.seconds for run in opening], "s", "<", 2)
    sheet.figure("Its slowest batch at any position", [run.seconds for run in jumps], "s", "<", 1)
    sheet.figure("Memory that these add", [run.daemon_memory for run in jumps], "MiB", "<", 384)
