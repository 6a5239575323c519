"""Ending promptly on a signal, even with a thread stuck in a download that cannot be cancelled."""

import os
import signal
import threading
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import NoReturn

import trio

GRACE_SECONDS = 2


def stop_signals() -> list[signal.Signals]:
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, *([] if under_nohup else [signal.SIGHUP])]


async def until_signal(
    work: Callable[[], Awaitable[None]], on_signal: Callable[[int], None]
) -> None:
    """Run `work`, and cancel it on the first signal."""

    async def listen(signals: AsyncIterator[int]) -> None:
        on_signal(await anext(signals))
        working.cancel()
        # trio delivers unread signals again at the end, which would spoil the exit status.
        async for _ in signals:
            pass

    working = trio.CancelScope()
    with trio.open_signal_receiver(*stop_signals()) as signals:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(listen, signals)
            with working:
                await work()
            nursery.cancel_scope.cancel()


def after_grace(leave: Callable[[], NoReturn]) -> None:
    """Cut short a clean-up that drags on. The cache is made to survive kill -9, so this is safe."""
    timer = threading.Timer(GRACE_SECONDS, leave)
    timer.daemon = True
    timer.start()


def die_of(signum: int) -> NoReturn:
    """A shell ends its script after Ctrl-C only if the command really died of the signal."""
    if threading.current_thread() is threading.main_thread():
        signal.signal(signum, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signum])
        signal.raise_signal(signum)
    os._exit(128 + signum)
