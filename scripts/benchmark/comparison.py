"""The performance page's table: each piece of work that a peer also does, and who is faster."""

import itertools
import statistics

from scripts.benchmark.sheet import HEADLINES, Row, Sheet
from scripts.benchmark.tables import markdown, number

_READERS = (1, 2, 8)
_HEAD = ["Section", "Work", "mdsfs", "Fastest peer", "1 reader", "2 readers", "8 readers"]


def _pairs(rows: list[Row]) -> dict[int, tuple[Row, Row]]:
    """For each number of readers, our first contender and the fastest peer."""
    pairs = {}
    for readers in _READERS:
        group = [row for row in rows if (row.readers or 1) == readers]
        if peers := [row for row in group if not (row.is_ours or row.is_limit)]:
            ours = next(row for row in group if row.is_ours)
            pairs[readers] = ours, max(peers, key=lambda row: row.median("rate"))
    return pairs


def _ratio(ours: Row, peer: Row) -> str:
    """A peer that was measured once is set against each of our rounds."""
    ratios = [a.rate / b.rate for a, b in zip(ours.runs, itertools.cycle(peer.runs))]
    median = statistics.median(ratios)
    bold = "**" * (median < 1)
    return f"{bold}{median:.2f}×{bold} ({min(ratios):.2f} to {max(ratios):.2f})"


def table(sheets: list[Sheet]) -> str:
    return markdown(_HEAD, _lines(sheets))


def headlines(sheets: list[Sheet]) -> str:
    """For the README."""
    lines = [line for line in _lines(sheets) if (line[0].strip("`"), line[1]) in HEADLINES]
    return markdown(_HEAD[1:-1], [[*line[1:4], *map(_median, line[4:-1])] for line in lines])


def _median(ratio: str) -> str:
    return ratio.partition(" (")[0]


def _lines(sheets: list[Sheet]) -> list[list[str]]:
    lines = []
    for sheet in sheets:
        for title in dict.fromkeys(row.table for row in sheet.rows):
            if not (pairs := _pairs([row for row in sheet.rows if row.table == title])):
                continue
            ours, _ = next(iter(pairs.values()))
            speed = number(statistics.median(ours.values)) + (" s" if ours.unit == "s" else "/s")
            # A contender's setting follows a comma.
            peers = dict.fromkeys(peer.name.partition(",")[0] for _, peer in pairs.values())
            ratios = [_ratio(*pairs[n]) if n in pairs else "" for n in _READERS]
            lines.append([f"`{sheet.section}`", title, speed, " or ".join(peers), *ratios])
    return lines
