"""The cache folder: its budget and eviction, shared by any number of processes.

    v1/                         every process that uses the cache holds a shared flock on it
    v1/ledger                   the bytes in use, and the budget; its flock guards every change
    v1/shards/VERSION-N.shard   a checked shard; its atime is its last use; a shared flock pins it
    v1/shards/VERSION-N-V.shard the same, if it was converted in the way that V is a hash of
    v1/shards/VERSION-N.part    a download, at its final size; its owner holds an exclusive flock
    v1/shards/PREFIX...         a Parquet file or a block of a scan: see derived.py
    v1/sources/HASH.source      what --offline needs of one SOURCE
    v1/decrypted/               see decrypted.py
    v1/scans/, v1/counts/       what `mdsfs scan` made, and token counts; outside the budget

The files are the truth, and the ledger only saves counting them. It is raised before a file grows
and lowered after one is removed, so a crash can only leave it too high.

A file is emptied before it is unlinked. That frees the disk even while other processes have it
open, and they notice, since they check a file's size after each use.
"""

import errno
import fcntl
import logging
import os
import shutil
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from mdsfs.cache.files import SHARD_FILE, AutoClosingFile, open_private, try_lock
from mdsfs.cache.ledger import SILENT_SECONDS, Ledger, lock_ledger
from mdsfs.cache.placement import create_folders, reserve_of
from mdsfs.cache.space import on_disk
from mdsfs.dataset.joined import Dataset
from mdsfs.errors import CacheError, DiskFullError, MdsfsError, TryAgainError
from mdsfs.runtime.default_folders import FORMAT_FOLDER
from mdsfs.watch.counters import Counters

log = logging.getLogger(__name__)

SAVED_SOURCES = f"sources/{'[0-9a-f]' * 32}.source"
DISK_FULL = (errno.ENOSPC, errno.EDQUOT)

_PIN_SECONDS = 10.0
"""For this long after its download, nothing evicts a pinned shard. For this long after its last
use, no prefetch does."""
_RESERVE_SECONDS = 5.0
"""How often the free disk is measured. It may take some seconds to show an eviction."""
_COUNT_SPACING = 50
"""A count is trusted for this many times as long as it took. So a small cache is counted nearly
every time, and a huge one 2% of the time at most."""


def shard_name(dataset: Dataset, shard: int) -> str:
    """A shard's file name in the cache. The index's own names never reach the disk."""
    source, number = dataset.within_source(shard)
    return f"{source.version}-{number:06d}{source.index.variant}.shard"


def cache_failure(problem: str, error: OSError) -> MdsfsError:
    """The error to raise for a failed call in the cache. Those that may pass are tried again."""
    message = f"{problem}: {error.strerror or error}"
    if error.errno in DISK_FULL:
        return DiskFullError(message)
    is_short_of_descriptors = error.errno in (errno.EMFILE, errno.ENFILE)
    return TryAgainError(message) if is_short_of_descriptors else CacheError(message)


def _is_in_use(shard: os.stat_result) -> bool:
    """A lock pins only such a shard, since a direct reader can lock any file that it was lent.

    An atime of 0 marks a shard that its readers have finished with.
    """
    return shard.st_atime > 0 and time.time() - max(shard.st_atime, shard.st_mtime) <= _PIN_SECONDS


class CacheFolder:
    """Every method blocks. Any thread may call them."""

    def __init__(self, root: Path, counters: Counters) -> None:
        self.root = root
        self.path = root / FORMAT_FOLDER
        self.budget = 0
        """The budget that all users have agreed on, or less if the disk's reserve demands it."""
        self._agreed = 0
        self.granted = 0
        """The budget when we joined. If another process lowers it, we still admit one shard."""
        self.is_local = True
        """False on shared storage, where any call may stall."""
        self._one_thread = threading.Lock()
        self._counters = counters
        self._membership: int | None = None
        self._oldest_first: deque[tuple[int, str]] = deque()
        self._finished: deque[tuple[int, str]] = deque(maxlen=4096)
        self.downloads: list[str] = []
        """The names of the partial files that held room at the last count."""
        self._count_expires = 0.0
        self._reserve = 0
        self._room_on_disk, self._room_expires = sys.maxsize, 0.0
        """The most that the cache may hold if it is to leave the reserve free."""
        self._join_later: Callable[[], None] | None = None

    def join(self, asked: int | None, minimum: int = 0) -> None:
        """Becomes a user of the cache, and sets the budget that all its users keep to."""
        try:
            self._join(asked, minimum)
        except OSError as error:
            raise CacheError(
                f"Cannot use the cache folder {self.root}: {error.strerror}. "
                "Give another with --cache-dir."
            ) from error

    def rejoin(self, asked: int | None) -> None:
        """Like `join`, for a daemon that replaces another. A full disk must not stop its start."""
        try:
            self._join(asked, 0)
        except OSError as error:
            log.warning("Cannot use the cache folder %s for now: %s.", self.root, error.strerror)
            self._join_later = lambda: self._join(asked, 0)

    def finish_joining(self) -> None:
        """Tries again if `rejoin` failed. Call this before putting anything in the cache."""
        if (join := self._join_later) is not None:
            join()
            self._join_later = None

    def _join(self, asked: int | None, minimum: int) -> None:
        with self.ledger() as ledger:
            self._count(ledger)
            if asked is not None:
                budget = asked
            elif self._has_other_users() and ledger.budget:
                budget = ledger.budget
            else:
                free = shutil.disk_usage(self.path).free
                budget = max(ledger.used, (ledger.used + free) // 2)
            if budget < minimum:
                raise CacheError(
                    f"The cache's limit of {budget:,} bytes is below the largest shard. "
                    f"The minimum is {minimum:,} bytes: give --cache-size "
                    f"{-(-minimum // 1024)}K or more."
                )
            ledger.budget = self.granted = budget
            ledger.add(0)
            self._shrink(ledger)

    def keep_reserve(self) -> None:
        """Gives room back if other programs have filled the disk up to its reserve."""
        if self._reserve and time.monotonic() > self._room_expires:
            with suppress(OSError, CacheError), self.ledger() as ledger:
                self._shrink(ledger, keep=())

    def _shrink(self, ledger: Ledger, keep: Container[str] | None = None) -> None:
        while ledger.used > self._limit(ledger) and self.evict_one(ledger, keep):
            pass

    def _limit(self, ledger: Ledger) -> int:
        if self._reserve and time.monotonic() > self._room_expires:
            free = shutil.disk_usage(self.path).free
            self._room_on_disk = max(1, ledger.used + free - self._reserve)
            self._room_expires = time.monotonic() + _RESERVE_SECONDS
        return min(ledger.budget, self._room_on_disk)

    def leave(self) -> None:
        if self._membership is not None:
            os.close(self._membership)
            self._membership = None

    def shard_path(self, name: str) -> Path:
        return self.path / "shards" / name

    @contextmanager
    def ledger(self) -> Iterator[Ledger]:
        """Locks the ledger. If the folder has been deleted, it is made again."""
        if self._membership is None or not self.shard_path("").is_dir():
            below = [self.path, self.shard_path(""), self.path / "sources"]
            self.is_local = create_folders(self.root, below)
            self._reserve = reserve_of(self.path)
        with self._one_thread, lock_ledger(self.path / "ledger") as file:
            self._keep_membership()
            if (ledger := Ledger.read(file)) is None:
                ledger = Ledger(file, 0, self._agreed)
                self._count(ledger)
            # `cache clear` has no budget of its own to put in a new ledger.
            ledger.budget = ledger.budget or self._agreed
            try:
                yield ledger
            finally:
                self.budget = self._counters.cache_budget = self._limit(ledger)
                self._agreed, self._counters.cache_bytes = ledger.budget, ledger.used

    def is_shared(self) -> bool:
        """Whether another process uses the cache now."""
        with self.ledger():
            return self._has_other_users()

    def make_room(
        self,
        ledger: Ledger,
        size: int,
        grow: Callable[[], None],
        keep: Container[str] | None,
        waiting_since: int | None = None,
    ) -> bool:
        """Evicts until `size` more bytes fit the budget and the disk, and then calls `grow`.

        False means that others hold the room. A prefetch names the shards that it must `keep`.
        Readers get room in the order of `waiting_since`, and before any prefetch. Otherwise a
        stream of small shards would take the room that a large one is waiting for.
        """
        if time.monotonic() > self._count_expires:
            self._count(ledger)
        first = ledger.first_in_line()
        if first is not None and (keep is not None or first < (waiting_since or 0)):
            return False
        made = self._make_room(ledger, size, grow, keep)
        if waiting_since is not None and (not made or first == waiting_since):
            ledger.set_first_in_line(None if made else waiting_since)
        return made

    def _make_room(
        self, ledger: Ledger, size: int, grow: Callable[[], None], keep: Container[str] | None
    ) -> bool:
        while True:
            if ledger.used + size > self._limit(ledger):
                if self.evict_one(ledger, keep):
                    continue
                # With no other shard left, only bookkeeping is in the way: let one shard in.
                if self._others_hold_room():
                    return False
            ledger.add(size)
            if not ledger.is_current():
                return False
            try:
                grow()
            except OSError as error:
                ledger.add(-size)
                if error.errno not in DISK_FULL:
                    raise
                if self.evict_one(ledger, keep):
                    continue
                if self._others_hold_room():
                    return False
                raise DiskFullError(
                    f"the disk of {self.root} is full, and the cache has nothing left to evict. "
                    "Free some space, or move --cache-dir."
                ) from error
            return True

    def evict_one(self, ledger: Ledger, keep: Container[str] | None = None) -> bool:
        """Removes the least recently used shard that may be evicted."""
        if self._evict_listed(ledger, keep, pinned=False):
            return True
        before = ledger.used
        self._count(ledger)
        if ledger.used < before or self._evict_listed(ledger, keep, pinned=False):
            return True
        # Evict a pinned shard as a last resort. Its readers retry, whereas a download that waits
        # for room could wait for ever.
        self._count(ledger)
        if keep is None and self._evict_listed(ledger, keep, pinned=True):
            return True
        self._count(ledger)
        return keep is None and any(self.remove_if_silent(ledger, n) for n in self.downloads)

    def remove_if_silent(self, ledger: Ledger, name: str) -> bool:
        """Takes a partial file from a stopped process, which notices when it is continued."""
        with suppress(FileNotFoundError), open_private(self.shard_path(name), os.O_RDWR) as file:
            if abs(time.time() - os.fstat(file.fileno()).st_mtime) > SILENT_SECONDS:
                self.remove(ledger, file, name)
                return True
        return False

    def remove(self, ledger: Ledger, file: AutoClosingFile, name: str) -> None:
        """Deletes an open file of the shards folder, unless another has taken its name."""
        status = os.fstat(file.fileno())
        file.truncate(0)
        with suppress(FileNotFoundError):
            if os.path.samestat(status, self.shard_path(name).stat()):
                self.shard_path(name).unlink()
                ledger.add(-on_disk(status.st_size))

    def note_uses(self, uses: Mapping[str, int]) -> None:
        """Records when shards were last used, for every process's eviction to see."""
        for name, moment in uses.items():
            with suppress(FileNotFoundError):
                path = self.shard_path(name)
                os.utime(path, ns=(moment, path.stat().st_mtime_ns))
                if moment == 0:
                    self._finished.append((0, name))

    def _others_hold_room(self) -> bool:
        return bool(self._oldest_first or self.downloads)

    def _evict_listed(self, ledger: Ledger, keep: Container[str] | None, *, pinned: bool) -> bool:
        kept: list[tuple[int, str]] = []
        while queue := self._finished or self._oldest_first:
            last_use, name = queue.popleft()
            if keep is not None and name in keep:
                kept.append((last_use, name))
                continue
            with (
                suppress(FileNotFoundError),
                open_private(self.shard_path(name), os.O_RDWR) as file,
            ):
                status = os.fstat(file.fileno())
                if pinned:
                    may_go = time.time() - status.st_mtime > _PIN_SECONDS
                else:
                    may_go = status.st_atime_ns <= last_use and (
                        try_lock(file, fcntl.LOCK_EX) or not _is_in_use(status)
                    )
                if may_go:
                    self.remove(ledger, file, name)
                    self._counters.evictions += 1
                    # Their claims may end before the next count, so they stay in their places.
                    self._oldest_first.extendleft(reversed(kept))
                    return True
        return False

    def _count(self, ledger: Ledger) -> None:
        """Counts the files afresh, and removes those that dead processes left."""
        began = time.monotonic()
        shards, downloads = [], []
        bookkeeping = [self.path / name for name in ("", "ledger", "shards", "sources")]
        used = 0
        for path in [*bookkeeping, *self.path.glob(SAVED_SOURCES)]:
            with suppress(FileNotFoundError):
                used += on_disk(path.stat().st_size)
        for entry in os.scandir(self.shard_path("")):
            if not SHARD_FILE.fullmatch(entry.name) or not entry.is_file(follow_symlinks=False):
                continue
            with suppress(FileNotFoundError):
                status = entry.stat()
                is_partial = entry.name.endswith(".part")
                if is_partial or status.st_size == 0:
                    with open_private(Path(entry.path), os.O_RDWR) as file:
                        if try_lock(file, fcntl.LOCK_EX):
                            file.truncate(0)
                            os.unlink(entry.path)
                            continue
                used += on_disk(status.st_size)
                if not is_partial:
                    shards.append((status.st_atime_ns, entry.name))
                elif status.st_size:
                    downloads.append(entry.name)
        self._oldest_first, self.downloads = deque(sorted(shards)), downloads
        ledger.add(used - ledger.used)
        self._count_expires = began + _COUNT_SPACING * (time.monotonic() - began)

    def _keep_membership(self) -> None:
        if self._membership is None or os.fstat(self._membership).st_nlink == 0:
            self.leave()
            self._membership = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
            fcntl.flock(self._membership, fcntl.LOCK_SH)

    def _has_other_users(self) -> bool:
        assert self._membership is not None
        alone = try_lock(self._membership, fcntl.LOCK_EX)
        fcntl.flock(self._membership, fcntl.LOCK_SH)
        return not alone
