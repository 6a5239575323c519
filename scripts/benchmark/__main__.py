"""The command line: measures the sections that are asked for, keeps their results, and reports."""

import argparse
import fcntl
import importlib
import sys
import time
import traceback
from pathlib import Path

from scripts.benchmark import machine, page, tables
from scripts.benchmark.bench import Bench
from scripts.benchmark.datasets import FULL, QUICK
from scripts.benchmark.sheet import Sheet
from tests.rig.environment import ROOT, TOOLS

SECTIONS = (
    "loader",
    "gpu",
    "batches",
    "order",
    "files",
    "cold",
    "checksums",
    "start",
    "shards",
    "paced",
    "fill",
    "index",
    "derived",
    "phases",
    "views",
    "load",
    "scan",
    "frontier",
    "convert",
    "convert_inputs",
    "convert_memory",
    "inspecting",
    "formats",
    "in_place",
    "joins",
    "watching",
)


def _section(name: str):
    return importlib.import_module(f"scripts.benchmark.sections.{name}")


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="scripts/bench",
        description="Measure mdsfs against its peers. docs/performance.md has the method.",
        epilog="example: scripts/bench batches cold --rounds 3 --readers 1",
    )
    add = parser.add_argument
    add("sections", nargs="*", metavar="SECTION", help=f"{', '.join(SECTIONS)}; default: all")
    add("--quick", action="store_true", help="one round on small data, to see that all runs")
    add("--rounds", type=int, choices=range(1, 100), metavar="N", help="default: 5")
    add("--readers", type=int, choices=(1, 2, 8), action="append", help="repeatable; default: all")
    add("--report", action="store_true", help="measure nothing; report the kept results")
    add("--publish", action="store_true", help="write the figures into docs/ and README.md")
    given = parser.parse_args()
    if unknown := set(given.sections) - set(SECTIONS):
        parser.error(f"no section {unknown.pop()!r}; there are {', '.join(SECTIONS)}")
    if given.quick and given.publish:
        parser.error("the figures of --quick mean nothing, and cannot be published")
    return given


def _measure(bench: Bench, name: str) -> Sheet:
    section = _section(name)
    sheet = Sheet(name, section.__doc__.splitlines()[0])
    print(f"\n{name}: {sheet.title}", flush=True)
    busy, commit, start = machine.busy_cores(), machine.commit(), time.monotonic()
    section.measure(bench, sheet)
    sheet.conditions = {
        "hardware": machine.hardware(bench.home),
        "software": machine.software(),
        "commit": commit,
        "date": time.strftime("%Y-%m-%d"),
        "rounds": bench.rounds,
        "seconds": time.monotonic() - start,
        "busy_cores": busy,
        "corpus": bench.data.shape(),
    }
    print(f"\n{tables.runs(sheet)}\n\n({sheet.conditions['seconds']:.0f} s)", flush=True)
    return sheet


def _measure_all(bench: Bench, names: list[str], results: Path) -> list[str]:
    """Gives the sections that failed. They keep no result, not even an older one."""
    failed = []
    with (bench.home.parent / "lock").open("w") as lock, bench:
        fcntl.flock(lock, fcntl.LOCK_EX)
        bench.start()
        for name in names:
            try:
                _measure(bench, name).save(results)
            except Exception:
                traceback.print_exc()
                (results / f"{name}.json").unlink(missing_ok=True)
                failed.append(name)
    return failed


def main() -> int:
    given = _parse()
    sizes = QUICK if given.quick else FULL
    home = TOOLS / "bench" / sizes.name
    results = home / "results"
    results.mkdir(parents=True, exist_ok=True)
    names, failed = given.sections or list(SECTIONS), []
    if not given.report:
        rounds = given.rounds or (1 if given.quick else 5)
        bench = Bench(home, sizes, rounds, sorted(set(given.readers or (1, 2, 8))))
        failed = _measure_all(bench, names, results)

    paths = [results / f"{name}.json" for name in SECTIONS]
    sheets = [Sheet.load(path) for path in paths if path.exists()]
    print(f"\n{tables.targets([sheet for sheet in sheets if sheet.section in names])}\n")
    print(page.write(sheets, SECTIONS, results, ROOT / "docs" if given.publish else results))
    if failed:
        print(f"These sections failed: {', '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
