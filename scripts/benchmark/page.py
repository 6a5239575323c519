"""Fills the marked blocks of the manual's performance page, and writes the full report."""

import re
import textwrap
from pathlib import Path

from scripts.benchmark import capacity, comparison, tables
from scripts.benchmark.runs import time_command
from scripts.benchmark.sheet import Sheet
from tests.rig.environment import ROOT
from tests.rig.peers import PEERS_PYTHON

PAGE = ROOT / "docs" / "performance.md"
README = ROOT / "README.md"
_BLOCK = re.compile(r"(<!-- bench: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
_BUSY_CORES = 0.3


def _conditions(sheets: list[Sheet], sections) -> str:
    def each(key: str) -> str:
        return "; ".join(dict.fromkeys(str(sheet.conditions[key]) for sheet in sheets))

    corpus = sheets[0].conditions["corpus"]
    minutes = sum(sheet.conditions["seconds"] for sheet in sheets) / 60
    raw = corpus["raw_per_sample"]
    lines = [
        f"Hardware: {each('hardware')}.",
        f"Software: {each('software')}.",
        f"Corpus: {corpus['samples_per_shard']:,} samples a shard, of {raw / 1e3:.1f} KB on "
        f"average; a shard is {raw * corpus['samples_per_shard'] / 1e6:.0f} MB, and zstd packs it "
        f"{raw / corpus['stored_per_sample']:.1f} to one.",
        f"Measured on {each('date')} at commit {each('commit')}, in {minutes:.0f} minutes. "
        f"Rounds: {each('rounds')}.",
    ]
    if busy := [s.section for s in sheets if s.conditions["busy_cores"] > _BUSY_CORES]:
        lines.append(f"**Other work was running** at the start of: {', '.join(busy)}.")
    if missing := [name for name in sections if name not in {s.section for s in sheets}]:
        lines.append(f"**Not measured**: {', '.join(missing)}.")
    return "\n".join(textwrap.fill(f"- {line}", 100, subsequent_indent="  ") for line in lines)


def _report(sheets: list[Sheet], conditions: str) -> str:
    parts = [
        "# Every run",
        conditions,
        "## Targets\n\nEach is met or missed by the median of the rounds.",
        tables.targets(sheets),
        *(f"## `{sheet.section}`\n\n{sheet.title}\n\n{tables.runs(sheet)}" for sheet in sheets),
        capacity.node(sheets),
        capacity.cluster(sheets),
    ]
    return "\n\n".join(parts) + "\n"


def _filled(page: Path, blocks: dict[str, str]) -> str:
    return _BLOCK.sub(lambda m: f"{m[1]}{blocks[m[2]]}\n{m[3]}", page.read_text())


def write(sheets: list[Sheet], sections, results: Path, folder: Path) -> str:
    """Write the page and its chart into `folder`, and say so."""
    if not sheets:
        return "No results are kept yet."
    blocks = {"conditions": _conditions(sheets, sections), "peers": comparison.table(sheets)}
    report = results / "report.md"
    report.write_text(_report(sheets, blocks["conditions"]))
    page, chart = folder / PAGE.name, folder / "performance.svg"
    page.write_text(_filled(PAGE, blocks))
    if page == PAGE:
        README.write_text(_filled(README, {"headline": comparison.headlines(sheets)}))
    time_command([PEERS_PYTHON, "-m", "scripts.benchmark.chart", results, chart])
    return f"Wrote {page}, {chart} and {report}"
