"""Runs the asynchronous part of a command that mounts nothing."""

import logging
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, TypeVar

from mdsfs.cli.progress import progress
from mdsfs.errors import CacheError, MdsfsError, TryAgainError
from mdsfs.options import Options
from mdsfs.relay.process.signals import die_of, stop_signals
from mdsfs.watch.counters import Counters
from mdsfs.watch.trace import Trace

if TYPE_CHECKING:
    from mdsfs.shards.opening import OpenDataset
    from mdsfs.shards.provider import Shards

log = logging.getLogger(__name__)

T = TypeVar("T")

_UNANSWERED = 8


def run(work: Callable[[], Awaitable[T]]) -> T:
    """Like `trio.run`, but Ctrl-C ends the process promptly and without a traceback."""
    import trio

    from mdsfs.daemon.stopping import after_grace, until_signal
    from mdsfs.runtime.memory import use_one_heap

    use_one_heap()
    results: list[T] = []
    signals: list[int] = []

    async def keep_result() -> None:
        results.append(await work())

    def on_signal(signum: int) -> None:
        signals.append(signum)
        after_grace(lambda: die_of(signum))

    trio.run(until_signal, keep_result, on_signal, stop_signals())
    if signals:
        die_of(signals[0])
    return results[0]


def run_on_shards(
    sources: Sequence[str],
    options: Options,
    work: Callable[["OpenDataset", "Shards"], Awaitable[T]],
) -> T:
    from mdsfs.shards.opening import open_dataset, open_shards

    async def main() -> T:
        async with (
            open_dataset(sources, options, Counters(), Trace(options.trace)) as opened,
            open_shards(opened) as shards,
        ):
            return await work(opened, shards)

    return run(main)


async def visit_shards(
    opened: "OpenDataset",
    doing: str,
    numbers: Sequence[int],
    work: Callable[[int], Awaitable[object]],
) -> int:
    """Work on each shard, with a show of progress. Names those that fail, and gives their count."""
    from mdsfs.shards.together import together

    failures = unanswered = 0

    async def visit(number: int) -> None:
        nonlocal failures, unanswered
        try:
            await work(number)
            unanswered = 0
        except CacheError:
            raise
        except MdsfsError as error:
            failures += 1
            name = f"shard {number} ({opened.dataset.entry(number).forms[0].name!r}): "
            named = str(error).startswith(f"shard {number} ")
            log.error("%s%s", "" if named else name, error, extra={"always": True})
            unanswered += isinstance(error, TryAgainError)
            # In an outage, each of the remaining shards would wait out --fetch-timeout too.
            if unanswered >= max(_UNANSWERED, opened.options.max_downloads):
                raise TryAgainError(f"gave up {doing}: the store is not answering") from error
        advance(1)

    with progress(doing, len(numbers)) as advance:
        await together(numbers, visit, opened.options.max_downloads)
    return failures
