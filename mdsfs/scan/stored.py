"""Reads a scan or a key index wherever it lies, without copying the whole of it.

A file in a store is fetched in blocks, as they are needed. The blocks are cached as shards are, so
they count in the budget and are evicted. If the cache has no room, they are only kept in memory.
What `mdsfs scan` left in the cache folder is read in place.
"""

import os
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import TypeVar

import msgspec
import trio
import xxhash

from mdsfs.cache.derived import BusyError, find_derived, write_derived
from mdsfs.cache.files import SCAN_PREFIX
from mdsfs.cache.folder import CacheFolder
from mdsfs.cache.space import footprint
from mdsfs.dataset.joined import Dataset
from mdsfs.dataset.source import Source
from mdsfs.errors import ChangedError, MdsfsError, MissingError
from mdsfs.options import Options
from mdsfs.runtime.journal import Journal
from mdsfs.runtime.memory import MemoryCache
from mdsfs.scan.file_format import KEYS_MAGIC, MAGIC, ScanError, ScanFile
from mdsfs.scan.location import KEYS_SUFFIX, scan_path
from mdsfs.shards.retry import retry_in_thread
from mdsfs.stores.local import file_tag
from mdsfs.stores.model import Precondition, Store
from mdsfs.stores.sources import open_folder
from mdsfs.stores.urls import locate
from mdsfs.watch.counters import Counters

T = TypeVar("T")
Progress = Callable[[int], None]

BLOCK = 1 << 20
_MOST_AHEAD = 8
"""A reader that goes in order gets twice as many blocks with each request, up to this many."""
_MEMORY_BYTES = 2 * _MOST_AHEAD * BLOCK
_VERSION_NOTE = (1 << 64) - 1
"""In place of a block's number, it names the note that tells --offline the file's version."""


class NotCachedError(MissingError):
    """The bytes would have to come from the store."""


class Version(msgspec.Struct, frozen=True):
    size: int
    tag: str
    origin: str
    """Tells this version's blocks from another's, even if the store has no tags."""


class StoredFiles:
    """The scans and key indexes of one dataset. Make it on the trio thread."""

    def __init__(
        self,
        dataset: Dataset,
        options: Options,
        counters: Counters,
        cache: CacheFolder,
        journal: Journal | None = None,
    ) -> None:
        self.cache = cache
        self.path = scan_path(cache.path, dataset)
        """Where `mdsfs scan` leaves the scan in the cache."""
        self._of_first = [scan_path(cache.path, dataset.first)] if dataset.joins else []
        self.kept: dict[str, int] = {}
        """For `mdsfs warm`: the room that each block takes, of those that have been used."""
        self._journal = journal
        self._options = options
        self._counters = counters
        self._token = trio.lowlevel.current_trio_token()
        self._memory = MemoryCache[tuple[str, str], bytes](_MEMORY_BYTES, len)

    def places(self, *, keys: bool = False) -> list["StoredFile"]:
        """Where the options say that the scan or its key index may be, in the order to try."""
        suffix, magic = (KEYS_SUFFIX, KEYS_MAGIC) if keys else ("", MAGIC)
        path = Path(f"{self.path}{suffix}")
        own = OwnFile(
            path, magic, self._journal.files().get(path.suffix) if self._journal else None
        )
        if not self._options.scan_file:
            return [own] if keys else [own, *map(OwnFile, self._of_first)]
        file = locate(self._options.scan_file)
        is_offline = self._options.offline and file.scheme != "file"
        store = None if is_offline else cache(partial(open_folder, file.parent, self._options))
        shared = RangedFile(self, file.parent.url, file.parts[-1] + suffix, store, magic)
        return [shared, own] if is_offline else [shared]

    def hand_on(self, url: str) -> None:
        """Lets the next daemon read a file of the cache folder, even if that is deleted."""
        if self._journal is not None and url.startswith(str(self.path)):
            with suppress(OSError), open(url, "rb", 0) as file:
                self._journal.put_file(Path(url).suffix, file.fileno())

    def beside(self, source: Source, name: str, magic: bytes) -> "StoredFile":
        store = source.store
        return RangedFile(self, source.url, name, None if store is None else lambda: store, magic)

    def request(self, call: Callable[[Progress], T], *, for_reader: bool) -> T:
        """As `retry_in_thread`, from any thread but trio's."""

        async def retried() -> T:
            return await retry_in_thread(call, self._options, self._counters, for_reader=for_reader)

        return trio.from_thread.run(retried, trio_token=self._token)

    def load(self, name: str, origin: str) -> bytes | None:
        if (data := self._memory.get((name, origin))) is None:
            found = find_derived(self.cache, name, origin)
            if found and (data := found.read(0, found.size)):
                found.touch()
                self._remember(name, origin, data)
        return data

    def save(self, name: str, origin: str, data: bytes) -> None:
        self._remember(name, origin, data)
        if footprint(len(data)) <= self.cache.budget:
            with suppress(BusyError, MdsfsError, OSError):
                write_derived(self.cache, name, origin, [data], keep=())

    def _remember(self, name: str, origin: str, data: bytes) -> None:
        self._memory.put((name, origin), data)
        self.kept[name] = footprint(len(data))


class OwnFile:
    """A file in the cache folder. Its methods are those of `RangedFile`."""

    def __init__(self, path: Path, magic: bytes = MAGIC, inherited: int | None = None) -> None:
        """`inherited` is a descriptor of the file that an earlier daemon used."""
        self.url = str(path)
        self._inherited = inherited
        self.version: Version | None = None
        self._magic = magic
        self._file: ScanFile | None = None

    def latest(self) -> "OwnFile":
        found = OwnFile(Path(self.url), self._magic)
        found._open()
        return found

    def use(self, work: Callable[[ScanFile], T], *, wait: bool = True) -> T:
        return work(self._file or self._open())

    def _open(self) -> ScanFile:
        fd = self._inherited
        try:
            name = fd if fd is not None and _version_of(fd) == self.version else self.url
            with open(name, "rb", 0, closefd=name != fd) as file:
                version = _version_of(file.fileno())
                if self.version not in (None, version):
                    raise ChangedError(f"{self.url!r} has been replaced")
                self.version, self._file = version, ScanFile.of(file, self._magic)
                return self._file
        except FileNotFoundError:
            raise MissingError(f"{self.url!r} does not exist") from None
        except OSError as error:
            raise ScanError(f"cannot be read: {error.strerror}") from error


def _version_of(fd: int) -> Version:
    status = os.fstat(fd)
    return Version(status.st_size, file_tag(status), "")


class RangedFile:
    """One version of a file in a store. Methods block, and raise `StoreError` or `ScanError`."""

    def __init__(
        self,
        files: StoredFiles,
        folder: str,
        name: str,
        store: Callable[[], Store] | None,
        magic: bytes,
    ) -> None:
        """`store` is None under --offline."""
        self.url = f"{folder.removesuffix('/')}/{name}"
        self.version: Version | None = None
        """Unless it is set, the first use finds it."""
        self._another = partial(RangedFile, files, folder, name, store, magic)
        self._files = files
        self._name = name
        self._store = store
        self._magic = magic
        self._fetched = range(0)

    def latest(self) -> "RangedFile":
        """Returns the file as it is now."""
        found = self._another()
        found.version = found._find_version(for_reader=False)
        return found

    def use(self, work: Callable[[ScanFile], T], *, wait: bool = True) -> T:
        """Without `wait`, it raises `NotCachedError` where it would have asked the store."""
        if self.version is None:
            if not wait:
                raise self._not_cached()
            self.version = self._find_version(for_reader=True)
        read, size = partial(self._read, self.version, wait), self.version.size
        try:
            return work(ScanFile(partial(read, None), size, self._magic))
        except ScanError:
            if not wait or self._store is None:
                raise
        # A block may have been damaged in transit, so each one is fetched afresh.
        return work(ScanFile(partial(read, set()), size, self._magic))

    def _find_version(self, *, for_reader: bool) -> Version:
        name, store = self._block_name(_VERSION_NOTE), self._store
        noted = self._files.load(name, "")
        if store is None:
            if noted is None:
                raise self._not_cached()
            return msgspec.json.decode(noted, type=Version)
        info = self._files.request(
            lambda _: store().stat(self._name, Precondition()), for_reader=for_reader
        )
        size = info.size or 0
        version = Version(size, info.tag, f"{size} {info.tag or uuid.uuid4()}")
        if (note := msgspec.json.encode(version)) != noted:
            self._files.save(name, "", note)
        return version

    def _read(
        self, version: Version, wait: bool, fresh: set[int] | None, offset: int, size: int
    ) -> bytes:
        """If there is a `fresh`, only the cached blocks that it lists are trusted."""
        if offset + size > version.size:
            raise ScanError(f"ends before byte {offset + size}")
        numbers, parts = range(offset // BLOCK, -(-(offset + size) // BLOCK)), []
        fetched: dict[int, bytes] = {}
        for number in numbers:
            block = fetched.pop(number, None)
            if block is None and (fresh is None or number in fresh):
                block = self._files.load(self._block_name(number), version.origin)
            if block is None:
                if not wait:
                    raise self._not_cached()
                fetched = self._fetch(version, range(number, numbers.stop))
                if fresh is not None:
                    fresh.update(fetched)
                block = fetched.pop(number)
            start = offset - number * BLOCK
            parts.append(block[max(start, 0) : start + size])
        return b"".join(parts)

    def _fetch(self, version: Version, needed: range) -> dict[int, bytes]:
        if (store := self._store) is None:
            raise self._not_cached()
        ahead = 2 * len(self._fetched) if needed.start == self._fetched.stop else 0
        count = min(max(len(needed), ahead), _MOST_AHEAD)
        span = range(version.size)[needed.start * BLOCK :][: count * BLOCK]

        def get(reached: Progress) -> bytes:
            data = bytearray()
            with store().get(self._name, Precondition(tag=version.tag), span) as download:
                for chunk in download.chunks:
                    data += chunk
                    reached(len(data))
            if len(data) != len(span):
                raise ChangedError(f"{self.url!r} has been replaced")
            return bytes(data)

        data = self._files.request(get, for_reader=True)
        starts = enumerate(range(0, len(data), BLOCK), needed.start)
        blocks = {number: data[start : start + BLOCK] for number, start in starts}
        for number, block in blocks.items():
            self._files.save(self._block_name(number), version.origin, block)
        self._fetched = range(needed.start, needed.start + count)
        return blocks

    def _block_name(self, number: int) -> str:
        file = xxhash.xxh3_128_hexdigest(os.fsencode(self.url))[len(SCAN_PREFIX) :]
        return f"{SCAN_PREFIX}{file}-000000-{number:016x}.shard"

    def _not_cached(self) -> NotCachedError:
        return NotCachedError(f"{self.url!r} is not in the cache: `mdsfs warm` puts it there")


StoredFile = OwnFile | RangedFile


def first_found(places: list[StoredFile]) -> StoredFile:
    """Returns the latest version of the first file that exists, or raises the first's error."""
    try:
        return places[0].latest()
    except MissingError:
        for other in places[1:]:
            with suppress(MissingError):
                return other.latest()
        raise
