"""What the counters and metrics cost, and an idle mount."""

import contextlib
import re
import shutil
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, replace
from pathlib import Path

from scripts.benchmark.runs import Run, cpu_seconds
from scripts.benchmark.sections.files import random_order, read_samples
from scripts.benchmark.sheet import speed_ratios
from tests.rig.environment import ROOT, free_port

TURNS = 10
IDLE_SECONDS = 2
_COUNTING = re.compile(
    r"^( +)[\w.]*(counters\.(served_bytes|hits)|counts\[(OPENS|SERVED_BYTES|HITS)\]) \+= .*$",
    re.MULTILINE,
)


def _copy_of_mdsfs(folder: Path, *, counting: bool) -> dict:
    """Options for a mount that runs from a copy. No option turns counting off, so we cut it out."""
    shutil.copytree(ROOT / "mdsfs", folder / "mdsfs", ignore=shutil.ignore_patterns("__pycache__"))
    if not counting:
        for path in folder.rglob("*.py"):
            path.write_text(_COUNTING.sub(r"\1pass", path.read_text()))
    return {"env": {"PYTHONPATH": str(folder)}}


@contextlib.contextmanager
def _scraping(address: str):
    """Once a second, which is fifteen to sixty times as often as is usual."""

    def scrape():
        while not stop.wait(1):
            urllib.request.urlopen(f"http://{address}/metrics").read()

    stop = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        scraper = pool.submit(scrape)
        try:
            yield
        finally:
            stop.set()
        scraper.result()


def _together(runs: list[Run]) -> Run:
    total = Run(*map(sum, zip(*map(astuple, runs), strict=True)))
    return replace(total, memory=runs[-1].memory, daemon_memory=runs[-1].daemon_memory)


def measure(bench, sheet):
    source, order, idle = bench.corpus_url(), random_order(bench), []
    cache, turn = bench.warm_cache(source), bench.sizes.files // 20

    def pair():
        """Both mounts take short turns, because the difference is less than the machine's drift."""
        address = f"127.0.0.1:{free_port()}"
        with (
            bench.mount(source, cache, metrics_addr=address, **counting) as watched,
            bench.mount(source, cache, **silent) as unwatched,
        ):
            runs = {watched: [], unwatched: []}
            with _scraping(address):
                for n in range(TURNS + 1):
                    for mount in list(runs)[:: -1 if n % 2 else 1]:
                        runs[mount].append(read_samples(bench, mount, order[n * turn :][:turn]))
            assert watched.status()["opens"] and not unwatched.status()["opens"]
            cpu, start = cpu_seconds(watched.pid), time.monotonic()
            time.sleep(IDLE_SECONDS)
            idle.append(100 * (cpu_seconds(watched.pid) - cpu) / (time.monotonic() - start))
        return [_together(turns[1:]) for turns in runs.values()]  # The first turn opens the shards.

    with bench.folder() as folder:
        counting = _copy_of_mdsfs(folder / "counting", counting=True)
        silent = _copy_of_mdsfs(folder / "silent", counting=False)
        runs = bench.alternate({("mdsfs, counted and scraped", "mdsfs, counters cut out"): pair})
    sheet.table("Random files, warm disk cache", "samples", runs, 1)
    costs = [100 * (1 - ratio) for ratio in speed_ratios(*runs.values())]
    sheet.figure("Read rate lost to counters and metrics", costs, "%", "<", 3)
    sheet.figure("An idle mount's share of a core", idle, "%", "<", 1)
