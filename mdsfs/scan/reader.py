"""A complete scan, as a mount uses it."""

import contextlib
import logging
import os
import tempfile
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import trio
from cachetools import LRUCache
from numpy.typing import NDArray

from mdsfs.dataset.joined import Dataset
from mdsfs.errors import MissingError
from mdsfs.formats.model import Ints, bounds_of
from mdsfs.scan.file_format import Notes, ScanError, ScanFile, Summary, Tokens, frame_size
from mdsfs.scan.measure import fixes_sizes
from mdsfs.scan.places import Place, cached_path, header_for, of_any_version, place_of, writing_to
from mdsfs.scan.token_columns import encoding_in
from mdsfs.shards.provider import Shards
from mdsfs.shards.retry import retrying

log = logging.getLogger(__name__)

_KEPT_BYTES = 2 << 20
_BYTES_AN_ENTRY = 512
_OTHER_VERSION = "is of another version of the dataset"


@dataclass(frozen=True, slots=True)
class Sizes:
    """One column of one shard, as in a `ColumnTable`."""

    value_sizes: NDArray[np.uint32]
    file_sizes: NDArray[np.uint32]


def _cost(sizes: Sizes) -> int:
    # One block that is larger than the limit is still kept, alone.
    return min(2 * sizes.value_sizes.nbytes + _BYTES_AN_ENTRY, _KEPT_BYTES)


class Scan:
    """Holds a few numbers a shard, and reads the sizes when they are asked for, in any thread."""

    def __init__(self, file: ScanFile, dataset: Dataset) -> None:
        summary = _checked(file, dataset)
        seen = file.header()[0].dtypes
        self.differing = {
            name for name, dtype in header_for(dataset).dtypes.items() if seen.get(name) != dtype
        }
        """Columns that were scanned under another `--column-dtype`. Nothing is told of them."""
        self.tags = summary.tags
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
        self._kept: LRUCache[tuple[int, str], Sizes] = LRUCache(_KEPT_BYTES, _cost)
        self._damaged: set[int] = set()
        self._lock = threading.Lock()

    def sizes(self, shard: int, column: str) -> Sizes | None:
        """None if the shard lacks the column, or the scan cannot tell."""
        if column in self.differing or shard in self._damaged:
            return None
        with self._lock:
            sizes = self._kept.get((shard, column))
        if sizes is None:
            try:
                sizes = self._read(shard, column)
            except (ScanError, OSError) as error:
                self._damaged.add(shard)
                log.error("the scan of shard %d %s: run `mdsfs scan` to repair it", shard, error)
            if sizes is not None:
                with self._lock:
                    self._kept[shard, column] = sizes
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


async def load_scan(shards: Shards) -> Scan | None:
    """The dataset's scan, if it has a usable one. From now on, shards must agree with it."""
    options, path = shards.options, cached_path(shards)
    place = await trio.to_thread.run_sync(place_of, shards)
    unreachable = options.offline and place.store.local_path(place.name) is None
    try:
        if options.scan_file and not unreachable:
            # A copy, so that no later read waits for a network or meets a replaced file.
            await retrying(partial(_copy, place, path, shards.dataset), options, shards.counters)
        scan = await trio.to_thread.run_sync(_open, path, shards.dataset)
    except (MissingError, FileNotFoundError):
        if options.scan_file:
            _advise(shards, place, "is not in the cache" if unreachable else "does not exist")
        elif other := next(of_any_version(shards), None):
            _advise(shards, Place.local(other), _OTHER_VERSION)
        return None
    except ScanError as error:
        _advise(shards, place, str(error))
        return None
    if scan.differing:
        names = ", ".join(map(repr, sorted(scan.differing)))
        _advise(shards, place, "was made with another --column-dtype", f" for {names}")
    shards.expect = lambda shard: scan.tags[shard] or None
    return scan


def _advise(shards: Shards, place: Place, problem: str, scope: str = "") -> None:
    advice = (
        f"the scan at {place.url!r} {problem}, so it is not used{scope}: "
        "run `mdsfs scan` with this mount's sources and options, then mount again"
    )
    shards.counters.advice["scan"] = advice
    log.warning("%s", advice)


def _open(path: Path, dataset: Dataset) -> Scan:
    with path.open("rb", 0) as file:
        return Scan(ScanFile.of(file), dataset)


def _copy(place: Place, path: Path, dataset: Dataset, reached: Callable[[int], None]) -> None:
    theirs = place.peek()
    summary = _checked(theirs, dataset)
    with contextlib.suppress(FileNotFoundError, ScanError), path.open("rb", 0) as file:
        ours = ScanFile.of(file)
        if ours.header() == theirs.header() and ours.summary() == summary:
            return
    with writing_to(path), tempfile.TemporaryDirectory(dir=path.parent) as folder:
        with Path(folder, "copy").open("w+b") as copy:
            whole = place.copy_to(copy, reached)
            _checked(whole, dataset)
            for record in whole.records():
                reached(whole.size + record.stop)
            os.fsync(copy.fileno())
        os.replace(copy.name, path)
