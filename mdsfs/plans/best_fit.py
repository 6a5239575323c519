"""Best-fit decreasing: each document, longest first, goes to the fullest row that has room for it.

Of several such rows, it goes to the one that took a document last. docs/orders.md specifies this,
so the result can never change.
"""

from bisect import bisect_left, insort
from collections.abc import Iterable, Sequence

from mdsfs.runtime.workers import Channel, GoneError, Worker

Histogram = tuple[list[int], list[int]]
"""The sizes of a shard's documents, largest first, and how many documents have each size."""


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
    worker = Worker(_count_rows, in_background=True)
    try:
        worker.send(length)
        for histogram in shards:
            worker.send(histogram)
        worker.send(None)
        rows: list[int] = worker.receive()
    except GoneError:
        raise ChildProcessError(f"it ended with status {worker.process.wait()}") from None
    finally:
        worker.stop()
    return rows


def _count_rows(daemon: Channel) -> None:
    """It answers only at the end of its input, so the daemon never waits between two shards."""
    length = daemon.receive()
    daemon.send([best_fit(length, *shard)[0] for shard in iter(daemon.receive, None)])
