"""The counters of one process. Only the trio thread writes them, except where a field notes it."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field


@dataclass(slots=True)
class Transfer:
    """A download in progress."""

    shard: int
    url: str
    size: int | None
    started: float
    """A `time.monotonic` value."""
    received: int = 0
    """Written by the thread that downloads."""


@dataclass(slots=True)
class Counters:
    opens: int = 0
    served_bytes: int = 0
    failed_requests: int = 0
    hits: int = 0
    """Uses of a shard that did not have to wait for a download."""
    misses: int = 0
    downloads: int = 0
    downloaded_bytes: int = 0
    raw_bytes: int = 0
    """The size of the downloaded shards once they are decompressed."""
    repeated_downloads: int = 0
    """Downloads of a shard that this process has fetched before."""
    retries: int = 0
    evictions: int = 0
    cache_bytes: int = 0
    """This and `cache_budget` are written by the threads that work on the cache folder."""
    cache_budget: int = 0
    waited_seconds: float = 0.0
    """The total of the waits for a shard that have ended."""
    waits: dict[object, float] = field(default_factory=dict)
    """The `time.monotonic` start of each wait for a shard that has not ended."""
    transfers: dict[int, Transfer] = field(default_factory=dict)
    advice: dict[str, str] = field(default_factory=dict)
    """Warnings that stay in the status for as long as they apply, by topic."""
    edited_lists: dict[str, str] = field(default_factory=dict)
    """For each list whose file now holds other samples, why a new job must not use it."""
    refresh_edited_lists: Callable[[], Awaitable[None]] | None = None
