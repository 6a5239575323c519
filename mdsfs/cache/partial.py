"""A download's file in the cache: claimed by one process, given room, then published."""

import fcntl
import os
import threading
from collections.abc import Container
from contextlib import suppress

from mdsfs.cache.files import AutoClosingFile, open_private, try_lock
from mdsfs.cache.folder import CacheFolder
from mdsfs.cache.space import footprint, on_disk
from mdsfs.cache.trailer import TRAILER_SIZE, Trailer, read_progress, write_progress, write_trailer
from mdsfs.errors import CacheError, TryAgainError


class PartialFile:
    """Belongs to the thread that downloads, but any thread may `discard` it."""

    def __init__(
        self, folder: CacheFolder, name: str, raw_size: int, file: AutoClosingFile
    ) -> None:
        self.file = file
        self._folder = folder
        self._name = name
        self._raw_size = raw_size
        self._lock = threading.Lock()
        self._ended = False

    def reserve(self, keep: Container[str] | None) -> bool:
        """Takes the shard's room on the disk. False means that others hold it for now."""

        def grow() -> None:
            try:
                os.posix_fallocate(self.file.fileno(), 0, self._raw_size + TRAILER_SIZE)
            except OSError:
                self.file.truncate(0)
                raise

        with self._lock, self._folder.ledger() as ledger:
            self._check_live()
            return self._folder.make_room(ledger, footprint(self._raw_size), grow, keep)

    def resize(self, raw_size: int, keep: Container[str] | None) -> bool:
        """Like `reserve`, once a shard has told its true size. Nothing has been written yet."""
        if raw_size == self._raw_size:
            return True
        with self._lock, self._folder.ledger() as ledger:
            self._check_live()
            self.file.truncate(0)
            ledger.add(-footprint(self._raw_size))
            self._raw_size = raw_size
        return self.reserve(keep)

    def extend(self, raw_size: int, keep: Container[str]) -> bool:
        """Like `reserve`, for a file that grows as it is written. It keeps the file's bytes."""
        with self._lock, self._folder.ledger() as ledger:
            self._check_live()
            before = os.fstat(self.file.fileno()).st_size

            def grow() -> None:
                try:
                    os.posix_fallocate(self.file.fileno(), before, raw_size + TRAILER_SIZE - before)
                except OSError:
                    self.file.truncate(before)
                    raise
                self._raw_size = raw_size

            return self._folder.make_room(ledger, footprint(raw_size) - on_disk(before), grow, keep)

    def write(self, data: bytes, offset: int) -> None:
        with self._lock:
            self._check_live()
            rest = memoryview(data)
            while rest:
                rest = rest[os.pwrite(self.file.fileno(), rest, offset + len(data) - len(rest)) :]

    def show_progress(self, received: int) -> None:
        """Separate from `write`, since some codecs give nothing until all has arrived."""
        with self._lock:
            self._check_live()
            write_progress(self.file.fileno(), self._raw_size, received)

    def publish(self, trailer: Trailer) -> None:
        """Gives the file its final name, and leaves it pinned.

        There is no fsync: every process checks the trailer's hash before it uses the file, so a
        power loss costs a download, and never a wrong byte.
        """
        with self._lock, self._folder.ledger() as ledger:
            self._check_live()
            write_trailer(self.file.fileno(), self._raw_size, trailer)
            final = self._folder.shard_path(self._name)
            if os.fstat(self.file.fileno()).st_nlink == 0:
                raise TryAgainError("the cache folder was emptied during the download")
            with suppress(FileNotFoundError), open_private(final, os.O_RDWR) as outdated:
                self._folder.remove(ledger, outdated, final.name)
            final.with_suffix(".part").rename(final)
            fcntl.flock(self.file, fcntl.LOCK_SH)
            self._ended = True

    def discard(self) -> None:
        """Frees the room and the name, unless the file has been published.

        A file that cannot be removed now is left unlocked, and the next count removes it.
        """
        with self._lock, suppress(OSError, CacheError):
            if not self._ended:
                self._ended = True
                try:
                    with self._folder.ledger() as ledger:
                        self._folder.remove(ledger, self.file, partial_name(self._name))
                finally:
                    fcntl.flock(self.file, fcntl.LOCK_UN)

    def _check_live(self) -> None:
        if self._ended:
            raise TryAgainError("the download was cancelled")


def partial_name(name: str) -> str:
    return name.removesuffix(".shard") + ".part"


def claim(folder: CacheFolder, name: str, raw_size: int) -> PartialFile | None:
    """The right to download a shard, or None while another process has it."""
    with folder.ledger() as ledger:
        file = open_private(folder.shard_path(partial_name(name)), os.O_RDWR | os.O_CREAT)
        if not try_lock(file, fcntl.LOCK_EX):
            file.close()
            return None
        leftover = os.fstat(file.fileno()).st_size
        file.truncate(0)
        ledger.add(-on_disk(leftover))
        return PartialFile(folder, name, raw_size, file)


def progress_of(folder: CacheFolder, name: str) -> int:
    """How much of a download, perhaps another process's, has arrived."""
    with suppress(FileNotFoundError), open_private(folder.shard_path(name), os.O_RDONLY) as file:
        return read_progress(file.fileno())
    return 0
