"""The folder that a conversion writes, on this machine or in S3."""

import os
import secrets
import shutil
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import IO, TYPE_CHECKING, cast

from mdsfs.convert.retries import Retries
from mdsfs.errors import DeniedError, MissingError, UsageError
from mdsfs.options import Options
from mdsfs.stores.model import Precondition
from mdsfs.stores.sources import open_folder
from mdsfs.stores.urls import locate

if TYPE_CHECKING:
    from mdsfs.stores.s3.store import S3Store


class OutputFolder:
    """Names are paths below the folder. Any thread may call the methods."""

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

    def names(self, folder: str = "") -> set[str]:
        """Of the files and folders in a folder, which need not exist."""
        try:
            listing = self._retries(self._store.below(folder).listing)
        except MissingError:
            return set()
        return {*listing.files, *listing.folders}

    def read(self, name: str) -> bytes | None:
        content = BytesIO()
        return content.getvalue() if self.read_into(name, content) else None

    def read_into(self, name: str, target: IO[bytes]) -> bool:
        """Returns whether the file exists."""

        def download() -> None:
            target.seek(0)
            target.truncate()
            with self._store.get(name, Precondition()) as found:
                target.writelines(found.chunks)
            target.flush()

        try:
            self._retries(download)
        except MissingError:
            return False
        return True

    def write(self, name: str, content: bytes | memoryview | IO[bytes], scratch: str) -> None:
        """The file appears whole or not at all. A kill may leave a local one in `scratch`."""
        if not self.is_local:
            body = BytesIO(content) if isinstance(content, bytes | memoryview) else content
            self._retries(partial(cast("S3Store", self._store).put, name, body))
            return None
        target, temporary = Path(self.url, name), Path(self.url, scratch, secrets.token_hex(8))
        try:
            temporary.parent.mkdir(parents=True, exist_ok=True)
            with temporary.open("xb") as file:
                if isinstance(content, bytes | memoryview):
                    file.write(content)
                else:
                    content.seek(0)
                    shutil.copyfileobj(content, file)
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(target)
        except OSError as error:
            with suppress(OSError):
                temporary.unlink()
            raise DeniedError(f"cannot write {str(target)!r}: {error.strerror}") from None
        # The files must outlast a power cut in the order in which they were written.
        folder = os.open(target.parent, os.O_RDONLY)
        with suppress(OSError):  # Some network filesystems cannot sync a folder.
            os.fsync(folder)
        return os.close(folder)

    def remove(self, names: Iterable[str]) -> None:
        def remove_one(name: str) -> None:
            if self.is_local:
                Path(self.url, name).unlink(missing_ok=True)
            else:
                self._retries(partial(cast("S3Store", self._store).remove, name))

        with ThreadPoolExecutor(self.at_once) as requests:
            list(requests.map(remove_one, names))

    def remove_folder(self, folder: str) -> None:
        self.remove(f"{folder}/{name}" for name in self.names(folder))
        if self.is_local:
            with suppress(OSError):
                Path(self.url, folder).rmdir()
