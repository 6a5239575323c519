"""Shows progress on standard error: a bar on a terminal, and plain lines elsewhere."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from mdsfs.watch.wording import size_text

LINE_SECONDS = 10
_REDRAW_SECONDS = 0.5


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


@contextmanager
def byte_progress(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """Shows the rate and the time left. Any thread may report bytes to the function it yields."""
    lock, ended, on_terminal = threading.Lock(), threading.Event(), sys.stderr.isatty()
    done, began = 0, time.monotonic()

    def advance(size: int) -> None:
        nonlocal done
        with lock:
            done = min(done + size, total)

    def show() -> None:
        rate = done / max(time.monotonic() - began, 1e-3)
        left = timedelta(seconds=round((total - done) / rate)) if rate else "?"
        line = f"{label}: {size_text(done)} of {size_text(total)}, {size_text(rate)}/s, {left} left"
        sys.stderr.write(f"{line}\x1b[K\r" if on_terminal else f"{line}\n")
        sys.stderr.flush()

    def keep_showing() -> None:
        while not ended.wait(_REDRAW_SECONDS if on_terminal else LINE_SECONDS):
            show()

    ticker = threading.Thread(target=keep_showing, daemon=True)
    ticker.start()
    try:
        yield advance
        if total:
            advance(total)
            show()
    finally:
        ended.set()
        ticker.join()
        sys.stderr.write("\n" * on_terminal)


def _plain_lines(label: str, total: int) -> Callable[[], None]:
    done, next_line = 0, 0.0

    def advance() -> None:
        nonlocal done, next_line
        done += 1
        if done == total or time.monotonic() >= next_line:
            print(f"{label}: {done:,} of {total:,} shards", file=sys.stderr, flush=True)
            next_line = time.monotonic() + LINE_SECONDS

    return advance
