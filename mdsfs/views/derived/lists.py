"""Reads the lists of sample numbers in `--lists-dir`, and keeps them for the life of the mount.

Others may be able to write in that folder. So no link is followed, no size is trusted, and no
message quotes a file, not even through the text of an exception.
"""

import errno
import hashlib
import io
import logging
import os
import stat
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO
from weakref import WeakValueDictionary

import msgspec
import numpy as np
import trio

from mdsfs.errors import BadNameError
from mdsfs.formats.model import Ints
from mdsfs.journal import Journal
from mdsfs.once import Once

log = logging.getLogger(__name__)

MAX_LISTS = 1000
MAX_NUMBERS = 100_000_000
"""In all the lists of a mount together."""
MAX_FILE_BYTES = 1 << 30

_CHECK_SECONDS = 2.0
_TEXT_STEP = 1 << 15
"""Text is parsed in short steps, because the serving loop cannot run during one."""
_JOURNAL_STEP = 1 << 18
_RECORD_KEY = "list/"


@dataclass(frozen=True, slots=True)
class SampleList:
    numbers: Ints
    """Sorted, and without repeats."""
    digest: str


class _Record(msgspec.Struct):
    """What the journal has of a list, besides its numbers."""

    file_name: str
    file_version: tuple[int, int, int]
    count: int
    digest: str


class Lists:
    """For the trio thread. The copies are in the journal, where the next daemon finds them."""

    def __init__(
        self,
        folder: Path | None,
        num_samples: int,
        journal: Journal,
        advice: dict[str, str],
        nursery: trio.Nursery,
    ) -> None:
        self._folder = folder
        self._num_samples = num_samples
        self._journal = journal
        self._advice = advice
        saved = journal.items()
        self._records = {
            key.removeprefix(_RECORD_KEY): msgspec.json.decode(saved[key], type=_Record)
            for key in list(saved)
            if key.startswith(_RECORD_KEY)
        }
        self._in_use = WeakValueDictionary[str, Ints]()
        self._once = Once()
        if folder is not None:
            nursery.start_soon(self._warn_of_changes, folder)

    async def get(self, name: str) -> SampleList:
        """Raises `BadNameError`. A list that was refused is read again at its next use."""
        if self._folder is None:
            raise BadNameError(f"the list {name!r} needs a folder: mount with --lists-dir DIR")
        if not name or name.startswith(".") or "/" in name or not name.isprintable():
            raise BadNameError(f"a list's name is a plain file name in --lists-dir, not {name!r}")
        read = partial(self._read, self._folder, name)
        numbers = await self._once.get(name, lambda: self._in_use.get(name), read)
        return SampleList(numbers, self._records[name].digest)

    async def _read(self, folder: Path, name: str) -> Ints:
        if name in self._records:
            numbers = await trio.to_thread.run_sync(self._restore, name)
        else:
            numbers = await self._copy(folder, name)
        self._in_use[name] = numbers
        return numbers

    async def _copy(self, folder: Path, name: str) -> Ints:
        self._check_room(0)
        record, numbers = await trio.to_thread.run_sync(
            _load, folder, name, self._num_samples, abandon_on_cancel=True
        )
        self._check_room(record.count)
        self._records[name] = record
        try:
            # In parts, since the journal takes one write at a time, and every lookup needs one.
            for start in range(0, len(numbers), _JOURNAL_STEP):
                part = numbers[start : start + _JOURNAL_STEP].tobytes()
                await trio.to_thread.run_sync(self._journal.put, _part_key(name, start), part)
            self._journal.put(_RECORD_KEY + name, msgspec.json.encode(record))
        except BaseException:
            del self._records[name]
            raise
        return numbers

    def _restore(self, name: str) -> Ints:
        numbers, start = np.empty(self._records[name].count, np.int64), 0
        while start < len(numbers):
            part = np.frombuffer(self._journal.items()[_part_key(name, start)], np.int64)
            numbers[start : start + len(part)] = part
            start += len(part)
        return numbers

    def _check_room(self, count: int) -> None:
        total = count + sum(record.count for record in self._records.values())
        if len(self._records) >= MAX_LISTS or total > MAX_NUMBERS:
            raise BadNameError(
                f"a mount keeps at most {MAX_LISTS:,} lists, with {MAX_NUMBERS:,} numbers in all: "
                "mount again to drop those that it has read"
            )

    async def _warn_of_changes(self, folder: Path) -> None:
        """It polls, since the kernel remembers a selection and does not look it up again."""
        warned: set[str] = set()
        while True:
            await trio.sleep(_CHECK_SECONDS)
            watched = {name: self._records[name] for name in self._records.keys() - warned}
            if not watched:
                continue
            for name in await trio.to_thread.run_sync(
                _changed, folder, watched, abandon_on_cancel=True
            ):
                warned.add(name)
                self._advice["list"] = (
                    f"the file of the list {name!r} has changed since it was read, and this mount "
                    "keeps the list as it was: save a new list under a new name"
                )
                log.warning("%s", self._advice["list"])


def _part_key(name: str, start: int) -> str:
    return f"list numbers/{name}/{start}"


def _changed(folder: Path, records: dict[str, _Record]) -> list[str]:
    changed = []
    for name, record in records.items():
        with suppress(OSError):  # Deleting a list that has been copied does no harm.
            if _version((folder / record.file_name).lstat()) != record.file_version:
                changed.append(name)
    return changed


def _version(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns


def _load(folder: Path, name: str, num_samples: int) -> tuple[_Record, Ints]:
    path = _find(folder, name)
    try:
        # Without O_NONBLOCK, opening a named pipe would wait for ever.
        with open(path, "rb", opener=_open_no_link) as file:
            status = os.fstat(file.fileno())
            _check_file(status)
            numbers = _parse_npy(file) if path.suffix == ".npy" else _parse_text(file)
            if _version(os.fstat(file.fileno())) != _version(status):
                raise BadNameError("was being written: try again when it is complete")
        numbers.sort()
        if len(numbers) and not 0 <= numbers[0] <= numbers[-1] < num_samples:
            raise BadNameError(
                f"has a number that is negative or past the end: a list holds the mount's own "
                f"sample numbers, and the mount has {num_samples:,} samples"
            )
    except BadNameError as error:
        raise BadNameError(f"the list {str(path)!r} {error}") from None
    except OSError as error:
        why = (
            "it is a symbolic link; copy the file" if error.errno == errno.ELOOP else error.strerror
        )
        raise BadNameError(f"cannot read the list {str(path)!r}: {why}") from None
    is_first = np.ones(len(numbers), np.bool_)
    is_first[1:] = numbers[1:] != numbers[:-1]
    numbers = numbers if is_first.all() else numbers[is_first]
    digest = hashlib.sha256(numbers.data).hexdigest()
    return _Record(path.name, _version(status), len(numbers), digest), numbers


def _find(folder: Path, name: str) -> Path:
    paths = [folder / f"{name}.npy", folder / f"{name}.txt"]
    found = [path for path in paths if os.path.lexists(path)]
    if len(found) == 1:
        return found[0]
    names = [repr(path.name) for path in paths]
    if found:
        raise BadNameError(f"{str(folder)!r} has both {' and '.join(names)}: remove one of them")
    if not os.access(os.path.join(folder, ""), os.X_OK):
        raise BadNameError(f"--lists-dir {str(folder)!r} is not a folder that the daemon can read")
    remedy = "leave out the extension" if name.endswith((".npy", ".txt")) else "save the list there"
    raise BadNameError(f"{str(folder)!r} has neither {' nor '.join(names)}: {remedy}")


def _open_no_link(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY)


def _check_file(status: os.stat_result) -> None:
    if not stat.S_ISREG(status.st_mode):
        raise BadNameError("is not a regular file")
    if status.st_nlink > 1:
        raise BadNameError("is a hard link: copy the file")
    if status.st_size > MAX_FILE_BYTES:
        raise BadNameError(f"is over the limit of {MAX_FILE_BYTES >> 30} GiB")


def _check_count(count: int) -> None:
    if count > MAX_NUMBERS:
        raise BadNameError(f"has more than {MAX_NUMBERS:,} numbers, which is the limit")


def _parse_npy(file: IO[bytes]) -> Ints:
    """`np.load` would allocate whatever the header asks for."""
    npy = np.lib.format
    try:
        head = io.BytesIO(file.read(1 << 14))
        is_first_version = npy.read_magic(head) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        shape, _, dtype = read_header(head)
    except Exception:  # The header is parsed as Python, which can fail in many ways.
        raise BadNameError("is not a .npy file: write it with np.save") from None
    if 0 in shape:
        return np.empty(0, np.int64)
    if dtype.kind not in "iu" or min(shape, default=1) < 0 or sum(n > 1 for n in shape) > 1:
        raise BadNameError(
            "is not a flat array of integers: save sample numbers, or np.flatnonzero of a mask"
        )
    count = max(shape, default=1)
    _check_count(count)
    file.seek(head.tell())
    numbers = np.fromfile(file, dtype, count)
    if len(numbers) < count:
        raise BadNameError("ends before its last number: write it again")
    return numbers.astype("<i8", copy=False)


def _parse_text(file: IO[bytes]) -> Ints:
    parts, count, lines_before = [np.empty(0, np.int64)], 0, 0
    text = io.TextIOWrapper(file, "utf-8-sig", errors="replace")
    while lines := text.read(_TEXT_STEP) + text.readline(_TEXT_STEP):
        if (numbers := _parse_lines(lines)) is None:
            each = enumerate(lines.split("\n"), lines_before + 1)
            bad = next(number for number, line in each if _parse_lines(line) is None)
            raise BadNameError(
                f"has no sample number on line {bad}: write one whole number a line, in UTF-8; "
                'np.savetxt needs fmt="%d"'
            )
        parts.append(numbers)
        count, lines_before = count + len(numbers), lines_before + lines.count("\n")
        _check_count(count)
    text.detach()
    return np.concatenate(parts)


def _parse_lines(lines: str) -> Ints | None:
    if len(lines.rpartition("\n")[2]) >= _TEXT_STEP:
        return None  # The step has cut this line in two.
    if lines.encode().replace(b"\n", b"").isdigit():
        # This is six times as fast as the general way. Too large a number becomes the largest one.
        return np.fromstring(lines, np.int64, sep="\n")
    try:
        return np.fromiter(map(int, filter(str.strip, lines.split("\n"))), np.int64)
    except (ValueError, OverflowError):
        return None
