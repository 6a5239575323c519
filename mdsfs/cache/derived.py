"""Files that are made from a shard, such as its Parquet file, and are cached as shards are.

They lie among the shards and have the same trailer, so they are counted and evicted alike.
"""

import os
import time
from collections.abc import Container, Iterable
from contextlib import suppress
from dataclasses import dataclass

import xxhash

from mdsfs.cache.files import FileIdentity, identity_of, open_private, settled_identity
from mdsfs.cache.folder import CacheFolder
from mdsfs.cache.partial import start_partial
from mdsfs.cache.trailer import TRAILER_SIZE, Trailer, read_trailer

_NO_FORM = -1
_BLOCK = 1 << 20


class BusyError(Exception):
    """Another process is making the file, or others hold the room that it needs."""

    def __init__(self, size: int) -> None:
        self.size = size
        """How large the file is at least."""


@dataclass(frozen=True, slots=True)
class DerivedFile:
    """A file that has passed its check. No descriptor is kept, so it pins nothing."""

    cache: CacheFolder
    name: str
    size: int
    xxh3: str
    identity: FileIdentity

    def read(self, offset: int, size: int) -> bytes | None:
        """Returns None if the file has been evicted or altered."""
        path = self.cache.shard_path(self.name)
        with suppress(OSError), open_private(path, os.O_RDONLY) as file:
            data = os.pread(file.fileno(), size, offset)
            if len(data) == size and identity_of(os.fstat(file.fileno())) == self.identity:
                return data
        return None

    def touch(self) -> None:
        """Counts a use for eviction."""
        self.cache.note_uses({self.name: time.time_ns()})


def find_derived(cache: CacheFolder, name: str, origin: str) -> DerivedFile | None:
    """Returns the cached file if it is undamaged, and was made from this version of its shard."""
    with suppress(OSError), open_private(cache.shard_path(name), os.O_RDONLY) as file:
        identity = settled_identity(file.fileno())
        size = identity[1] - TRAILER_SIZE
        trailer = read_trailer(file.fileno(), size) if size > 0 else None
        if trailer and (trailer.name, trailer.tag) == (name, origin):
            digest = xxhash.xxh3_128()
            for offset in range(0, size, _BLOCK):
                digest.update(os.pread(file.fileno(), min(_BLOCK, size - offset), offset))
            if digest.hexdigest() == trailer.xxh3:
                return DerivedFile(cache, name, size, trailer.xxh3, identity)
    return None


def write_derived(
    cache: CacheFolder, name: str, origin: str, blocks: Iterable[bytes], keep: Container[str]
) -> DerivedFile:
    """Takes room as the blocks come, and evicts no shard that is pinned or is in `keep`."""
    if (partial := start_partial(cache, name, 0)) is None:
        raise BusyError(0)
    try:
        digest, size = xxhash.xxh3_128(), 0
        for block in blocks:
            if not partial.extend(size + len(block), keep):
                raise BusyError(size + len(block))
            partial.write(block, size)
            digest.update(block)
            size += len(block)
            partial.show_progress(size)
        identity = partial.publish(Trailer(name, _NO_FORM, origin, digest.hexdigest()))
        return DerivedFile(cache, name, size, digest.hexdigest(), identity)
    finally:
        partial.discard()
        partial.file.close()
