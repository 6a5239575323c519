"""Chooses the type of a CSV column from its first cells, and parses cells."""

import re
from collections.abc import Callable, Sequence

Parser = Callable[[str], object]
"""Raises a `ValueError` that says what the column holds."""

_NO_VALUE = {"", "na", "n/a", "#n/a", "null", "none", "\\n"}
_BOOLEANS = {"true": True, "false": False}
_MAX_INTEGER = (1 << 63) - 1

is_number = re.compile(
    r"(?P<integer>0|-?[1-9][0-9]{0,18})|-?(?:(?:0|[1-9][0-9]*)?\.[0-9]+(?:e[-+]?[0-9]{1,3})?"
    r"|[1-9]e[-+]?[0-9]{1,3}|inf(?:inity)?)|nan",
    re.IGNORECASE,
).fullmatch
_is_code = re.compile(r"[+0][0-9]+|-?[0-9]{19,}").fullmatch
"""Such as a postcode, a telephone number or a hash, which would not survive as a number."""
_is_local_number = re.compile(
    r"[-\u2212(]?\d+(?:(?:[,.'\s]\d{3})*[,\uff0e]\d+|(?:[,'\s]\d{3})*\.\d+)[-)]?"
).fullmatch
"""Such as 1,234.5 and 0,5, of which we cannot tell the value."""
_is_grouped = re.compile(r"-?[1-9][0-9]{0,2}\.[0-9]{3}").fullmatch


def parser_for(cells: Sequence[str]) -> Parser:
    """Mostly numbers make a column of numbers, so that an odd cell is named and not let through."""
    values = [cell for cell in map(str.strip, cells) if cell.lower() not in _NO_VALUE]
    if values and all(value.lower() in _BOOLEANS for value in values):
        return parse_boolean
    numbers = sum(bool(is_number(value) or _is_local_number(value)) for value in values)
    if 2 * numbers <= len(values) or any(_is_code(v) and not _fits(v) for v in values):
        return parse_text
    return parse_number


def may_be_thousands(cells: Sequence[str]) -> bool:
    with_points = [cell.strip() for cell in cells if "." in cell]
    return bool(with_points) and all(map(_is_grouped, with_points))


def parse_text(cell: str) -> str | None:
    return cell or None


def parse_number(cell: str) -> int | float | None:
    if found := is_number(cell := cell.strip()):
        if not found["integer"]:
            return float(cell)
        if abs(number := int(cell)) <= _MAX_INTEGER:
            return number
    elif cell.lower() in _NO_VALUE:
        return None
    raise ValueError("numbers such as -1234.5")


def parse_boolean(cell: str) -> bool | None:
    if (cell := cell.strip().lower()) in _BOOLEANS or cell in _NO_VALUE:
        return _BOOLEANS.get(cell)
    raise ValueError("true and false")


def _fits(digits: str) -> bool:
    return bool(is_number(digits)) and abs(int(digits)) <= _MAX_INTEGER
