"""What all the loads of one process share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol, TypeVar

import trio

from mdsfs.cache.decrypted import DecryptedNote
from mdsfs.cache.folder import CacheFolder, shard_name
from mdsfs.cache.marks import UnconfirmedMarks
from mdsfs.cache.space import room_for
from mdsfs.dataset.joined import Dataset
from mdsfs.errors import MdsfsError
from mdsfs.formats.model import Read
from mdsfs.options import FILES_PER_DOWNLOAD, Options
from mdsfs.runtime.journal import Journal
from mdsfs.runtime.memory import MemoryCache
from mdsfs.shards.claims import Claims
from mdsfs.shards.fetch.slots import DownloadSlots
from mdsfs.shards.open_files import share_descriptors
from mdsfs.shards.retry import retry_in_thread
from mdsfs.shards.shard import OpenShard, Tables
from mdsfs.shards.uses import Uses
from mdsfs.shards.versions.restart import ServedVersions
from mdsfs.watch.counters import Counters
from mdsfs.watch.trace import Trace

T = TypeVar("T")
RecentSamples = MemoryCache[tuple[int, int], bytes]
"""Samples that --range-reads has fetched. `stat` and `read` each need the bytes."""


@dataclass(frozen=True, slots=True)
class OpenDataset:
    """One version of a dataset, and what a process needs in order to work on it."""

    dataset: Dataset
    cache: CacheFolder
    options: Options
    counters: Counters
    trace: Trace
    journal: Journal | None
    earlier_names: Mapping[str, str]
    """For a shard's name in the cache, the file of an earlier version that may hold its bytes."""
    decrypted: DecryptedNote

    async def request(
        self, call: Callable[[Callable[[int], None]], T], *, for_reader: bool = False
    ) -> T:
        """Makes a request that belongs to no shard, as `retry_in_thread` does."""
        return await retry_in_thread(call, self.options, self.counters, for_reader=for_reader)


class ScanCheck(Protocol):
    """Keeps a mount from serving a shard that differs from the one that was scanned."""

    def tag(self, shard: int) -> str:
        """The tag (ETag) that the shard must have, or "" if only `admit` can decide."""

    def admit(self, shard: OpenShard, read: Read) -> None:
        """Raises `ChangedError` for a loaded shard that must not be served. It blocks."""


class LoadContext:
    """The state that all loads of a process share."""

    def __init__(
        self, opened: OpenDataset, scan: ScanCheck | None, slots: DownloadSlots | None = None
    ) -> None:
        self.opened = opened
        self.scan = scan
        self.slots = slots or DownloadSlots(opened.options.max_downloads)
        # The journal need not pin their shards, since it pins the joined ones.
        others = (replace(opened, dataset=other, journal=None) for other in opened.dataset.joins)
        self.joins: list[LoadContext] = [LoadContext(other, None, self.slots) for other in others]
        each = FILES_PER_DOWNLOAD if opened.options.files else 1
        self.descriptors = share_descriptors(opened.options.max_downloads, each)
        self.searches = trio.CapacityLimiter(self.descriptors.searches)
        self.uses = Uses(opened.dataset, opened.cache)
        self.claims = Claims(partial(room_for, opened.dataset))
        self.marks = UnconfirmedMarks(opened.cache)
        self.tables = Tables(48 << 20, lambda t: t.nbytes + 600 * (1 + len(t.columns)))
        self.recent_samples = RecentSamples(32 << 20, lambda sample: len(sample) + 256)
        self.versions = ServedVersions(opened.journal)
        self.raw_sizes: dict[int, int] = {}
        """The true sizes of shards whose index gives only an estimate."""

    def claimed_names(self) -> frozenset[str]:
        """The files in the cache that a prefetch must not evict."""
        return frozenset(shard_name(self.opened.dataset, number) for number in self.claims)


def naming_shard(dataset: Dataset, number: int, error: Exception) -> MdsfsError:
    """The same error, with a message that names the shard."""
    kind = type(error) if isinstance(error, MdsfsError) else MdsfsError
    url = f"{dataset.source_of(number).url}/{dataset.entry(number).forms[0].name}"
    return kind(f"shard {number} ({url!r}): {error}")
