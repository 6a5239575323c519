"""Keeps a copy of each list of sample numbers, so that its name always means the same samples."""

import hashlib
import logging
from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from weakref import WeakValueDictionary

import msgspec
import numpy as np
import trio

from mdsfs.errors import BadNameError, ReplacedError
from mdsfs.formats.model import Ints
from mdsfs.plans.selection import parse_selection
from mdsfs.runtime.journal import Journal
from mdsfs.runtime.once import Once
from mdsfs.views.derived.list_changes import ListChanges
from mdsfs.views.derived.list_files import FileVersion, load_list, without_repeats
from mdsfs.views.derived.list_formats import MAX_NUMBERS
from mdsfs.views.nodes import CURRENT_LOOKUP, WHY
from mdsfs.watch.counters import Counters

log = logging.getLogger(__name__)

MAX_LISTS = 1000

_JOURNAL_STEP = 1 << 18
_RECORD_KEY, _DROPPED_KEY = "list/", "dropped list/"


class _DroppedError(BadNameError, ReplacedError):
    """The kernel may remember a folder of the list, and must look its name up again."""


@dataclass(frozen=True, slots=True)
class SampleList:
    numbers: Ints
    """Sorted, and without repeats."""
    digest: str


class _Record(msgspec.Struct):
    """What the journal has of a list, besides its numbers."""

    file_name: str
    file_version: FileVersion
    count: int
    digest: str


class Lists:
    """For the trio thread. The copies are in the journal, where the next daemon finds them."""

    def __init__(
        self,
        folder: Path | None,
        datasets: Mapping[str, int],
        columns: Collection[str],
        journal: Journal,
        counters: Counters,
    ) -> None:
        """`datasets` has the fingerprint and samples of each dataset that this one begins with."""
        self._folder = folder
        self._datasets = datasets
        self._columns = columns
        self._journal = journal
        self._counters = counters
        saved = journal.items()
        self._records = {
            key.removeprefix(_RECORD_KEY): msgspec.json.decode(saved[key], type=_Record)
            for key in list(saved)
            if key.startswith(_RECORD_KEY)
        }
        self._in_use = WeakValueDictionary[str, Ints]()
        self._once = Once()
        self._being_read: set[str] = set()
        if folder is not None:
            changes = ListChanges(folder, partial(self._digest_of_file, folder))
            counters.refresh_edited_lists = partial(self._note_changes, changes)

    async def union(self, names: Collection[str], keep: Collection[str] = ()) -> SampleList | None:
        """Returns the samples that are in any of these lists, or None for no names.

        Neither they nor the lists in `keep` are dropped to make room. Raises `BadNameError`, and a
        list that was refused is read again at its next use.
        """
        found = [await self._get(name, {*names, *keep}) for name in names]
        if len(found) > 1:
            return await trio.to_thread.run_sync(_union, found, abandon_on_cancel=True)
        return found[0] if found else None

    async def _get(self, name: str, keep: Collection[str]) -> SampleList:
        if self._folder is None:
            raise BadNameError(f"the list {name!r} needs a folder: mount with --lists-dir DIR")
        if not name or name.startswith(".") or "/" in name or not name.isprintable():
            raise BadNameError(f"a list's name is a plain file name in --lists-dir, not {name!r}")
        read = partial(self._read, self._folder, name, keep)
        numbers = await self._once.get(name, lambda: self._in_use.get(name), read)
        return SampleList(numbers, self._records[name].digest)

    async def _read(self, folder: Path, name: str, keep: Collection[str]) -> Ints:
        if _DROPPED_KEY + name in self._journal.items():
            raise _DroppedError(
                f"the list {name!r} was dropped to make room, after its file was deleted. A name "
                "never gets other samples in one mount, so save the list under a new name"
            )
        self._being_read.add(name)
        try:
            if name in self._records:
                numbers = await trio.to_thread.run_sync(self._restore, name)
            else:
                numbers = await self._copy(folder, name, keep)
        finally:
            self._being_read.remove(name)
        self._in_use[name] = numbers
        return numbers

    async def _copy(self, folder: Path, name: str, keep: Collection[str]) -> Ints:
        load = partial(load_list, folder, name, self._datasets, self._columns, CURRENT_LOOKUP.get())
        file_name, version, numbers = await trio.to_thread.run_sync(load, abandon_on_cancel=True)
        digest = await trio.to_thread.run_sync(_digest, numbers)
        if not self._has_room(len(numbers), self._records):
            await self._make_room(folder, len(numbers), keep)
        self._records[name] = record = _Record(file_name, version, len(numbers), digest)
        try:
            # In parts, since the journal takes one write at a time, and every lookup needs one.
            for start in range(0, len(numbers), _JOURNAL_STEP):
                part = numbers[start : start + _JOURNAL_STEP].tobytes()
                await trio.to_thread.run_sync(self._journal.put, _part_key(name, start), part)
            self._journal.put(_RECORD_KEY + name, msgspec.json.encode(record))
        except BaseException:
            self._delete_copy(name)
            raise
        return numbers

    def _restore(self, name: str) -> Ints:
        numbers, start = np.empty(self._records[name].count, np.int64), 0
        while start < len(numbers):
            part = np.frombuffer(self._journal.items()[_part_key(name, start)], np.int64)
            numbers[start : start + len(part)] = part
            start += len(part)
        return numbers

    def _has_room(self, count: int, names: Collection[str]) -> bool:
        total = count + sum(self._records[name].count for name in names)
        return len(names) < MAX_LISTS and total <= MAX_NUMBERS

    async def _make_room(self, folder: Path, count: int, keep: Collection[str]) -> None:
        """Drops lists whose files are gone, least recently used first."""
        gone = await trio.to_thread.run_sync(
            _gone, folder, dict(self._records), abandon_on_cancel=True
        )
        lookup = CURRENT_LOOKUP.get()
        uses, selections = defaultdict[str, float](float), defaultdict(list)
        for selection_name, used in (lookup.sibling_uses() if lookup else {}).items():
            if selection_name == WHY:
                continue
            selection = parse_selection(selection_name)
            for name in selection.listed + selection.excepted:
                uses[name] = max(uses[name], used)
                selections[name].append(selection_name)
        unused = [
            name
            for name in gone
            if name in self._records and name not in keep and name not in self._being_read
        ]
        if not self._has_room(count, self._records.keys() - unused):
            raise BadNameError(
                f"a mount keeps at most {MAX_LISTS:,} lists, with {MAX_NUMBERS:,} numbers in all: "
                "delete the files of lists that are no longer needed"
            )
        for name in sorted(unused, key=uses.__getitem__):
            if self._has_room(count, self._records):
                break
            log.info("dropping the list %r, whose file is gone, to make room for another", name)
            self._journal.put(_DROPPED_KEY + name, b"")
            self._delete_copy(name)
            for selection_name in selections[name]:
                assert lookup is not None
                lookup.drop_sibling(selection_name)

    def _delete_copy(self, name: str) -> None:
        self._journal.delete(_RECORD_KEY + name)
        for start in range(0, self._records.pop(name).count, _JOURNAL_STEP):
            self._journal.delete(_part_key(name, start))
        self._in_use.pop(name, None)

    def _digest_of_file(self, folder: Path, name: str) -> str:
        return _digest(load_list(folder, name, self._datasets, self._columns, None).numbers)

    async def _note_changes(self, changes: ListChanges) -> None:
        self._counters.edited_lists = {
            name: f"the file of the list {name!r} has changed since this mount read it, and the "
            "mount keeps the list as it was. Rename the file and use its new name, or unmount "
            "between jobs and mount again"
            for name in await changes.find(self._records)
        }


def _part_key(name: str, start: int) -> str:
    return f"list numbers/{name}/{start}"


def _gone(folder: Path, records: dict[str, _Record]) -> list[str]:
    gone = []
    for name, record in records.items():
        with suppress(OSError):  # A folder that cannot be read just now may still have the file.
            try:
                (folder / record.file_name).lstat()
            except FileNotFoundError:
                gone.append(name)
    return gone


def _union(lists: Collection[SampleList]) -> SampleList:
    numbers = np.concatenate([each.numbers for each in lists])
    numbers.sort(kind="stable")  # This kind merges sorted runs.
    numbers = without_repeats(numbers)
    return SampleList(numbers, _digest(numbers))


def _digest(numbers: Ints) -> str:
    return hashlib.sha256(numbers.data).hexdigest()
