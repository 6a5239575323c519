"""Ending promptly on a signal, even with a thread stuck in a download that cannot be cancelled."""

import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import NoReturn

import trio

from mdsfs.relay.process.signals import GRACE_SECONDS


async def until_signal(
    work: Callable[[], Awaitable[None]], on_signal: Callable[[int], None], wanted: Sequence[int]
) -> None:
    """Run `work`, and cancel it on the first signal."""

    async def listen(signals: AsyncIterator[int]) -> None:
        on_signal(await anext(signals))
        working.cancel()
        # trio delivers unread signals again at the end, which would spoil the exit status.
        async for _ in signals:
            pass

    working = trio.CancelScope()
    with trio.open_signal_receiver(*wanted) as signals:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(listen, signals)
            with working:
                await work()
            nursery.cancel_scope.cancel()


def after_grace(leave: Callable[[], NoReturn]) -> None:
    """Cut short a clean-up that drags on."""
    timer = threading.Timer(GRACE_SECONDS, leave)
    timer.daemon = True
    timer.start()
