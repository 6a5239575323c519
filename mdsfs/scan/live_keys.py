"""The key index of a running mount."""

import logging
import shlex
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

import msgspec

from mdsfs.errors import ChangedError, DamagedError, DeniedError, MdsfsError, MissingError
from mdsfs.scan.file_format import ScanError, ScanFile
from mdsfs.scan.keys import KeyIndex, tags_digest
from mdsfs.scan.live import LiveScan
from mdsfs.scan.stored import NotCachedError, StoredFile, Version, first_found
from mdsfs.shards.opening import OpenDataset
from mdsfs.shards.retry import in_thread

log = logging.getLogger(__name__)

T = TypeVar("T")
_JOURNAL_KEY = "key index"


class _Saved(msgspec.Struct):
    columns: list[str]
    url: str
    version: Version | None


class LiveKeys:
    def __init__(self, opened: OpenDataset, scans: LiveScan) -> None:
        self._opened = opened
        self._scans = scans
        self._places = scans.files.places(keys=True)
        self._file: StoredFile | None = None
        """One that is known to be of the same shards as the mount's scan."""
        self.columns: list[str] = []
        """The columns that are known to be indexed. A column is never taken off the list."""
        if opened.journal is not None and (text := opened.journal.items().get(_JOURNAL_KEY)):
            saved = msgspec.json.decode(text, type=_Saved)
            (self._file,) = (place for place in self._places if place.url == saved.url)
            self.columns, self._file.version = saved.columns, saved.version

    async def refresh(self) -> None:
        """Looks for newly indexed columns. It reads only the index's header and summary."""
        if await self._scans.current() is None:
            return
        try:
            await in_thread(self._open_latest)
        except (MissingError, DeniedError):
            return  # S3 denies a missing key to those who may not list the bucket.
        except ScanError as error:
            log.warning("%s", self._unusable(error))
        except MdsfsError as error:
            log.warning("cannot look for a key index: %s", error)

    async def find(self, column: str, name: bytes, first: int) -> int | None:
        """As `KeyIndex.find`, for one of `columns`."""

        def search(index: KeyIndex) -> int | None:
            if column not in index.summary.entries:
                raise ScanError("no longer has that column")
            return index.find(column, name, first)

        return await self._use(search, column)

    async def fetch(self) -> None:
        """Brings all that a lookup may need to this machine, if there is a key index."""
        await self.refresh()
        if self.columns:
            await self._use(KeyIndex.check)

    async def _use(self, work: Callable[[KeyIndex], T], column: str | None = None) -> T:
        def use(stored: StoredFile) -> T:
            return stored.use(lambda file: work(KeyIndex(file)))

        try:
            if self._file is not None:
                with suppress(ScanError, ChangedError):  # A later scan may have replaced it.
                    return await in_thread(partial(use, self._file))
            await self._scans.current()
            return await in_thread(lambda: use(self._open_latest()))
        except NotCachedError:
            raise
        except (ScanError, MissingError) as error:
            problem = error if isinstance(error, ScanError) else "has been deleted"
            raise DamagedError(self._unusable(problem, column)) from None

    def _open_latest(self) -> StoredFile:
        stored = first_found(self._places)
        if self._file is None or stored.version != self._file.version:
            self.columns = [*dict.fromkeys([*self.columns, *stored.use(self._checked_columns)])]
            self._file = stored
            if self._opened.journal is not None:
                saved = _Saved(self.columns, stored.url, stored.version)
                self._opened.journal.put(_JOURNAL_KEY, msgspec.json.encode(saved))
                self._scans.files.hand_on(stored.url)
        return stored

    def _checked_columns(self, file: ScanFile) -> list[str]:
        fingerprint, index, scan = file.header()[0].fingerprint, KeyIndex(file), self._scans.now
        ours = self._opened.dataset.fingerprint, scan and tags_digest(scan.tags)
        if (fingerprint, index.summary.tags) != ours:
            raise ScanError("is of other shards than the mount's scan")
        return list(index.summary.entries)

    def _unusable(self, problem: object, column: str | None = None) -> str:
        return f"the key index {problem} ({self._places[0].url!r}): run `{self.command(column)}`"

    def command(self, column: str | None) -> str:
        return f"{self._scans.command} --key {'COLUMN' if column is None else shlex.quote(column)}"
