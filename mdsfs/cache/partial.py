"""A download's file in the cache: locked by one process, given room, then published."""

import fcntl
import os
import threading
from collections.abc import Callable, Container
from contextlib import suppress

from mdsfs.cache.files import AutoClosingFile, FileIdentity, identity_of, open_private, try_lock
from mdsfs.cache.folder import CacheFolder
from mdsfs.cache.ledger import Ledger
from mdsfs.cache.space import footprint, on_disk
from mdsfs.cache.trailer import TRAILER_SIZE, Trailer, read_progress, write_progress, write_trailer
from mdsfs.errors import CacheError, TryAgainError

_REMOVED = "its file was removed from the cache during the download"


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
        self._waiting_since: int | None = None
        self._ended = threading.Event()
        threading.Thread(target=self._show_life, daemon=True).start()

    def reserve(self, keep: Container[str] | None, waiting_since: int | None = None) -> bool:
        """Takes the shard's room on the disk. False means that others hold it for now."""

        def grow() -> None:
            try:
                os.posix_fallocate(self.file.fileno(), 0, self._raw_size + TRAILER_SIZE)
            except OSError:
                self.file.truncate(0)
                raise

        self._waiting_since = waiting_since
        with self._lock, self._folder.ledger() as ledger:
            self._check_live()
            size = footprint(self._raw_size)
            return self._folder.make_room(ledger, size, grow, keep, waiting_since)

    def resize(self, raw_size: int, keep: Container[str] | None) -> bool:
        """Like `reserve`, once a shard has told its true size. Nothing has been written yet."""
        if raw_size == self._raw_size:
            return True
        with self._lock, self._folder.ledger() as ledger:
            self._check_live()
            self.file.truncate(0)
            ledger.add(-footprint(self._raw_size))
            self._raw_size = raw_size
        return self.reserve(keep, self._waiting_since)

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

    def publish(self, trailer: Trailer) -> FileIdentity:
        """Gives the file its final name, and leaves it pinned.

        A local disk gets no fsync. Every process checks the trailer's hash before it uses the file,
        so a power loss costs a download, and never a wrong byte.
        """
        if not self._folder.is_local:
            os.fsync(self.file.fileno())  # Otherwise its mtime changes when the server gets it.
        with self._lock, self._folder.ledger() as ledger:
            self._check_live()
            write_trailer(self.file.fileno(), self._raw_size, trailer)
            old = partial_name(self._name)
            identity = _rename(self._folder, ledger, self.file, old, self._name)
            fcntl.flock(self.file, fcntl.LOCK_SH)
            self._ended.set()
        return identity

    def discard(self) -> None:
        """Frees the room and the name, unless the file has been published.

        A file that cannot be removed now is left unlocked, and the next count removes it.
        """
        with self._lock, suppress(OSError, CacheError):
            if not self._ended.is_set():
                self._ended.set()
                try:
                    with self._folder.ledger() as ledger:
                        self._folder.remove(ledger, self.file, partial_name(self._name))
                finally:
                    fcntl.flock(self.file, fcntl.LOCK_UN)

    def _check_live(self) -> None:
        if self._ended.is_set():
            raise TryAgainError("the download was cancelled")
        if not os.fstat(self.file.fileno()).st_nlink:
            raise TryAgainError(_REMOVED)

    def _show_life(self) -> None:
        """Tells other processes that this one is running, even while its store is silent."""
        while not self._ended.wait(1):
            with self._lock, suppress(OSError, ValueError):
                if not self._ended.is_set():
                    os.utime(self.file.fileno())


def rename_shard(
    folder: CacheFolder,
    file: AutoClosingFile,
    name: str,
    trailer: Trailer,
    confirm: Callable[[], None],
) -> FileIdentity:
    """Gives a published shard the name in `trailer`, unless `confirm` raises."""
    with folder.ledger() as ledger:
        raw_size = os.fstat(file.fileno()).st_size - TRAILER_SIZE
        confirm()
        write_trailer(file.fileno(), raw_size, trailer)
        os.fchmod(file.fileno(), 0o600)
        return _rename(folder, ledger, file, name, trailer.name)


def _rename(
    folder: CacheFolder, ledger: Ledger, file: AutoClosingFile, old: str, new: str
) -> FileIdentity:
    """The identity is from before the rename, so it shows whatever is done under the new name."""
    source, target = folder.shard_path(old), folder.shard_path(new)
    status = os.fstat(file.fileno())
    # On NFS a removed file keeps a hidden name, so its count of links proves nothing.
    if not os.path.samestat(status, source.stat()):
        raise TryAgainError(_REMOVED)
    with suppress(FileNotFoundError), open_private(target, os.O_RDWR) as outdated:
        folder.remove(ledger, outdated, new)
    source.rename(target)
    return identity_of(status)


def partial_name(name: str) -> str:
    return name.removesuffix(".shard") + ".part"


def start_partial(folder: CacheFolder, name: str, raw_size: int) -> PartialFile | None:
    """Opens and locks the file for a shard's download. Gives None while another process has it."""
    folder.finish_joining()
    with folder.ledger() as ledger:
        path, flags = folder.shard_path(partial_name(name)), os.O_RDWR | os.O_CREAT
        while not try_lock(file := open_private(path, flags), fcntl.LOCK_EX):
            file.close()
            if not folder.remove_if_silent(ledger, path.name):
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
