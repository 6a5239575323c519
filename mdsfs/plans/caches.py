"""The in-memory cache for what this package computes."""

from collections.abc import Hashable
from typing import Protocol, TypeVar

from cachetools import TTLCache

from mdsfs.runtime.memory import MemoryCache

_RECENT_KEYS = 1024
_RECENT_SECONDS = 120


class _Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


V = TypeVar("V", bound=_Sized)


class GrowingCache(MemoryCache[Hashable, V]):
    """Grows past its usual size, within the budget, when evicted entries are soon put back.

    Readers visit their plans and shards in turn. In a cache of fixed size, one entry too many
    would then make every visit a miss.
    """

    def __init__(self, usual_bytes: int, entry_bytes: int = 1024) -> None:
        """`entry_bytes` is added to each entry's cost, which bounds the number of tiny ones."""
        super().__init__(usual_bytes, lambda value: value.nbytes + entry_bytes)
        self._recent: TTLCache[int, None] = TTLCache(_RECENT_KEYS, _RECENT_SECONDS)

    def put(self, key: Hashable, value: V) -> None:
        with self._lock:
            super().put(key, value)
            if hash(key) in self._recent:
                self.hold(key)
            self._recent[hash(key)] = None
