"""Where scans are kept: in the cache folder, and at `--scan-file`."""

import json
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import xxhash

from mdsfs.cache.folder import cache_failure
from mdsfs.dataset.joined import Dataset
from mdsfs.scan.file_format import KEYS_MAGIC, MAGIC, Header, ScanFile
from mdsfs.shards.opening import OpenDataset
from mdsfs.stores.local import LocalStore
from mdsfs.stores.model import Precondition, Store
from mdsfs.stores.sources import open_file
from mdsfs.stores.urls import locate

KEYS_SUFFIX = ".keys"


def header_for(dataset: Dataset, parts: int = 1) -> Header:
    dtypes = {name: column.encoding.dtype for name, column in dataset.columns.items()}
    names = {name: None if dtype is None else dtype.name for name, dtype in dtypes.items()}
    for source in dataset.sources:
        # A "+" marks a column of Parquet whose text differs from that in earlier scans.
        kinds = source.index.conversions.items()
        names |= {name: kind for name, kind in kinds if kind == "json" or "+" in kind}
    return Header(dataset.fingerprint, dataset.num_shards, names, parts)


@dataclass(frozen=True)
class ScanLocation:
    """A file in any store. Methods block, and raise `StoreError`."""

    store: Store
    name: str
    magic: bytes = MAGIC

    @classmethod
    def local(cls, path: Path) -> "ScanLocation":
        return cls(LocalStore(locate(str(path.parent))), path.name)

    @property
    def url(self) -> str:
        return f"{self.store.url.removesuffix('/')}/{self.name}"

    def part(self, number: int, parts: int) -> "ScanLocation":
        return replace(self, name=f"{self.name}.{number}-of-{parts}")

    def next(self) -> "ScanLocation":
        """Where parts announce themselves while this file holds a scan that they still need."""
        return replace(self, name=f"{self.name}.next")

    def keys(self) -> "ScanLocation":
        """The key index beside this scan."""
        return replace(self, name=self.name + KEYS_SUFFIX, magic=KEYS_MAGIC)

    def peek(self) -> ScanFile:
        """Opens the file without copying it. Each read is a request."""
        info = self.store.stat(self.name, Precondition())

        def read(offset: int, size: int) -> bytes:
            span = range(offset, offset + size)
            with self.store.get(self.name, Precondition(tag=info.tag), span) as download:
                return b"".join(download.chunks)

        return ScanFile(read, info.size or 0, self.magic)

    def open(self, folder: Path, reached: Callable[[int], None]) -> ScanFile:
        """Opens a local file in place. Any other is copied to a nameless file in `folder`."""
        if (path := self.store.local_path(self.name)) is not None:
            with suppress(OSError), path.open("rb", 0) as local:
                return ScanFile.of(local, self.magic)
        with tempfile.TemporaryFile(dir=folder) as file:
            with self.store.get(self.name, Precondition()) as download:
                for chunk in download.chunks:
                    file.write(chunk)
                    reached(file.tell())
            file.flush()
            return ScanFile.of(file, self.magic)


def scan_path(cache: Path, dataset: Dataset) -> Path:
    """Where a cache folder keeps the scan of this version of these sources."""
    return cache / "scans" / f"{_prefix(dataset)}-{dataset.fingerprint}.scan"


def cached_path(opened: OpenDataset) -> Path:
    return scan_path(opened.cache.path, opened.dataset)


def of_any_version(opened: OpenDataset) -> list[Path]:
    """The cache's scans of the same sources, newest first."""
    paths = cached_path(opened).parent.glob(f"{_prefix(opened.dataset)}-*.scan")
    return sorted(paths, key=os.path.getmtime, reverse=True)


def with_keys_suffix(path: Path) -> Path:
    return path.with_name(path.name + KEYS_SUFFIX)


def _prefix(dataset: Dataset) -> str:
    urls = [source.url for source in dataset.sources]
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
        raise cache_failure(f"cannot keep a scan in {str(path.parent)!r}", error) from None
