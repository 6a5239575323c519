"""Shows progress on standard error: a bar on a terminal, and plain lines elsewhere."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta

from mdsfs.watch.wording import size_text

LINE_SECONDS = 10


@contextmanager
def progress(label: str, total: int, *, in_bytes: bool = False) -> Iterator[Callable[[int], None]]:
    """Yields a function that any thread may tell how many more shards, or bytes, are done."""
    from rich.console import Console
    from rich.progress import Progress, TextColumn

    on_terminal, next_line = sys.stderr.isatty(), 0.0
    columns = (*Progress.get_default_columns()[:3], TextColumn("{task.fields[text]}"))
    bar = Progress(*columns, console=Console(stderr=True), redirect_stdout=False)
    bar.add_task(label, total=total, text="")
    (task,) = bar.tasks

    def advance(amount: int) -> None:
        nonlocal next_line
        was_finished = task.finished
        bar.advance(task.id, amount)
        done = min(int(task.completed), total)
        text = f"{done:,} of {total:,} shards"
        if in_bytes:
            rate = done / max(task.elapsed or 0, 1e-3)
            left = timedelta(seconds=round((total - done) / rate)) if rate else "?"
            text = f"{size_text(done)} of {size_text(total)}, {size_text(rate)}/s, {left} left"
        bar.update(task.id, text=text)
        if not (on_terminal or was_finished) and (done == total or time.monotonic() >= next_line):
            next_line = time.monotonic() + LINE_SECONDS
            print(f"{label}: {text}", file=sys.stderr, flush=True)

    with bar if on_terminal else nullcontext():
        yield advance
        if total:
            advance(total)
