"""Reuses the cached shards of a source's earlier version, as after shards have been appended.

A cached file is named after its source's version, so a new index would orphan every one. When a
version is first seen, each shard that both indexes describe alike is paired with its old file. At
the shard's first use, that file takes the new name if the store still gives the same ETag.
"""

from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import zstandard

from mdsfs.cache.contents import cached_shards
from mdsfs.cache.files import SHARD_FILE
from mdsfs.cache.folder import shard_name
from mdsfs.cache.partial import rename_shard, start_partial
from mdsfs.cache.saved_sources import SavedFolder, SavedSource, read_saved_source, saved_source_path
from mdsfs.cache.trailer import Trailer
from mdsfs.dataset.joined import Dataset
from mdsfs.dataset.parsing import parse_source_index
from mdsfs.errors import DamagedError, DeniedError, MdsfsError, MissingError, TryAgainError
from mdsfs.formats.model import ShardEntry
from mdsfs.options import Options
from mdsfs.shards.fetch.checking import BLOCK
from mdsfs.shards.fetch.wanted import WantedShard
from mdsfs.shards.shard import FileShard, StaleError


def earlier_names(
    root: Path, source: SavedSource, dataset: Dataset, options: Options
) -> dict[str, str]:
    """Maps the cache names of a SOURCE's shards to the old files that may hold the same bytes."""
    last = read_saved_source(saved_source_path(root, source.name, source.endpoint))
    if last is None:
        return {}
    versions = {folder.url: folder.version for folder in source.folders}
    changed = [f for f in last.folders if versions.get(f.url, f.version) != f.version]
    if not (changed or last.earlier_names):
        return {}
    cached = {path.name for _, path, _ in cached_shards(root)}
    files = {name: file for name, file in last.earlier_names.items() if file in cached}
    files |= {name: name for name in cached}
    by_version = defaultdict[tuple[str, str], dict[int, str]](dict)
    for name, file in files.items():
        if match := SHARD_FILE.fullmatch(name):
            by_version[match[1], match[3]][int(match[2])] = file
    current = set(versions.values())
    found = {n: file for n, file in files.items() if n not in cached and n[:32] in current}
    places = {source.version: place for place, source in enumerate(dataset.sources)}
    for old in changed:
        place = places[versions[old.url]]
        if old_files := by_version.get((old.version, dataset.sources[place].index.variant)):
            # If the old index cannot be parsed any more, its shards are simply fetched again.
            with suppress(MdsfsError, zstandard.ZstdError, IndexError):
                found |= _pair(old, old_files, dataset, place, options)
    return found


def _pair(
    old: SavedFolder, files: dict[int, str], dataset: Dataset, place: int, options: Options
) -> dict[str, str]:
    index = parse_source_index(old.url, old.unpack_index(), options)
    if index.variant != dataset.sources[place].index.variant:
        return {}
    described = {_description(index.entry(number)): file for number, file in files.items()}
    shards = range(*dataset.first_shards[place : place + 2])
    pairs = ((shard, described.get(_description(dataset.entry(shard)))) for shard in shards)
    return {shard_name(dataset, shard): file for shard, file in pairs if file}


def _description(entry: ShardEntry) -> str:
    """All that the index says of a shard, except for its place and any estimate of its size."""
    columns = [(column.name, column.encoding.name) for column in entry.schema.columns]
    raw_size = None if entry.unpack else entry.raw_size
    return repr((entry.samples, raw_size, entry.raw_hashes, entry.forms, columns))


def reuse_earlier(wanted: WantedShard) -> FileShard | None:
    """Gives an earlier version's file the shard's new name, and returns it pinned. It blocks."""
    name = wanted.earlier_name
    if name is None or wanted.source.store is None or wanted.tried_reuse:
        return None
    old, trailer = wanted.open_cached(name)
    # Without a tag, a store cannot show that the file is unchanged.
    if old is None or trailer is None or not trailer.tag or not wanted.version.accepts(trailer):
        return None
    try:
        info = wanted.stat(trailer.form)
        wanted.tried_reuse = True
        if info.tag != trailer.tag:
            return None
        wanted.check_info(trailer.form, info)
        table, xxh3 = wanted.checker.check_file(old)
    except (MissingError, DeniedError, DamagedError, StaleError):
        return None
    if xxh3 != trailer.xxh3:
        return None
    wanted.marks.mark_unconfirmed(wanted.source.version, before=info.modified or 0)
    renamed = Trailer(wanted.name, trailer.form, trailer.tag, xxh3)
    with suppress(StaleError, TryAgainError, FileNotFoundError):
        if not (shard := _copy(wanted, old, renamed)):
            identity = rename_shard(wanted.cache, old.file, name, renamed, old.confirm)
            shard = wanted.open_published(old.file, identity, trailer.tag)
        wanted.marks.mark_confirmed(wanted.name)
        wanted.remember(renamed, shard.identity, table)
        return shard
    return None


class _Everything:
    def __contains__(self, name: object) -> bool:
        return True


def _copy(wanted: WantedShard, old: FileShard, trailer: Trailer) -> FileShard | None:
    """Copies the old file if another mount may still be serving it, and the copy evicts nothing."""
    size = wanted.entry.raw_size
    if not wanted.cache.is_shared():
        return None
    if (partial := start_partial(wanted.cache, wanted.name, size)) is None:
        raise TryAgainError("another process is copying it")
    try:
        if not partial.reserve(keep=_Everything()):
            return None
        for number, block in enumerate(wanted.checker.blocks(old)):
            partial.write(block, number * BLOCK)
        old.confirm()
        return wanted.open_published(partial.file, partial.publish(trailer), trailer.tag)
    finally:
        partial.discard()
