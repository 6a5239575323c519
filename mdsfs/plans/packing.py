"""Parses a packing's folder name."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mdsfs.errors import BadNameError
from mdsfs.plans.names import (
    SEEDS,
    parse_decimal,
    parse_label,
    parse_number,
    parse_pairs,
    parse_version,
)

MAX_LENGTH = 1 << 22

Figures = tuple[int | float, ...]
"""One for each column, or none if the key was left out."""

_KEYS = ("length", "column", "columns", "bos", "eos", "pad", "fit", "long", "seed", "version")


@dataclass(frozen=True, slots=True)
class Packing:
    length: int
    columns: tuple[str, ...] = ()
    """If it is empty, the only token column is packed."""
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

    def check_figures(self, dtypes: Mapping[str, np.dtype[Any]]) -> None:
        for key, figures in (("bos", self.bos), ("eos", self.eos), ("pad", self.pad)):
            for figure, (column, dtype) in zip(figures, dtypes.items(), strict=False):
                if dtype.kind == "f":
                    high: int | float = float(np.finfo(dtype).max)
                    low, what = -high, "numbers"
                elif dtype.kind == "b":
                    low, high, what = 0, 1, "whole numbers"
                else:
                    low, high, what = np.iinfo(dtype).min, np.iinfo(dtype).max, "ids"
                if not low <= figure <= high or (dtype.kind != "f" and isinstance(figure, float)):
                    raise BadNameError(
                        f"{key}={figure} does not fit the dtype of {column!r}: {dtype.name} holds "
                        f"the {what} from {low} to {high}"
                    )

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


def parse_packing(name: str) -> Packing:
    """Raises `BadNameError`. Whether the columns exist and hold the figures is checked later."""
    given = parse_pairs(name, "packing", _KEYS, "length=4096,eos=0")
    if "length" not in given:
        raise BadNameError("a packing needs a length, as in length=4096,eos=0")
    # An f-string spells a missing id or seed as None.
    optional = {key: text for key, text in given.items() if text.lower() != "none"}
    columns = _columns(given)
    count = max(len(columns), 1)
    bos, eos, pad = (_figures(key, optional.get(key), count) for key in ("bos", "eos", "pad"))
    fit = _choice("fit", given, ("cut", "best"))
    long = _choice("long", given, ("cut", "truncate", "drop"))
    if long != "cut" and fit != "best":
        raise BadNameError(f"long={long} needs fit=best")
    return Packing(
        length=parse_number("length", given["length"], range(1, MAX_LENGTH + 1)),
        columns=columns,
        bos=bos,
        eos=eos,
        pad=pad or eos or (0,) * count,
        fit=fit,
        long=long,
        seed=parse_number("seed", optional["seed"], SEEDS) if "seed" in optional else None,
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


def _figures(key: str, text: str | None, count: int) -> Figures:
    if text is None:
        return ()
    parts = [part.strip() for part in text.split("+")]
    if len(parts) != count:
        raise BadNameError(
            f"{key} takes one figure for each packed column, so {count} here, not {len(parts)}: "
            "two columns look like columns=input_ids+labels,pad=0+-100"
        )
    usage = f"{key} must be a token's id or another column's number, as in {key}=0"
    figures = (
        parse_decimal(part.removeprefix("-"), usage) * (-1 if part.startswith("-") else 1)
        for part in parts
    )
    # Too large a figure is refused later, and as a float it might not even exist.
    return tuple(int(f) if f.denominator == 1 or abs(f) > 1e300 else float(f) for f in figures)
