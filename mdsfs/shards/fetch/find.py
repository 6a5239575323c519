"""Opens a shard that needs no download: in a local source, or in the cache."""

import logging
import os
from functools import lru_cache
from pathlib import Path

from mdsfs.cache.files import AutoClosingFile
from mdsfs.cache.folder import cache_failure
from mdsfs.cache.trailer import Trailer
from mdsfs.errors import (
    ChangedError,
    DamagedError,
    DeniedError,
    MissingError,
    TryAgainError,
)
from mdsfs.formats.hashes import Digests
from mdsfs.mounting.table import mount_holding
from mdsfs.shards.fetch.reuse import reuse_earlier
from mdsfs.shards.fetch.wanted import WantedShard
from mdsfs.shards.shard import FileShard, StaleError
from mdsfs.shards.versions.restart import ServedVersion
from mdsfs.stores.model import Precondition

log = logging.getLogger(__name__)


def find(wanted: WantedShard) -> FileShard | None:
    """Opens the shard if that needs no download. It blocks, and may send the store a HEAD."""
    try:
        if shard := _open_in_place(wanted) or _open_cached(wanted) or reuse_earlier(wanted):
            wanted.admit(shard)
        return shard
    except OSError as error:
        raise cache_failure(f"cannot read in {wanted.cache.root}", error) from error


def _open_in_place(wanted: WantedShard) -> FileShard | None:
    form = len(wanted.entry.forms) - 1
    stored = wanted.entry.forms[form]
    if stored.compression is not None or not wanted.source.in_place:
        return None
    path = wanted.store.local_path(stored.name)
    if path is None or (wanted.version.served and wanted.version.served.form != form):
        return None
    try:
        return _open_local(wanted, form, path)
    except (MissingError, DeniedError, DamagedError):
        if form == 0:
            raise
        return None  # The compressed form may exist and be undamaged.
    except (OSError, StaleError) as error:
        raise TryAgainError(f"cannot read {str(path)!r}: {error}") from error


def _open_local(wanted: WantedShard, form: int, path: Path) -> FileShard:
    name = wanted.entry.forms[form].name
    info = wanted.store.stat(name, wanted.version.precondition(form))
    wanted.check_info(form, info)
    try:
        file = AutoClosingFile(path)
    except PermissionError as error:
        raise DeniedError(f"cannot read {str(path)!r}: {error.strerror}") from error
    shard = wanted.open(file, info.tag, cached=False, local=_on_local_disk(path.resolve().parent))
    if wanted.store.stat(name, Precondition()).tag != info.tag:
        raise ChangedError(f"{str(path)!r} changed while it was being opened")
    if wanted.version.served is None or wanted.version.served.checked != shard.identity:
        entry = wanted.entry
        entry.schema.offsets(shard.read, entry)
        # The whole file is read only if the index has a hash to compare. Otherwise it is enough
        # that each sample's structure is checked when the sample is read.
        if entry.raw_hashes:
            digests = Digests(entry.raw_hashes)
            for block in wanted.checker.blocks(shard):
                digests.update(block)
            digests.check()
        shard.confirm()
    wanted.version.remember(ServedVersion(form, info.tag, checked=shard.identity))
    return shard


@lru_cache(maxsize=1024)
def _on_local_disk(folder: Path) -> bool:
    mount = mount_holding(folder)
    return mount is not None and mount.is_local_disk


def _open_cached(wanted: WantedShard) -> FileShard | None:
    """Returns the cached copy, pinned by `flock`, if it is current. Removes a damaged copy."""
    shard, trailer = wanted.open_cached(wanted.name)
    if shard is None or shard.identity == wanted.other_version:
        return None
    if trailer is not None:
        if not _is_current(wanted, trailer, shard.file):
            # The file stays until our download replaces it, since another mount may be serving it.
            wanted.other_version = shard.identity
            return None
        if _is_undamaged(wanted, shard, trailer):
            wanted.version.remember(
                ServedVersion(trailer.form, trailer.tag, trailer.xxh3, shard.identity)
            )
            return shard
    if os.fstat(shard.fd).st_size:
        log.warning("The cached copy of %r is damaged, and is dropped.", wanted.url())
    with wanted.cache.ledger() as ledger:
        wanted.cache.remove(ledger, shard.file, wanted.name)
    return None


def _is_current(wanted: WantedShard, trailer: Trailer, file: AutoClosingFile) -> bool:
    if not wanted.version.accepts(trailer):
        return False
    if (served := wanted.version.served) is not None and (
        served.xxh3 or served.form == trailer.form
    ):
        return True
    if wanted.source.store is None:
        return not wanted.marks.is_unconfirmed(file)
    if not (trailer.tag or wanted.entry.raw_hashes or wanted.entry.forms[trailer.form].hashes):
        return False  # Neither the store nor the index could show that the file was replaced.
    try:
        # A newer mount may have cached a file that was uploaded after this mount began.
        info = wanted.stat(trailer.form)
    except (MissingError, DeniedError):
        return False
    if info.tag == trailer.tag:
        wanted.marks.mark_confirmed(wanted.name, file)
    return info.tag == trailer.tag


def _is_undamaged(wanted: WantedShard, shard: FileShard, trailer: Trailer) -> bool:
    if wanted.version.served is not None and wanted.version.served.checked == shard.identity:
        return True
    try:
        table, xxh3 = wanted.checker.check_file(shard)
        shard.confirm()
    except (DamagedError, StaleError):
        return False
    if xxh3 == trailer.xxh3:
        wanted.tables.put(wanted.number, table)
    return xxh3 == trailer.xxh3
