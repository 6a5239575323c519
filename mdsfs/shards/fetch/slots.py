"""Hands out the --max-downloads slots. A shard that a reader waits for goes before a prefetch."""

import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

import trio

from mdsfs.shards.retry import FetchDeadline

_MAX_EXTRA_SLOTS = 15
"""Each extra slot of a split download buffers a range, so this bounds the memory that they take."""


@dataclass(eq=False, slots=True)
class Ticket:
    """One fetch's place in the queue."""

    deadline: FetchDeadline
    urgent: bool
    """Whether a reader has asked for the shard. Otherwise it is a prefetch."""
    _slots: int = 0
    _turn: trio.Event = field(default_factory=trio.Event)
    _scope: trio.CancelScope = field(default_factory=trio.CancelScope)


class DownloadSlots:
    def __init__(self, count: int) -> None:
        self._count = count
        self._queue: list[Ticket] = []
        self._holders: list[Ticket] = []
        self._last_progress = -math.inf
        self._token = trio.lowlevel.current_trio_token()

    @asynccontextmanager
    async def hold(self, ticket: Ticket) -> AsyncIterator[None]:
        """Waits for a slot. A prefetch's block is cancelled if a reader needs its slot."""
        ticket._turn, ticket._scope = trio.Event(), trio.CancelScope()
        self._queue.append(ticket)
        try:
            self._hand_out()
            await self._wait(ticket)
            with ticket._scope:
                yield
        finally:
            (self._holders if ticket._turn.is_set() else self._queue).remove(ticket)
            self._last_progress = max(self._last_progress, ticket.deadline.progressed)
            self._hand_out()

    def promote(self, ticket: Ticket) -> None:
        """Makes a prefetch urgent, because a reader has begun to wait for its shard."""
        if not ticket.urgent:
            ticket.urgent = True
            ticket.deadline.renew()
            ticket.deadline.start_over()
            self._hand_out()

    def stop_a_prefetch(self) -> None:
        """Cancels the prefetch that began last, since it has the least to lose."""
        for holder in reversed(self._holders):
            if not holder.urgent and not holder._scope.cancel_called:
                holder._scope.cancel()
                return

    def has_waiting_reader(self) -> bool:
        """Whether a shard that a reader needs is queued for a slot. Any thread may call this."""
        return any(ticket.urgent for ticket in self._queue.copy())

    def resize_from_thread(self, ticket: Ticket, busy: int, wanted: int) -> int:
        """Gives a download that uses `busy` slots as many as it may have, up to `wanted`."""
        with suppress(trio.RunFinishedError):
            resize = self._resize
            return trio.from_thread.run_sync(resize, ticket, busy, wanted, trio_token=self._token)
        return 1

    def _resize(self, ticket: Ticket, busy: int, wanted: int) -> int:
        if ticket not in self._holders:
            return 1
        others = [holder for holder in self._holders if holder is not ticket]
        taken = sum(holder._slots for holder in others)
        readers = 1 + sum(other.urgent for other in (*others, *self._queue))
        # A stalled download keeps its slots, yet a reader of another shard must be able to start.
        # So one slot is left free, unless a prefetch, which can be cancelled, holds a slot.
        spare = self._count > 2 and all(holder.urgent for holder in others)
        allowed = min(
            self._count - taken - spare,
            self._count // readers,
            1 + _MAX_EXTRA_SLOTS - (taken - len(others)),
        )
        ticket._slots = max(1, busy, min(wanted, allowed))
        self._hand_out()
        return ticket._slots

    async def _wait(self, ticket: Ticket) -> None:
        """Time in the queue counts against the deadline only while all downloads are stalled."""
        while not ticket._turn.is_set():
            with trio.move_on_after(ticket.deadline.seconds / 10):
                await ticket._turn.wait()
            latest = max([self._last_progress, *(h.deadline.progressed for h in self._holders)])
            if latest > ticket.deadline.renewed:
                ticket.deadline.renew()

    def _hand_out(self) -> None:
        self._queue.sort(key=lambda ticket: not ticket.urgent)
        while self._queue and sum(holder._slots for holder in self._holders) < self._count:
            self._holders.append(self._queue.pop(0))
            self._holders[-1]._slots = 1
            self._holders[-1]._turn.set()
        leaving = sum(holder._scope.cancel_called for holder in self._holders)
        for _ in range(sum(ticket.urgent for ticket in self._queue) - leaving):
            self.stop_a_prefetch()
