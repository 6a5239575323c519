"""Marks the cached shards that --offline must not trust, since their source has changed.

Shards can be replaced under an untouched index. Online, a HEAD request tells which ones were, but
--offline would serve old and new shards side by side. So a download marks each shard of its source
that was cached before the downloaded one was uploaded. The mark stays until a HEAD confirms it.

The mark is the file's last byte. In a cache that release 0.1.0 wrote, it is the execute bit.
"""

import os
import stat
import threading
from collections import defaultdict
from contextlib import suppress
from functools import cached_property

from mdsfs.cache.contents import cached_shards
from mdsfs.cache.files import AutoClosingFile, open_private
from mdsfs.cache.folder import CacheFolder
from mdsfs.cache.trailer import CONFIRMED, UNCONFIRMED


class UnconfirmedMarks:
    def __init__(self, folder: CacheFolder) -> None:
        self._folder = folder
        self._lock = threading.Lock()
        self._confirmed: set[str] = set()

    def is_unconfirmed(self, file: AutoClosingFile) -> bool:
        mark = _read_mark(file)
        if not os.fstat(file.fileno()).st_mode & stat.S_IXUSR:
            return mark == UNCONFIRMED
        # Either 0.1.0 has set the bit, or `chmod -R` has. Only the latter sets the ledger's too.
        by_chmod = (self._folder.path / "ledger").stat().st_mode & stat.S_IXUSR
        return not (mark == CONFIRMED and by_chmod)

    def mark_unconfirmed(self, version: str, *, before: int) -> None:
        """Call this before publishing a shard, so that a crash cannot leave a mixture unmarked."""
        with self._lock:
            earlier = self._newest_first[version]
            while earlier and earlier[-1][0] < before:
                _, name = earlier.pop()
                if name not in self._confirmed:
                    path = self._folder.shard_path(name)
                    with suppress(FileNotFoundError), open_private(path, os.O_RDWR) as file:
                        _set_mark(file, UNCONFIRMED)

    def mark_confirmed(self, name: str, file: AutoClosingFile | None = None) -> None:
        """The store has just shown that this is the current version. A new file has no mark."""
        with self._lock:
            self._confirmed.add(name)
            if file is not None:
                if os.fstat(file.fileno()).st_mode & stat.S_IXUSR:
                    os.fchmod(file.fileno(), 0o600)
                _set_mark(file, CONFIRMED)

    @cached_property
    def _newest_first(self) -> dict[str, list[tuple[int, str]]]:
        """Listed only once, since a shard cached later is younger than any upload we may fetch."""
        found = defaultdict(list)
        for version, path, status in cached_shards(self._folder.root):
            found[version].append((status.st_mtime_ns, path.name))
        for files in found.values():
            files.sort(reverse=True)
        return found


def _read_mark(file: AutoClosingFile) -> bytes:
    return os.pread(file.fileno(), 1, max(0, os.fstat(file.fileno()).st_size - 1))


def _set_mark(file: AutoClosingFile, mark: bytes) -> None:
    """Keeps the mtime, by which those who have the file open tell that its shard is unaltered."""
    fd = file.fileno()
    status = os.fstat(fd)
    if (found := _read_mark(file)).isspace() and found != mark:
        os.pwrite(fd, mark, status.st_size - 1)
        os.utime(fd, ns=(status.st_atime_ns, status.st_mtime_ns))
