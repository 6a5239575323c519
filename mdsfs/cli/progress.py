"""Shows progress on standard error: a bar on a terminal, and plain lines elsewhere."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

LINE_SECONDS = 10


@contextmanager
def progress(label: str, total: int) -> Iterator[Callable[[], None]]:
    """Yields a function to call each time one of the `total` shards is done."""
    if not sys.stderr.isatty():
        yield _plain_lines(label, total)
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress, TextColumn

    columns = (*Progress.get_default_columns(), MofNCompleteColumn(), TextColumn("shards"))
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as bar:
        task = bar.add_task(label, total=total)
        yield lambda: bar.advance(task)


def _plain_lines(label: str, total: int) -> Callable[[], None]:
    done, next_line = 0, 0.0

    def advance() -> None:
        nonlocal done, next_line
        done += 1
        if done == total or time.monotonic() >= next_line:
            print(f"{label}: {done:,} of {total:,} shards", file=sys.stderr, flush=True)
            next_line = time.monotonic() + LINE_SECONDS

    return advance
