"""Loads one shard: from a local source, else from the cache, else from its store."""

import logging
import os
from collections.abc import Awaitable, Callable
from functools import lru_cache, partial
from pathlib import Path
from typing import TypeVar

import trio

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
from mdsfs.shards.fetch.download import Blocked, Download
from mdsfs.shards.fetch.joined import JoinedDownload
from mdsfs.shards.fetch.ranged import open_ranged
from mdsfs.shards.fetch.reuse import reuse_earlier
from mdsfs.shards.fetch.wanted import BLOCK, WantedShard
from mdsfs.shards.retry import in_thread, retry
from mdsfs.shards.shard import FileShard, OpenShard, StaleError
from mdsfs.shards.versions.restart import ServedVersion
from mdsfs.stores.model import Precondition

log = logging.getLogger(__name__)
T = TypeVar("T")

# Other processes cannot wake us up, so a load that waits for one of them polls.
_FIRST_POLL_SECONDS = 0.005
_READER_POLL_SECONDS = 0.05
_PREFETCH_POLL_SECONDS = 0.5
_STALLED_SECONDS = 5.0


async def load(wanted: WantedShard, *, by_ranges: bool) -> OpenShard:
    async def attempt() -> OpenShard | Blocked:
        if (found := await find_in_thread(wanted)) is not None:
            return found
        wanted.check_can_download()
        wanted.needed_download = True
        if by_ranges and (ranged := await in_thread(partial(open_ranged, wanted))):
            await in_thread(partial(wanted.admit, ranged))
            return ranged
        had_before = bool(wanted.served and wanted.served.xxh3)
        outcome = await run_download(wanted, Download.publish)
        if isinstance(outcome, FileShard):
            wanted.counters.downloads += 1
            wanted.counters.raw_bytes += outcome.entry.raw_size
            wanted.counters.repeated_downloads += had_before
            await in_thread(partial(wanted.admit, outcome))
        return outcome

    return await keep_trying(wanted, attempt)


async def run_download(wanted: WantedShard, work: Callable[[Download], T | Blocked]) -> T | Blocked:
    """Waits for one of the --max-downloads slots, and then runs `work` in a thread."""
    context, counters = wanted.context, wanted.counters
    async with context.slots.hold(wanted.ticket):
        keep = None if wanted.ticket.urgent else context.claimed_names()
        download = JoinedDownload(wanted, keep, _find) if context.joins else Download(wanted, keep)
        counters.transfers[wanted.number] = download.transfer
        try:
            return await in_thread(partial(work, download))
        except trio.Cancelled:
            download.cancel()
            raise
        finally:
            counters.transfers.pop(wanted.number, None)
            counters.downloaded_bytes += download.transfer.received
    return Blocked(for_room=False)  # This was a prefetch, and a reader needed its slot.


async def keep_trying(wanted: WantedShard, attempt: Callable[[], Awaitable[T | Blocked]]) -> T:
    """Retries failures, and waits for other downloads for as long as those make progress."""
    deadline, ticket = wanted.deadline, wanted.ticket
    # Another process's progress is counted apart from ours, since our own download starts from
    # zero if that process dies.
    furthest_elsewhere = 0

    async def until_unblocked() -> T:
        nonlocal furthest_elsewhere
        pause, last_progress = _FIRST_POLL_SECONDS, 0
        while isinstance(outcome := await attempt(), Blocked):
            if outcome.for_room:
                deadline.cause = "the cache has no room; raise --cache-size"
                if outcome.progress > last_progress:
                    deadline.renew()
                # If the downloads that hold the room have stalled, this load leaves the line. At
                # its head it would hold up smaller shards, for which there is room.
                wanted.waits_in_line = trio.current_time() - deadline.renewed < _STALLED_SECONDS
                last_progress = outcome.progress
                if ticket.urgent:
                    wanted.context.slots.stop_a_prefetch()
            else:
                deadline.cause = "another process is downloading it"
                if outcome.progress > furthest_elsewhere:
                    furthest_elsewhere = outcome.progress
                    deadline.progress()
            pause = min(pause, _READER_POLL_SECONDS if ticket.urgent else _PREFETCH_POLL_SECONDS)
            with trio.move_on_after(pause):
                await wanted.wake_up.wait()
            wanted.wake_up, pause = trio.Event(), 2 * pause
        return outcome

    return await retry(until_unblocked, deadline, wanted.counters)


async def find_in_thread(wanted: WantedShard) -> FileShard | None:
    return await in_thread(partial(_find, wanted), wanted.context.searches)


def _find(wanted: WantedShard) -> FileShard | None:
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
    if path is None or (wanted.served and wanted.served.form != form):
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
    info = wanted.store.stat(name, wanted.precondition(form))
    wanted.check_info(form, info)
    try:
        file = AutoClosingFile(path)
    except PermissionError as error:
        raise DeniedError(f"cannot read {str(path)!r}: {error.strerror}") from error
    shard = wanted.open(file, info.tag, cached=False, local=_on_local_disk(path.resolve().parent))
    if wanted.store.stat(name, Precondition()).tag != info.tag:
        raise ChangedError(f"{str(path)!r} changed while it was being opened")
    if wanted.served is None or wanted.served.checked != shard.identity:
        entry = wanted.entry
        entry.schema.offsets(shard.read, entry)
        # The whole file is read only if the index has a hash to compare. Otherwise it is enough
        # that each sample's structure is checked when the sample is read.
        if entry.raw_hashes:
            digests = Digests(entry.raw_hashes)
            for offset in range(0, entry.raw_size, BLOCK):
                digests.update(shard.read(offset, min(BLOCK, entry.raw_size - offset)))
                wanted.note_checked(offset, offset + BLOCK)
            digests.check()
        shard.confirm()
    wanted.remember(ServedVersion(form, info.tag, checked=shard.identity))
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
            wanted.remember(ServedVersion(trailer.form, trailer.tag, trailer.xxh3, shard.identity))
            return shard
    if os.fstat(shard.fd).st_size:
        log.warning("The cached copy of %r is damaged, and is dropped.", wanted.url())
    with wanted.cache.ledger() as ledger:
        wanted.cache.remove(ledger, shard.file, wanted.name)
    return None


def _is_current(wanted: WantedShard, trailer: Trailer, file: AutoClosingFile) -> bool:
    if not wanted.accepts(trailer):
        return False
    if (served := wanted.served) is not None and (served.xxh3 or served.form == trailer.form):
        return True
    if wanted.source.store is None:
        return not wanted.context.marks.is_unconfirmed(file)
    if not (trailer.tag or wanted.entry.raw_hashes or wanted.entry.forms[trailer.form].hashes):
        return False  # Neither the store nor the index could show that the file was replaced.
    try:
        # A newer mount may have cached a file that was uploaded after this mount began.
        precondition = Precondition(wanted.source.not_after)
        info = wanted.store.stat(wanted.entry.forms[trailer.form].name, precondition)
    except (MissingError, DeniedError):
        return False
    if info.tag == trailer.tag:
        wanted.context.marks.mark_confirmed(wanted.name, file)
    return info.tag == trailer.tag


def _is_undamaged(wanted: WantedShard, shard: FileShard, trailer: Trailer) -> bool:
    if wanted.served is not None and wanted.served.checked == shard.identity:
        return True
    try:
        table, xxh3 = wanted.check_file(shard)
        shard.confirm()
    except (DamagedError, StaleError):
        return False
    if xxh3 == trailer.xxh3:
        wanted.context.tables.put(wanted.number, table)
    return xxh3 == trailer.xxh3
