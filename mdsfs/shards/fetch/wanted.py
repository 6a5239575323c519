"""One shard that is being loaded, and the rules on which version of it is acceptable."""

import fcntl
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol, TypeVar

import trio
import xxhash

from mdsfs.cache.decrypted import DecryptedNote
from mdsfs.cache.files import (
    AutoClosingFile,
    FileIdentity,
    open_private,
    settled_identity,
    try_lock,
)
from mdsfs.cache.folder import CacheFolder, shard_name
from mdsfs.cache.marks import UnconfirmedMarks
from mdsfs.cache.space import room_for
from mdsfs.cache.trailer import TRAILER_SIZE, Trailer, read_trailer
from mdsfs.dataset.joined import Dataset
from mdsfs.errors import ChangedError, DamagedError, MdsfsError, MissingError, TryAgainError
from mdsfs.formats.model import Read, ShardTable
from mdsfs.options import FILES_PER_DOWNLOAD, Options
from mdsfs.runtime.journal import Journal
from mdsfs.runtime.memory import MemoryCache
from mdsfs.shards.claims import Claims
from mdsfs.shards.fetch.slots import DownloadSlots, Ticket
from mdsfs.shards.open_files import share_descriptors
from mdsfs.shards.retry import FetchDeadline, retry_in_thread
from mdsfs.shards.shard import FileShard, OpenShard, StaleError, Tables
from mdsfs.shards.uses import Uses
from mdsfs.shards.versions.restart import ServedVersion, ServedVersions
from mdsfs.stores.model import FileInfo, Precondition, Store
from mdsfs.watch.counters import Counters
from mdsfs.watch.trace import Trace

T = TypeVar("T")
BLOCK = 1 << 20
_checks_at_once = threading.Semaphore(4)
"""Checking a shard takes a few megabytes, and hundreds of readers may each need a shard checked."""
_reader_checks, _prefetch_checks = threading.Semaphore(2), threading.Semaphore(1)
"""The usual, lower limits. More checks at once would be slower, since they contend for the GIL."""
_TURN_SECONDS = 0.25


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
        self.recent_samples = MemoryCache[tuple[int, int], bytes](32 << 20, lambda s: len(s) + 256)
        """Samples that --range-reads has fetched. `stat`, `open` and `read` each need the bytes."""
        self.versions = ServedVersions(opened.journal)
        self.raw_sizes: dict[int, int] = {}
        """The true sizes of shards whose index gives only an estimate."""

    def claimed_names(self) -> frozenset[str]:
        """The files in the cache that a prefetch must not evict."""
        return frozenset(shard_name(self.opened.dataset, number) for number in self.claims)


class WantedShard:
    """The state of one load, which lasts across its attempts."""

    def __init__(self, context: LoadContext, number: int, *, urgent: bool) -> None:
        opened = context.opened
        self.context, self.number = context, number
        self.cache, self.counters, self.trace = opened.cache, opened.counters, opened.trace
        self.source = opened.dataset.source_of(number)
        self.entry = opened.dataset.entry(number)
        if number in context.raw_sizes:
            self.learn_size(context.raw_sizes[number])
        self.name = shard_name(opened.dataset, number)
        self.scanned_tag = (context.scan.tag(number) if context.scan else "") or None
        self.deadline = FetchDeadline(opened.options.fetch_timeout, f"shard {number}")
        self.ticket = Ticket(self.deadline, urgent)
        self.wake_up = trio.Event()
        """Setting this makes a load that waits for room or for another process try again."""
        self.needed_download = self.tried_reuse = False
        self.trusts_ranges = True
        self.began = time.monotonic_ns()
        self.waits_in_line = True
        """Whether later downloads must let this one have room first."""
        self.other_version: FileIdentity | None = None
        """A cached file under this shard's name that holds another version of it."""
        self.parts: dict[tuple[int, int], WantedShard] = {}
        """The shards that a joined one takes rows from, by the join's number and their own."""

    @property
    def store(self) -> Store:
        assert self.source.store is not None, "nothing asks the store under --offline"
        return self.source.store

    @property
    def served(self) -> ServedVersion | None:
        return self.context.versions.get(self.number)

    def check_can_download(self) -> None:
        if self.source.store is None:
            raise MissingError(
                "its cached copy may be outdated: warm it again without --offline"
                if self.other_version
                else "it is not in the cache, and --offline forbids fetching it"
            )

    def remember(self, version: ServedVersion) -> None:
        self.context.versions.put(self.number, version)

    def learn_size(self, raw_size: int) -> None:
        self.context.raw_sizes[self.number] = raw_size
        self.entry = replace(self.entry, raw_size=raw_size)

    def url(self, form: int = 0) -> str:
        return f"{self.source.url}/{self.entry.forms[form].name}"

    def precondition(self, form: int) -> Precondition:
        served = self.served
        return Precondition(
            self.source.not_after, served.tag if served and served.form == form else ""
        )

    def accepts(self, trailer: Trailer) -> bool:
        """Whether a cached file agrees with the scan, and with what this mount has served."""
        served = self.served
        if self.scanned_tag not in (None, trailer.tag):
            return False
        if served is not None and served.xxh3:
            return served.xxh3 == trailer.xxh3
        return served is None or served.form != trailer.form or served.tag == trailer.tag

    def check_info(self, form: int, info: FileInfo) -> None:
        self.check_size(form, info.size)
        stored = self.entry.forms[form]
        if stored.compression is None and stored.other_size and info.size is not None:
            self.learn_size(info.size)
        if self.scanned_tag not in (None, info.tag):
            raise ChangedError(
                f"{self.url(form)!r} is not the file that was scanned. Run `mdsfs scan` again."
            )

    def admit(self, shard: OpenShard) -> None:
        def read(offset: int, size: int) -> bytes:
            self.note_checked(offset, offset + size)
            return shard.read(offset, size)

        try:
            if self.context.scan is not None:
                shard.run(partial(self.context.scan.admit, read=read))
        except StaleError as error:
            raise TryAgainError(f"cannot compare it with the scan: {error}") from error
        except ChangedError:
            self.context.tables.drop(self.number)
            raise

    def check_size(self, form: int, size: int | None) -> None:
        expected, other = self.entry.forms[form].size, self.entry.forms[form].other_size
        if size is not None and expected is not None and size not in (expected, other):
            raise DamagedError(
                f"{self.url(form)!r} has {size:,} bytes, but the index says {expected:,}"
            )

    def check_file(self, shard: FileShard) -> tuple[ShardTable, str]:
        """Checks the structure and hashes every byte, in one pass. Gives the table and the xxh3."""
        digest, hashed = xxhash.xxh3_128(), 0

        def read(offset: int, size: int) -> bytes:
            nonlocal hashed
            while hashed < offset:  # A whole block, since large samples are read in many bits.
                read(hashed, min(BLOCK, max(self.entry.raw_size, offset) - hashed))
            data = shard.read(offset, size)
            if offset + size > hashed:
                digest.update(memoryview(data)[hashed - offset :])
                self.note_checked(hashed, offset + size)
                hashed = offset + size
            return data

        with self._checking():
            table = self.entry.schema.table(read, self.entry)
            read(self.entry.raw_size, 0)
        return table, digest.hexdigest()

    def check_structure(self, shard: FileShard) -> ShardTable:
        """For a file that was hashed as it was written. It reads little of large samples."""
        furthest = 0

        def read(offset: int, size: int) -> bytes:
            nonlocal furthest
            if offset + size > furthest:
                self.note_checked(furthest, offset + size)
                furthest = offset + size
            return shard.read(offset, size)

        with self._checking():
            return self.entry.schema.table(read, self.entry)

    @contextmanager
    def _checking(self) -> Iterator[None]:
        with (
            _turn_to_check(self.ticket.urgent),
            self.trace.span("check", "cache", shard=self.number),
        ):
            yield

    def note_checked(self, start: int, stop: int) -> None:
        """Checking a large file counts as progress, once for every 32 MiB."""
        if start >> 25 != stop >> 25:
            self.deadline.progress()

    def open_cached(self, name: str) -> tuple[FileShard | None, Trailer | None]:
        """Opens a cached file and pins it, if it can. The trailer is None if it is damaged."""
        try:
            file = open_private(self.cache.shard_path(name), os.O_RDWR)
        except FileNotFoundError:
            return None, None
        # The lock's holder is a direct reader, or an eviction, which the checks will notice.
        try_lock(file, fcntl.LOCK_SH)
        raw_size = self.entry.raw_size
        if self.entry.unpack:
            raw_size = max(0, os.fstat(file.fileno()).st_size - TRAILER_SIZE)
        trailer = read_trailer(file.fileno(), raw_size)
        if not trailer or trailer.name != name or not 0 <= trailer.form < len(self.entry.forms):
            return self.open(file, "", cached=True), None
        if self.entry.unpack:
            self.learn_size(raw_size)
        return self.open(file, trailer.tag, cached=True), trailer

    def open(
        self, file: AutoClosingFile, tag: str, *, cached: bool, local: bool = True
    ) -> FileShard:
        """Wraps a file that will be checked before it is used."""
        identity = settled_identity(file.fileno())
        return self._shard(file, identity, tag, cached, self.cache.is_local if cached else local)

    def open_published(self, file: AutoClosingFile, identity: FileIdentity, tag: str) -> FileShard:
        """Wraps a new file in the cache, which had this `identity` when it passed its checks."""
        return self._shard(file, identity, tag, True, self.cache.is_local)

    def _shard(
        self, file: AutoClosingFile, identity: FileIdentity, tag: str, cached: bool, local: bool
    ) -> FileShard:
        tables = self.context.tables
        return FileShard(
            self.number, self.entry, tag, tables, file, identity, cached=cached, local=local
        )


@contextmanager
def _turn_to_check(urgent: bool) -> Iterator[None]:
    """Waits for a turn, but only briefly, since a huge shard or a slow disk may be holding it."""
    turns = _reader_checks if urgent else _prefetch_checks
    with ExitStack() as stack:
        if turns.acquire(timeout=_TURN_SECONDS):
            stack.callback(turns.release)
        with _checks_at_once:
            yield


def naming_shard(dataset: Dataset, number: int, error: Exception) -> MdsfsError:
    """The same error, with a message that names the shard."""
    kind = type(error) if isinstance(error, MdsfsError) else MdsfsError
    url = f"{dataset.source_of(number).url}/{dataset.entry(number).forms[0].name}"
    return kind(f"shard {number} ({url!r}): {error}")
