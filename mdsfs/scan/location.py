"""Where scans are kept: in the cache folder, and at `--scan-file`."""

import json
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

import xxhash

from mdsfs.dataset.joined import Dataset
from mdsfs.errors import CacheError
from mdsfs.scan.file_format import Header, ScanFile
from mdsfs.shards.opening import OpenDataset
from mdsfs.stores.local import LocalStore
from mdsfs.stores.model import Precondition, Store
from mdsfs.stores.sources import open_file
from mdsfs.stores.urls import locate


def header_for(dataset: Dataset, parts: int = 1) -> Header:
    dtypes = {name: column.encoding.dtype for name, column in dataset.columns.items()}
    names = {name: None if dtype is None else dtype.name for name, dtype in dtypes.items()}
    return Header(dataset.fingerprint, dataset.num_shards, names, parts)


@dataclass(frozen=True)
class ScanLocation:
    """A file in any store. Methods block, and raise `StoreError`."""

    store: Store
    name: str

    @classmethod
    def local(cls, path: Path) -> "ScanLocation":
        return cls(LocalStore(locate(str(path.parent))), path.name)

    @property
    def url(self) -> str:
        return f"{self.store.url.removesuffix('/')}/{self.name}"

    def part(self, number: int, parts: int) -> "ScanLocation":
        return replace(self, name=f"{self.name}.{number}-of-{parts}")

    def peek(self) -> ScanFile:
        """Opens the file without copying it. Each read is a request."""
        info = self.store.stat(self.name, Precondition())

        def read(offset: int, size: int) -> bytes:
            span = range(offset, offset + size)
            with self.store.get(self.name, Precondition(tag=info.tag), span) as download:
                return b"".join(download.chunks)

        return ScanFile(read, info.size or 0)

    def copy_to(self, file: IO[bytes], reached: Callable[[int], None]) -> ScanFile:
        with self.store.get(self.name, Precondition()) as download:
            for chunk in download.chunks:
                file.write(chunk)
                reached(file.tell())
        file.flush()
        return ScanFile.of(file)

    def download(self, folder: Path, reached: Callable[[int], None]) -> ScanFile:
        """Copies it to a nameless file, which lasts as long as the result."""
        with tempfile.TemporaryFile(dir=folder) as file:
            return self.copy_to(file, reached)


def cached_path(opened: OpenDataset) -> Path:
    return opened.cache.path / "scans" / f"{_prefix(opened)}-{opened.dataset.fingerprint}.scan"


def of_any_version(opened: OpenDataset) -> Iterator[Path]:
    """The cache's scans of the same sources."""
    return cached_path(opened).parent.glob(f"{_prefix(opened)}-*.scan")


def _prefix(opened: OpenDataset) -> str:
    urls = [source.url for source in opened.dataset.sources]
    return xxhash.xxh3_64_hexdigest(json.dumps(urls).encode())


def location_of(opened: OpenDataset) -> ScanLocation:
    """Where the options say that the scan is."""
    if opened.options.scan_file:
        return ScanLocation(*open_file(opened.options.scan_file, opened.options))
    return ScanLocation.local(cached_path(opened))


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """Makes the folder of a file in the cache, and explains a failure to write there."""
    try:
        path.parent.mkdir(mode=0o700, exist_ok=True)
        yield
    except OSError as error:
        raise CacheError(f"cannot keep a scan in {str(path.parent)!r}: {error.strerror}") from None
