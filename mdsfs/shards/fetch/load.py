"""Loads one shard: from a local source, else from the cache, else from its store."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

import trio

from mdsfs.shards.fetch.context import LoadContext
from mdsfs.shards.fetch.download import Blocked, Download
from mdsfs.shards.fetch.find import find
from mdsfs.shards.fetch.joined import JoinedDownload
from mdsfs.shards.fetch.ranged import open_ranged
from mdsfs.shards.fetch.wanted import WantedShard
from mdsfs.shards.retry import in_thread, retry
from mdsfs.shards.shard import FileShard, OpenShard

T = TypeVar("T")

# Other processes cannot wake us up, so a load that waits for one of them polls.
_FIRST_POLL_SECONDS = 0.005
_READER_POLL_SECONDS = 0.05
_PREFETCH_POLL_SECONDS = 0.5
_STALLED_SECONDS = 5.0


async def load(context: LoadContext, wanted: WantedShard, *, by_ranges: bool) -> OpenShard:
    async def attempt() -> OpenShard | Blocked:
        if (found := await find_in_thread(context, wanted)) is not None:
            return found
        wanted.check_can_download()
        wanted.needed_download = True
        if by_ranges and (
            ranged := await in_thread(partial(open_ranged, wanted, context.recent_samples))
        ):
            await in_thread(partial(wanted.admit, ranged))
            return ranged
        had_before = bool(wanted.version.served and wanted.version.served.xxh3)
        outcome = await run_download(context, wanted, Download.publish)
        if isinstance(outcome, FileShard):
            wanted.counters.downloads += 1
            wanted.counters.raw_bytes += outcome.entry.raw_size
            wanted.counters.repeated_downloads += had_before
            await in_thread(partial(wanted.admit, outcome))
        return outcome

    return await keep_trying(wanted, attempt)


async def run_download(
    context: LoadContext, wanted: WantedShard, work: Callable[[Download], T | Blocked]
) -> T | Blocked:
    """Waits for one of the --max-downloads slots, and then runs `work` in a thread."""
    counters = wanted.counters
    async with context.slots.hold(wanted.ticket):
        keep = None if wanted.ticket.urgent else context.claimed_names()
        download = (
            JoinedDownload(wanted, keep, context.joins, context.claimed_names())
            if context.joins
            else Download(wanted, keep)
        )
        counters.transfers[wanted.number] = download.transfer
        try:
            return await in_thread(partial(work, download))
        except trio.Cancelled:
            download.cancel()
            raise
        finally:
            counters.transfers.pop(wanted.number, None)
            counters.downloaded_bytes += download.transfer.received
    return Blocked(for_room=False)  # This was a prefetch, and a reader needed its slot.


async def keep_trying(wanted: WantedShard, attempt: Callable[[], Awaitable[T | Blocked]]) -> T:
    """Retries failures, and waits for other downloads for as long as those make progress."""
    deadline, ticket = wanted.deadline, wanted.ticket
    # Another process's progress is counted apart from ours, since our own download starts from
    # zero if that process dies.
    furthest_elsewhere = 0

    async def until_unblocked() -> T:
        nonlocal furthest_elsewhere
        pause, last_progress = _FIRST_POLL_SECONDS, 0
        while isinstance(outcome := await attempt(), Blocked):
            if outcome.for_room:
                deadline.cause = "the cache has no room; raise --cache-size"
                if outcome.progress > last_progress:
                    deadline.renew()
                # If the downloads that hold the room have stalled, this load leaves the line. At
                # its head it would hold up smaller shards, for which there is room.
                wanted.waits_in_line = trio.current_time() - deadline.renewed < _STALLED_SECONDS
                last_progress = outcome.progress
                if ticket.urgent:
                    wanted.slots.stop_a_prefetch()
            else:
                deadline.cause = "another process is downloading it"
                if outcome.progress > furthest_elsewhere:
                    furthest_elsewhere = outcome.progress
                    deadline.progress()
            pause = min(pause, _READER_POLL_SECONDS if ticket.urgent else _PREFETCH_POLL_SECONDS)
            with trio.move_on_after(pause):
                await wanted.wake_up.wait()
            wanted.wake_up, pause = trio.Event(), 2 * pause
        return outcome

    return await retry(until_unblocked, deadline, wanted.counters)


async def find_in_thread(context: LoadContext, wanted: WantedShard) -> FileShard | None:
    return await in_thread(partial(find, wanted), context.searches)
