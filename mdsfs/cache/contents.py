"""Lists and clears a cache folder."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from mdsfs.cache.decrypted import remove_decrypted
from mdsfs.cache.files import SHARD_FILE, open_private
from mdsfs.cache.folder import SAVED_SOURCES, CacheFolder
from mdsfs.cache.saved_sources import read_saved_source
from mdsfs.cache.space import on_disk
from mdsfs.errors import CacheError
from mdsfs.runtime.default_folders import FORMAT_FOLDER
from mdsfs.watch.counters import Counters


@dataclass(frozen=True, slots=True)
class CachedSource:
    url: str | None
    """None for a version that a later one has replaced."""
    version: str
    shards: int | None
    cached_shards: int
    cached_bytes: int


def list_cache(root: Path) -> list[CachedSource]:
    remove_decrypted(root)
    counts: Counter[str] = Counter()
    sizes: Counter[str] = Counter()
    with _explained(root):
        for version, _, status in cached_shards(root):
            sizes[version] += on_disk(status.st_size)
            counts[version] += 1
        saved = [read_saved_source(path) for path in (root / FORMAT_FOLDER).glob(SAVED_SOURCES)]
    named = {f.version: f for source in saved if source for f in source.folders}
    current = [CachedSource(f.url, v, f.shards, counts[v], sizes[v]) for v, f in named.items()]
    outdated = [CachedSource(None, v, None, counts[v], sizes[v]) for v in counts if v not in named]
    return sorted(current, key=lambda source: source.url or "") + outdated


def clear_cache(root: Path) -> int:
    """Removes the shards and indexes, and tells how many bytes that freed.

    What `mdsfs scan` made stays, as do downloads under way.
    A live mount fetches again what it needs.
    """
    freed = 0
    folder = CacheFolder(root, Counters())
    with _explained(root):
        if not folder.path.is_dir():
            return 0
        try:
            with folder.ledger() as ledger:
                for _, path, status in cached_shards(root):
                    with open_private(path, os.O_RDWR) as file:
                        freed += on_disk(status.st_size)
                        folder.remove(ledger, file, path.name)
                # Release 0.3.0 kept a copy of a converted dataset's scan outside the budget.
                copies = folder.path.glob("scans/*.converted*")
                for path in [*folder.path.glob(SAVED_SOURCES), *copies]:
                    freed += on_disk(path.stat().st_size)
                    path.unlink()
        finally:
            folder.leave()
    remove_decrypted(root)  # A crash may have left part of a download too.
    return freed


def cached_shards(root: Path) -> Iterator[tuple[str, Path, os.stat_result]]:
    """The version, path and status of each published shard."""
    for path in (root / FORMAT_FOLDER).glob("shards/*.shard"):
        if match := SHARD_FILE.fullmatch(path.name):
            with suppress(FileNotFoundError):
                yield match[1], path, path.stat()


@contextmanager
def _explained(root: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CacheError(f"Cannot use the cache folder {root}: {error.strerror}.") from error
