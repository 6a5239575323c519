"""One version of one folder that holds an index, and how it is read from its store."""

import hashlib
import io
import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from mdsfs.errors import DamagedError, DatasetError
from mdsfs.formats.index import MAX_INDEX_BYTES
from mdsfs.formats.model import Index, ShardEntry
from mdsfs.stores.checksums import checked
from mdsfs.stores.model import FileInfo, Precondition, Store


@dataclass(frozen=True, slots=True)
class Source:
    url: str
    store: Store | None
    """None under --offline."""
    index: Index
    version: str
    modified: int
    index_tag: str = ""
    not_after: int = 0
    """The store's time when the index was read. A newer shard is of another version."""
    in_place: bool = False
    """Whether its raw shards are read where they lie, and not through the cache."""
    settled: float = 0
    """When, by `time.monotonic`, the store's clock will have ticked past `not_after`."""

    @property
    def is_local(self) -> bool:
        """Whether it is a folder of this machine, or in a ZIP file of this machine."""
        return self.url.startswith("/") or "::/" in self.url


def is_in_place(source: Source, entry: ShardEntry) -> bool:
    """Whether the index alone shows that a shard needs no cache: it is raw, and local."""
    return source.in_place and entry.forms[0].compression is None


def version_of(store: Store, index: bytes, info: FileInfo) -> str:
    """Two datasets can have the same index, so its bytes alone do not name a version."""
    moment = info.tag if info.modified is None else info.modified
    parts = [store.url, store.endpoint, hashlib.sha256(index).hexdigest(), moment]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def settling_time(info: FileInfo) -> float:
    """The `time.monotonic` after which a change in the store looks newer than `info.now`."""
    into_tick = time.time_ns() - info.now
    clocks_agree = 0 <= into_tick < info.tick
    left = info.tick - into_tick if clocks_agree else info.tick
    return time.monotonic() + left / 1e9


@contextmanager
def _naming(url: str) -> Iterator[None]:
    try:
        yield
    except DamagedError as error:
        raise DamagedError(f"{url!r}: {error}") from None


def download_index(
    store: Store, name: str, reached: Callable[[int], None]
) -> tuple[bytes, FileInfo]:
    too_large = DatasetError(
        f"{store.url}/{name} is over the limit of {MAX_INDEX_BYTES >> 20} MiB."
    )
    with _naming(f"{store.url}/{name}"), store.get(name, Precondition()) as download:
        if (download.info.size or 0) > MAX_INDEX_BYTES:
            raise too_large
        content = io.BytesIO()  # Joining chunks would hold an index of 500 MB twice.
        for chunk in checked(download.chunks, download.checksum):
            content.write(chunk)
            if content.tell() > MAX_INDEX_BYTES:
                raise too_large
            reached(content.tell())
        return content.getvalue(), download.info
