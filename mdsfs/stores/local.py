"""A folder of this machine."""

import errno
import os
import stat
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from mdsfs.errors import DeniedError, MissingError, TryAgainError
from mdsfs.options import Options
from mdsfs.stores.base import BaseStore, Listed
from mdsfs.stores.chunks import CHUNK_BYTES, clamp
from mdsfs.stores.model import Download, FileInfo, Precondition, changed_error
from mdsfs.stores.urls import Location

# The kernel dates files by a clock that moves once a jiffy, which is 10 ms at most.
_TICK = 10_000_000
_MISSING = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP)


def file_tag(status: os.stat_result) -> str:
    return f"{status.st_size}-{status.st_mtime_ns}-{status.st_ino}"


def _info(status: os.stat_result, now: int) -> FileInfo:
    size, modified = status.st_size, status.st_mtime_ns
    return FileInfo(file_tag(status), size, modified, now, _TICK, status.st_ctime_ns)


class LocalStore(BaseStore):
    def __init__(self, location: Location, options: Options | None = None) -> None:
        super().__init__(location)
        self._first_inodes: dict[str, int] = {}
        """Each folder's inode when it was first read."""

    @property
    def _folder(self) -> Path:
        return Path(self.url)

    def local_path(self, name: str) -> Path:
        return self._folder / name

    def stat(self, name: str, wanted: Precondition) -> FileInfo:
        path = self._folder / name
        with _store_errors(path):
            return self._file_info(name, path.stat(), wanted)

    @contextmanager
    def get(self, name: str, wanted: Precondition, span: range | None = None) -> Iterator[Download]:
        path = self._folder / name
        with _store_errors(path):
            # Without O_NONBLOCK, opening a named pipe would block for ever.
            fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            with _store_errors(path):
                status = os.fstat(fd)
                info = self._file_info(name, status, wanted)
            chunks = _chunks(fd, clamp(span, status.st_size), info.tag, path)
            yield Download(info, chunks, ranged=True)
        finally:
            os.close(fd)

    def stat_many(self, names: Iterable[str]) -> list[FileInfo]:
        """Like `stat` for each, and several times as fast."""
        now = time.time_ns()

        def describe(name: str) -> FileInfo:
            try:
                status = os.stat(name, dir_fd=folder)
            except OSError:
                return self.stat(name, Precondition())
            if not stat.S_ISREG(status.st_mode):
                return self.stat(name, Precondition())
            return _info(status, now)

        with _store_errors(self._folder):
            folder = os.open(self._folder, os.O_PATH | os.O_DIRECTORY)
        try:
            return list(map(describe, names))
        finally:
            os.close(folder)

    def pinned(self) -> Mapping[str, str]:
        return {**super().pinned(), "inode": str(self._first_inodes.get(self.url, ""))}

    def restore(self, pinned: Mapping[str, str]) -> None:
        if pinned["inode"]:
            self._first_inodes[self.url] = int(pinned["inode"])

    def _list(self, prefix: str) -> list[Listed]:
        with _store_errors(self._folder), os.scandir(self._folder) as entries:
            return [(prefix + entry.name + "/" * entry.is_dir(), None) for entry in entries]

    def _file_info(self, name: str, status: os.stat_result, wanted: Precondition) -> FileInfo:
        url = str(self._folder / name)
        if not stat.S_ISREG(status.st_mode):
            raise MissingError(f"{url!r} is not a file")
        if self.url not in self._first_inodes:
            self._first_inodes[self.url] = self._folder.stat().st_ino
        now = time.time_ns()
        if not wanted.tag and wanted.not_after is not None:
            # `mv` and `cp -p` keep an old mtime, so the ctime counts too. An mtime in the future,
            # which unzip can leave across time zones, is ignored.
            written = max(status.st_ctime_ns, status.st_mtime_ns * (status.st_mtime_ns <= now))
            if written > wanted.not_after or self._folder_swapped(name, wanted.not_after):
                raise changed_error(url)
        info = _info(status, now)
        return Precondition(tag=wanted.tag).check(info, url)

    def _folder_swapped(self, name: str, since: int) -> bool:
        """Moving a folder into place, or pointing a link at it, leaves its files' times alone."""
        if self._folder.stat().st_ino != self._first_inodes[self.url]:
            return True
        for step in (Path(name), *Path(name).parents[:-1]):
            status = (self._folder / step).lstat()
            # A new entry in a folder sets both of its times, and a move only its ctime.
            moved = stat.S_ISLNK(status.st_mode) or status.st_ctime_ns != status.st_mtime_ns
            if moved and status.st_ctime_ns > since:
                return True
        return False


def _chunks(fd: int, span: range, tag: str, path: Path) -> Iterator[bytes]:
    while span:
        with _store_errors(path):
            chunk = os.pread(fd, min(len(span), CHUNK_BYTES), span.start)
            if not chunk or file_tag(os.fstat(fd)) != tag:
                raise changed_error(str(path))
        span = span[len(chunk) :]
        yield chunk


@contextmanager
def _store_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in _MISSING:
            raise MissingError(f"{str(path)!r} does not exist") from None
        kind = DeniedError if isinstance(error, PermissionError) else TryAgainError
        raise kind(f"cannot read {str(path)!r}: {error.strerror}") from None
