"""The `key=value,key=value` syntax that selections, packings and plans share.

Every function raises `BadNameError`, with a message that the user sees in the log.
"""

import os
import re
import sys
from collections.abc import Sequence
from fractions import Fraction
from urllib.parse import unquote

from mdsfs.errors import BadNameError

MAX_NAME_BYTES = 1000
MAX_POSITIONS = 10**11
SEEDS = range(1 << 64)

# Python prints a small float with an exponent, and a name is often an f-string.
_DECIMAL = re.compile(r"([0-9]+\.?[0-9]*|\.[0-9]+)(e-?[0-9]{1,2})?", re.IGNORECASE)
_COUNT = re.compile(r"([0-9]+(?:_[0-9]+)*(?:\.[0-9]*)?)(?:e\+?([0-9]{1,2})|([mb]))?", re.IGNORECASE)
_ZEROS = {"m": 6, "b": 9}


def parse_pairs(name: str, kind: str, keys: Sequence[str], example: str) -> dict[str, str]:
    """The keys in lower case, and their values as typed. `kind` is "plan", say."""
    if len(os.fsencode(name)) > MAX_NAME_BYTES:
        raise BadNameError(f"a {kind}'s name has at most {MAX_NAME_BYTES:,} bytes")
    given: dict[str, str] = {}
    for pair in filter(str.strip, name.split(",")):
        key, equals, value = map(str.strip, pair.partition("="))
        key = key.lower()
        if not equals:
            raise BadNameError(f"{pair!r} is not key=value; a {kind} looks like {example}")
        if key not in keys:
            raise BadNameError(f"a {kind} has no key {key!r}; its keys are {', '.join(keys)}")
        if key in given:
            raise BadNameError(f"{key} is given twice")
        given[key] = value
    return given


def parse_number(key: str, text: str, allowed: range | None = None) -> int:
    if not (text.isascii() and text.isdigit()):
        raise BadNameError(f"{key} must be a whole number with no sign, not {text!r}")
    if allowed is not None and int(text) not in allowed:
        raise BadNameError(f"{key} must be from {allowed[0]} to {allowed[-1]}, not {int(text)}")
    return int(text)


def parse_count(key: str, text: str, allowed: range | None = None) -> int:
    """There is no `k`, since people mean 4,096 by `4k` as often as 4,000."""
    if (count := _count(text)) is None:
        raise BadNameError(
            f"{key} must be a whole number with no sign, such as 4096, 1_000_000, 1e6, 1M or 2B, "
            f"not {text!r}"
        )
    return parse_number(key, str(count), allowed)


def _count(text: str) -> int | None:
    if not (found := _COUNT.fullmatch(text.strip())):
        return None
    zeros = _ZEROS[found[3].lower()] if found[3] else int(found[2] or 0)
    count: Fraction = Fraction(found[1].replace("_", "")) * 10**zeros
    return int(count) if count.denominator == 1 else None


def parse_decimal(text: str, usage: str) -> Fraction:
    """An exact fraction: as a float, 0.29 times 100 samples would be 28 of them."""
    if not _DECIMAL.fullmatch(text.strip()):
        raise BadNameError(f"{usage}, not {text!r}")
    if (number := Fraction(text)) > sys.float_info.max:
        raise BadNameError(f"{usage}; {text.strip():.20}... is too large")
    return number


def parse_share(text: str) -> tuple[Fraction, ...]:
    usage = "share takes numbers joined by +, as in 0.7+0.2+0.1"
    # A source's weight may be its count of samples or of tokens.
    weights = tuple(parse_decimal(str(_count(part) or part), usage) for part in text.split("+"))
    if not any(weights):
        raise BadNameError("share needs at least one figure above 0")
    return weights


def parse_version(text: str, kind: str, latest: int) -> int:
    version = parse_number("version", text)
    if not 1 <= version <= latest:
        raise BadNameError(f"there is no version {version} of a {kind}; the latest is {latest}")
    return version


def parse_label(key: str, text: str) -> str:
    """The name of one column or list. As in the tree, a lone `%` is the empty name."""
    text = text.strip()
    if not text:
        raise BadNameError(f"{key} needs a name")
    if "+" in text:
        raise BadNameError(f"{key} takes one name; write a + in a name as %2B")
    return "" if text == "%" else unquote(text, errors="surrogateescape")


def quote_names(names: Sequence[str]) -> str:
    """The first few of a dataset's names, made safe for a message."""
    return ", ".join(f"{name!r:.80}" for name in names[:20]) + ", ..." * (len(names) > 20)
