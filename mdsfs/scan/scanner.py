"""Makes a scan. It reuses what earlier runs and other machines found, and reads the rest."""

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
from mdsfs.errors import (
    ChangedError,
    DeniedError,
    MdsfsError,
    MissingError,
    TryAgainError,
    UsageError,
)
from mdsfs.scan.file_format import (
    ForeignError,
    Header,
    Notes,
    ScanError,
    encode_opening,
    encode_record,
)
from mdsfs.scan.location import ScanLocation, cached_path, header_for, location_of, writing_to
from mdsfs.scan.measure import measure
from mdsfs.scan.token_columns import token_dtypes
from mdsfs.scan.writer import ScanWriter
from mdsfs.shards.opening import OpenDataset
from mdsfs.shards.provider import Shards
from mdsfs.shards.retry import retry_in_thread
from mdsfs.shards.shard import OpenShard
from mdsfs.stores.model import Precondition, Store
from mdsfs.stores.sources import upload
from mdsfs.watch.wording import counted

log = logging.getLogger(__name__)

Visit = Callable[[str, Sequence[int], Callable[[int], Awaitable[object]]], Awaitable[int]]
"""Shows what it is doing while it works on each of some shards, and tells how many failed."""


@dataclass(frozen=True)
class Part:
    """One machine's share of the work, as in --part 3/8."""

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


async def make_scan(opened: OpenDataset, shards: Shards, part: Part, visit: Visit) -> Outcome:
    location = await trio.to_thread.run_sync(location_of, opened)
    with writing_to(cached_path(opened)):
        return await _Scanner(opened, shards, location, visit).run(part)


def _tag_of(store: Store, name: str, reached: object) -> str:
    return store.stat(name, Precondition()).tag


class _Scanner:
    def __init__(
        self, opened: OpenDataset, shards: Shards, location: ScanLocation, visit: Visit
    ) -> None:
        self._shards = shards
        self._options = opened.options
        self._counters = opened.counters
        self._request = opened.request
        self._dataset = opened.dataset
        self._header = header_for(opened.dataset)
        self._location = location
        self._path = cached_path(opened)
        self._visit = visit
        self._shards_read = 0

    async def run(self, part: Part) -> Outcome:
        found = await self._look(self._location)
        if found and found.header.fingerprint != self._header.fingerprint:
            log.warning(
                "replacing %r, a scan of another version of the dataset", self._location.url
            )
            found = None
        if found is None or (not found.complete and part.parts not in (1, found.header.parts)):
            await self._announce(part.parts)
        parts = found.header.parts if found and part.parts == 1 else part.parts
        locations = [self._location.part(n + 1, parts) for n in range(parts)] if parts > 1 else []
        if part.parts > 1:
            await self._scan_part(part, locations[part.number - 1])
        # Each part looks after it has written, so the last to finish sees them all.
        finished = await self._usable(locations)
        missing = [n + 1 for n, location in enumerate(locations) if location.name not in finished]
        if part.parts > 1 and missing and not await self._is_complete():
            return Outcome(self._location.url, self._shards_read, missing)
        await self._scan_whole([location for location in locations if location.name in finished])
        if not self._options.scan_file:
            for location in locations:
                Path(location.url).unlink(missing_ok=True)
        return Outcome(self._location.url, self._shards_read, [])

    async def _look(self, location: ScanLocation) -> _Found | None:
        def look(_: object) -> _Found:
            try:
                file = location.peek()
                return _Found(file.header()[0], file.summary_start() is not None)
            except ChangedError as error:
                raise TryAgainError("another part has just replaced it") from error

        try:
            return await self._request(look)
        except ForeignError as error:
            raise UsageError(f"{location.url!r} {error}: remove it, or name another file") from None
        except (MissingError, DeniedError, ScanError):
            # S3 denies a missing key to those who may not list the bucket.
            return None

    def _agrees(self, header: Header) -> bool:
        ours = self._header
        return (header.fingerprint, header.dtypes) == (ours.fingerprint, ours.dtypes)

    async def _is_complete(self) -> bool:
        found = await self._look(self._location)
        return bool(found and found.complete and self._agrees(found.header))

    async def _usable(self, locations: Sequence[ScanLocation]) -> set[str]:
        """The names of those whose records we can reuse."""
        usable = set()
        at_once = trio.CapacityLimiter(self._options.max_downloads)

        async def check(location: ScanLocation) -> None:
            async with at_once:
                found = await self._look(location)
            if found and self._agrees(found.header):
                usable.add(location.name)

        async with trio.open_nursery() as nursery:
            for location in locations:
                nursery.start_soon(check, location)
        return usable

    async def _announce(self, parts: int) -> None:
        """Writes a bare header, which proves that we can write and tells mounts of the scan."""
        with tempfile.NamedTemporaryFile(dir=self._path.parent) as file:
            file.write(encode_opening(header_for(self._dataset, parts)))
            file.flush()
            await self._upload(Path(file.name), self._location)

    async def _upload(self, path: Path, location: ScanLocation) -> None:
        # An upload reports no progress, so only the store's own timeouts can tell a stall.
        patient = replace(self._options, fetch_timeout=math.inf)
        await retry_in_thread(
            lambda _: upload(path, location.url, self._options), patient, self._counters
        )

    async def _scan_part(self, part: Part, location: ScanLocation) -> None:
        path = self._path.with_suffix(f".{part.number}-of-{part.parts}.unfinished")
        async with self._writer(path) as writer:
            wanted = part.shards(self._dataset.num_shards)
            await self._fill(writer, wanted, [location] if await self._usable([location]) else [])
            await self._upload(path, location)
            path.unlink()

    async def _scan_whole(self, parts: Sequence[ScanLocation]) -> None:
        path = self._path.with_suffix(".unfinished")
        async with self._writer(path) as writer:
            unchanged = await self._fill(writer, range(self._dataset.num_shards), parts)
            writer.complete(token_dtypes(self._dataset.columns.values()))
            # The cache's copy comes first, so that a failed upload loses nothing.
            path.replace(self._path)
            if self._options.scan_file and not unchanged:
                await self._upload(self._path, self._location)

    @contextlib.asynccontextmanager
    async def _writer(self, path: Path) -> AsyncIterator[ScanWriter]:
        with path.with_suffix(".lock").open("ab", 0) as lock:
            if not try_lock(lock.fileno(), fcntl.LOCK_EX):
                log.warning("waiting for another `mdsfs scan` of this dataset to finish")
                while not try_lock(lock.fileno(), fcntl.LOCK_EX):
                    await trio.sleep(0.2)
            with path.open("a+b") as file:
                yield ScanWriter(file, self._header)

    async def _fill(self, writer: ScanWriter, wanted: range, parts: Sequence[ScanLocation]) -> bool:
        """Writes a record for each shard. True if the existing scan needs no change."""
        others = [self._location, *parts] if await self._is_complete() else [*parts]
        cached = ScanLocation.local(self._path)
        if self._options.scan_file and await self._usable([cached]):
            others.append(cached)
        filled = [k for k in wanted if self._dataset.samples[k]]
        tags = await self._current_tags(filled) if writer.notes or others else {}

        def current(notes: Notes) -> bool:
            return notes.shard in wanted and notes.tag == tags.get(notes.shard, notes.tag)

        writer.keep_only(current)
        unchanged = False
        for location in others:
            with contextlib.suppress(MissingError, ScanError):
                file = await self._request(partial(location.download, self._path.parent))
                if self._agrees(file.header()[0]):
                    covered = await trio.to_thread.run_sync(writer.adopt, file, current)
                    if location is self._location and len(covered) == len(wanted):
                        unchanged = bool(file.summary())
        lacking = [k for k in wanted if k not in writer.notes]
        if failed := await self._visit("scanning", lacking, partial(self._read, writer)):
            raise MdsfsError(
                f"the scan is incomplete, as {counted(failed, 'shard')} could not be read; "
                "when that is mended, run this command again to go on"
            )
        return unchanged

    async def _current_tags(self, numbers: Sequence[int]) -> dict[int, str | None]:
        """A sync tool can replace a shard and leave the index alone, so old records are checked."""
        tags: dict[int, str | None] = {}

        async def ask(k: int) -> None:
            if (store := self._dataset.source_of(k).store) is None:
                return
            tags[k] = None
            names = [form.name for form in self._dataset.entry(k).forms]
            # In the order in which a mount tries them: a local raw shard is read in place.
            for name in reversed(names) if self._dataset.source_of(k).in_place else names:
                with contextlib.suppress(MissingError, DeniedError):
                    tags[k] = await self._request(partial(_tag_of, store, name))
                    return

        await self._visit("checking", numbers, ask)
        return tags

    async def _read(self, writer: ScanWriter, k: int) -> None:
        first, schema = int(self._dataset.firsts[k]), self._dataset.schema(k)

        def work(shard: OpenShard) -> tuple[Notes, bytes]:
            return measure(k, first, shard.tag, schema, shard.table(), shard.read)

        if self._dataset.samples[k]:
            writer.add(*await self._shards.use(k, work, whole=True))
            self._shards.release(k, finished=True)
            self._shards_read += 1
        else:
            notes = Notes(k, "", [], {}, {})
            writer.add(notes, encode_record(notes, []))
