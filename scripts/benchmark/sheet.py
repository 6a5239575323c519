"""What one section found: its runs, and the figures that it holds against their targets."""

import json
import operator
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path

from scripts.benchmark.runs import Run

# The tables that the chart and the sums draw on.
LOADED_DOCUMENTS = "Documents, batches of 256"
LOADED_IMAGES = "Images as bytes, batches of 64"
LOADED_ROWS = "Packed rows, batches of {}"
WARM_EPOCH = "Batch files, warm disk cache"
COLD_EPOCH = "Batch files, cold store"
PLAN_FILES = "Files in a plan's order, warm disk cache"
OUR_LOADER = "mdsfs loader"
HEADLINES = (
    ("loader", LOADED_DOCUMENTS),
    ("loader", LOADED_ROWS.format(8)),
    ("loader", LOADED_IMAGES),
    ("order", PLAN_FILES),
)

_RELATIONS = {
    "≥": operator.ge,
    ">": operator.gt,
    "≤": operator.le,
    "<": operator.lt,
    "=": operator.eq,
}


@dataclass
class Row:
    table: str
    unit: str
    """"s" for a time, or what the runs' `amount` counts, such as "samples"."""
    name: str
    readers: int | None
    runs: list[Run]

    @property
    def is_ours(self) -> bool:
        return self.name.startswith("mdsfs")

    @property
    def is_limit(self) -> bool:
        """Such a row does less than the whole job, so it is no peer."""
        return self.name.startswith("limit")

    @property
    def values(self) -> list[float]:
        return [run.seconds if self.unit == "s" else run.rate for run in self.runs]

    def median(self, of: str) -> float:
        return statistics.median(getattr(run, of) for run in self.runs)

    def microseconds(self, of: str) -> float:
        """For each sample."""
        return statistics.median(getattr(run, of) / run.amount * 1e6 for run in self.runs)


@dataclass
class Figure:
    name: str
    values: list[float]
    unit: str
    relation: str | None = None
    bound: float | None = None

    @property
    def met(self) -> bool | None:
        """By the median. None where there is no target."""
        return self.holds(statistics.median(self.values)) if self.relation else None

    def holds(self, value: float) -> bool:
        return _RELATIONS[self.relation](value, self.bound)


@dataclass
class Sheet:
    section: str
    title: str
    conditions: dict = field(default_factory=dict)
    rows: list[Row] = field(default_factory=list)
    figures: list[Figure] = field(default_factory=list)

    def table(self, title: str, unit: str, runs: dict[str, list[Run]], readers=None) -> None:
        self.rows += [Row(title, unit, name, readers, each) for name, each in runs.items()]

    def figure(self, name: str, values: list[float], unit: str, relation=None, bound=None) -> None:
        self.figures.append(Figure(name, values, unit, relation, bound))

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{self.section}.json").write_text(json.dumps(asdict(self), indent=1))

    @classmethod
    def load(cls, path: Path) -> "Sheet":
        saved = json.loads(path.read_text())
        rows = [Row(**row | {"runs": [Run(**run) for run in row["runs"]]}) for row in saved["rows"]]
        return cls(**saved | {"rows": rows, "figures": [Figure(**f) for f in saved["figures"]]})


def find_rows(sheets: list[Sheet], section: str, table: str) -> list[Row]:
    """A table's rows for one reader. Empty if the section has not been measured."""
    rows = (row for sheet in sheets if sheet.section == section for row in sheet.rows)
    return [row for row in rows if row.table == table and row.readers in (None, 1)]


def speed_ratios(ours: list[Run], theirs: list[Run]) -> list[float]:
    """Round by round, so that a slow minute of the machine's falls on both."""
    return [a.rate / b.rate for a, b in zip(ours, theirs, strict=True)]


def time_ratios(ours: list[Run], theirs: list[Run]) -> list[float]:
    return speed_ratios(theirs, ours)


def fastest(contenders: dict[str, list[Run]]) -> str:
    """By the median."""
    return max(contenders, key=lambda name: statistics.median(r.rate for r in contenders[name]))
