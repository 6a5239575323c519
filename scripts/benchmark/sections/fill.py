"""Filling an empty cache."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

from mdsfs.options import Options
from scripts.benchmark import servers
from scripts.benchmark.bench import page_in, plan
from scripts.benchmark.runs import WrongData, memory_mib, time_command
from scripts.benchmark.sheet import time_ratios
from tests.rig.mds import read_index

SHARDS = 16
LARGE_SHARD = 16
"""Times the usual size."""
GIB_SHARD = 18.4
THREADS = Options().max_downloads
BARE = "limit: bare loop"


def _check_filled(cache, dataset) -> None:
    held = sum(path.stat().st_size for path in cache.rglob("*") if path.is_file())
    if held < sum(entry["raw_data"]["bytes"] for entry in read_index(dataset)):
        raise WrongData(f"only {held} bytes of {dataset.name} were written")


def bare_loop(bench, url, dataset, *, endpoint=None, durable=False, whole_command=True):
    """Without `whole_command`, the clock leaves out the imports and the index."""
    with bench.folder() as folder:
        command = [sys.executable, "-m", "scripts.benchmark.bare_fill", url, folder]
        env = {"AWS_ENDPOINT_URL": endpoint or bench.endpoint}
        run, printed = time_command([*command, THREADS, durable], env=env)
        _check_filled(folder, dataset)
    seconds, cpu = map(float, printed.split())
    return run if whole_command else replace(run, seconds=seconds, cpu=cpu)


def warm(bench, url, dataset):
    with bench.folder() as folder:
        run = bench.mdsfs("warm", url, cache_dir=folder / "cache")
        _check_filled(folder, dataset)
    return run


def _gil_seconds(bench, url, dataset) -> float:
    """For each GB, while a reader waits for a whole window."""
    with bench.folder() as folder:
        source, library = Path(__file__).parents[1] / "gil_clock.c", folder / "gil_clock.so"
        subprocess.run(["gcc", "-O2", "-shared", "-fPIC", "-o", library, source], check=True)
        (clock := folder / "clock").write_bytes(bytes(8))
        with bench.mount(url, env={"LD_PRELOAD": library, "GIL_CLOCK": clock}) as mount:
            (batches := mount / plan() / "batches/256/000000").stat()
            before = int.from_bytes(clock.read_bytes(), sys.byteorder)
            (batches / "0000000000.safetensors").stat()
            nanoseconds = int.from_bytes(clock.read_bytes(), sys.byteorder) - before
            _check_filled(mount.cache_dir, dataset)
    assert nanoseconds, "this Python's GIL cannot be timed"
    return nanoseconds / sum(entry["raw_data"]["bytes"] for entry in read_index(dataset))


def _gil(bench, sheet):
    dataset = bench.data.images_mds()
    page_in(dataset)
    with bench.folder() as folder, servers.nginx(dataset.parent, folder) as web:
        for store, url in ("HTTP", f"{web}/{dataset.name}"), ("S3", bench.in_store(dataset)):
            seconds = [_gil_seconds(bench, url, dataset) for _ in range(bench.rounds)]
            name = f"Time with the GIL for a GB of raw shards over {store}"
            sheet.figure(name, seconds, "s", "≤", 0.1)


def measure(bench, sheet):
    _gil(bench, sheet)
    dataset, peaks = bench.data.mds_zstd(SHARDS), []
    page_in(dataset)
    with bench.folder() as folder, servers.nginx(dataset.parent, folder) as web:
        for store, url in (("S3", bench.in_store(dataset)), ("HTTP", f"{web}/{dataset.name}")):
            bare = partial(bare_loop, bench, url, dataset)
            contenders = {"mdsfs warm": partial(warm, bench, url, dataset), BARE: bare}
            if store == "S3":
                contenders[f"{BARE} with fsync"] = partial(bare, durable=True)
            runs = bench.alternate(contenders)
            sheet.table(f"Filling {SHARDS} shards over {store}", "s", runs)
            ratios = time_ratios(runs["mdsfs warm"], runs[BARE])
            sheet.figure(f"Filling over {store}, time against a bare loop", ratios, "×", "≤", 1.2)
            peaks.append([run.memory for run in runs["mdsfs warm"]])
    sheet.figure("Peak memory while filling from S3", peaks[0], "MiB", "<", 300)

    large = bench.data.one_shard(LARGE_SHARD)
    size = read_index(large)[0]["raw_data"]["bytes"] / 2**20
    with bench.mount(bench.in_store(large)) as mount:
        mount.sample("input_ids", 0).read_bytes()
        peak = memory_mib(mount.pid)
    sheet.figure(f"Daemon's peak, fetching a shard of {size:.0f} MiB", [peak], "MiB", "<", 300)

    # Raw shards are split into ranges. With two, each gets half of the downloads.
    huge = bench.data.raw_copies(GIB_SHARD, 2)
    size = read_index(huge)[0]["raw_data"]["bytes"] / 2**20
    with (
        bench.folder() as folder,
        servers.nginx(huge.parent, folder) as web,
        bench.mount(f"{web}/{huge.name}") as mount,
        ThreadPoolExecutor(2) as pool,
    ):
        firsts = [0, mount.describe()["num_samples"] // 2]
        list(pool.map(lambda index: mount.sample("input_ids", index).read_bytes(), firsts))
        peak = memory_mib(mount.pid)
    name = f"Peak memory, fetching two raw shards of {size:,.0f} MiB"
    sheet.figure(name, [peak], "MiB", "<", 400)
