"""A download's file in the cache: claimed by one process, given room, then published."""

import fcntl
import os
import threading
from collections.abc import Container
from contextlib import suppress

from mdsfs.cache.files import HeldFile, open_private, try_lock
from mdsfs.cache.folder import CacheFolder
from mdsfs.cache.space import footprint, on_disk
from mdsfs.cache.trailer import TRAILER_SIZE, Trailer, read_progress, write_progress, write_trailer
from mdsfs.errors import TryAgainError


class Part:
    """Belongs to the thread that downloads, but any thread may `discard` it."""

    def __init__(self, folder: CacheFolder, stem: str, raw_size: int, file: HeldFile) -> None:
        self.file = file
        self._folder = folder
        self._stem = stem
        self._raw_size = raw_size
        self._lock = threading.Lock()
        self._ended = False

    def reserve(self, keep: Container[str] | None) -> bool:
        """Take the shard's room on the disk. False means that others hold it for now."""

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

    def write(self, data: bytes, offset: int) -> None:
        with self._lock:
            self._check_live()
            rest = memoryview(data)
            while rest:
                rest = rest[os.pwrite(self.file.fileno(), rest, offset + len(data) - len(rest)) :]

    def show_progress(self, received: int) -> None:
        """Apart from `write`, since some codecs give nothing until all has arrived."""
        with self._lock:
            self._check_live()
            write_progress(self.file.fileno(), self._raw_size, received)

    def publish(self, trailer: Trailer) -> None:
        """Give the file its final name, and leave it pinned.

        There is no fsync: every process checks the trailer's hash before it uses the file, so a
        power loss costs a download, and never a wrong byte.
        """
        with self._lock, self._folder.ledger() as ledger:
            self._check_live()
            write_trailer(self.file.fileno(), self._raw_size, trailer)
            part, final = (self._folder.shard_path(self._stem + end) for end in (".part", ".shard"))
            if os.fstat(self.file.fileno()).st_nlink == 0:
                raise TryAgainError("the cache folder was emptied during the download")
            with suppress(FileNotFoundError), open_private(final, os.O_RDWR) as outdated:
                self._folder.remove(ledger, outdated, final.name)
            part.rename(final)
            fcntl.flock(self.file, fcntl.LOCK_SH)
            self._ended = True

    def discard(self) -> None:
        """Give the room and the name back, unless the file has been published."""
        with self._lock:
            if not self._ended:
                self._ended = True
                try:
                    with self._folder.ledger() as ledger:
                        self._folder.remove(ledger, self.file, self._stem + ".part")
                finally:
                    fcntl.flock(self.file, fcntl.LOCK_UN)

    def _check_live(self) -> None:
        if self._ended:
            raise TryAgainError("the download was called off")


def claim(folder: CacheFolder, stem: str, raw_size: int) -> Part | None:
    """The right to download a shard, or None while another process has it."""
    with folder.ledger() as ledger:
        file = open_private(folder.shard_path(stem + ".part"), os.O_RDWR | os.O_CREAT)
        if not try_lock(file, fcntl.LOCK_EX):
            file.close()
            return None
        left_by_the_dead = os.fstat(file.fileno()).st_size
        file.truncate(0)
        ledger.add(-on_disk(left_by_the_dead))
        return Part(folder, stem, raw_size, file)


def progress_of(folder: CacheFolder, name: str) -> int:
    """How much of a download, perhaps another process's, has arrived."""
    with suppress(FileNotFoundError), open_private(folder.shard_path(name), os.O_RDONLY) as file:
        return read_progress(file.fileno())
    return 0
