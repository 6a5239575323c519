"""Keeps what the views work out about their files, since a `File` lives for one request only."""

from collections.abc import Awaitable, Callable, Hashable
from typing import Any, Protocol, TypeVar

from mdsfs.runtime.memory import MemoryCache
from mdsfs.runtime.once import Once


class Layout(Protocol):
    @property
    def nbytes(self) -> int: ...


L = TypeVar("L", bound=Layout)

_USUAL_BYTES = 48 << 20
_ENTRY_BYTES = 1024
_IDLE_SECONDS = 60.0
_LARGE_BYTES = 4 << 20
"""A larger entry is held until it is released, so that a few readers do not evict each other's."""


class Layouts:
    """One cache for all views. It is for the trio thread."""

    def __init__(self) -> None:
        self._cache = MemoryCache[Hashable, Any](
            _USUAL_BYTES, lambda layout: layout.nbytes + _ENTRY_BYTES, idle_seconds=_IDLE_SECONDS
        )
        self._once = Once()
        self.get, self.release, self.drop = self._cache.get, self._cache.release, self._cache.drop

    def put(self, key: Hashable, layout: L) -> L:
        self._cache.put(key, layout)
        if layout.nbytes > _LARGE_BYTES:
            self._cache.hold(key)
        return layout

    async def get_or_make(self, key: Hashable, make: Callable[[], Awaitable[L]]) -> L:
        """The kernel sends a file's reads in parallel. They all wait for one call of `make`."""

        async def make_and_keep() -> L:
            return self.put(key, await make())

        return await self._once.get(key, lambda: self.get(key), make_and_keep)
