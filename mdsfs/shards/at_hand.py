"""Opens a shard that needs no download: a raw one in a local source, or a cached one."""

import fcntl
import logging
import os
from functools import lru_cache
from pathlib import Path

from mdsfs.cache.doubts import in_doubt
from mdsfs.cache.files import HeldFile, open_private, try_lock
from mdsfs.cache.trailer import TRAILER_SIZE, Trailer, read_trailer
from mdsfs.errors import ChangedError, DamagedError, DeniedError, MissingError, TryAgainError
from mdsfs.formats.hashes import Digests
from mdsfs.mounts import mount_holding
from mdsfs.shards.checks import PIECE, examine
from mdsfs.shards.shard import FileShard, StaleError
from mdsfs.shards.target import Known, Target
from mdsfs.stores.model import Guard

log = logging.getLogger(__name__)


def open_in_place(target: Target) -> FileShard | None:
    form = len(target.entry.forms) - 1
    stored = target.entry.forms[form]
    if stored.compression is not None or target.source.store is None:
        return None
    path = target.store.local_path(stored.name)
    if path is None or (target.known and target.known.form != form):
        return None
    try:
        return _open_local(target, form, path)
    except (MissingError, DeniedError, DamagedError):
        if form == 0:
            raise
        return None  # The compressed form may be there, and sound.
    except ChangedError:
        if form == 0 or target.scanned_tag is None:
            raise
        return None  # The scan may be of the compressed form, which is held to it in turn.
    except (OSError, StaleError) as error:
        raise TryAgainError(f"cannot read {str(path)!r}: {error}") from error


def open_cached(target: Target) -> FileShard | None:
    """The shard comes pinned by `flock`. A damaged copy is removed."""
    folder = target.held.folder
    try:
        file = open_private(folder.shard_path(target.name), os.O_RDWR)
    except FileNotFoundError:
        return None
    raw_size = target.entry.raw_size
    if target.entry.unpack:
        raw_size = max(0, os.fstat(file.fileno()).st_size - TRAILER_SIZE)
    trailer = read_trailer(file.fileno(), raw_size)
    if trailer and target.entry.unpack:
        target.learn_size(raw_size)
    shard = target.opened(file, trailer.tag if trailer else "", cached=True)
    if shard.identity == target.passed_over or not try_lock(file, fcntl.LOCK_SH):
        return None
    if trailer and trailer.name == target.name and 0 <= trailer.form < len(target.entry.forms):
        if not _is_current(target, trailer, file):
            # Left alone until we have a better one: another mount may be serving that version.
            target.passed_over = shard.identity
            return None
        if _is_sound(target, shard, trailer):
            target.remember(Known(trailer.form, trailer.tag, trailer.xxh3, shard.identity))
            return shard
    if os.fstat(file.fileno()).st_size:
        log.warning("The cached copy of %r is damaged, and is dropped.", target.url())
    with folder.ledger() as ledger:
        folder.remove(ledger, file, target.name)
    return None


def _open_local(target: Target, form: int, path: Path) -> FileShard:
    name = target.entry.forms[form].name
    stamp = target.store.stat(name, target.guard(form))
    target.check_stamp(form, stamp)
    try:
        file = HeldFile(path)
    except PermissionError as error:
        raise DeniedError(f"cannot read {str(path)!r}: {error.strerror}") from error
    shard = target.opened(file, stamp.tag, cached=False, prompt=_is_prompt(path.resolve().parent))
    if target.store.stat(name, Guard()).tag != stamp.tag:
        raise ChangedError(f"{str(path)!r} changed while it was being opened")
    if target.known is None or target.known.checked != shard.identity:
        _check_local(target, shard)
    target.remember(Known(form, stamp.tag, checked=shard.identity))
    return shard


def _check_local(target: Target, shard: FileShard) -> None:
    """Without a hash there is no call to read it all: each sample is checked as it is read."""
    entry = target.entry
    entry.schema.offsets(shard.read, entry)
    if entry.raw_hashes:
        digests = Digests(entry.raw_hashes)
        for offset in range(0, entry.raw_size, PIECE):
            digests.update(shard.read(offset, min(PIECE, entry.raw_size - offset)))
            target.step()
        digests.check()
    shard.confirm()


@lru_cache(maxsize=1024)
def _is_prompt(folder: Path) -> bool:
    mount = mount_holding(folder)
    return mount is not None and mount.is_local_disk


def _is_current(target: Target, trailer: Trailer, file: HeldFile) -> bool:
    if target.scanned_tag not in (None, trailer.tag):
        return False
    if (known := target.known) is not None:
        if known.xxh3:
            return known.xxh3 == trailer.xxh3
        if known.form == trailer.form:
            return known.tag == trailer.tag
    if target.source.store is None:
        return not in_doubt(file)
    try:
        # A newer mount may have cached a file that is newer than this one.
        guard = Guard(target.source.not_after)
        stamp = target.store.stat(target.entry.forms[trailer.form].name, guard)
    except (MissingError, DeniedError):
        return False
    if stamp.tag == trailer.tag:
        target.held.doubts.lift(target.name, file)
    return stamp.tag == trailer.tag


def _is_sound(target: Target, shard: FileShard, trailer: Trailer) -> bool:
    if target.known is not None and target.known.checked == shard.identity:
        return True
    try:
        with target.held.trace.span("check", "cache", shard=target.number):
            table, xxh3 = examine(shard.read, target.entry, target.step)
        shard.confirm()
    except (DamagedError, StaleError):
        return False
    if xxh3 != trailer.xxh3:
        return False
    target.held.tables.put(target.number, table)
    return True
