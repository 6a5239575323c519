"""Works on several things at once, as when one read waits for several shards."""

from collections.abc import Awaitable, Callable, Sequence
from contextvars import ContextVar
from typing import TypeVar

import trio

T = TypeVar("T")

current_reader = ContextVar[object | None]("current_reader", default=None)
"""The same in all the tasks that work for one read, so that their waits are counted once."""


async def together(items: Sequence[T], visit: Callable[[T], Awaitable[None]], at_once: int) -> None:
    """Visits the items in order, `at_once` at a time. The first failure ends all the visits."""
    todo, reader = iter(items), object()
    errors: list[Exception] = []

    async def work() -> None:
        current_reader.set(reader)
        try:
            for item in todo:
                await visit(item)
                await trio.lowlevel.checkpoint()  # A million visits may pass without a wait.
        except Exception as error:
            errors.append(error)
            nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        for _ in range(min(at_once, len(items))):
            nursery.start_soon(work)
    if errors:
        raise errors[0]
