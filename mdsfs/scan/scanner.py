"""Makes a scan. It reuses what earlier runs and other machines found, and reads the rest."""

import contextlib
import fcntl
import logging
import math
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import msgspec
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
    OtherFormatError,
    ScanError,
    ScanFile,
    encode_opening,
)
from mdsfs.scan.key_sort import Duplicates
from mdsfs.scan.keys import can_be_key
from mdsfs.scan.location import (
    ScanLocation,
    cached_path,
    header_for,
    location_of,
    of_any_version,
    writing_to,
)
from mdsfs.scan.outputs import KeysOutput, Output, ScanOutput, check_keys
from mdsfs.scan.reuse import Reuse, Tags, entry_ids, has_any
from mdsfs.scan.writer import ScanWriter
from mdsfs.shards.opening import OpenDataset
from mdsfs.shards.provider import Shards
from mdsfs.shards.retry import in_thread, retry_in_thread
from mdsfs.shards.shard import OpenShard
from mdsfs.shards.together import together
from mdsfs.stores.model import Precondition, Store
from mdsfs.stores.sources import upload
from mdsfs.watch.wording import counted

log = logging.getLogger(__name__)

Visit = Callable[[str, Sequence[int], Callable[[int], Awaitable[object]]], Awaitable[int]]
"""Shows what it is doing while it works on each of some shards, and tells how many failed."""
_Writers = Mapping[Output, ScanWriter]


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
    keys: Mapping[str, Duplicates] = field(default_factory=dict)
    """The indexed columns of a complete scan."""


@dataclass(frozen=True)
class _Found:
    header: Header
    complete: bool


async def make_scan(
    opened: OpenDataset, shards: Shards, part: Part, visit: Visit, keys: Sequence[str] = ()
) -> Outcome:
    check_keys(opened.dataset, keys)
    location = await trio.to_thread.run_sync(location_of, opened)
    with writing_to(cached_path(opened)):
        return await _Scanner(opened, shards, location, visit).run(part, keys)


def _tag_of(store: Store, name: str, reached: object) -> str:
    return store.stat(name, Precondition()).tag


class _Scanner:
    def __init__(
        self, opened: OpenDataset, shards: Shards, location: ScanLocation, visit: Visit
    ) -> None:
        self._opened = opened
        self._shards = shards
        self._options = opened.options
        self._dataset = opened.dataset
        self._location = location
        self._path = cached_path(opened)
        self._visit = visit
        self._outputs: list[Output] = [ScanOutput(opened.dataset)]
        self._shards_read = 0

    async def run(self, part: Part, keys: Sequence[str]) -> Outcome:
        duplicates: Mapping[str, Duplicates] = {}
        found = await self._look(self._location)
        if keys := [*keys, *await self._earlier_keys()]:
            # The index is published first, so that it exists whenever its scan does.
            self._outputs.insert(0, index := KeysOutput(self._dataset, keys, self._path.parent))
            duplicates = index.duplicates
        parts = await self._agree_on_parts(found, part.parts)
        locations = [self._location.part(n + 1, parts) for n in range(parts)] if parts > 1 else []
        if part.parts > 1:
            await self._scan_part(part, locations[part.number - 1])
        # Each part looks after it has written, so the last to finish sees them all.
        finished = await self._finished(locations)
        missing = [n + 1 for n, location in enumerate(locations) if location.name not in finished]
        if part.parts > 1 and missing and not await self._has_all(self._location, complete=True):
            return Outcome(self._location.url, self._shards_read, missing)
        await self._scan_whole([location for location in locations if location.name in finished])
        if not self._options.scan_file:
            for location in [*locations, self._location.next()]:
                Path(location.url).unlink(missing_ok=True)
                Path(location.keys().url).unlink(missing_ok=True)
        return Outcome(self._location.url, self._shards_read, [], duplicates)

    async def _earlier_keys(self) -> list[str]:
        """A column that was indexed stays indexed, or a rescan would break `keys/`."""
        scans = [self._location]
        if not (self._options.scan_file or self._path.exists()):
            scans += map(ScanLocation.local, of_any_version(self._opened)[:1])
        for scan in scans:
            if found := await self._look(scan.keys()):
                columns = self._dataset.columns
                return [
                    n
                    for n in found.header.dtypes
                    if n in columns and can_be_key(columns[n].encoding)
                ]
        return []

    async def _agree_on_parts(self, found: _Found | None, parts: int) -> int:
        """Returns the number of parts, which a bare header passes on to a run without --part.

        Writing that header also proves that we can write, before any work is done.
        """
        location, fingerprint = self._location, self._dataset.fingerprint
        if found and found.header.fingerprint != fingerprint:
            log.warning("replacing %r, a scan of another version of the dataset", location.url)
        if found and found.complete:
            if await self._has_all(location, complete=True):
                return parts
            # The parts need the old scan's records, so it stays until they are joined.
            location = location.next()
            found = await self._look(location)
        if found and found.header.fingerprint == fingerprint and parts in (1, found.header.parts):
            return found.header.parts
        if parts > 1 or location is self._location:
            with tempfile.NamedTemporaryFile(dir=self._path.parent) as file:
                file.write(encode_opening(header_for(self._dataset, parts)))
                file.flush()
                await self._upload(Path(file.name), location)
        return parts

    async def _look(self, location: ScanLocation) -> _Found | None:
        def look(_: object) -> _Found:
            try:
                file = location.peek()
                return _Found(file.header()[0], file.summary_start() is not None)
            except ChangedError as error:
                raise TryAgainError("another part has just replaced it") from error

        try:
            return await self._opened.request(look)
        except ForeignError as error:
            if not (self._options.scan_file or isinstance(error, OtherFormatError)):
                return None  # A file with this name in the cache is ours, and is damaged.
            raise UsageError(f"{location.url!r} {error}: remove it, or name another file") from None
        except (MissingError, DeniedError, ScanError):
            # S3 denies a missing key to those who may not list the bucket.
            return None

    async def _has_all(self, scan: ScanLocation, *, complete: bool) -> bool:
        """Whether the scan there, and its key index if we make one, are of our kind."""
        for output in self._outputs:
            found = await self._look(output.location(scan))
            if not found or found.header != output.header or (complete and not found.complete):
                return False
        return True

    async def _finished(self, parts: Sequence[ScanLocation]) -> set[str]:
        finished = set()

        async def check(part: ScanLocation) -> None:
            if await self._has_all(part, complete=False):
                finished.add(part.name)

        await together(parts, check, self._options.max_downloads)
        return finished

    async def _upload(self, path: Path, location: ScanLocation) -> None:
        # An upload reports no progress, so only the store's own timeouts can tell a stall.
        patient = replace(self._options, fetch_timeout=math.inf)
        await retry_in_thread(
            lambda _: upload(path, location.url, self._options), patient, self._opened.counters
        )

    async def _scan_part(self, part: Part, location: ScanLocation) -> None:
        path = self._path.with_suffix(f".{part.number}-of-{part.parts}.unfinished")
        async with self._writers(path) as writers:
            earlier = [location] if await self._look(location) else []
            await self._fill(writers, part.shards(self._dataset.num_shards), earlier)
            for output in writers:
                await self._upload(output.path(path), output.location(location))
                output.path(path).unlink()

    async def _scan_whole(self, parts: Sequence[ScanLocation]) -> None:
        path = self._path.with_suffix(".unfinished")
        async with self._writers(path) as writers:
            unchanged = await self._fill(writers, range(self._dataset.num_shards), parts)
            for output, writer in writers.items():
                await in_thread(partial(output.complete, writer))
                # The cache's copy comes first, so that a failed upload loses nothing.
                output.path(path).replace(output.path(self._path))
            for output in writers:
                if self._options.scan_file and output not in unchanged:
                    await self._upload(output.path(self._path), output.location(self._location))

    @contextlib.asynccontextmanager
    async def _writers(self, path: Path) -> AsyncIterator[_Writers]:
        with contextlib.ExitStack() as stack:
            lock = stack.enter_context(path.with_suffix(".lock").open("ab", 0))
            if not try_lock(lock.fileno(), fcntl.LOCK_EX):
                log.warning("waiting for another `mdsfs scan` of this dataset to finish")
                while not try_lock(lock.fileno(), fcntl.LOCK_EX):
                    await trio.sleep(0.2)
            files = {out: stack.enter_context(out.path(path).open("a+b")) for out in self._outputs}
            yield {out: ScanWriter(file, out.header, out.magic) for out, file in files.items()}

    async def _fill(
        self, writers: _Writers, wanted: range, parts: Sequence[ScanLocation]
    ) -> set[Output]:
        """Writes a record for each shard. Returns the outputs whose files need no change."""
        entries = entry_ids(self._dataset, [k for k in wanted if self._dataset.samples[k]])
        unchanged = await self._reuse(writers, entries, parts)
        lacking = [k for k in wanted if any(k not in writer.notes for writer in writers.values())]
        if failed := await self._visit("scanning", lacking, partial(self._read, writers, entries)):
            raise MdsfsError(
                f"the scan is incomplete, as {counted(failed, 'shard')} could not be read; "
                "when that is fixed, run this command again to go on"
            )
        return unchanged

    async def _reuse(
        self, writers: _Writers, entries: Mapping[int, str], parts: Sequence[ScanLocation]
    ) -> set[Output]:
        found = await self._look(self._location)
        shared = [self._location] if found and found.complete else []
        own = of_any_version(self._opened)
        others = await in_thread(partial(self._related_scans, entries, own))
        same_sources = [*shared, *parts, *map(ScanLocation.local, own)]
        if not (others or parts or shared or own or any(w.notes for w in writers.values())):
            return set()
        tags, unchanged = await self._current_tags(list(entries)), set()
        for output, writer in writers.items():
            reuse = Reuse(self._dataset, output.header, output.columns, entries, tags)
            writer.keep_only(reuse.is_current)
            for n, scan in enumerate([*same_sources, *others]):
                if scan is not self._location and len(writer.notes) == len(entries):
                    break
                with contextlib.suppress(MissingError, DeniedError, ScanError):
                    location = output.location(scan)
                    file = await self._opened.request(partial(location.open, self._path.parent))
                    adopt = partial(reuse.adopt, file, writer, same_sources=n < len(same_sources))
                    covered = await trio.to_thread.run_sync(adopt)
                    is_ours = scan is self._location and file.header()[0] == output.header
                    if is_ours and covered == len(entries):
                        await trio.to_thread.run_sync(output.check_ending, file)
                        unchanged.add(output)
        return unchanged

    def _related_scans(self, entries: Mapping[int, str], own: Sequence[Path]) -> list[ScanLocation]:
        """Other scans in the cache that cover some of these shards, as when a source was added."""
        related = []
        for path in [*self._path.parent.glob("*.scan"), *self._path.parent.glob("*.unfinished")]:
            if path not in own and not path.name.startswith(self._path.stem):
                with contextlib.suppress(FileNotFoundError), path.open("rb", 0) as file:
                    if has_any(ScanFile.of(file), entries):
                        related.append(ScanLocation.local(path))
        return related

    async def _current_tags(self, numbers: Sequence[int]) -> Tags:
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
                    tags[k] = await self._opened.request(partial(_tag_of, store, name))
                    return

        await self._visit("checking", numbers, ask)
        return tags

    async def _read(self, writers: _Writers, entries: Mapping[int, str], k: int) -> None:
        def work(shard: OpenShard) -> dict[Output, tuple[Notes, bytes]]:
            held = {output: writer.notes.get(k) for output, writer in writers.items()}
            stale = (out for out, notes in held.items() if notes is None or notes.tag != shard.tag)
            return {output: output.record(shard) for output in stale}

        if k not in entries:
            for writer in writers.values():
                writer.add(Notes(k, "", [], {}, {}), b"")
            return
        for output, (notes, frames) in (await self._shards.use(k, work, whole=True)).items():
            writers[output].add(msgspec.structs.replace(notes, entry=entries[k]), frames)
        self._shards.release(k, finished=True)
        self._shards_read += 1
