"""The scan of a running mount, which may be finished only after the mount has started."""

import logging
import math
import shlex
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import msgspec
import trio

from mdsfs.errors import ChangedError, MdsfsError, MissingError, TryAgainError
from mdsfs.formats.model import Read
from mdsfs.options import DECLARED, Options, flag_of
from mdsfs.runtime.once import Once
from mdsfs.scan.beside_index import is_converted
from mdsfs.scan.file_format import OTHER_VERSION, ScanError
from mdsfs.scan.finding import converted_outline, has_totals, open_scan, outline_of
from mdsfs.scan.location import of_any_version
from mdsfs.scan.reader import Outline, Scan
from mdsfs.scan.stored import NotCachedError, StoredFiles, Version, first_found
from mdsfs.shards.opening import OpenDataset
from mdsfs.shards.retry import in_thread
from mdsfs.shards.shard import OpenShard
from mdsfs.stores.urls import public_name
from mdsfs.watch.wording import without_secrets

log = logging.getLogger(__name__)

_BRIEF_SECONDS = 1.0
_RECORD_SECONDS = 5.0
"""How long a `stat` waits for a shard's record, before it fetches the shard instead."""
_FETCH_PAUSE_SECONDS = 60.0
_REJOIN_SECONDS = 10.0
_SHOWN_SOURCES = 5
_OUTLINE_KEY = "scan outline"
_BESIDE_INDEX = "index.*.mdsfs-scan"


class LiveScan:
    """Finds the scan, and makes sure that the mount serves only shards that agree with it."""

    def __init__(self, opened: OpenDataset, command: str) -> None:
        self.now: Scan | None = None
        self.command = command
        """The command line that would make the scan, for messages."""
        self.files = StoredFiles(
            opened.dataset, opened.options, opened.counters, opened.cache, opened.journal
        )
        self._opened = opened
        self._places = self.files.places()
        self._looking = trio.Lock()
        self._last_look = -math.inf
        self._last_file: Version | None = None
        self._lock = threading.Lock()
        self._served_tags: dict[int, str] = {}
        self._scanned_tags: Sequence[str] | None = None
        self._is_converted = is_converted(opened.dataset)
        self._next_join = self._next_fetch = -math.inf
        self._fetching = Once()

    async def start(self) -> None:
        """Raises if the store of --scan-file fails. A restart keeps the scan that was in use."""
        opened, journal = self._opened, self._opened.journal
        if journal is None or (advice := journal.items().get("scan")) is None:
            await in_thread(self._look)
            if self.now is None and self._is_converted and has_totals(opened.dataset):
                await self._join_converted()
            self._save_advice()
            return
        if advice:
            opened.counters.advice["scan"] = advice.decode()
        if packed := journal.items().get(_OUTLINE_KEY):
            outline = msgspec.msgpack.decode(packed, type=Outline)
            self._use(open_scan(outline, self.files, opened.dataset))

    async def current(self) -> Scan | None:
        """Returns the scan, after looking for one if the mount has none or an imperfect one."""
        asked = trio.current_time()
        if self._could_improve():
            async with self._looking:
                if self._last_look <= asked and self._could_improve():
                    self._last_look = trio.current_time()
                    try:
                        await in_thread(self._look)
                    except (MdsfsError, OSError) as error:
                        log.warning("cannot look for a scan: %s", error)
                    if self._is_converted and self.now is None:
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

    async def fetch_briefly(self, shard: int) -> None:
        """Lets `sizes_now` answer for a shard, unless the scan's store is slow or failing."""
        if (scan := self.now) is None or trio.current_time() < self._next_fetch:
            return
        with trio.move_on_after(_RECORD_SECONDS), suppress(MdsfsError):
            fetch = partial(in_thread, partial(scan.fetch, shard))
            await self._fetching.get(shard, lambda: None, fetch)
            return
        self._next_fetch = trio.current_time() + _FETCH_PAUSE_SECONDS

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
        """Unless the indexes have totals, it waits until a scan is wanted, since it reads much."""
        if (began := trio.current_time()) < self._next_join:
            return
        dataset, retyped = self._opened.dataset, self._opened.options.column_dtype
        try:
            await in_thread(
                lambda: self._take_up(
                    converted_outline(self.files, dataset, retyped), _BESIDE_INDEX
                )
            )
        except MdsfsError as error:
            problem = str(error) if isinstance(error, ScanError) else f"cannot be read ({error})"
            self._advise(_BESIDE_INDEX, problem)
            if not isinstance(error, TryAgainError):
                # It may be copied there later. A large, stale one must not be fetched all the time.
                now = trio.current_time()
                self._next_join = now + _REJOIN_SECONDS * (1 + now - began)

    def _look(self) -> None:
        url, stored = self._places[0].url, None
        try:
            stored = first_found(self._places)
            if stored.version != self._last_file:
                self._take_up(outline_of(stored, self._opened.dataset), stored.url)
        except ScanError as error:
            self._advise(stored.url if stored else url, str(error))
        except NotCachedError:
            return self._advise(url, "is not in the cache", remedy="run `mdsfs warm` with it")
        except MissingError:
            if self._opened.options.scan_file:
                self._advise(url, "does not exist")
            elif self.now is None and (others := of_any_version(self._opened)):
                self._advise(str(others[0]), OTHER_VERSION)
        self._last_file = stored.version if stored else None
        return None

    def _take_up(self, outline: Outline, url: str) -> None:
        scan = open_scan(outline, self.files, self._opened.dataset)
        with self._lock:
            if (changed := self._first_disagreement(scan)) is not None:
                problem = f"saw another version of shard {changed} than this mount did"
                return self._advise(url, problem, remedy="mount again")
            if self.now is not None and not scan.differing <= self.now.differing:
                return None
            if self._opened.journal is not None:
                self._opened.journal.put(_OUTLINE_KEY, msgspec.msgpack.encode(outline))
                self.files.hand_on(outline.url)
            self._use(scan)
        if scan.retyped:
            names = ", ".join(map(repr, sorted(scan.retyped)))
            self._advise(url, "was made with another --column-dtype", f" for {names}")
        else:
            self._set_advice("")
        return None

    def _use(self, scan: Scan) -> None:
        self.now, scan.report = scan, self._set_advice
        if any(scan.tags) or not self._is_converted:
            self._scanned_tags = scan.tags

    def _first_disagreement(self, scan: Scan) -> int | None:
        """What a mount has shown must stay true, so a new scan must be of the same shards."""
        tags = self._scanned_tags
        known = self._served_tags.items() if tags is None else enumerate(tags)
        return next((shard for shard, tag in known if scan.tags[shard] not in ("", tag)), None)

    def _advise(self, url: str, problem: str, scope: str = "", remedy: str = "") -> None:
        remedy = remedy or f"run `{self.command}`"
        self._set_advice(f"the scan at {url!r} {problem}, so it is not used{scope}: {remedy}")

    def _set_advice(self, advice: str) -> None:
        if not advice:
            self._opened.counters.advice.pop("scan", None)
        elif self._opened.counters.advice.get("scan") != advice:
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
