"""A complete scan, as a mount uses it."""

import contextlib
import fcntl
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import trio
from numpy.typing import NDArray

from mdsfs.dataset.joined import Dataset
from mdsfs.errors import MissingError
from mdsfs.formats.model import Ints, bounds_of
from mdsfs.memory import MemoryCache
from mdsfs.scan.file_format import Notes, ScanError, ScanFile, Summary, Tokens, frame_size
from mdsfs.scan.location import (
    ScanLocation,
    cached_path,
    header_for,
    location_of,
    of_any_version,
    writing_to,
)
from mdsfs.scan.measure import fixes_sizes
from mdsfs.scan.token_columns import encoding_in
from mdsfs.shards.opening import OpenDataset

log = logging.getLogger(__name__)

_OTHER_VERSION = "is of another version of the dataset"


@dataclass(frozen=True, slots=True)
class Sizes:
    """One column of one shard, as in a `ColumnTable`."""

    value_sizes: NDArray[np.uint32]
    file_sizes: NDArray[np.uint32]

    def cost(self) -> int:
        return 2 * self.file_sizes.nbytes + 512


class Scan:
    """Holds a few numbers a shard, and reads the sizes when they are asked for, in any thread."""

    def __init__(self, file: ScanFile, dataset: Dataset) -> None:
        summary = _checked(file, dataset)
        seen = file.header()[0].dtypes
        self.differing = {
            name for name, dtype in header_for(dataset).dtypes.items() if seen.get(name) != dtype
        }
        """Columns that were scanned under another `--column-dtype`. The scan ignores them."""
        self._tags = summary.tags
        self.tokens: dict[str, Tokens] = {
            name: found for name, found in summary.tokens.items() if name not in self.differing
        }
        self.token_bounds: dict[str, Ints] = {
            name: bounds_of(np.array(summary.token_bytes[name], np.int64)) for name in self.tokens
        }
        """Where in `all.bin` each shard starts, and where the last ends."""
        self._file = file
        self._dataset = dataset
        self._records = np.array(summary.records, np.int64)
        self._kept = MemoryCache[tuple[int, str], Sizes](2 << 20, Sizes.cost)
        self._damaged: set[int] = set()

    def tag(self, shard: int) -> str:
        """The version of the shard that was scanned."""
        return self._tags[shard]

    def sizes(self, shard: int, column: str) -> Sizes | None:
        """None if the shard lacks the column, or the scan cannot tell."""
        if column in self.differing or shard in self._damaged:
            return None
        if (sizes := self._kept.get((shard, column))) is None:
            try:
                sizes = self._read(shard, column)
            except (ScanError, OSError) as error:
                self._damaged.add(shard)
                log.error("the scan of shard %d %s: run `mdsfs scan` to repair it", shard, error)
            if sizes is not None:
                self._kept.put((shard, column), sizes)
        return sizes

    def _read(self, shard: int, column: str) -> Sizes | None:
        encoding = encoding_in(self._dataset.schema(shard), column)
        if encoding is None:
            return None
        count = int(self._dataset.samples[shard])
        if fixes_sizes(encoding) or not count:
            pair = np.array([[encoding.value_size or 0], [encoding.file_size or 0]], np.uint32)
            return Sizes(*np.broadcast_to(pair, (2, count)))
        notes, start = self._file.decode(int(self._records[shard]), Notes)
        if notes.shard != shard or column not in notes.sized:
            raise ScanError("is not where its summary says")
        payload = self._file.payload(start + notes.sized.index(column) * frame_size(8 * count))
        return Sizes(*np.frombuffer(payload, np.uint32).reshape(2, count))


def _checked(file: ScanFile, dataset: Dataset) -> Summary:
    header, _ = file.header()
    if (header.fingerprint, header.num_shards) != (dataset.fingerprint, dataset.num_shards):
        raise ScanError(_OTHER_VERSION)
    if file.summary_start() is None and header.parts > 1:
        raise ScanError(f"is incomplete: not all of its {header.parts} parts have finished")
    return file.summary()


async def load_scan(opened: OpenDataset) -> Scan | None:
    """The dataset's scan, if it has a usable one. A restart keeps the one that was in use."""
    journal, advice = opened.journal, opened.counters.advice
    if journal is None or (saved_advice := journal.items().get("scan")) is None:
        scan = await _find_scan(opened)
        if journal is not None:
            journal.put("scan", advice.get("scan", "").encode())
        return scan
    if saved_advice:
        advice["scan"] = saved_advice.decode()
    if (fd := journal.files().get("scan")) is None:
        return None
    with open(fd, "rb", 0, closefd=False) as file:
        return Scan(ScanFile.of(file), opened.dataset)


async def _find_scan(opened: OpenDataset) -> Scan | None:
    options, path = opened.options, cached_path(opened)
    location = await trio.to_thread.run_sync(location_of, opened)
    unreachable = options.offline and location.store.local_path(location.name) is None
    try:
        if options.scan_file and not unreachable:
            # A copy, so that no later read waits for a network or meets a replaced file.
            await opened.request(partial(_copy, location, path, opened.dataset))
        scan = await trio.to_thread.run_sync(_open, path, opened)
    except (MissingError, FileNotFoundError):
        if options.scan_file:
            _advise(opened, location, "is not in the cache" if unreachable else "does not exist")
        elif other := next(of_any_version(opened), None):
            _advise(opened, ScanLocation.local(other), _OTHER_VERSION)
        return None
    except ScanError as error:
        _advise(opened, location, str(error))
        return None
    if scan.differing:
        names = ", ".join(map(repr, sorted(scan.differing)))
        _advise(opened, location, "was made with another --column-dtype", f" for {names}")
    return scan


def _advise(opened: OpenDataset, location: ScanLocation, problem: str, scope: str = "") -> None:
    advice = (
        f"the scan at {location.url!r} {problem}, so it is not used{scope}: "
        "run `mdsfs scan` with this mount's sources and options, then mount again"
    )
    opened.counters.advice["scan"] = advice
    log.warning("%s", advice)


def _open(path: Path, opened: OpenDataset) -> Scan:
    with path.open("rb", 0) as file:
        scan = Scan(ScanFile.of(file), opened.dataset)
        if opened.journal is not None:
            opened.journal.put_file("scan", file.fileno())
        return scan


def _copy(
    location: ScanLocation, path: Path, dataset: Dataset, reached: Callable[[int], None]
) -> None:
    theirs = location.peek()
    summary = _checked(theirs, dataset)
    with contextlib.suppress(FileNotFoundError, ScanError), path.open("rb", 0) as file:
        ours = ScanFile.of(file)
        if ours.header() == theirs.header() and ours.summary() == summary:
            return
    # The copy has a fixed name, so that the next one replaces whatever a killed process leaves.
    with writing_to(path), path.with_suffix(".copy-lock").open("ab", 0) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with path.with_suffix(".copy").open("w+b") as copy:
            try:
                whole = location.copy_to(copy, reached)
                _checked(whole, dataset)
                for record in whole.records():
                    reached(whole.size + record.stop)
                os.fsync(copy.fileno())
                os.replace(copy.name, path)
            finally:
                Path(copy.name).unlink(missing_ok=True)
