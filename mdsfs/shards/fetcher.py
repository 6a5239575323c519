"""Gets a shard by whatever way works, under the retry policy and --max-downloads."""

from collections.abc import Callable, Container
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

import numpy as np
import trio

from mdsfs.errors import CacheError, DeniedError, MalformedError, MissingError, TryAgainError
from mdsfs.formats.model import MALFORMED, ShardTable
from mdsfs.options import Options
from mdsfs.shards.at_hand import open_cached, open_in_place
from mdsfs.shards.download import Attempt, Blocked
from mdsfs.shards.ranged import RangedShard, RecentSamples
from mdsfs.shards.retry import Patience, in_thread, persist
from mdsfs.shards.shard import FileShard, OpenShard
from mdsfs.shards.slots import Slots, Ticket
from mdsfs.shards.target import Holdings, Known, Target
from mdsfs.stores.model import Guard
from mdsfs.watch.counters import Counters

T = TypeVar("T")

_FIRST_POLL = 0.005
_LONGEST_POLL = {True: 0.05, False: 0.5}
"""By urgency. Other processes cannot wake us, so we look again."""


@dataclass(eq=False, slots=True)
class Errand:
    target: Target
    ticket: Ticket
    downloaded: bool = False
    """Whether it has had to wait for a download, ours or another process's."""
    furthest_elsewhere: int = 0
    nudge: trio.Event = field(default_factory=trio.Event)


class Fetcher:
    def __init__(
        self,
        held: Holdings,
        options: Options,
        counters: Counters,
        in_use: Callable[[], Container[str]],
    ) -> None:
        self._held = held
        self._timeout = options.fetch_timeout
        self._counters = counters
        self._in_use = in_use
        self._slots = Slots(options.max_downloads)
        self._recent = RecentSamples()

    def errand(self, number: int, scanned_tag: str | None, *, urgent: bool) -> Errand:
        patience = Patience(self._timeout, f"shard {number}")
        target = Target(self._held, number, scanned_tag, patience)
        return Errand(target, Ticket(patience, urgent))

    def promote(self, errand: Errand) -> None:
        self._slots.promote(errand.ticket)
        errand.nudge.set()

    async def at_hand(self, errand: Errand) -> FileShard | None:
        """One try, and no download."""
        try:
            return await in_thread(
                lambda: open_in_place(errand.target) or open_cached(errand.target)
            )
        except OSError as error:
            raise CacheError(f"cannot read in {self._held.folder.root}: {error}") from error

    async def get(self, errand: Errand, *, by_ranges: bool) -> OpenShard:
        target = errand.target

        async def attempt() -> OpenShard:
            poll = _Poll(errand)
            while True:
                if (found := await self.at_hand(errand)) is not None:
                    return found
                if target.source.store is None:
                    raise MissingError(
                        "its cached copy may be outdated: warm it again without --offline"
                        if target.passed_over
                        else "it is not in the cache, and --offline forbids fetching it"
                    )
                errand.downloaded = True
                if by_ranges and (ranged := await in_thread(partial(self._ranged, target))):
                    return ranged
                had_before = target.known is not None and bool(target.known.xxh3)
                outcome = await self._run(
                    errand, lambda one: partial(one.download, self._to_keep(errand))
                )
                if isinstance(outcome, FileShard):
                    self._counters.downloads += 1
                    self._counters.repeated_downloads += had_before
                    return outcome
                await poll.after(outcome, self._slots)

        return await persist(attempt, errand.ticket.patience, self._counters)

    async def verify(self, errand: Errand) -> ShardTable:
        async def attempt() -> ShardTable:
            poll = _Poll(errand)
            while isinstance(outcome := await self._run(errand, lambda one: one.verify), Blocked):
                await poll.after(outcome, self._slots)
            return outcome

        return await persist(attempt, errand.ticket.patience, self._counters)

    def _to_keep(self, errand: Errand) -> Container[str] | None:
        return None if errand.ticket.urgent else self._in_use()

    async def _run(
        self, errand: Errand, plan: Callable[[Attempt], Callable[[], T | Blocked]]
    ) -> T | Blocked:
        async with self._slots.hold(errand.ticket):
            attempt = Attempt(errand.target)
            self._counters.transfers[errand.target.number] = attempt.transfer
            try:
                return await in_thread(plan(attempt))
            except trio.Cancelled:
                attempt.call_off()
                raise
            finally:
                self._counters.transfers.pop(errand.target.number, None)
                self._counters.downloaded_bytes += attempt.transfer.received
        return Blocked(False, 0)  # A reader needed this prefetch's slot.

    def _ranged(self, target: Target) -> RangedShard | None:
        """Runs in a thread. None unless the store has the raw form, and any scan is of that."""
        form = len(target.entry.forms) - 1
        stored = target.entry.forms[form]
        if stored.compression is not None or target.store.local_path(stored.name) is not None:
            return None
        with suppress(MissingError, DeniedError):
            stamp = target.store.stat(stored.name, target.guard(form))
            if target.scanned_tag in (None, stamp.tag):
                target.check_stamp(form, stamp)
                if target.known is None:
                    target.remember(Known(form, stamp.tag))

                def fetch(span: range) -> bytes:
                    return trio.from_thread.run(self._span, target, form, stamp.tag, span)

                tables = self._held.tables
                return RangedShard(
                    target.number, target.entry, stamp.tag, tables, fetch, self._recent
                )
        return None

    async def _span(self, target: Target, form: int, tag: str, span: range) -> bytes:
        patience = Patience(self._timeout)
        guard = Guard(target.source.not_after, tag)

        def fetch() -> bytes:
            data = bytearray()
            with target.store.get(target.entry.forms[form].name, guard, span) as download:
                target.check_stamp(form, download.stamp)
                for chunk in download.chunks:
                    data += chunk
                    patience.reached(len(data))
                    if len(data) > len(span):
                        break
            if len(data) != len(span):
                raise TryAgainError(f"the store sent {len(data):,} bytes for {len(span):,}")
            return bytes(data)

        async def attempt() -> bytes:
            async with self._slots.hold(Ticket(patience, urgent=True)):
                data = await in_thread(fetch)
            self._counters.downloaded_bytes += len(data)
            return data

        return await persist(attempt, patience, self._counters)


class _Poll:
    """Waits for another download. While that one gets further, so do we."""

    def __init__(self, errand: Errand) -> None:
        self._errand = errand
        self._pause = _FIRST_POLL
        self._mark = 0

    async def after(self, blocked: Blocked, slots: Slots) -> None:
        errand, ticket = self._errand, self._errand.ticket
        if not blocked.for_room:
            # Counted apart from our own, which starts from nothing if that process dies.
            if blocked.mark > errand.furthest_elsewhere:
                errand.furthest_elsewhere = blocked.mark
                ticket.patience.moved()
            ticket.patience.cause = "another process is downloading it"
        else:
            ticket.patience.cause = "the cache has no room; raise --cache-size"
            if blocked.mark > self._mark:
                ticket.patience.renew()
            self._mark = blocked.mark
            if ticket.urgent:
                slots.stop_a_prefetch()
        with trio.move_on_after(min(self._pause, _LONGEST_POLL[ticket.urgent])):
            await errand.nudge.wait()
        errand.nudge = trio.Event()
        self._pause = min(2 * self._pause, 1.0)


def check_values(table: ShardTable, first_sample: int) -> None:
    for name, column in table.columns.items():
        bad = np.flatnonzero(column.file_sizes == MALFORMED)
        if bad.size:
            raise MalformedError(
                f"{bad.size:,} of its values in column {name!r} do not follow their encoding, "
                f"the first in sample {first_sample + int(bad[0])}"
            )
