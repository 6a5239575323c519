"""Making a scan: take over what earlier runs and other machines found, and read the rest."""

import contextlib
import fcntl
import logging
import math
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import trio

from mdsfs.cache.files import try_lock
from mdsfs.errors import DeniedError, MdsfsError, MissingError, UsageError
from mdsfs.scan.file_format import (
    ForeignError,
    Header,
    Notes,
    ScanError,
    ScanFile,
    encode_opening,
    encode_record,
)
from mdsfs.scan.journal import Journal
from mdsfs.scan.measure import measure
from mdsfs.scan.places import Place, cached_path, header_for, place_of, writing_to
from mdsfs.scan.token_columns import token_dtypes
from mdsfs.shards.provider import Shards
from mdsfs.shards.retry import retrying
from mdsfs.shards.shard import OpenShard
from mdsfs.stores.model import Guard
from mdsfs.stores.sources import upload
from mdsfs.watch.wording import counted

log = logging.getLogger(__name__)

Visit = Callable[[str, Sequence[int], Callable[[int], Awaitable[object]]], Awaitable[int]]
"""Shows what it is doing while it works on each of some shards, and tells how many failed."""


@dataclass(frozen=True)
class Part:
    number: int = 1
    parts: int = 1

    def shards(self, count: int) -> range:
        return range((self.number - 1) * count // self.parts, self.number * count // self.parts)


@dataclass(frozen=True)
class Outcome:
    url: str
    shards_read: int
    missing_parts: list[int]
    """Empty once the scan is complete."""


@dataclass(frozen=True)
class _Found:
    header: Header
    complete: bool


async def make_scan(shards: Shards, part: Part, visit: Visit) -> Outcome:
    place = await trio.to_thread.run_sync(place_of, shards)
    with writing_to(cached_path(shards)):
        return await _Scanner(shards, place, visit).run(part)


class _Scanner:
    def __init__(self, shards: Shards, place: Place, visit: Visit) -> None:
        self._shards = shards
        self._options = shards.options
        self._dataset = shards.dataset
        self._header = header_for(shards.dataset)
        self._place = place
        self._path = cached_path(shards)
        self._visit = visit
        self._shards_read = 0

    async def run(self, part: Part) -> Outcome:
        found = await self._look(self._place)
        if found and found.header.fingerprint != self._header.fingerprint:
            log.warning("replacing %r, a scan of another version of the dataset", self._place.url)
            found = None
        if found is None or (not found.complete and part.parts not in (1, found.header.parts)):
            await self._announce(part.parts)
        parts = found.header.parts if found and part.parts == 1 else part.parts
        places = [self._place.part(n + 1, parts) for n in range(parts)] if parts > 1 else []
        if part.parts > 1:
            await self._scan_part(part, places[part.number - 1])
        # Each part looks after it has written, so the last to finish sees them all.
        finished = await self._usable(places)
        missing = [n + 1 for n, place in enumerate(places) if place.name not in finished]
        if part.parts > 1 and missing and not await self._is_complete():
            return Outcome(self._place.url, self._shards_read, missing)
        await self._scan_whole([place for place in places if place.name in finished])
        if not self._options.scan_file:
            for place in places:
                Path(place.url).unlink(missing_ok=True)
        return Outcome(self._place.url, self._shards_read, [])

    async def _look(self, place: Place) -> _Found | None:
        def look() -> _Found:
            file = place.peek()
            return _Found(file.header()[0], file.summary_start() is not None)

        try:
            return await self._shards.retrying(look)
        except ForeignError as error:
            raise UsageError(f"{place.url!r} {error}: remove it, or name another file") from None
        except (MissingError, DeniedError, ScanError):
            # S3 denies a missing key to those who may not list the bucket.
            return None

    def _agrees(self, header: Header) -> bool:
        ours = self._header
        return (header.fingerprint, header.dtypes) == (ours.fingerprint, ours.dtypes)

    async def _is_complete(self) -> bool:
        found = await self._look(self._place)
        return bool(found and found.complete and self._agrees(found.header))

    async def _usable(self, places: Sequence[Place]) -> set[str]:
        """The names of those that hold records that we can take over."""
        usable = set()
        at_once = trio.CapacityLimiter(self._options.max_downloads)

        async def check(place: Place) -> None:
            async with at_once:
                found = await self._look(place)
            if found and self._agrees(found.header):
                usable.add(place.name)

        async with trio.open_nursery() as nursery:
            for place in places:
                nursery.start_soon(check, place)
        return usable

    async def _announce(self, parts: int) -> None:
        """Leave a bare header: it proves now that we can write, and tells mounts what is amiss."""
        with tempfile.NamedTemporaryFile(dir=self._path.parent) as file:
            file.write(encode_opening(header_for(self._dataset, parts)))
            file.flush()
            await self._upload(Path(file.name), self._place)

    async def _upload(self, path: Path, place: Place) -> None:
        # An upload reports no progress, so only the store's own timeouts can tell a stall.
        patient = replace(self._options, fetch_timeout=math.inf)
        counters = self._shards.counters
        await retrying(lambda _: upload(path, place.url, self._options), patient, counters)

    async def _scan_part(self, part: Part, place: Place) -> None:
        path = self._path.with_suffix(f".{part.number}-of-{part.parts}.unfinished")
        async with self._journal(path) as journal:
            wanted = part.shards(self._dataset.num_shards)
            await self._fill(journal, wanted, [place] if await self._usable([place]) else [])
            await self._upload(path, place)
            path.unlink()

    async def _scan_whole(self, parts: Sequence[Place]) -> None:
        path = self._path.with_suffix(".unfinished")
        async with self._journal(path) as journal:
            sound = await self._fill(journal, range(self._dataset.num_shards), parts)
            journal.complete(token_dtypes(self._dataset.columns.values()))
            # The cache's copy comes first, so that a failed upload loses nothing.
            path.replace(self._path)
            if self._options.scan_file and not sound:
                await self._upload(self._path, self._place)

    @contextlib.asynccontextmanager
    async def _journal(self, path: Path) -> AsyncIterator[Journal]:
        with path.with_suffix(".lock").open("ab", 0) as lock:
            if not try_lock(lock.fileno(), fcntl.LOCK_EX):
                log.warning("waiting for another `mdsfs scan` of this dataset to finish")
                while not try_lock(lock.fileno(), fcntl.LOCK_EX):
                    await trio.sleep(0.2)
            with path.open("a+b") as file:
                yield Journal(file, self._header)

    async def _fill(self, journal: Journal, wanted: range, parts: Sequence[Place]) -> bool:
        """Give the journal a record of each shard. True if the scan in place needs no change."""
        others = [self._place, *parts] if await self._is_complete() else [*parts]
        cached = Place.local(self._path)
        if self._options.scan_file and await self._usable([cached]):
            others.append(cached)
        filled = [k for k in wanted if self._dataset.samples[k]]
        tags = await self._current_tags(filled) if journal.notes or others else {}

        def current(notes: Notes) -> bool:
            return notes.shard in wanted and notes.tag == tags.get(notes.shard, notes.tag)

        journal.keep_only(current)
        sound = False
        for place in others:
            with contextlib.suppress(MissingError, ScanError):
                file = await self._download(place)
                if self._agrees(file.header()[0]):
                    covered = await trio.to_thread.run_sync(journal.adopt, file, current)
                    if place is self._place and len(covered) == len(wanted):
                        sound = bool(file.summary())
        lacking = [k for k in wanted if k not in journal.notes]
        if failed := await self._visit("scanning", lacking, partial(self._read, journal)):
            raise MdsfsError(
                f"the scan is incomplete, as {counted(failed, 'shard')} could not be read; "
                "when that is mended, run this command again to go on"
            )
        return sound

    async def _download(self, place: Place) -> ScanFile:
        download = partial(place.download, self._path.parent)
        return await retrying(download, self._options, self._shards.counters)

    async def _current_tags(self, numbers: Sequence[int]) -> dict[int, str | None]:
        """A sync tool can replace a shard and leave the index alone, so old records are checked."""
        tags: dict[int, str | None] = {}

        async def ask(k: int) -> None:
            if (store := self._dataset.source_of(k).store) is None:
                return
            tags[k] = None
            names = [form.name for form in self._dataset.entry(k).forms]
            # In the order in which a mount tries them: a local raw shard is read in place.
            for name in reversed(names) if store.local_path(names[-1]) else names:
                with contextlib.suppress(MissingError, DeniedError):
                    tags[k] = (await self._shards.retrying(partial(store.stat, name, Guard()))).tag
                    return

        await self._visit("checking", numbers, ask)
        return tags

    async def _read(self, journal: Journal, k: int) -> None:
        first, schema = int(self._dataset.firsts[k]), self._dataset.schema(k)

        def work(shard: OpenShard) -> tuple[Notes, bytes]:
            return measure(k, first, shard.tag, schema, shard.table(), shard.read)

        if self._dataset.samples[k]:
            journal.add(*await self._shards.use(k, work, whole=True))
            self._shards.finished(k)
            self._shards.drop_table(k)
            self._shards_read += 1
        else:
            notes = Notes(k, "", [], {}, {})
            journal.add(notes, encode_record(notes, []))
