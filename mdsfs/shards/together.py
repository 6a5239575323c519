"""Lets one read wait for several shards at once."""

from collections.abc import Awaitable, Callable, Sequence
from contextvars import ContextVar

import trio

current_reader = ContextVar[object | None]("current_reader", default=None)
"""The same in all the tasks that work for one read, so that their waits are counted once."""


async def together(
    numbers: Sequence[int], visit: Callable[[int], Awaitable[None]], at_once: int
) -> None:
    """Visits the shards in order, `at_once` at a time. The first failure ends all the visits."""
    todo, reader = iter(numbers), object()
    errors: list[Exception] = []

    async def work() -> None:
        current_reader.set(reader)
        try:
            for number in todo:
                await visit(number)
        except Exception as error:
            errors.append(error)
            nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        for _ in range(min(at_once, len(numbers))):
            nursery.start_soon(work)
    if errors:
        raise errors[0]
