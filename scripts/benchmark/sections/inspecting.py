"""Lookup by key, and SQL over Parquet."""

import json
import os
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from scripts.benchmark.datasets import SHARDS, key_of
from scripts.benchmark.runs import Run, WrongData, memory_mib, time_command
from tests.rig.peers import PEERS_PYTHON

LOOKUPS = 1000
_COUNT = """
import duckdb, json, sys, time
start = time.monotonic()
query = f"SELECT len(input_ids) AS n, count(*) FROM {sys.argv[1]} GROUP BY n"
counts = duckdb.sql(query).fetchall()
print(json.dumps([time.monotonic() - start, sorted(counts)]))
"""


def _count_by_length(bench, table: str, samples: int) -> Run:
    """In a new process, and without the time that DuckDB takes to import."""
    run, said = time_command([PEERS_PYTHON, "-c", _COUNT, table])
    seconds, counts = json.loads(said.splitlines()[-1])
    lengths = bench.data.corpus.lengths[:samples]
    if counts != np.transpose(np.unique(lengths, return_counts=True)).tolist():
        raise WrongData(f"DuckDB counts other lengths in {table}")
    return Run(seconds, len(lengths), cpu=run.cpu, memory=run.memory)


def _small_reads(bench, mount, samples, stop: threading.Event) -> float:
    """The median milliseconds for a file that is read for the first time."""
    times = []
    while len(times) < 50 or not stop.wait(0.005):
        sample, start = next(samples), time.monotonic()
        content = mount.value("input_ids", sample).read_bytes()
        times.append(time.monotonic() - start)
        if content != bench.data.corpus.tokens(sample).tobytes():
            raise WrongData(f"sample {sample} is wrong")
    return 1000 * statistics.median(times)


def _sql(bench, sheet) -> None:
    source = bench.corpus_url()
    with bench.folder() as folder:
        bench.mdsfs("warm", source, cache_dir=folder / "cache")
        with bench.mount(source, folder / "cache") as mount:
            parquet = f"'{mount / 'parquet'}/*.parquet'"
            samples = iter(np.random.default_rng(0).permutation(len(bench.data.corpus)).tolist())
            made, every = threading.Event(), len(bench.data.corpus)
            with ThreadPoolExecutor(1) as pool:
                small = pool.submit(_small_reads, bench, mount, samples, made)
                try:
                    first = _count_by_length(bench, parquet, every)
                finally:
                    made.set()
            peak = memory_mib(mount.pid)
            again = [_count_by_length(bench, parquet, every) for _ in range(bench.rounds)]
            # All of rows/ would take minutes, so its rate is measured on the first bucket.
            files, columns = mount / "rows/000000/*.json", "columns={input_ids: 'UINTEGER[]'}"
            rows = _count_by_length(bench, f"read_json('{files}', {columns})", 10_000)
    runs = {"mdsfs parquet/": again, "mdsfs parquet/, first use": [first], "mdsfs rows/": [rows]}
    sheet.table(f"DuckDB counts {SHARDS} cached shards by length", "samples", runs)
    ratios = [run.rate / rows.rate for run in again]
    sheet.figure("Count by length, `parquet/` against `rows/`", ratios, "×", "≥", 20)
    sheet.figure("A small read while Parquet files are made", [small.result()], "ms", "<", 2)
    sheet.figure("Peak of a mount and its Parquet writers", [peak], "MiB")


def _lookups(mount, samples) -> list[float]:
    times = []
    for sample in samples:
        link, start = mount / "keys/id" / key_of(sample), time.monotonic()
        target = os.readlink(link)
        times.append(1000 * (time.monotonic() - start))
        if not target.endswith(f"/{sample:010d}.json"):
            raise WrongData(f"{link} leads to {target}")
    return times


def _keys(bench, sheet) -> None:
    source, count = bench.data.keyed(bench.sizes.keys), bench.sizes.keys
    with bench.folder() as folder:
        scan = bench.mdsfs("scan", source, key="id", cache_dir=folder / "cache")
        stats = bench.mdsfs("stats", source, cache_dir=folder / "cache")
        with bench.mount(source, folder / "cache") as mount:
            # No name comes twice, so the kernel's cache never answers.
            samples = np.random.default_rng(0).choice(count, (1 + bench.rounds, LOOKUPS), False)
            _, *rounds = (_lookups(mount, each) for each in samples.tolist())
    sheet.table(
        f"{count:,} samples, local", "s", {"mdsfs scan --key": [scan], "mdsfs stats": [stats]}
    )
    for name, percent in (("median", 50), ("99th percentile", 99)):
        figures = np.percentile(rounds, percent, axis=1).tolist()
        sheet.figure(f"Lookup among {count:,} keys, {name}", figures, "ms", "<", 10)
    sheet.figure("Peak of the scan that indexes them", [scan.memory], "MiB")


def measure(bench, sheet):
    _keys(bench, sheet)
    _sql(bench, sheet)
