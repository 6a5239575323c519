"""Finds the lists whose files no longer hold the samples of the mount's copy."""

import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Protocol

import trio

from mdsfs.errors import BadNameError
from mdsfs.views.derived.list_files import FileVersion, version_of
from mdsfs.views.derived.list_formats import PARSERS

_PATIENCE_SECONDS = 10.0
"""The folder may be on a server that does not answer, and the status must still come."""
_WRITING_SECONDS = 1.0


class Copy(Protocol):
    file_name: str
    file_version: FileVersion
    digest: str


class ListChanges:
    """Compares samples and not times, since each job may save the same list again."""

    def __init__(self, folder: Path, read_digest: Callable[[str], str]) -> None:
        self._folder = folder
        self._read_digest = read_digest
        self._one_thread = trio.CapacityLimiter(1)
        self._seen: dict[str, tuple[dict[str, FileVersion], bool]] = {}
        """For each list, its files when they were last compared, and whether they differed."""

    async def find(self, copies: Mapping[str, Copy]) -> list[str]:
        with trio.move_on_after(_PATIENCE_SECONDS):
            await trio.to_thread.run_sync(
                self._compare, dict(copies), abandon_on_cancel=True, limiter=self._one_thread
            )
        return [name for name in copies if name in self._seen and self._seen[name][1]]

    def _compare(self, copies: Mapping[str, Copy]) -> None:
        for name, copy in copies.items():
            files = self._files_of(name)
            # Deleting a list that has been copied does no harm.
            if files in ({}, {copy.file_name: copy.file_version}):
                self._seen.pop(name, None)
            elif name not in self._seen or self._seen[name][0] != files:
                self._seen[name] = files, True  # It counts as changed while it is being read.
                if not self._is_same(name, copy):
                    # Another rank may be halfway through saving the same list.
                    newest = max(mtime for _, _, mtime in files.values()) / 1e9
                    time.sleep(_WRITING_SECONDS * (time.time() - newest < _WRITING_SECONDS))
                    if self._files_of(name) == files or not self._is_same(name, copy):
                        continue
                self._seen[name] = files, False

    def _is_same(self, name: str, copy: Copy) -> bool:
        try:
            return self._read_digest(name) == copy.digest
        except BadNameError:
            return False

    def _files_of(self, name: str) -> dict[str, FileVersion]:
        """A new file with another extension may take the list's place."""
        found = {}
        for file_name in (name + suffix for suffix in PARSERS):
            with suppress(OSError):
                found[file_name] = version_of((self._folder / file_name).lstat())
        return found
