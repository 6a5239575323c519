"""Reads a complete scan."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from mdsfs.dataset.joined import Dataset
from mdsfs.errors import ChangedError, DamagedError, DeniedError, MdsfsError, MissingError
from mdsfs.formats.facts import Tokens
from mdsfs.formats.joining import own_size
from mdsfs.formats.model import Ints, Read, bounds_of
from mdsfs.runtime.memory import MemoryCache
from mdsfs.scan.beside_index import hash_of
from mdsfs.scan.file_format import Notes, ScanError, ScanFile, Summary, frame_size
from mdsfs.scan.location import header_for
from mdsfs.scan.measure import content_hash, fixes_sizes, measure
from mdsfs.scan.reuse import entry_ids
from mdsfs.scan.stored import NotCachedError, StoredFile, Version
from mdsfs.scan.token_columns import encoding_in
from mdsfs.shards.shard import OpenShard

T = TypeVar("T")
FILES_AT_ONCE = 8
_RecordReader: TypeAlias = Callable[[ScanFile, Notes, int], T]
"""Takes a record's file, its notes, and where its frames start."""


class Outline(msgspec.Struct, frozen=True):
    """All of a scan but its records. The journal keeps it for the next daemon."""

    dtypes: dict[str, str | None]
    summary: Summary
    url: str = ""
    version: Version | None = None
    files: list[int] = []
    """For converted sources, in place of `url`: which file has each shard's record."""
    without_joins: bool = False
    """It is the scan of a joined dataset's first one, which holds for the columns from there."""


@dataclass(frozen=True, slots=True)
class _Places:
    files: Sequence[StoredFile]
    starts: Ints
    is_numbered: bool
    """Whether the records number the shards as the dataset does."""


@dataclass(frozen=True, slots=True)
class Sizes:
    """One column of one shard, as in a `ColumnTable`."""

    value_sizes: NDArray[np.uint32]
    file_sizes: NDArray[np.uint32]

    def cost(self) -> int:
        return 2 * self.file_sizes.nbytes + 512


class Scan:
    """Holds a few numbers a shard, and reads a shard's record when it is asked for.

    Methods may wait for a store, unless their names end in `_now`. They raise `DamagedError` for a
    record that is damaged or gone.
    """

    def __init__(self, outline: Outline, files: Sequence[StoredFile], dataset: Dataset) -> None:
        summary, seen, self._without_joins = outline.summary, outline.dtypes, outline.without_joins
        added = dataset.added if outline.without_joins else frozenset()
        dataset = dataset.first if outline.without_joins else dataset
        dtypes = header_for(dataset).dtypes
        self.retyped = {name for name in dtypes.keys() - added if seen.get(name) != dtypes[name]}
        """Columns that were scanned under another `--column-dtype`."""
        self.differing = self.retyped | added
        """The columns that the scan does not describe."""
        self.tags = summary.tags
        """The version of each shard that was scanned."""
        self.tokens: dict[str, Tokens] = {
            name: found for name, found in summary.tokens.items() if name not in self.differing
        }
        self.token_bounds: dict[str, Ints] = {
            name: bounds_of(np.array(summary.token_bytes[name], np.int64)) for name in self.tokens
        }
        """Where in `all.bin` each shard starts, and where the last ends."""
        self._dataset = dataset
        self._places = _Places(files, np.array(summary.records, np.int64), not outline.files)
        self._file_numbers = np.array(outline.files or [0] * len(self.tags), np.int32)
        self._kept = MemoryCache[tuple[int, str], Sizes](2 << 20, Sizes.cost)
        self.damaged: set[int] = set()
        """The shards whose records have turned out to be unreadable."""
        self.report: Callable[[str], None] = lambda problem: None
        """Is told of each such record, and is given "" once all of them can be read again."""

    def sizes(self, shard: int, column: str, *, wait: bool = True) -> Sizes | None:
        """None if the shard lacks the column, or it was scanned with another dtype."""
        encoding = encoding_in(self._dataset.schema(shard), column)
        if encoding is None or column in self.differing:
            return None
        count = int(self._dataset.samples[shard])
        if fixes_sizes(encoding) or not count:
            pair = np.array([[encoding.value_size or 0], [encoding.file_size or 0]], np.uint32)
            sizes = Sizes(*np.broadcast_to(pair, (2, count)))
        else:
            sizes = self._kept.get((shard, column)) or self._record(
                shard, partial(_read_sizes, column, count), wait=wait
            )
        self._kept.put((shard, column), sizes)
        return sizes

    def sizes_now(self, shard: int, column: str) -> Sizes | None:
        """Also None if the record is damaged, or is not on this machine."""
        if (sizes := self._kept.get((shard, column))) is None and shard not in self.damaged:
            with suppress(MdsfsError):
                return self.sizes(shard, column, wait=False)
        return sizes

    def notes(self, shard: int) -> Notes:
        return self._record(shard, lambda file, notes, start: notes)

    def fetch(self, shard: int) -> None:
        """Brings a shard's record to this machine, and checks it."""
        count = int(self._dataset.samples[shard])

        def read_all(file: ScanFile, notes: Notes, start: int) -> None:
            for place in range(len(notes.sized)):
                file.payload(start + place * frame_size(8 * count))

        self._record(shard, read_all)

    def open_files(self, shards: Ints) -> None:
        """Opens several at once, before a pass over the shards of many converted sources."""
        firsts: Iterable[int] = shards[np.unique(self._file_numbers[shards], return_index=True)[1]]
        with ThreadPoolExecutor(FILES_AT_ONCE) as threads:
            list(threads.map(self.notes, map(int, firsts)))

    def describes(self, shard: OpenShard, read: Read) -> bool:
        """Whether a local file with another tag is a copy of the one that was scanned."""
        try:
            notes = self.notes(shard.number)
        except DamagedError:
            return False
        if notes.xxh3:
            entry = shard.entry
            size = own_size(read, entry.samples) if self._without_joins else entry.raw_size
            return notes.xxh3 == content_hash(read, size)
        # Release 0.1.0 recorded no hash. Its tag is SIZE-MTIME-INODE, and `cp -a` keeps the first
        # two. Another size means that the shard's other form was scanned.
        then, now = notes.tag.split("-"), shard.tag.split("-")
        if then[0] == now[0] and then[:-1] != now[:-1]:
            return False
        found = measure(shard, int(self._dataset.firsts[shard.number]))[0]
        return all(found.tokens.get(n) == notes.tokens.get(n) for n in self.tokens) and all(
            (sizes := self.sizes(shard.number, name)) is None
            or (
                np.array_equal(sizes.value_sizes, column.value_sizes)
                and np.array_equal(sizes.file_sizes, column.file_sizes)
            )
            for name, column in shard.table().columns.items()
        )

    def _record(self, shard: int, reader: _RecordReader[T], *, wait: bool = True) -> T:
        places = self._places
        try:
            try:
                found = self._read(places, shard, reader, wait)
            except ChangedError:
                if not wait:
                    raise
                found = self._read(self._follow(places, shard), shard, reader, wait)
        except (ScanError, MissingError, DeniedError) as error:
            if isinstance(error, NotCachedError):
                raise
            problem = str(error) if isinstance(error, ScanError) else f"cannot be read ({error})"
            url = places.files[int(self._file_numbers[shard])].url
            problem = f"the scan of shard {shard} at {url!r} {problem}: run `mdsfs scan`"
            if shard not in self.damaged:
                self.damaged.add(shard)
                self.report(problem)
            raise DamagedError(problem) from None
        if shard in self.damaged:
            self.damaged.discard(shard)
            if not self.damaged:
                self.report("")
        return found

    def _read(self, places: _Places, shard: int, reader: _RecordReader[T], wait: bool) -> T:
        if places.starts[shard] < 0:
            raise ScanError("is not in the file that has replaced this mount's")

        def read(file: ScanFile) -> T:
            notes, start = file.decode(int(places.starts[shard]), Notes)
            is_ours = notes.shard == shard if places.is_numbered else self._names(notes, shard)
            if not is_ours or notes.tag != self.tags[shard]:
                raise ScanError("is of another shard")
            return reader(file, notes, start)

        return places.files[int(self._file_numbers[shard])].use(read, wait=wait)

    def _names(self, notes: Notes, shard: int) -> bool:
        if self.tags[shard]:
            return notes.entry == entry_ids(self._dataset, [shard])[shard]
        return notes.entry == hash_of(self._dataset.entry(shard))

    def _follow(self, places: _Places, shard: int) -> _Places:
        """Finds the records in a file that has been replaced, as when a grown dataset is scanned.

        The mount may run for weeks after that, and the new file has the old shards' records too.
        """
        files, starts, number = list(places.files), places.starts, self._file_numbers[shard]
        files[number] = files[number].latest()
        if any(self.tags):
            summary = files[number].use(lambda file: file.summary(Summary)[0])
            by_tag = dict(zip(summary.tags, summary.records, strict=True))
            starts = np.array([by_tag.get(tag, -1) for tag in self.tags], np.int64)
        self._places = _Places(files, starts, is_numbered=False)
        return self._places


def _read_sizes(column: str, count: int, file: ScanFile, notes: Notes, start: int) -> Sizes:
    if column not in notes.sized:
        raise ScanError(f"lacks the column {column!r}")
    payload = file.payload(start + notes.sized.index(column) * frame_size(8 * count))
    return Sizes(*np.frombuffer(payload, np.uint32).reshape(2, count))
