"""Parses a plan's folder name, and checks its keys against their limits."""

import re
from dataclasses import dataclass
from fractions import Fraction

from mdsfs.errors import BadNameError

MAX_NAME = 255
MAX_LANES = 65_536
MAX_WINDOW = 4_096
MAX_REPEAT = 100
MAX_POSITIONS = 10**10

_NUMBERS = {
    "seed": range(1 << 64),
    "epoch": range(1 << 64),
    "lanes": range(1, MAX_LANES + 1),
    "window": range(1, MAX_WINDOW + 1),
}
_KEYS = (*_NUMBERS, "range", "repeat", "version")
# Python prints a small float with an exponent, and a plan's name is often an f-string.
_FACTOR = re.compile(r"([0-9]+\.?[0-9]*|\.[0-9]+)(e-[0-9]{1,2})?")


@dataclass(frozen=True, slots=True)
class Plan:
    seed: int
    epoch: int = 0
    lanes: int = 1
    window: int = 8
    span: tuple[int, int | None] = (0, None)
    """The value of the key `range`. None stands for the dataset's end."""
    repeat: tuple[Fraction, ...] | None = None
    """Exact fractions: with floats, 0.29 times 100 samples would give 28 positions."""
    version: int = 1


def parse_plan(name: str) -> Plan:
    """Raises `BadNameError`. `Epoch` makes the checks that depend on the dataset."""
    given = _pairs(name)
    if "seed" not in given:
        raise BadNameError("a plan needs a seed, as in seed=7,epoch=0,lanes=8")
    if _number("version", given.get("version", "1")) != 1:
        raise BadNameError(f"there is no version {given['version']} of the shuffle, only version 1")
    numbers = {key: _number(key, given[key]) for key in _NUMBERS if key in given}
    for key, number in numbers.items():
        allowed = _NUMBERS[key]
        if number not in allowed:
            raise BadNameError(f"{key} must be from {allowed[0]} to {allowed[-1]}, not {number}")
    return Plan(
        span=_span(given.get("range", "all")),
        repeat=tuple(map(_factor, given["repeat"].split("+"))) if "repeat" in given else None,
        **numbers,
    )


def _pairs(name: str) -> dict[str, str]:
    if len(name) > MAX_NAME:
        raise BadNameError(f"a plan's name has at most {MAX_NAME} characters")
    given: dict[str, str] = {}
    for pair in filter(str.strip, name.lower().split(",")):
        key, equals, value = map(str.strip, pair.partition("="))
        if not equals:
            raise BadNameError(f"{pair!r} is not key=value; a plan looks like seed=7,epoch=0")
        if key not in _KEYS:
            raise BadNameError(f"a plan has no key {key!r}; its keys are {', '.join(_KEYS)}")
        if key in given:
            raise BadNameError(f"{key} is given twice")
        given[key] = value
    return given


def _number(key: str, text: str) -> int:
    if not (text.isascii() and text.isdigit()):
        raise BadNameError(f"{key} must be a whole number with no sign, not {text!r}")
    return int(text)


def _span(text: str) -> tuple[int, int | None]:
    if text == "all":
        return 0, None
    start, colon, stop = map(str.strip, text.partition(":"))
    if not colon:
        raise BadNameError(f"range must be two sample numbers, as in 0:1000, not {text!r}")
    return _number("range", start or "0"), _number("range", stop) if stop else None


def _factor(text: str) -> Fraction:
    if not _FACTOR.fullmatch(text.strip()):
        raise BadNameError(f"repeat takes numbers joined by +, as in 1+0.5+2, not {text!r}")
    factor = Fraction(text)
    if factor > MAX_REPEAT:
        raise BadNameError(f"a factor of repeat is at most {MAX_REPEAT}, not {text.strip()}")
    return factor
