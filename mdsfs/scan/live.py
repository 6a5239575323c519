"""The scan of a running mount, which may be finished only after the mount has started."""

import itertools
import logging
import math
import os
import shlex
import tempfile
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec
import trio

from mdsfs.cache.folder import CacheFolder
from mdsfs.dataset.joined import Dataset
from mdsfs.errors import ChangedError, MdsfsError, MissingError, TryAgainError
from mdsfs.formats.model import Read
from mdsfs.options import DECLARED, Options, flag_of
from mdsfs.scan import converted
from mdsfs.scan.file_format import ScanError, ScanFile, Summary
from mdsfs.scan.location import (
    ScanLocation,
    cached_path,
    of_any_version,
    scan_path,
    shared_location,
)
from mdsfs.scan.reader import OTHER_VERSION, Scan, checked_summary
from mdsfs.shards.opening import OpenDataset
from mdsfs.shards.retry import in_thread, retry_in_thread
from mdsfs.shards.shard import OpenShard
from mdsfs.stores.urls import public_name
from mdsfs.watch.counters import Counters
from mdsfs.watch.wording import without_secrets

log = logging.getLogger(__name__)

_BRIEF_SECONDS = 1.0
_SHOWN_SOURCES = 5
_TAGS_KEY = "scan tags"
_REJOIN_SECONDS = 10.0
_MAX_PEEKED_SAMPLES = 5_000_000
"""What lies beside a converted index has no summary, so `info` would have to download it all."""


class LiveScan:
    """Finds the scan, and makes sure that the mount serves only shards that agree with it."""

    def __init__(self, opened: OpenDataset, command: str) -> None:
        self.now: Scan | None = None
        self.command = command
        """The command line that would make the scan, for messages."""
        self._opened = opened
        self._looking = trio.Lock()
        self._last_look = -math.inf
        self._last_file: tuple[int, int] | None = None
        self._lock = threading.Lock()
        self._served_tags: dict[int, str] = {}
        self._scanned_tags: Sequence[str] | None = None
        """They outlive a scan that gets damaged, since the kernel keeps the sizes that it gave."""
        self._is_converted = converted.is_converted(opened.dataset)
        self._next_join = -math.inf

    async def start(self) -> None:
        """Raises if the store of --scan-file fails. A restart keeps the scan that was in use."""
        journal = self._opened.journal
        if journal is None or (advice := journal.items().get("scan")) is None:
            await self._look()
            self._save_advice()
            return
        if advice:
            self._opened.counters.advice["scan"] = advice.decode()
        if (fd := journal.files().get("scan")) is None:
            return
        try:
            with open(fd, "rb", 0, closefd=False) as file:
                self._use(Scan(ScanFile.of(file), self._opened.dataset))
        except (ScanError, OSError) as error:
            self._advise(str(cached_path(self._opened)), str(error))
            if tags := journal.items().get(_TAGS_KEY):
                self._scanned_tags = msgspec.msgpack.decode(tags, type=list[str])

    async def current(self) -> Scan | None:
        """Returns the scan, after looking for one if the mount has none or an imperfect one."""
        asked = trio.current_time()
        if self._could_improve():
            async with self._looking:
                if self._last_look <= asked and self._could_improve():
                    self._last_look = trio.current_time()
                    try:
                        await self._look()
                    except (MdsfsError, OSError) as error:
                        log.warning("cannot look for a scan: %s", error)
                    if self._is_converted and (self.now is None or self.now.damaged):
                        await self._join_converted()
                    self._save_advice()
        return self.now

    async def look_briefly(self, nursery: trio.Nursery) -> None:
        """For work that can do without a scan: it waits little, and asks a store only rarely."""
        may_join = self._is_converted and self.now is None
        asks_store = may_join or "://" in (self._opened.options.scan_file or "")
        too_soon = asks_store and trio.current_time() < self._last_look + _BRIEF_SECONDS
        if self._could_improve() and not too_soon and not (asks_store and self._looking.locked()):
            done = trio.Event()

            async def look() -> None:
                await self.current()
                done.set()

            nursery.start_soon(look)
            with trio.move_on_after(_BRIEF_SECONDS):
                await done.wait()

    def tag(self, shard: int) -> str:
        """The tag that a shard must have, if any. A local one's changes when it is copied."""
        tags, source = self._scanned_tags, self._opened.dataset.source_of(shard)
        return "" if tags is None or source.is_local else tags[shard]

    def admit(self, shard: OpenShard, read: Read) -> None:
        """Raises unless a shard that has just been loaded is the one that was scanned. Blocks."""
        with self._lock:
            scan, tags = self.now, self._scanned_tags
            if tags is None or self._served_tags.get(shard.number) == shard.tag:
                self._served_tags[shard.number] = shard.tag
                return
        if tags[shard.number] in ("", shard.tag):
            return
        is_local = self._opened.dataset.source_of(shard.number).is_local
        if not (is_local and scan is not None and scan.describes(shard, read)):
            raise ChangedError("it is not the file that was scanned. Run `mdsfs scan` again.")
        self._served_tags[shard.number] = shard.tag

    def _could_improve(self) -> bool:
        """A converted dataset's own scan lacks tags, and the key index needs a scan with them."""
        lacks_tags = self._is_converted and self._scanned_tags is None
        return self.now is None or bool(self.now.differing or self.now.damaged or lacks_tags)

    async def _join_converted(self) -> None:
        """It waits until a scan is wanted, so that it can neither delay nor fail the mount."""
        if (began := trio.current_time()) < self._next_join:
            return
        dataset, path = self._opened.dataset, cached_path(self._opened).with_suffix(".converted")
        steps = itertools.count(1)
        try:
            await self._opened.request(
                lambda reached: converted.keep_joined(path, dataset, lambda: reached(next(steps)))
            )
            await in_thread(partial(self._take_up, path, str(path)))
        except (MdsfsError, OSError) as error:
            problem = str(error) if isinstance(error, ScanError) else f"cannot be read ({error})"
            self._advise("index.*.mdsfs-scan", problem)
            if not isinstance(error, TryAgainError):
                # It may be copied there later. A large, stale one must not be fetched all the time.
                now = trio.current_time()
                self._next_join = now + _REJOIN_SECONDS * (1 + now - began)

    async def _look(self) -> None:
        opened, path = self._opened, cached_path(self._opened)
        shared, url = await in_thread(partial(shared_location, opened.options)), str(path)
        try:
            if shared is not None:
                url = shared.url
                # A copy, so that no later read waits for a network or meets a replaced file.
                await opened.request(partial(_copy, shared, path, opened.dataset))
            await in_thread(partial(self._take_up, path, url))
        except (MissingError, FileNotFoundError):
            if shared is not None:
                self._advise(url, "does not exist")
            elif opened.options.scan_file:
                self._advise(without_secrets(opened.options.scan_file), "is not in the cache")
            elif others := await in_thread(partial(of_any_version, opened)):
                self._advise(str(others[0]), OTHER_VERSION)
        except ScanError as error:
            self._advise(url, str(error))

    def _take_up(self, path: Path, url: str) -> None:
        with path.open("rb", 0) as file:
            status = os.fstat(file.fileno())
            if self._last_file == (status.st_ino, status.st_mtime_ns):
                return None
            scan = Scan(ScanFile.of(file), self._opened.dataset)
            self._last_file = status.st_ino, status.st_mtime_ns
            with self._lock:
                if (changed := self._first_disagreement(scan)) is not None:
                    problem = f"saw another version of shard {changed} than this mount did"
                    return self._advise(url, problem, remedy="mount again")
                if self.now is not None and not scan.differing <= self.now.differing:
                    return None
                if self._opened.journal is not None:
                    self._opened.journal.put_file("scan", file.fileno())
                self._use(scan)
        if scan.differing:
            names = ", ".join(map(repr, sorted(scan.differing)))
            self._advise(url, "was made with another --column-dtype", f" for {names}")
        else:
            self._opened.counters.advice.pop("scan", None)
        return None

    def _use(self, scan: Scan) -> None:
        self.now, journal = scan, self._opened.journal
        if self._is_converted and not any(scan.tags):
            return
        self._scanned_tags = scan.tags
        if journal is not None and _TAGS_KEY not in journal.items():
            journal.put(_TAGS_KEY, msgspec.msgpack.encode(scan.tags))

    def _first_disagreement(self, scan: Scan) -> int | None:
        """What a mount has shown must stay true, so a new scan must be of the same shards."""
        tags = self._scanned_tags
        known = self._served_tags.items() if tags is None else enumerate(tags)
        return next((shard for shard, tag in known if scan.tags[shard] not in ("", tag)), None)

    def _advise(self, url: str, problem: str, scope: str = "", remedy: str = "") -> None:
        remedy = remedy or f"run `{self.command}`"
        advice = f"the scan at {url!r} {problem}, so it is not used{scope}: {remedy}"
        if self._opened.counters.advice.get("scan") != advice:
            self._opened.counters.advice["scan"] = advice
            log.warning("%s", advice)

    def _save_advice(self) -> None:
        journal, advice = (
            self._opened.journal,
            self._opened.counters.advice.get("scan", "").encode(),
        )
        if journal is not None and journal.items().get("scan") != advice:
            journal.put("scan", advice)


async def load_scan(opened: OpenDataset, sources: Sequence[str] = ()) -> LiveScan:
    """`sources` are those of the command line."""
    scans = LiveScan(opened, _scan_command(sources, opened.options))
    await scans.start()
    return scans


def _scan_command(sources: Sequence[str], options: Options) -> str:
    """It has the options that decide which dataset is scanned and where the scan is kept."""
    shown = map(public_name, sources) if 0 < len(sources) <= _SHOWN_SOURCES else ["SOURCE..."]
    words = ["mdsfs", "scan", *shown]
    defaults = Options()
    for name, option in DECLARED.items():
        value = getattr(options, name)
        matters = option.group in ("S3", "Dataset") or name == "cache_dir"
        if not matters or value == getattr(defaults, name):
            continue
        if value is True:
            words.append(flag_of(name))
        elif option.repeats:
            words += [f"{flag_of(name)}={public_name(source)}" for source in value]
        elif option.pairs:
            words += [f"{flag_of(name)}={key}={text}" for key, text in value.items()]
        elif not option.secret or name == "endpoint_url":
            words += [flag_of(name), without_secrets(str(value))]
    return shlex.join(words)


async def peek_scan(dataset: Dataset, options: Options) -> Scan | None:
    """The scan that a mount would use, without copying it. Only its summary is read."""
    counters = Counters()
    path = scan_path(CacheFolder(options.cache_dir, counters).path, dataset)

    def peek(reached: object) -> Scan:
        try:
            return Scan((shared_location(options) or ScanLocation.local(path)).peek(), dataset)
        except (MissingError, ScanError):
            if dataset.num_samples > _MAX_PEEKED_SAMPLES or not converted.is_converted(dataset):
                raise
        with tempfile.TemporaryFile() as file:
            converted.join(file, dataset, Path(tempfile.gettempdir()), lambda: None)
            return Scan(ScanFile.of(file), dataset)

    try:
        return await retry_in_thread(peek, options, counters)
    except (MissingError, ScanError):
        return None
    except MdsfsError as error:
        log.warning("cannot read the scan: %s", error)
        return None


def _copy(
    location: ScanLocation, path: Path, dataset: Dataset, reached: Callable[[int], None]
) -> None:
    theirs = location.peek()
    summary = checked_summary(theirs, dataset)
    with suppress(FileNotFoundError, ScanError), path.open("rb", 0) as file:
        ours = ScanFile.of(file)
        if ours.header() == theirs.header() and ours.summary(Summary)[0] == summary:
            return

    def check(copy: ScanFile) -> None:
        checked_summary(copy, dataset)
        for record in copy.records():
            reached(copy.size + record.stop)

    location.save_as(path, check, reached)
