"""Makes a thing once, while the other tasks that need it wait."""

from collections.abc import Awaitable, Callable, Hashable
from typing import TypeVar

import trio

T = TypeVar("T")


class Once:
    """For the trio thread. It keeps no results: each user has its own place for them."""

    def __init__(self) -> None:
        self._being_made: dict[Hashable, trio.Event] = {}

    async def get(
        self, key: Hashable, find: Callable[[], T | None], make: Callable[[], Awaitable[T]]
    ) -> T:
        """Returns what `find` finds, or else calls `make`, which must store it for `find`.

        Only one `make` runs at a time for each key. If it fails or is cancelled, the next task
        that is waiting calls its own.
        """
        await self.wait(key)
        if (found := find()) is not None:
            return found
        self._being_made[key] = trio.Event()
        try:
            return await make()
        finally:
            self._being_made.pop(key).set()

    async def wait(self, key: Hashable) -> None:
        """Returns when nothing is being made for this key, which may be at once."""
        while (made := self._being_made.get(key)) is not None:
            await made.wait()
