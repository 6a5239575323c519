"""The download of a joined shard, which also fetches its rows of the other datasets.

It does all that in its own thread and slot, and never waits for room while it holds some. So joins
cannot block each other, however small the cache is.
"""

import os
import time
from collections.abc import Callable, Container, Sequence
from contextlib import suppress
from typing import TypeVar

import numpy as np
import trio
from numpy.typing import NDArray

from mdsfs.cache.files import AutoClosingFile, settled_identity
from mdsfs.cache.partial import PartialFile
from mdsfs.errors import CacheError, MdsfsError, TryAgainError
from mdsfs.shards.fetch.context import LoadContext, naming_shard
from mdsfs.shards.fetch.download import Blocked, Download
from mdsfs.shards.fetch.find import find
from mdsfs.shards.fetch.wanted import WantedShard
from mdsfs.shards.retry import FetchDeadline
from mdsfs.shards.shard import FileShard, OpenShard

D = TypeVar("D", bound=Download)
T = TypeVar("T")

_POLL_SECONDS = 0.01


class JoinedDownload(Download):
    """Make it on the trio thread. `claimed` has the files that it must not evict."""

    def __init__(
        self,
        wanted: WantedShard,
        keep: Container[str] | None,
        joins: Sequence[LoadContext],
        claimed: Container[str],
    ) -> None:
        super().__init__(wanted, keep)
        self.joined_rows = self._rows
        self._joins = joins
        self._claimed = claimed
        self._part: Download | None = None

    def cancel(self) -> None:
        super().cancel()
        if (part := self._part) is not None:
            part.cancel()

    def _rows(self, join: int, number: int, rows: range) -> tuple[bytes, NDArray[np.uint32]]:
        if (join, number) not in self.wanted.parts:
            self.wanted.parts[join, number] = trio.from_thread.run_sync(self._want, join, number)
        part = self.wanted.parts[join, number]

        def read(shard: OpenShard) -> tuple[bytes, NDArray[np.uint32]]:
            bounds = shard.entry.schema.offsets(shard.read, shard.entry)[rows.start : rows.stop + 1]
            return shard.read(int(bounds[0]), int(bounds[-1] - bounds[0])), bounds - bounds[0]

        try:
            found = self._open(part, is_shared=len(rows) < part.entry.samples).run(read)
        except MdsfsError as error:
            raise naming_shard(self._joins[join].opened.dataset, number, error) from error
        # A reader that goes in order needs it no more after its last row, so it is evicted first.
        with suppress(OSError):
            part.cache.note_uses({part.name: time.time_ns() * (rows.stop < part.entry.samples)})
        return found

    def _want(self, join: int, number: int) -> WantedShard:
        deadline = _PartDeadline(self.wanted.deadline)
        return WantedShard(self._joins[join], number, deadline, self.wanted.ticket)

    def _open(self, part: WantedShard, *, is_shared: bool) -> OpenShard:
        """Caches the shard if other joined shards need it too, and if it evicts no claimed one."""
        while (shard := find(part)) is None:
            part.check_can_download()
            outcome: FileShard | Blocked = Blocked(for_room=True)
            if is_shared:
                with suppress(CacheError):
                    outcome = self._run(Download(part, self._claimed), Download.publish)
            if isinstance(outcome, FileShard):
                return outcome
            if outcome.for_room:
                return self._run(_UncachedDownload(part, None), _UncachedDownload.in_memory)
            part.deadline.reached(outcome.progress)
            self._cancelled.wait(_POLL_SECONDS)
        return shard

    def _run(self, download: D, work: Callable[[D], T]) -> T:
        self._part = download
        if self._cancelled.is_set():
            raise TryAgainError("the download was cancelled")
        try:
            return work(download)
        finally:
            self.wanted.counters.downloaded_bytes += download.transfer.received


class _PartDeadline(FetchDeadline):
    """Counts the progress of one shard apart, and renews the deadline of the joined one."""

    def __init__(self, whole: FetchDeadline) -> None:
        super().__init__(whole.seconds, whole.subject)
        self._whole = whole

    def progress(self) -> None:
        self._whole.progress()

    def stop_clock(self, seconds: float) -> None:
        self._whole.stop_clock(seconds)


class _UncachedDownload(Download):
    def in_memory(self) -> OpenShard:
        wanted, file = self.wanted, AutoClosingFile(os.memfd_create("shard"), "r+")
        scratch = _Scratch(wanted.cache, wanted.name, wanted.entry.raw_size, file)
        try:
            self.fetch_any_form(scratch)
        finally:
            scratch.discard()
        return _MemoryShard(wanted, file)

    def _check_fit(self, raw_size: int) -> None:
        pass


class _Scratch(PartialFile):
    """A file with no name, which takes no room in the cache."""

    def resize(self, raw_size: int, keep: Container[str] | None) -> bool:
        self._raw_size = raw_size
        return True

    def discard(self) -> None:
        self._ended.set()

    def _check_live(self) -> None:
        pass


class _MemoryShard(FileShard):
    def __init__(self, wanted: WantedShard, file: AutoClosingFile) -> None:
        described = wanted.number, wanted.entry, "", wanted.tables
        super().__init__(
            *described, file, settled_identity(file.fileno()), cached=False, local=True
        )

    def is_stale(self) -> bool:
        return False
