"""Best-fit decreasing: each document, longest first, goes to the fullest row that has room for it.

Of several such rows, it goes to the one that took a document last. docs/orders.md specifies this,
so the result can never change. This file also runs as a program, and so imports nothing of mdsfs.
"""

import os
import pickle
import subprocess
import sys
from bisect import bisect_left, insort
from collections.abc import Iterable, Sequence
from contextlib import suppress

Histogram = tuple[list[int], list[int]]
"""The sizes of a shard's documents, largest first, and how many documents have each size."""

_NICENESS = 5


def best_fit(
    length: int, sizes: Sequence[int], counts: Sequence[int]
) -> tuple[int, list[int], list[int]]:
    """Places `counts[i]` documents of `sizes[i]` tokens. No size may be over `length`.

    Returns the number of rows, the rows in the order in which they took documents, and how many
    documents each of those took. Equal rows take equal documents in one step, so that a million
    short documents cost little more than a thousand.
    """
    rooms, opened = [length], 0
    stacks: dict[int, list[int]] = {}  # The rows that have each of the `rooms`.
    takers: list[int] = []
    taken: list[int] = []
    for size, count in zip(sizes, counts, strict=True):
        while count:
            place = bisect_left(rooms, size)
            room = rooms[place]
            each = room // size
            if each > count:
                each = count
            if room == length:
                rows = list(range(opened, opened + count // each))
                opened += len(rows)
            elif len(rows := stacks[room]) * each <= count:
                del stacks[room], rooms[place]
                rows.reverse()
            else:
                stack, rows = rows, rows[: -(count // each) - 1 : -1]
                del stack[-len(rows) :]
            takers += rows
            taken += [each] * len(rows)
            count -= each * len(rows)
            room -= each * size
            if room in stacks:
                stacks[room] += rows
            elif room:
                stacks[room] = rows
                insort(rooms, room)
    return opened, takers, taken


def count_rows(length: int, shards: Iterable[Histogram]) -> list[int]:
    """Returns the rows that each shard needs. Raises `OSError` if the counting process dies.

    Counting can take minutes. A thread would hold the GIL all that time, and every read and
    download in the daemon would have to wait for it again after each system call.
    """
    command, pipe = [sys.executable, "-I", "-S", __file__, str(length)], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, start_new_session=True) as process:
        assert process.stdin is not None
        try:
            for histogram in shards:
                pickle.dump(histogram, process.stdin)
            output = process.communicate()[0]
        except BaseException:
            process.kill()
            with suppress(BrokenPipeError):
                process.stdin.close()
            raise
    if process.returncode:
        raise ChildProcessError(f"it ended with status {process.returncode}")
    return list(map(int, output.split()))


def _count_rows_of_input(length: int) -> None:
    """It answers only at the end of its input, so the daemon never waits between two shards."""
    os.nice(_NICENESS)
    rows = []
    with suppress(EOFError):
        while True:
            rows.append(best_fit(length, *pickle.load(sys.stdin.buffer))[0])
    with open(sys.stdout.fileno(), "w", closefd=False) as output:
        print(*rows, file=output)


if __name__ == "__main__":
    with suppress(BrokenPipeError, pickle.UnpicklingError):  # The daemon has gone.
        _count_rows_of_input(int(sys.argv[1]))
