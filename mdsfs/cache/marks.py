"""Marks the cached shards that --offline must not trust, since their source has changed.

Shards can be replaced under an untouched index. Online, a HEAD request tells which ones were, but
--offline would serve old and new shards side by side. So a download marks each shard of its source
that was cached before the downloaded one was uploaded. The mark stays until a HEAD confirms it.

The mark is the file's execute bit: it goes with the file, and leaves its bytes and mtime alone.
"""

import os
import stat
import threading
from collections import defaultdict
from contextlib import suppress
from functools import cached_property

from mdsfs.cache.contents import cached_shards
from mdsfs.cache.files import AutoClosingFile
from mdsfs.cache.folder import CacheFolder


def is_unconfirmed(file: AutoClosingFile) -> bool:
    return bool(os.fstat(file.fileno()).st_mode & stat.S_IXUSR)


class UnconfirmedMarks:
    def __init__(self, folder: CacheFolder) -> None:
        self._folder = folder
        self._lock = threading.Lock()
        self._confirmed: set[str] = set()

    def mark_unconfirmed(self, version: str, *, before: int) -> None:
        """Call this before publishing a shard, so that a crash cannot leave a mixture unmarked."""
        with self._lock:
            earlier = self._newest_first[version]
            while earlier and earlier[-1][0] < before:
                _, name = earlier.pop()
                if name not in self._confirmed:
                    with suppress(FileNotFoundError):
                        self._folder.shard_path(name).chmod(0o700)

    def mark_confirmed(self, name: str, file: AutoClosingFile) -> None:
        """The store has just shown that this is the current version."""
        with self._lock:
            self._confirmed.add(name)
            if is_unconfirmed(file):
                os.fchmod(file.fileno(), 0o600)

    @cached_property
    def _newest_first(self) -> dict[str, list[tuple[int, str]]]:
        """Listed only once, since a shard cached later is younger than any upload we may fetch."""
        found = defaultdict(list)
        for version, path, status in cached_shards(self._folder.root):
            found[version].append((status.st_mtime_ns, path.name))
        for files in found.values():
            files.sort(reverse=True)
        return found
