"""One attempt to bring a shard from its store into the cache, decompressing as it arrives."""

import threading
import time
from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from mdsfs.cache.folder import DISK_FULL
from mdsfs.cache.part import Part, claim, progress_of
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
from mdsfs.formats.model import ShardTable
from mdsfs.shards.checks import examine
from mdsfs.shards.shard import FileShard, StaleError
from mdsfs.shards.target import Known, Target
from mdsfs.watch.counters import Transfer

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Blocked:
    """Another download has the shard, or the room. `mark` grows as that one gets further."""

    for_room: bool
    mark: int


@dataclass(frozen=True, slots=True)
class _Arrived:
    tag: str
    xxh3: str
    table: ShardTable
    uploaded: int


class _NoRoomError(Exception):
    """Others hold the room for now."""


class Attempt:
    """Its methods block, but never wait for another download."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._folder = target.held.folder
        self._part: Part | None = None
        self._keep: Container[str] | None = None
        self._called_off = False
        self.transfer = Transfer(
            target.number, target.url(), target.entry.forms[0].size, time.monotonic()
        )

    def download(self, keep: Container[str] | None) -> FileShard | Blocked:
        """The shard comes pinned by `flock`. A prefetch names what it must not evict."""
        return self._with_part(self._publish_any_form, keep, unless_published=True)

    def verify(self) -> ShardTable | Blocked:
        """Check every form that the store has, and keep none."""
        return self._with_part(self._check_every_form, None, unless_published=False)

    def call_off(self) -> None:
        """Free the room of a download whose thread may be stuck in the store. Never blocks."""
        self._called_off = True
        if (part := self._part) is not None:
            threading.Thread(target=_discard, args=(part,), daemon=True).start()

    def _with_part(
        self, work: Callable[[Part], T], keep: Container[str] | None, *, unless_published: bool
    ) -> T | Blocked:
        target, self._keep = self._target, keep
        self._check_fit(target.entry.raw_size)
        try:
            part = self._part = claim(self._folder, target.stem, target.entry.raw_size)
            if part is None:
                return Blocked(False, progress_of(self._folder, target.stem + ".part"))
            try:
                if self._called_off or (unless_published and self._was_just_published()):
                    return Blocked(False, 0)
                if part.reserve(keep):
                    with suppress(_NoRoomError):
                        return work(part)
                others = self._folder.downloads()
                return Blocked(True, sum(progress_of(self._folder, name) for name in others))
            finally:
                self._part = None
                _discard(part)
        except (FileNotFoundError, StaleError) as error:
            raise TryAgainError("the cache folder was emptied during the download") from error
        except OSError as error:
            if error.errno not in DISK_FULL:
                raise CacheError(f"cannot write in {self._folder.root}: {error}") from error
            # A copy-on-write disk can fill up in spite of our reservation.
            with self._folder.ledger() as ledger:
                self._folder.evict_one(ledger, keep)
            raise TryAgainError(f"the disk of {self._folder.root} is full") from error

    def _check_fit(self, raw_size: int) -> None:
        if (needed := footprint(raw_size)) > self._folder.granted:
            raise CacheError(f"it needs {needed:,} bytes of cache. Raise --cache-size.")

    def _raw_pieces(self, part: Part, form: int, chunks: Iterator[bytes]) -> Iterator[bytes]:
        entry = self._target.entry
        if entry.unpack is None:
            return decompress(entry.forms[form].compression, chunks, entry.raw_size)
        raw_size, pieces = entry.unpack(chunks)
        self._check_fit(raw_size)
        self._target.learn_size(raw_size)
        if not part.resize(raw_size, self._keep):
            raise _NoRoomError
        return pieces

    def _was_just_published(self) -> bool:
        with suppress(FileNotFoundError):
            facts = self._folder.shard_path(self._target.name).stat()
            return (facts.st_ino, facts.st_size, facts.st_mtime_ns) != self._target.passed_over
        return False

    def _publish_any_form(self, part: Part) -> FileShard:
        target, known = self._target, self._target.known
        forms = sorted(range(len(target.entry.forms)), key=lambda f: not known or f != known.form)
        errors: list[MdsfsError] = []
        for form in forms:
            # Without leave to list, S3 says "denied" of a form that is merely absent.
            try:
                arrived = self._fetch(part, form)
                break
            except (MissingError, DeniedError, DamagedError) as error:
                errors.append(error)
        else:
            raise next((error for error in errors if isinstance(error, DamagedError)), errors[0])
        if known is not None and known.xxh3 not in ("", arrived.xxh3):
            kind = DamagedError if arrived.tag and arrived.tag == known.tag else ChangedError
            raise kind(f"{target.url(form)!r} differs from the copy that this mount has served")
        target.held.doubts.lift(target.name, part.file)
        target.held.doubts.cast(target.source.version, arrived.uploaded)
        part.publish(Trailer(target.name, form, arrived.tag, arrived.xxh3))
        shard = target.opened(part.file, arrived.tag, cached=True)
        target.remember(Known(form, arrived.tag, arrived.xxh3, shard.identity))
        target.held.tables.put(target.number, arrived.table)
        return shard

    def _check_every_form(self, part: Part) -> ShardTable:
        found: list[_Arrived] = []
        absent: list[MdsfsError] = []
        for form in range(len(self._target.entry.forms)):
            try:
                found.append(self._fetch(part, form))
            except (MissingError, DeniedError) as error:
                absent.append(error)
        if not found:
            raise absent[0]
        if found[0].xxh3 != found[-1].xxh3:
            raise DamagedError("its raw and its compressed form hold different bytes")
        return found[0].table

    def _fetch(self, part: Part, form: int) -> _Arrived:
        target, entry, trace = self._target, self._target.entry, self._target.held.trace
        stored = entry.forms[form]
        self.transfer.url, self.transfer.size = target.url(form), stored.size
        self.transfer.received = 0
        raw_digests = Digests(entry.raw_hashes)
        stored_digests = Digests(stored.hashes if stored.compression else {})

        def counted(chunks: Iterator[bytes]) -> Iterator[bytes]:
            for chunk in chunks:
                if self._called_off:
                    raise TryAgainError("the download was called off")
                self.transfer.received += len(chunk)
                target.patience.reached(self.transfer.received)
                part.show_progress(self.transfer.received)
                stored_digests.update(chunk)
                yield chunk

        with (
            trace.span("fetch", "store", shard=target.number),
            target.store.get(stored.name, target.guard(form)) as download,
        ):
            target.check_stamp(form, download.stamp)
            offset = 0
            with trace.span("decompress", "cache", shard=target.number):
                for piece in self._raw_pieces(part, form, counted(download.chunks)):
                    raw_digests.update(piece)
                    part.write(piece, offset)
                    offset += len(piece)
        target.check_size(form, self.transfer.received)
        stored_digests.check()
        raw_digests.check()
        with trace.span("check", "cache", shard=target.number):
            written = target.opened(part.file, download.stamp.tag, cached=True)
            table, xxh3 = examine(written.read, target.entry, target.step)
        return _Arrived(download.stamp.tag, xxh3, table, download.stamp.modified or 0)


def _discard(part: Part) -> None:
    """What cannot be removed now is unlocked, and so goes at the folder's next count."""
    with suppress(OSError, CacheError):
        part.discard()
