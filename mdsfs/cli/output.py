"""What commands print on standard output."""

import json
from collections.abc import Sequence

import click

from mdsfs.watch.wording import printable

_SHOWN_PARTS = 10


def say(line: str = "") -> None:
    click.echo(printable(line))


def say_json(document: object) -> None:
    click.echo(json.dumps(document, indent=2))


def parts_text(numbers: Sequence[int], parts: int) -> str:
    shown = ", ".join(f"{number}/{parts}" for number in numbers[:_SHOWN_PARTS])
    return shown + f" and {len(numbers) - _SHOWN_PARTS:,} more" * (len(numbers) > _SHOWN_PARTS)


def say_table(rows: Sequence[Sequence[str]], indent: int = 0) -> None:
    """Rows are never wrapped or truncated, so that paths can be copied and grepped."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        say(" " * indent + "  ".join(map(str.ljust, row, widths)).rstrip())
