"""The process's heap, and one memory budget that all its in-memory caches draw from."""

import ctypes
import math
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import suppress
from pathlib import Path
from typing import Any, Generic, TypeVar
from weakref import WeakSet

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")

TOTAL_BYTES = 384 << 20
_HOLD_SECONDS = 60.0

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_libc = ctypes.CDLL(None)
_IS_GLIBC = hasattr(_libc, "malloc_trim")


def use_one_heap(largest_reused: int = 12 << 20) -> None:
    """Keeps a busy process's resident size from creeping up. Call it before any thread starts.

    By default glibc gives threads up to eight heaps a core, and each keeps the holes that megabyte
    buffers leave between small objects. Python allocates under one lock anyway, so one heap costs
    no speed, and only the first heap can be trimmed whole.
    """
    if _IS_GLIBC:
        _libc.mallopt(_M_ARENA_MAX, 1)
        # Otherwise a buffer that is freed goes back to the kernel, and the next one faults it in.
        _libc.mallopt(_M_MMAP_THRESHOLD, largest_reused)
        _libc.mallopt(_M_TRIM_THRESHOLD, 4 * largest_reused)


def trim_heap() -> None:
    """Gives the heap's free pages back to the kernel."""
    if _IS_GLIBC:
        _libc.malloc_trim(ctypes.c_size_t(0))


def cgroup_memory_limit(root: Path = Path("/")) -> float:
    """Gives the lowest limit on this process's cgroup and those above it, or infinity."""
    limits = [math.inf]
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            name = "memory.limit_in_bytes" if controllers else "memory.max"  # Version 1, or 2.
            for group in Path(f".{path}"), *Path(f".{path}").parents:
                with suppress(OSError, ValueError):  # No limit is spelt "max".
                    file = root / "sys/fs/cgroup" / controllers / group / name
                    limits.append(int(file.read_text()))
    return min(limits)


class MemoryBudget:
    def __init__(self, total_bytes: int) -> None:
        self.total_bytes = total_bytes
        self.lock = threading.RLock()
        self.caches = WeakSet["MemoryCache[Any, Any]"]()

    def used_bytes(self) -> int:
        with self.lock:
            return sum(cache.used_bytes for cache in self.caches)


BUDGET = MemoryBudget(TOTAL_BYTES)


class MemoryCache(Generic[K, V]):
    """A thread-safe LRU cache that keeps to `usual_bytes`, except for entries that are held.

    Held entries may grow until the whole budget is used. With a fixed size, work whose entries
    do not fit together, such as a window of shards with millions of tiny samples, would build
    each of them again for every batch. The newest entry is always kept, however large.

    An entry that has not been used for `idle_seconds` goes when the next one comes.
    """

    def __init__(
        self,
        usual_bytes: int,
        cost: Callable[[V], int],
        budget: MemoryBudget = BUDGET,
        *,
        idle_seconds: float = math.inf,
    ) -> None:
        self.used_bytes = 0
        self._usual_bytes = usual_bytes
        self._idle_seconds = idle_seconds
        self._cost = cost
        self._budget = budget
        self._lock = budget.lock
        self._entries: dict[K, tuple[V, int]] = {}
        self._idle = OrderedDict[K, float]()
        self._held_at = OrderedDict[K, float]()
        with self._lock:
            budget.caches.add(self)

    def peek(self, key: K) -> V | None:
        """Gives the entry without counting that as a use."""
        entry = self._entries.get(key)
        return None if entry is None else entry[0]

    def get(self, key: K) -> V | None:
        with self._lock:
            if key in self._idle:
                self._idle[key] = time.monotonic()
                self._idle.move_to_end(key)
            elif key in self._held_at:
                return self.hold(key)
            return self.peek(key)

    def hold(self, key: K) -> V | None:
        """Like `get`, for work that will need the entry again. A minute with no use ends it."""
        with self._lock:
            if key in self._entries:
                self._idle.pop(key, None)
                self._held_at[key] = time.monotonic()
                self._held_at.move_to_end(key)
            return self.peek(key)

    def release(self, key: K) -> None:
        """Ends a hold, and makes the entry the next one to be evicted."""
        with self._lock:
            if (used := self._held_at.pop(key, None)) is not None:
                # The times must stay in order, since `_make_room` looks only at the first.
                self._idle[key] = min(used, next(iter(self._idle.values()), used))
                self._idle.move_to_end(key, last=False)

    def put(self, key: K, value: V) -> None:
        cost = self._cost(value)
        with self._lock:
            was_held = key in self._held_at
            self.drop(key)
            self._make_room(cost)
            self._entries[key] = value, cost
            self._idle[key] = time.monotonic()
            self.used_bytes += cost
            if was_held:
                self.hold(key)

    def drop(self, key: K) -> None:
        with self._lock:
            if (entry := self._entries.pop(key, None)) is not None:
                self._idle.pop(key, None)
                self._held_at.pop(key, None)
                self.used_bytes -= entry[1]

    def _make_room(self, cost: int) -> None:
        expired = time.monotonic() - _HOLD_SECONDS
        while self._held_at and next(iter(self._held_at.values())) < expired:
            self.release(next(iter(self._held_at)))
        unused = time.monotonic() - self._idle_seconds
        while self._idle and (
            self.used_bytes > self._usual_bytes or next(iter(self._idle.values())) < unused
        ):
            self.drop(next(iter(self._idle)))
        while (used := self._budget.used_bytes()) and used + cost > self._budget.total_bytes:
            victim = max(
                self._budget.caches, key=lambda cache: (bool(cache._idle), cache.used_bytes)
            )
            victim.drop(next(iter(victim._idle or victim._held_at)))
