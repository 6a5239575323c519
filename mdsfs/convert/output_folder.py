"""The folder that a conversion writes, on this machine or in S3, while others may write it too."""

import fcntl
import mmap
import os
import random
import secrets
import shutil
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property, partial
from io import BytesIO
from pathlib import Path
from typing import IO, TYPE_CHECKING, cast

import numpy as np

from mdsfs.errors import DeniedError, MissingError, UsageError
from mdsfs.options import Options
from mdsfs.shards.blocking import Retries
from mdsfs.stores.model import Precondition
from mdsfs.stores.sources import open_folder
from mdsfs.stores.urls import locate

if TYPE_CHECKING:
    from mdsfs.stores.s3.store import S3Store

NOTES = ".mdsfs-convert"
"""The folder of all that only convert reads."""

_LOCK = f"{NOTES}/lock"
_LOCK_SECONDS = 60
_DIRECT_BYTES = 4 << 20

Content = bytes | memoryview | IO[bytes]


class OutputFolder:
    """Names are paths below the folder. Any thread may call the methods.

    A file appears whole or not at all. A kill may leave part of a local one in `scratch`.
    """

    def __init__(self, text: str, options: Options) -> None:
        location = locate(text)
        self.url, self.is_local = location.url, location.scheme == "file"
        if location.scheme not in ("file", "s3", "r2", "oci"):
            raise UsageError(f"cannot write to {self.url!r}: give a folder or an s3:// URL")
        if self.is_local and os.path.lexists(self.url) and not os.path.isdir(self.url):
            raise UsageError(f"{self.url!r} is not a folder: the last argument must be OUTPUT")
        self._store = open_folder(location, options)
        self._retries = Retries(options.fetch_timeout)
        self.at_once = options.max_downloads
        self.scratch = NOTES

    def refusal(self, problem: str, remedy: str) -> UsageError:
        return UsageError(f"{self.url} {problem}: {remedy}")

    def names(self, folder: str = "") -> set[str]:
        """Of the files and folders in a folder, which need not exist."""
        try:
            listing = self._retries(self._store.below(folder).listing)
        except MissingError:
            return set()
        return {*listing.files, *listing.folders}

    def read(self, name: str) -> bytes | None:
        return self._read(name)[0]

    def write(self, name: str, content: Content) -> None:
        self._put(name, content, None)

    def create(self, name: str, content: Content) -> None:
        """Leaves an existing file alone. Every writer of a name must have the same content.

        So two writers that pass each other can change the file's time, but never its bytes.
        """
        if self.is_local or self._honours_conditions:
            self._put(name, content, "")
            return
        try:
            self._retries(partial(self._store.stat, name, Precondition()))
        except MissingError:
            self._put(name, content, None)

    def replace(self, name: str, old: bytes | None, new: bytes) -> bool:
        """Writes a file only if it still holds `old`, and returns whether it did.

        False can also mean that the write succeeded, but its answer was lost.
        """
        is_conditional = not self.is_local and self._honours_conditions
        with ExitStack() as locks:
            if not (is_conditional or (self.is_local and self._flock(locks))):
                locks.enter_context(self._lock_by_listing())
            found, tag = self._read(name)
            return found == old and self._put(name, new, tag if is_conditional else None)

    def remove(self, names: Iterable[str]) -> None:
        def remove_one(name: str) -> None:
            if self.is_local:
                Path(self.url, name).unlink(missing_ok=True)
            else:
                self._retries(partial(cast("S3Store", self._store).remove, name))

        with ThreadPoolExecutor(self.at_once) as requests:
            list(requests.map(remove_one, names))

    def remove_if_empty(self, folder: str) -> None:
        if self.is_local:
            with suppress(OSError):
                Path(self.url, folder).rmdir()

    @cached_property
    def _honours_conditions(self) -> bool:
        """Servers other than AWS may ignore either condition, or refuse a request that has one."""
        try:
            self._put(_LOCK, b"", "")
            return not (self._put(_LOCK, b"", "") or self._put(_LOCK, b"", f'"{"0" * 32}"'))
        except DeniedError:
            return False

    def _flock(self, locks: ExitStack) -> bool:
        """Returns False on a filesystem that has no locks."""
        with _writing(path := Path(self.url, _LOCK)):
            file = locks.enter_context(path.open("ab"))
        try:
            fcntl.flock(file, fcntl.LOCK_EX)
        except OSError:
            return False
        return True

    @contextmanager
    def _lock_by_listing(self) -> Iterator[None]:
        """Each writer leaves a file and then lists, so of any two, at least one sees the other.

        The lock of a killed writer never expires, since a slow writer would look the same.
        """
        ours, deadline = f"{_LOCK}.{secrets.token_hex(8)}", time.monotonic() + _LOCK_SECONDS
        while True:
            try:
                self.write(ours, b"")
                listed = (f"{NOTES}/{name}" for name in self.names(NOTES))
                if not (others := {n for n in listed if n.startswith(f"{_LOCK}.")} - {ours}):
                    yield
                    return
            finally:
                self.remove([ours])
            if time.monotonic() > deadline:
                raise self.refusal(
                    "is locked by another run",
                    f"if none is left, remove {min(others)}. Then run this command again",
                )
            time.sleep(random.random())

    def _read(self, name: str) -> tuple[bytes | None, str]:
        """Returns the file and its tag."""

        def download() -> tuple[bytes, str]:
            with self._store.get(name, Precondition()) as found:
                return b"".join(found.chunks), found.info.tag

        try:
            return self._retries(download)
        except MissingError:
            return None, ""

    def _put(self, name: str, content: Content, replacing: str | None) -> bool:
        """`replacing` is as for `S3Store.put`, but a local file has no tag."""
        if not self.is_local:
            body = BytesIO(content) if isinstance(content, bytes | memoryview) else content
            return self._retries(partial(cast("S3Store", self._store).put, name, body, replacing))
        target, temporary = Path(self.url, name), Path(self.url, self.scratch, secrets.token_hex(8))
        try:
            with _writing(target):
                temporary.parent.mkdir(parents=True, exist_ok=True)
                with temporary.open("xb") as file:
                    if isinstance(content, bytes | memoryview):
                        file.write(_past_page_cache(file.fileno(), memoryview(content)))
                    else:
                        content.seek(0)
                        shutil.copyfileobj(content, file)
                    file.flush()
                    os.fsync(file.fileno())
                if replacing == "" and target.exists():
                    return False
                temporary.replace(target)
        finally:
            with suppress(OSError):
                temporary.unlink()
        # The files must outlast a power cut in the order in which they were written.
        with suppress(OSError), ExitStack() as stack:  # Some filesystems cannot sync a folder.
            stack.callback(os.close, folder := os.open(target.parent, os.O_RDONLY))
            os.fsync(folder)
        return True


def _past_page_cache(fd: int, content: memoryview) -> memoryview:
    """Writes the start of a large file, as far as the filesystem allows, and returns the rest.

    The file is synced anyway, and to fill the page cache would cost more than all else we do to it.
    """
    if len(content) < _DIRECT_BYTES:
        return content
    flags, aligned = fcntl.fcntl(fd, fcntl.F_GETFL), mmap.mmap(-1, _DIRECT_BYTES, mmap.MAP_PRIVATE)
    # An error that is not about O_DIRECT comes again when the caller writes the rest.
    with suppress(OSError):
        aligned.madvise(mmap.MADV_HUGEPAGE)
    with suppress(OSError):
        fcntl.fcntl(fd, fcntl.F_SETFL, flags | os.O_DIRECT)
        while len(content) >= _DIRECT_BYTES:
            np.frombuffer(aligned, np.uint8)[:] = content[:_DIRECT_BYTES]
            content = content[os.write(fd, aligned) :]
    fcntl.fcntl(fd, fcntl.F_SETFL, flags)
    return content


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DeniedError(f"cannot write {str(path)!r}: {error.strerror}") from None
