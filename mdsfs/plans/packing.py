"""Parses a packing's folder name."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from mdsfs.errors import BadNameError
from mdsfs.formats.facts import TokenizerFacts
from mdsfs.plans.names import (
    SEEDS,
    parse_count,
    parse_decimal,
    parse_label,
    parse_number,
    parse_pairs,
    parse_version,
)

MAX_LENGTH = 1 << 22

Figures = tuple[int | float, ...]
"""One for each column, or none if the key was left out."""

KEYS = (
    "length", "column", "columns", "bos", "eos", "pad", "fit", "long", "seed", "partial", "version",
)  # fmt: skip


@dataclass(frozen=True, slots=True)
class PackingName:
    """The keys as they were given. Most defaults depend on the dataset."""

    length: int
    columns: tuple[str, ...]
    bos: Figures
    eos: Figures
    pad: Figures
    fit: str | None
    long: str
    seed: int | None
    partial: bool
    version: int


@dataclass(frozen=True, slots=True)
class Packing:
    """With its defaults filled in."""

    length: int
    bos: Figures = ()
    eos: Figures = ()
    pad: Figures = (0,)
    fit: str = "cut"
    long: str = "cut"
    seed: int | None = None
    version: int = 1

    @property
    def added_tokens(self) -> int:
        """How many tokens `bos` and `eos` add to each document."""
        return bool(self.bos) + bool(self.eos)

    def for_source(self, facts: TokenizerFacts | None) -> "Packing":
        """Returns the packing that adds only the ends that a source does not store."""
        if facts is None:
            return self
        bos, eos = self.bos if facts.bos is None else (), self.eos if facts.eos is None else ()
        return replace(self, bos=bos, eos=eos)

    def describe(self, columns: Sequence[str]) -> dict[str, Any]:
        """Returns the keys for `dataset.json`, which also go into the fingerprint.

        `columns`, `bos`, `fit` and `long` appear only where they matter, so that a name without
        them has the keys and the fingerprint that it had before they existed.
        """

        def shown(figures: Figures) -> object:
            return list(figures) if len(figures) > 1 else figures[0] if figures else None

        keys = {
            "length": self.length,
            "column": columns[0],
            "eos": shown(self.eos),
            "pad": shown(self.pad),
            "seed": self.seed,
            "version": self.version,
        }
        if len(columns) > 1:
            keys["columns"] = list(columns)
        if self.bos:
            keys["bos"] = shown(self.bos)
        if self.fit == "best":
            keys |= {"fit": self.fit, "long": self.long}
        return keys


def parse_packing(name: str) -> PackingName:
    """Raises `BadNameError`. Whether the columns exist and hold the figures is checked later."""
    given = parse_pairs(name, "packing", KEYS, "length=4096")
    if "length" not in given:
        raise BadNameError("a packing needs a length, as in length=4096")
    # An f-string spells a missing id or seed as None.
    optional = {key: text for key, text in given.items() if text.lower() != "none"}
    return PackingName(
        length=parse_count("length", given["length"], range(1, MAX_LENGTH + 1)),
        columns=_columns(given),
        bos=_figures("bos", optional),
        eos=_figures("eos", optional),
        pad=_figures("pad", optional),
        fit=_choice("fit", given, ("cut", "best")) if "fit" in given else None,
        long=_choice("long", given, ("cut", "truncate", "drop")),
        seed=parse_number("seed", optional["seed"], SEEDS) if "seed" in optional else None,
        partial=_choice("partial", given, ("false", "true")) == "true",
        version=parse_version(given.get("version", "1"), "packing", 1),
    )


def _columns(given: Mapping[str, str]) -> tuple[str, ...]:
    if "column" in given:
        if "columns" in given:
            raise BadNameError("give column or columns, not both")
        if "+" in given["column"]:
            raise BadNameError(
                "column takes one name: use columns=a+b for several, or write a + in a name as %2B"
            )
        return (parse_label("column", given["column"]),)
    parts = given["columns"].split("+") if "columns" in given else ()
    columns = tuple(parse_label("columns", part) for part in parts)
    if len(set(columns)) < len(columns):
        raise BadNameError("columns names a column twice")
    return columns


def _choice(key: str, given: Mapping[str, str], choices: Sequence[str]) -> str:
    """The first choice is the default."""
    if (choice := given.get(key, choices[0]).lower()) not in choices:
        raise BadNameError(f"{key} must be {' or '.join(choices)}, not {given[key]!r}")
    return choice


def _figures(key: str, given: Mapping[str, str]) -> Figures:
    parts = [part.strip() for part in given[key].split("+")] if key in given else []
    usage = f"{key} must be a token's id or another column's number"
    figures = (
        parse_decimal(part.removeprefix("-"), usage) * (-1 if part.startswith("-") else 1)
        for part in parts
    )
    # Too large a figure is refused later, and as a float it might not even exist.
    return tuple(int(f) if f.denominator == 1 or abs(f) > 1e300 else float(f) for f in figures)
