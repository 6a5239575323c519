"""The key index of a running mount. It is copied from --scan-file only when a key is looked up."""

import json
import logging
import shlex
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import trio

from mdsfs.errors import DamagedError, DeniedError, MdsfsError, MissingError
from mdsfs.once import Once
from mdsfs.scan.file_format import KEYS_MAGIC, ScanError, ScanFile
from mdsfs.scan.keys import KeyIndex, tags_digest
from mdsfs.scan.live import LiveScan
from mdsfs.scan.location import ScanLocation, cached_path, shared_location, with_keys_suffix
from mdsfs.scan.reader import Scan
from mdsfs.shards.opening import OpenDataset

log = logging.getLogger(__name__)


class LiveKeys:
    def __init__(self, opened: OpenDataset, scans: LiveScan) -> None:
        self._opened = opened
        self._scans = scans
        self._path = with_keys_suffix(cached_path(opened))
        self._index: KeyIndex | None = None
        self._suspect = False
        """Whether the cache's copy has turned out to be damaged."""
        self._once = Once()
        self.columns: list[str] = []
        """The columns that are known to be indexed. A column is never taken off the list."""
        if (journal := opened.journal) is not None:
            self.columns = json.loads(journal.items().get("key columns", b"[]"))
            if (fd := journal.files().get("keys")) is not None:
                try:
                    with open(fd, "rb", 0, closefd=False) as file:
                        self._index = KeyIndex(ScanFile.of(file, KEYS_MAGIC))
                except (ScanError, OSError) as error:
                    self._suspect = True
                    log.warning("%s", self._unusable(error))

    async def refresh(self) -> None:
        """Looks for newly indexed columns. It reads only the index's header and summary."""
        if (scan := await self._scans.current()) is None:
            return
        try:
            index = await self._opened.request(
                lambda _: self._checked(self._location().peek(), scan)
            )
        except (MissingError, DeniedError):
            return  # S3 denies a missing key to those who may not list the bucket.
        except ScanError as error:
            log.warning("%s", self._unusable(error))
            return
        except MdsfsError as error:
            log.warning("cannot look for a key index: %s", error)
            return
        if new := [name for name in index.summary.entries if name not in self.columns]:
            self.columns += new
            if self._opened.journal is not None:
                self._opened.journal.put("key columns", json.dumps(self.columns).encode())

    async def find(self, column: str, name: bytes, first: int) -> int | None:
        """As `KeyIndex.find`, for one of `columns`."""
        try:
            index = await self._index_of(column)
            return await trio.to_thread.run_sync(index.find, column, name, first)
        except (ScanError, MissingError, FileNotFoundError) as error:
            self._index, self._suspect = None, True
            problem = error if isinstance(error, ScanError) else "has been deleted"
            raise DamagedError(self._unusable(problem, column)) from None

    async def _index_of(self, column: str) -> KeyIndex:
        def find() -> KeyIndex | None:
            return self._index if self._index and column in self._index.summary.entries else None

        async def open_index() -> KeyIndex:
            await self._scans.current()
            self._index = await self._opened.request(partial(self._open, column), for_reader=True)
            self._suspect = False
            return self._index

        return find() or await self._once.get(None, find, open_index)

    def _open(self, column: str, reached: Callable[[int], None]) -> KeyIndex:
        scan, shared = self._scans.now, shared_location(self._opened.options)
        if scan is None:
            raise ScanError("needs the scan, which is damaged")

        def check(copy: ScanFile) -> None:
            self._checked(copy, scan, column).check(lambda offset: reached(copy.size + offset))

        if shared is not None:
            with suppress(FileNotFoundError, ScanError):
                if not self._suspect:
                    return self._open_copy(self._path, scan, column)
            shared.keys().save_as(self._path, check, reached)
        return self._open_copy(self._path, scan, column)

    def _open_copy(self, path: Path, scan: Scan, column: str) -> KeyIndex:
        with path.open("rb", 0) as file:
            index = self._checked(ScanFile.of(file, KEYS_MAGIC), scan, column)
            if self._opened.journal is not None:
                self._opened.journal.put_file("keys", file.fileno())
            return index

    def _checked(self, file: ScanFile, scan: Scan, column: str | None = None) -> KeyIndex:
        fingerprint, index = file.header()[0].fingerprint, KeyIndex(file)
        ours = self._opened.dataset.fingerprint, tags_digest(scan.tags)
        if (fingerprint, index.summary.tags) != ours:
            raise ScanError("is of other shards than the mount's scan")
        if column is not None and column not in index.summary.entries:
            raise ScanError("no longer has that column")
        return index

    def _location(self) -> ScanLocation:
        scan = shared_location(self._opened.options) or ScanLocation.local(
            cached_path(self._opened)
        )
        return scan.keys()

    def _unusable(self, problem: object, column: str | None = None) -> str:
        return f"the key index {problem} ({str(self._path)!r}): run `{self.command(column)}`"

    def command(self, column: str | None) -> str:
        return f"{self._scans.command} --key {'COLUMN' if column is None else shlex.quote(column)}"
