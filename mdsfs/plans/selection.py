"""Parses a selection's folder name."""

from dataclasses import dataclass
from fractions import Fraction

from mdsfs.errors import BadNameError
from mdsfs.plans.names import (
    SEEDS,
    parse_decimal,
    parse_label,
    parse_number,
    parse_pairs,
    parse_version,
)

WHOLE = (Fraction(0), Fraction(1))

KEYS = ("columns", "sources", "slice", "seed", "by", "list", "except", "version")


@dataclass(frozen=True, slots=True)
class Selection:
    """None, or no names, stands for a key that was left out."""

    columns: frozenset[str] | None = None
    sources: frozenset[int] | None = None
    slice: tuple[Fraction, Fraction] = WHOLE
    seed: int = 0
    by: str = "sample"
    listed: tuple[str, ...] = ()
    """The names after the key `list`, sorted."""
    excepted: tuple[str, ...] = ()
    """The names after the key `except`, sorted."""
    version: int | None = None


def parse_selection(name: str) -> Selection:
    """Raises `BadNameError`. Whether the columns, sources and lists exist is checked later."""
    given = parse_pairs(name, "selection", KEYS, "slice=0:0.99,columns=text+label")
    by = given.get("by", "sample").lower()
    if by not in ("sample", "shard"):
        raise BadNameError(f"by must be sample or shard, not {given['by']!r}")
    return Selection(
        columns=frozenset(_names("columns", given["columns"])) if "columns" in given else None,
        sources=_sources(given["sources"]) if "sources" in given else None,
        slice=_slice(given.get("slice", ":")),
        seed=parse_number("seed", given.get("seed", "0"), SEEDS),
        by=by,
        listed=_names("list", given["list"]) if "list" in given else (),
        excepted=_names("except", given["except"]) if "except" in given else (),
        version=parse_version(given["version"], "selection", 2) if "version" in given else None,
    )


def _names(key: str, text: str) -> tuple[str, ...]:
    return tuple(sorted({parse_label(key, part) for part in text.split("+")}))


def _sources(text: str) -> frozenset[int]:
    return frozenset(parse_number("each of sources", part.strip()) for part in text.split("+"))


def _slice(text: str) -> tuple[Fraction, Fraction]:
    usage = "slice takes two fractions from 0 to 1, the smaller first, as in 0:0.99"
    start, colon, stop = map(str.strip, text.partition(":"))
    low, high = parse_decimal(start or "0", usage), parse_decimal(stop or "1", usage)
    if not (colon and low <= high <= 1):
        raise BadNameError(f"{usage}, not {text!r}")
    return low, high
