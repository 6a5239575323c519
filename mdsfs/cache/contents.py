"""Lists and clears a cache folder."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from mdsfs.cache.files import open_private
from mdsfs.cache.folder import LAYOUT, RECORD_FILES, SHARD_FILE, CacheFolder
from mdsfs.cache.records import read_record
from mdsfs.cache.space import on_disk
from mdsfs.errors import CacheError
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
    counts: Counter[str] = Counter()
    sizes: Counter[str] = Counter()
    with _explained(root):
        for version, path in _cached_shards(root):
            with suppress(FileNotFoundError):
                sizes[version] += on_disk(path.stat().st_size)
                counts[version] += 1
        records = [read_record(path) for path in (root / LAYOUT).glob(RECORD_FILES)]
    named = {f.version: f for record in records if record for f in record.folders}
    current = [CachedSource(f.url, v, f.shards, counts[v], sizes[v]) for v, f in named.items()]
    outdated = [CachedSource(None, v, None, counts[v], sizes[v]) for v in counts if v not in named]
    return sorted(current, key=lambda source: source.url or "") + outdated


def clear_cache(root: Path) -> int:
    """Remove the shards and indexes, and tell how many bytes that freed.

    Scans and downloads under way stay. A live mount fetches again what it needs.
    """
    freed = 0
    folder = CacheFolder(root, Counters())
    with _explained(root):
        if not folder.path.is_dir():
            return 0
        try:
            with folder.ledger() as ledger:
                for _, path in _cached_shards(root):
                    with open_private(path, os.O_RDWR) as file:
                        freed += on_disk(os.fstat(file.fileno()).st_size)
                        folder.remove(ledger, file, path.name)
                for path in folder.path.glob(RECORD_FILES):
                    freed += on_disk(path.stat().st_size)
                    path.unlink()
        finally:
            folder.leave()
    return freed


def _cached_shards(root: Path) -> Iterator[tuple[str, Path]]:
    with suppress(FileNotFoundError):
        for path in (root / LAYOUT / "shards").iterdir():
            if (match := SHARD_FILE.fullmatch(path.name)) and match[2] == "shard":
                yield match[1], path


@contextmanager
def _explained(root: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CacheError(f"Cannot use the cache folder {root}: {error.strerror}.") from error
