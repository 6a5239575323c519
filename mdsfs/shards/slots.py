"""Shares --max-downloads out: what a reader is waiting for goes before any prefetch."""

import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import trio

from mdsfs.shards.retry import Patience


@dataclass(eq=False, slots=True)
class Ticket:
    """One fetch's place in the queue."""

    patience: Patience
    urgent: bool
    _turn: trio.Event = field(default_factory=trio.Event)
    _scope: trio.CancelScope = field(default_factory=trio.CancelScope)


class Slots:
    def __init__(self, count: int) -> None:
        self._count = count
        self._queue: list[Ticket] = []
        self._holders: list[Ticket] = []
        self._last_progress = -math.inf

    @asynccontextmanager
    async def hold(self, ticket: Ticket) -> AsyncIterator[None]:
        """Wait for a slot. A prefetch's block is cancelled if a reader needs its slot."""
        ticket._turn, ticket._scope = trio.Event(), trio.CancelScope()
        self._queue.append(ticket)
        try:
            self._deal()
            await self._wait(ticket)
            with ticket._scope:
                yield
        finally:
            (self._holders if ticket._turn.is_set() else self._queue).remove(ticket)
            self._last_progress = max(self._last_progress, ticket.patience.progressed)
            self._deal()

    def promote(self, ticket: Ticket) -> None:
        """A reader has begun to wait for what was a prefetch."""
        if not ticket.urgent:
            ticket.urgent = True
            ticket.patience.renew()
            ticket.patience.start_over()
            self._deal()

    def stop_a_prefetch(self) -> None:
        """Cancel the prefetch that began last, as it has least to lose."""
        for holder in reversed(self._holders):
            if not holder.urgent and not holder._scope.cancel_called:
                holder._scope.cancel()
                return

    async def _wait(self, ticket: Ticket) -> None:
        """Time in the queue counts against the deadline only while no download gets further."""
        while not ticket._turn.is_set():
            with trio.move_on_after(ticket.patience.seconds / 10):
                await ticket._turn.wait()
            latest = max([self._last_progress, *(h.patience.progressed for h in self._holders)])
            if latest > ticket.patience.renewed:
                ticket.patience.renew()

    def _deal(self) -> None:
        self._queue.sort(key=lambda ticket: not ticket.urgent)
        while self._queue and len(self._holders) < self._count:
            self._holders.append(self._queue.pop(0))
            self._holders[-1]._turn.set()
        leaving = sum(holder._scope.cancel_called for holder in self._holders)
        for _ in range(sum(ticket.urgent for ticket in self._queue) - leaving):
            self.stop_a_prefetch()
