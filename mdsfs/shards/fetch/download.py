"""One attempt to bring a shard from its store into the cache, decompressing it as it arrives."""

import threading
import time
from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

import xxhash

from mdsfs.cache.files import identity_of
from mdsfs.cache.folder import DISK_FULL, cache_failure
from mdsfs.cache.partial import PartialFile, partial_name, progress_of, start_partial
from mdsfs.cache.space import footprint
from mdsfs.cache.trailer import Trailer
from mdsfs.errors import (
    CacheError,
    ChangedError,
    DamagedError,
    DeniedError,
    MdsfsError,
    MissingError,
    TryAgainError,
)
from mdsfs.formats.compression import decompress
from mdsfs.formats.hashes import Digests
from mdsfs.formats.model import Incoming, JoinedRows, ShardTable
from mdsfs.shards.fetch.stream import stream_file
from mdsfs.shards.fetch.wanted import WantedShard
from mdsfs.shards.shard import FileShard, StaleError
from mdsfs.stores.chunks import CHUNK_BYTES
from mdsfs.watch.counters import Transfer

T = TypeVar("T")

_REPORT_SECONDS = 0.05


@dataclass(frozen=True, slots=True)
class Blocked:
    """Another download is fetching the shard, or holds the room. `progress` is its byte count."""

    for_room: bool
    progress: int = 0


@dataclass(frozen=True, slots=True)
class Fetched:
    form: int
    tag: str
    xxh3: str
    table: ShardTable
    uploaded: int


class _NoRoomError(Exception):
    """Other downloads hold the room for now."""


class Download:
    """The methods block, but return `Blocked` instead of waiting for another download.

    For a prefetch, `keep` has the claimed shards, which it must not evict. For a reader it is None.
    """

    joined_rows: JoinedRows | None = None

    def __init__(self, wanted: WantedShard, keep: Container[str] | None) -> None:
        self.wanted = wanted
        self._cache = wanted.cache
        self._keep = keep
        self._partial: PartialFile | None = None
        self._cancelled = threading.Event()
        size = wanted.entry.forms[0].size
        self.transfer = Transfer(wanted.number, wanted.url(), size, time.monotonic())

    def publish(self) -> FileShard | Blocked:
        """Puts the shard in the cache, and returns it pinned by `flock`."""
        return self.with_partial_file(
            lambda partial: self.keep(partial, self.fetch_any_form(partial)), unless_published=True
        )

    def cancel(self) -> None:
        """Frees the room of a download whose thread may be stuck in the store. Never blocks."""
        self._cancelled.set()
        if (partial := self._partial) is not None:
            threading.Thread(target=partial.discard, daemon=True).start()

    def with_partial_file(
        self, work: Callable[[PartialFile], T], *, unless_published: bool
    ) -> T | Blocked:
        """Locks the shard's partial file, reserves its room, and runs `work`."""
        wanted, cache = self.wanted, self._cache
        try:
            partial = self._partial = start_partial(cache, wanted.name, wanted.entry.raw_size)
            if partial is None:
                return Blocked(False, progress_of(cache, partial_name(wanted.name)))
            try:
                wanted.decrypted.write()
                self._check_fit(wanted.entry.raw_size)
                if self._cancelled.is_set() or (unless_published and self._was_just_published()):
                    return Blocked(False)
                in_line = self._keep is None and wanted.waits_in_line
                if partial.reserve(self._keep, wanted.began if in_line else None):
                    with suppress(_NoRoomError):
                        return work(partial)
                return Blocked(True, sum(progress_of(cache, name) for name in cache.downloads))
            finally:
                self._partial = None
                partial.discard()
        except (FileNotFoundError, StaleError) as error:
            raise TryAgainError("the cache folder was emptied during the download") from error
        except OSError as error:
            if error.errno in DISK_FULL:
                # A copy-on-write disk can fill up in spite of our reservation.
                with suppress(OSError), cache.ledger() as ledger:
                    cache.evict_one(ledger, self._keep)
            raise cache_failure(f"cannot write in {cache.root}", error) from error

    def _check_fit(self, raw_size: int) -> None:
        if (needed := footprint(raw_size)) > self._cache.granted:
            raise CacheError(f"it needs {needed:,} bytes of cache. Raise --cache-size.")

    def _was_just_published(self) -> bool:
        with suppress(FileNotFoundError):
            status = self._cache.shard_path(self.wanted.name).stat()
            return identity_of(status) != self.wanted.other_version
        return False

    def fetch_any_form(self, partial: PartialFile) -> Fetched:
        wanted, served = self.wanted, self.wanted.version.served
        forms = sorted(range(len(wanted.entry.forms)), key=lambda f: not served or f != served.form)
        errors: list[MdsfsError] = []
        for form in forms:
            # Without permission to list the bucket, S3 says "denied" of a form that is absent.
            try:
                fetched = self.fetch(partial, form)
                break
            except (MissingError, DeniedError, DamagedError) as error:
                errors.append(error)
                wanted.deadline.bytes_discarded()
            except ChangedError as error:
                # A local source is scanned in its raw form. Under --copy-local the compressed form
                # is tried first, and differs from the scan, so the raw form gets a try too.
                if wanted.version.scanned_tag is None or served or form == forms[-1]:
                    raise
                errors.append(error)
        else:
            raise next((error for error in errors if isinstance(error, DamagedError)), errors[0])
        if served is not None and served.xxh3 not in ("", fetched.xxh3):
            kind = DamagedError if fetched.tag and fetched.tag == served.tag else ChangedError
            raise kind(f"{wanted.url(form)!r} differs from the copy that this mount has served")
        return fetched

    def keep(self, partial: PartialFile, fetched: Fetched) -> FileShard:
        """Publishes what `fetch` has last written to the file."""
        wanted, form = self.wanted, fetched.form
        wanted.marks.mark_confirmed(wanted.name)
        wanted.marks.mark_unconfirmed(wanted.source.version, before=fetched.uploaded)
        identity = partial.publish(trailer := Trailer(wanted.name, form, fetched.tag, fetched.xxh3))
        wanted.remember(trailer, identity, fetched.table)
        return wanted.open_published(partial.file, identity, fetched.tag)

    def fetch(self, partial: PartialFile, form: int) -> Fetched:
        """Writes one form of the shard to the file, decompressed, and checks it."""
        wanted, transfer, stored = self.wanted, self.transfer, self.wanted.entry.forms[form]
        transfer.url, transfer.size, transfer.received = wanted.url(form), stored.size, 0
        raw_digests = Digests(wanted.entry.raw_hashes)
        stored_digests = Digests(stored.hashes if stored.compression else {})
        kept_digest = xxhash.xxh3_128()

        def counted(chunks: Iterator[bytes]) -> Iterator[bytes]:
            report_at = 0.0
            for chunk in chunks:
                if self._cancelled.is_set():
                    raise TryAgainError("the download was cancelled")
                transfer.received += len(chunk)
                # A report wakes the serving loop, which costs more than a full chunk's own work.
                if len(chunk) < CHUNK_BYTES or time.monotonic() > report_at:
                    report_at = time.monotonic() + _REPORT_SECONDS
                    wanted.deadline.reached(transfer.received)
                    partial.show_progress(transfer.received)
                stored_digests.update(chunk)
                yield chunk

        with (
            wanted.trace.span("fetch", "store", shard=wanted.number),
            stream_file(wanted, form, self._cancelled) as (info, chunks),
        ):
            offset, incoming = 0, counted(chunks)
            wanted.check_info(form, info)
            with wanted.trace.span("decompress", "cache", shard=wanted.number):
                for block in self._decompressed(partial, form, incoming):
                    raw_digests.update(block)
                    kept_digest.update(block)
                    partial.write(block, offset)
                    offset += len(block)
            for _ in incoming:  # The store's checksum is compared only past the last chunk.
                pass
        wanted.check_size(form, transfer.received)
        stored_digests.check()
        raw_digests.check()
        table = wanted.checker.check_structure(wanted.open(partial.file, info.tag, cached=True))
        return Fetched(form, info.tag, kept_digest.hexdigest(), table, info.modified or 0)

    def _note_progress(self) -> None:
        if self._cancelled.is_set():
            raise TryAgainError("the download was cancelled")
        self.wanted.deadline.progress()

    def _decompressed(
        self, partial: PartialFile, form: int, chunks: Iterator[bytes]
    ) -> Iterator[bytes]:
        entry = self.wanted.entry
        if entry.unpack is None:
            return decompress(entry.forms[form].compression, chunks, entry.raw_size)
        incoming = Incoming(entry.forms[form], chunks, self._note_progress, self.joined_rows)
        raw_size, blocks = entry.unpack(incoming)
        self._check_fit(raw_size)
        self.wanted.learn_size(raw_size)
        if not partial.resize(raw_size, self._keep):
            raise _NoRoomError
        return blocks
