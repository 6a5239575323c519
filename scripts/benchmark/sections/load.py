"""Small reads beside large ones, many readers, many columns and many plans."""

import contextlib
import itertools
import json
import os
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from safetensors.numpy import load

from scripts.benchmark.bench import page_in
from scripts.benchmark.datasets import LARGE_ROWS, SHARDS
from scripts.benchmark.runs import Run, WrongData, cpu_seconds, memory_mib
from scripts.benchmark.sheet import speed_ratios, time_ratios

SMALL_READS = 300
BUDGET_MIB = 384


def _file(folder, number, extension):
    return folder / f"{number // 10_000:06d}/{number:010d}.{extension}"


def _timed(mount, work, amount=1) -> Run:
    cpu, start = cpu_seconds(mount.pid), time.monotonic()
    work()
    seconds, cpu = time.monotonic() - start, cpu_seconds(mount.pid) - cpu
    return Run(seconds, amount, daemon_cpu=cpu, daemon_memory=memory_mib(mount.pid))


@contextlib.contextmanager
def _reading(paths_for, readers):
    """Keeps that many `cat`s busy. Each call of `paths_for` must give files not read before."""
    turns, done, running = itertools.count(), threading.Event(), {}

    def reader(number):
        while not done.is_set():
            command = ["cat", *paths_for(next(turns))]
            cat = running[number] = subprocess.Popen(command, stdout=subprocess.DEVNULL)
            if cat.wait() and not done.is_set():
                raise WrongData(f"{command[1]} could not be read")

    with ThreadPoolExecutor(max(readers, 1)) as pool:
        futures = [pool.submit(reader, number) for number in range(readers)]
        try:
            time.sleep(0.3)
            yield
        finally:
            done.set()
            for cat in list(running.values()):
                cat.kill()
    for future in futures:
        future.result()


def _small_reads(bench, sheet):
    data, count = bench.data, len(bench.data.corpus)
    page_in(data.with_large_rows())
    batches = min(count // 256, 100)

    def loads(mount):
        def plan(turn, span):
            return mount / f"shuffled/seed={turn},range={span}"

        rows = f"{count}:{count + LARGE_ROWS}"
        return {
            "nothing": (None, 0),
            "four readers of 16 MB rows": (
                lambda turn: [_file(plan(turn, rows) / "rows", 0, "json")],
                4,
            ),
            "a reader of batches of 256": (
                lambda turn: [
                    _file(plan(turn, f"0:{count}") / "batches/256", n, "safetensors")
                    for n in range(batches)
                ],
                1,
            ),
            "a reader of 41 MB batches": (
                lambda turn: [_file(plan(turn, f"0:{count}") / "batches/8192", 0, "safetensors")],
                1,
            ),
        }

    def read(mount, index):
        start = time.monotonic()
        content = mount.sample("input_ids", index).read_bytes()
        milliseconds = 1000 * (time.monotonic() - start)
        if content != data.npy(index):
            raise WrongData(f"sample {index} is wrong")
        time.sleep(0.002)
        return milliseconds

    found = {}
    for round_ in range(bench.rounds):
        indexes = iter(np.random.default_rng(round_).permutation(count).tolist())
        with bench.mount(data.with_large_rows()) as mount:
            for index in itertools.islice(indexes, 100):
                read(mount, index)
            for name, load_ in loads(mount).items():
                with _reading(*load_):
                    times = [read(mount, index) for index in itertools.islice(indexes, SMALL_READS)]
                found.setdefault(name, []).append(np.percentile(times, (50, 99)).tolist())
    for name, rounds in found.items():
        medians, tails = map(list, zip(*rounds, strict=True))
        sheet.figure(f"Warm small read beside {name}, median", medians, "ms", "<", 2)
        sheet.figure(f"Warm small read beside {name}, 99th percentile", tails, "ms")


def _row_memory(bench, sheet):
    with bench.mount(bench.data.large_rows()) as mount, contextlib.ExitStack() as files:
        tokens = np.fromfile(mount.value("input_ids", LARGE_ROWS), np.uint32)
        row = json.loads(_file(mount / "rows", LARGE_ROWS, "json").read_bytes())
        if not np.array_equal(row["input_ids"], tokens):
            raise WrongData("the large row does not hold its tokens")
        for seed in range(30):
            path = _file(mount / f"shuffled/seed={seed},range=0:{LARGE_ROWS}/rows", 0, "json")
            files.enter_context(path.open("rb")).read(1)
        name = "Peak memory with one 64 MB row read and 30 of 16 MB open"
        sheet.figure(name, [memory_mib(mount.pid)], "MiB", "<", BUDGET_MIB)


def _many_readers(bench, sheet):
    def read(readers):
        with bench.mount(bench.data.mds_raw()) as mount, ThreadPoolExecutor(readers) as pool:
            folders = [mount / f"shuffled/seed={seed}/batches/8192" for seed in range(33)]
            first, *paths = (_file(folder, 0, "safetensors") for folder in folders)
            batch = load(first.read_bytes())
            if batch["input_ids"].sum() != bench.data.sums()[batch["__index__"]].sum():
                raise WrongData("a large batch does not hold its samples")

            def cat(path):
                subprocess.run(["cat", path], stdout=subprocess.DEVNULL, check=True)

            return _timed(mount, lambda: list(pool.map(cat, paths)), 8192 * len(paths))

    runs = bench.alternate({"mdsfs, 32 readers": lambda: read(32), "mdsfs, 4": lambda: read(4)})
    sheet.table("32 batches of 41 MB", "samples", runs)
    name = "Batches of 41 MB, rate with 32 readers against 4"
    sheet.figure(name, speed_ratios(*runs.values()), "×", "≥", 0.8)


def _many_columns(bench, sheet):
    def first_batch(columns):
        page_in(source := bench.data.wide(columns))
        with bench.mount(source) as mount:
            path = _file(mount / "shuffled/seed=7/batches/256", 0, "safetensors")
            run = _timed(mount, path.read_bytes)
            batch, rows = load(path.read_bytes()), bench.data.corpus.per_shard // 6
            if (batch["c0002"] != batch["__index__"] % rows + 2).any():
                raise WrongData("a wide batch does not hold its samples")
            return run

    runs = bench.alternate(
        {f"mdsfs, {n:,} columns": lambda n=n: first_batch(n) for n in (1000, 100)}
    )
    sheet.table(f"The first shuffled batch of {SHARDS} shards", "s", runs)
    name = "First batch, time with 1,000 columns against 100"
    sheet.figure(name, time_ratios(*runs.values()), "×", "≤", 10)
    peaks = [run.daemon_memory for run in runs["mdsfs, 1,000 columns"]]
    sheet.figure("Peak memory with 1,000 columns", peaks, "MiB", "<", BUDGET_MIB)


def _many_plans(bench, sheet):
    def read_orders(mount, plans, turns):
        for turn, seed in itertools.product(turns, range(plans)):
            with (mount / f"shuffled/seed={seed}/order.npy").open("rb", 0) as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
                os.pread(file.fileno(), 8, turn << 20)

    def run(plans):
        with bench.mount(bench.data.index_only(bench.sizes.index_shards)) as mount:
            read_orders(mount, plans, range(2))
            return _timed(mount, lambda: read_orders(mount, plans, range(2, 7)), 5 * plans)

    runs = bench.alternate({f"mdsfs, {n} plans": lambda n=n: run(n) for n in (40, 16)})
    sheet.table(f"Reads of order.npy on {bench.sizes.index_shards:,} shards", "reads", runs)
    name = "A read of `order.npy`, time with 40 plans against 16"
    sheet.figure(name, time_ratios(*runs.values()), "×", "≤", 1.5)


def measure(bench, sheet):
    for part in _small_reads, _row_memory, _many_readers, _many_columns, _many_plans:
        part(bench, sheet)
