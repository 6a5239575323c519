"""Parses a plan's folder name, and checks its keys against their limits."""

from dataclasses import dataclass, field
from fractions import Fraction

from mdsfs.errors import BadNameError
from mdsfs.plans.names import (
    MAX_POSITIONS,
    SEEDS,
    parse_count,
    parse_decimal,
    parse_number,
    parse_pairs,
    parse_share,
    parse_version,
)
from mdsfs.plans.phased.plan import UNTILS, Phase, PhasedPlan

MAX_LANES = 65_536
MAX_WINDOW = 4_096
MAX_REPEAT = 100
MAX_GROUP = 65_536
_WINDOW = 8

_COUNTS = {
    "lanes": range(1, MAX_LANES + 1),
    "window": range(1, MAX_WINDOW + 1),
    "size": range(MAX_POSITIONS + 1),
    "until": UNTILS,
    "group": range(1, MAX_GROUP + 1),
}
KEYS = ("seed", "epoch", *_COUNTS, "range", "repeat", "share", "version")
_NOT_WITH_UNTIL = {
    "size": "until is the number of positions",
    "repeat": "mix the sources with share",
    "range": "choose samples with select/, above the plan",
}


@dataclass(frozen=True, slots=True)
class Plan:
    seed: int
    epoch: int = 0
    lanes: int = 1
    window: int = _WINDOW
    span: tuple[int, int | None] = (0, None)
    """The value of the key `range`. None stands for the dataset's end."""
    repeat: tuple[Fraction, ...] | None = None
    share: tuple[Fraction, ...] | None = None
    size: int | None = None
    """None stands for the dataset's number of samples."""
    version: int = 1
    counts_epochs: bool = field(default=False, compare=False, repr=False)
    """Whether the name has the key `epoch`, which is the sign that another epoch will follow."""


def parse_plan(name: str) -> Plan | PhasedPlan:
    """Raises `BadNameError`. `Epoch` and `Run` make the checks that depend on the dataset."""
    given = parse_pairs(name, "plan", KEYS, "seed=7,lanes=8")
    if "seed" not in given:
        raise BadNameError("a plan needs a seed, as in seed=7,lanes=8")
    numbers = {
        key: parse_number(key, given[key], SEEDS) for key in given if key in ("seed", "epoch")
    }
    numbers |= {key: parse_count(key, given[key], _COUNTS[key]) for key in given if key in _COUNTS}
    usual = "3" if "until" in given else "2" if "share" in given else "1"
    version = parse_version(given.get("version", usual), "plan", 3)
    if (version == 3) != ("until" in given):
        raise BadNameError("a plan is of version 3 if it has the key until, and only then")
    if version == 3:
        return _phased(given, numbers)
    if "group" in given:
        raise BadNameError("group needs until, the number of positions")
    if "share" in given and "repeat" in given:
        raise BadNameError("share and repeat both set the mix of the sources: give one of them")
    if "size" in given and "share" not in given:
        raise BadNameError("size needs share, as in share=0.7+0.3, or share=1 for one source")
    return Plan(
        span=_span(given.get("range", "all")),
        repeat=_repeat(given["repeat"]) if "repeat" in given else None,
        share=parse_share(given["share"]) if "share" in given else None,
        version=version,
        counts_epochs="epoch" in given,
        **numbers,
    )


def _phased(given: dict[str, str], numbers: dict[str, int]) -> PhasedPlan:
    for key, remedy in _NOT_WITH_UNTIL.items():
        if key in given:
            raise BadNameError(f"a plan with until has no {key}: {remedy}")
    first = Phase(numbers["until"], parse_share(given["share"]) if "share" in given else None)
    window = numbers.get("window", -(-_WINDOW // len(first.sources())))
    lanes, group = numbers.get("lanes", 1), numbers.get("group", 1)
    epoch = numbers.get("epoch", 0)
    return PhasedPlan(numbers["seed"], lanes, window, group, (first,), epoch, "epoch" in given)


def _span(text: str) -> tuple[int, int | None]:
    if text.lower() == "all":
        return 0, None
    start, colon, stop = map(str.strip, text.partition(":"))
    if not colon:
        raise BadNameError(f"range must be two sample numbers, as in 0:1000, not {text!r}")
    return parse_count("range", start or "0"), parse_count("range", stop) if stop else None


def _repeat(text: str) -> tuple[Fraction, ...]:
    usage = "repeat takes numbers joined by +, as in 1+0.5+2"
    factors = tuple(parse_decimal(part, usage) for part in text.split("+"))
    if max(factors) > MAX_REPEAT:
        raise BadNameError(f"a factor of repeat is at most {MAX_REPEAT}, not {float(max(factors))}")
    return factors
