"""One shard that is being loaded."""

import fcntl
import os
import time
from dataclasses import replace
from functools import partial

import trio

from mdsfs.cache.files import (
    AutoClosingFile,
    FileIdentity,
    open_private,
    settled_identity,
    try_lock,
)
from mdsfs.cache.folder import shard_name
from mdsfs.cache.trailer import TRAILER_SIZE, Trailer, read_trailer
from mdsfs.errors import ChangedError, DamagedError, MissingError, TryAgainError
from mdsfs.formats.model import ShardTable
from mdsfs.shards.fetch.checking import Checker
from mdsfs.shards.fetch.context import LoadContext
from mdsfs.shards.fetch.slots import Ticket
from mdsfs.shards.fetch.version import VersionRules
from mdsfs.shards.retry import FetchDeadline
from mdsfs.shards.shard import FileShard, OpenShard, StaleError
from mdsfs.shards.versions.restart import ServedVersion
from mdsfs.stores.model import FileInfo, Precondition, Store


class WantedShard:
    """What the steps of one load need. Only the state at the end of `__init__` changes."""

    def __init__(
        self, context: LoadContext, number: int, deadline: FetchDeadline, ticket: Ticket
    ) -> None:
        opened = context.opened
        self.number, self.deadline, self.ticket = number, deadline, ticket
        self.source = opened.dataset.source_of(number)
        self.name = shard_name(opened.dataset, number)
        self.earlier_name = opened.earlier_names.get(self.name)
        """The cached file of an earlier version that may hold the same bytes."""
        self.cache, self.counters, self.trace = opened.cache, opened.counters, opened.trace
        self.slots, self.tables, self.marks = context.slots, context.tables, context.marks
        self.decrypted = opened.decrypted
        scanned_tag = (context.scan.tag(number) if context.scan else "") or None
        self.version = VersionRules(number, context.versions, self.source.not_after, scanned_tag)
        self.checker = Checker(deadline, ticket, opened.trace)
        self.began = time.monotonic_ns()
        self._scan, self._raw_sizes = context.scan, context.raw_sizes

        self.entry = opened.dataset.entry(number)
        if number in context.raw_sizes:
            self.learn_size(context.raw_sizes[number])
        self.wake_up = trio.Event()
        """Setting this makes a load that waits for room or for another process try again."""
        self.needed_download = self.tried_reuse = False
        self.trusts_ranges = True
        self.waits_in_line = True
        """Whether later downloads must let this one have room first."""
        self.other_version: FileIdentity | None = None
        """A cached file under this shard's name that holds another version of it."""
        self.parts: dict[tuple[int, int], WantedShard] = {}
        """The shards that a joined one takes rows from, by the join's number and their own."""

    @classmethod
    def start(cls, context: LoadContext, number: int, *, urgent: bool) -> "WantedShard":
        """Its deadline runs from now."""
        deadline = FetchDeadline(context.opened.options.fetch_timeout, f"shard {number}")
        return cls(context, number, deadline, Ticket(deadline, urgent))

    @property
    def store(self) -> Store:
        assert self.source.store is not None, "nothing asks the store under --offline"
        return self.source.store

    def check_can_download(self) -> None:
        if self.source.store is None:
            raise MissingError(
                "its cached copy may be outdated: warm it again without --offline"
                if self.other_version
                else "it is not in the cache, and --offline forbids fetching it"
            )

    def remember(self, trailer: Trailer, identity: FileIdentity, table: ShardTable) -> None:
        """Notes that this file, which is new under the shard's name, is the version to serve."""
        self.version.remember(ServedVersion(trailer.form, trailer.tag, trailer.xxh3, identity))
        self.tables.put(self.number, table)

    def stat(self, form: int) -> FileInfo:
        """Raises `ChangedError` for a file that was uploaded after this mount began."""
        return self.store.stat(self.entry.forms[form].name, Precondition(self.source.not_after))

    def learn_size(self, raw_size: int) -> None:
        self._raw_sizes[self.number] = raw_size
        self.entry = replace(self.entry, raw_size=raw_size)

    def url(self, form: int = 0) -> str:
        return f"{self.source.url}/{self.entry.forms[form].name}"

    def check_info(self, form: int, info: FileInfo) -> None:
        self.check_size(form, info.size)
        stored = self.entry.forms[form]
        if stored.compression is None and stored.other_size and info.size is not None:
            self.learn_size(info.size)
        if not self.version.fits_scan(info.tag):
            raise ChangedError(
                f"{self.url(form)!r} is not the file that was scanned. Run `mdsfs scan` again."
            )

    def admit(self, shard: OpenShard) -> None:
        def read(offset: int, size: int) -> bytes:
            self.checker.note_checked(offset, offset + size)
            return shard.read(offset, size)

        try:
            if self._scan is not None:
                shard.run(partial(self._scan.admit, read=read))
        except StaleError as error:
            raise TryAgainError(f"cannot compare it with the scan: {error}") from error
        except ChangedError:
            self.tables.drop(self.number)
            raise

    def check_size(self, form: int, size: int | None) -> None:
        expected, other = self.entry.forms[form].size, self.entry.forms[form].other_size
        if size is not None and expected is not None and size not in (expected, other):
            raise DamagedError(
                f"{self.url(form)!r} has {size:,} bytes, but the index says {expected:,}"
            )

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
        return FileShard(
            self.number, self.entry, tag, self.tables, file, identity, cached=cached, local=local
        )
