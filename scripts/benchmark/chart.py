"""Draws the four headline tables. This runs in the peers' environment, which has matplotlib."""

import statistics
import sys
from pathlib import Path

import matplotlib.figure

from scripts.benchmark.sheet import HEADLINES, Row, Sheet, find_rows
from scripts.benchmark.tables import number

OURS, PEER, LIMIT = "#1f6fc5", "#8b949e", "#d5d9de"


def _draw(axes, rows: list[Row]) -> None:
    rows = sorted(rows, key=lambda row: statistics.median(row.values))
    longest = max(value for row in rows for value in row.values)
    for place, row in enumerate(rows):
        median, low, high = statistics.median(row.values), min(row.values), max(row.values)
        colour = OURS if row.is_ours else LIMIT if row.is_limit else PEER
        axes.barh(place, median, 0.65, color=colour)
        axes.plot([low, high], [place, place], color="black", linewidth=1)
        axes.text(high + longest / 50, place, number(median), va="center")
    axes.set_yticks(range(len(rows)), [row.name for row in rows])
    axes.set(xlim=(0, longest * 1.25), xticks=[])
    axes.set_xlabel("samples a second")


def main(results: Path, chart: Path) -> None:
    sheets = [Sheet.load(path) for path in results.glob("*.json")]
    matplotlib.rcParams.update({"font.size": 9, "svg.hashsalt": "mdsfs"})
    figure = matplotlib.figure.Figure(figsize=(11, 5.2), layout="constrained")
    figure.suptitle("One rank on a warm cache. Bars are medians, lines the spread.")
    for part, (section, table) in zip(figure.subfigures(2, 2).flat, HEADLINES, strict=True):
        part.suptitle(table, fontweight="bold")
        axes = part.subplots()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
        if rows := find_rows(sheets, section, table):
            _draw(axes, rows)
        else:
            axes.set(xticks=[], yticks=[], xlabel="not measured")
    figure.savefig(chart, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
