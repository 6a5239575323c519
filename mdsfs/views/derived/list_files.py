"""Finds a list's file in `--lists-dir`, and checks the file, its reader and its numbers.

Others may be able to write in that folder, so no link is followed and no message quotes a file.
"""

import errno
import logging
import os
import re
import stat
import struct
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mdsfs.errors import BadNameError
from mdsfs.formats.model import Ints
from mdsfs.views.derived.list_formats import MAX_FILE_BYTES, PARSERS, Content, check_count
from mdsfs.views.nodes import Lookup

log = logging.getLogger(__name__)

_ACL_ENTRY = struct.Struct("<HHI")
"""Tag, permissions and id, as the kernel stores them after a version of four bytes."""
_ACL_USER, _ACL_OWNING_GROUP, _ACL_GROUP = 2, 4, 8
_READ = 4

FileVersion = tuple[int, int, int]


class ListFile(NamedTuple):
    name: str
    version: FileVersion
    numbers: Ints
    """Sorted, and without repeats."""


def version_of(status: os.stat_result) -> FileVersion:
    return status.st_ino, status.st_size, status.st_mtime_ns


def load_list(
    folder: Path,
    name: str,
    datasets: Mapping[str, int],
    columns: Collection[str],
    lookup: Lookup | None,
) -> ListFile:
    """`datasets` has the fingerprint and samples of each dataset that this one begins with."""
    path = _find(folder, name)
    try:
        # Without O_NONBLOCK, opening a named pipe would wait for ever.
        with open(path, "rb", opener=_open_no_link) as file:
            status = os.fstat(file.fileno())
            _check_file(status)
            if lookup is not None and not _may_read(lookup, file.fileno(), status):
                raise BadNameError(
                    f"is not readable by user {lookup.uid}, who named it: its first use needs a "
                    "reader who may read the file"
                )
            content = PARSERS[path.suffix](file)
            if version_of(os.fstat(file.fileno())) != version_of(status):
                raise BadNameError("was being written: try again when it is complete")
        if content.values.dtype != np.bool_ and content.is_named_after(columns):
            raise BadNameError(
                "is named after a column of the dataset in its header, so it holds that column's "
                "values and not sample numbers: save the column __index__ of parquet/ instead"
            )
        numbers = _sample_numbers(content, datasets)
    except BadNameError as error:
        raise BadNameError(f"the list {str(path)!r} {error}") from None
    except OSError as error:
        why = (
            "it is a symbolic link; copy the file" if error.errno == errno.ELOOP else error.strerror
        )
        raise BadNameError(f"cannot read the list {str(path)!r}: {why}") from None
    if not len(numbers):
        log.warning(
            "the list %r is empty: list= keeps no sample, and except= drops none", str(path)
        )
    return ListFile(path.name, version_of(status), without_repeats(numbers))


def without_repeats(numbers: Ints) -> Ints:
    """For sorted numbers. `np.unique` would copy them twice."""
    is_first = np.ones(len(numbers), np.bool_)
    is_first[1:] = numbers[1:] != numbers[:-1]
    return numbers if is_first.all() else numbers[is_first]


def _sample_numbers(content: Content, datasets: Mapping[str, int]) -> Ints:
    """Returns them sorted."""
    values, fingerprints = content.values, content.fingerprints
    if not datasets.keys() >= set(fingerprints):
        raise BadNameError(
            "states a fingerprint that is not in this mount's own dataset.json, so its numbers are "
            "for other data: mount the same SOURCEs in the same order, or make the list again"
        )
    samples = max((datasets[each] for each in fingerprints), default=max(datasets.values()))
    if values.dtype == np.bool_:
        if len(values) not in datasets.values():
            raise BadNameError(
                f"is a mask, but not with one entry for each of the mount's {samples:,} samples"
            )
        check_count(int(np.count_nonzero(values)))
        return np.flatnonzero(values)
    values.sort()
    if len(values) and not 0 <= values[0] <= values[-1] < samples:
        raise BadNameError(
            f"has a number that is negative or past the end: a list holds the mount's own "
            f"sample numbers, and they are below {samples:,}"
        )
    if len(values) > 2 and values[-1] <= 1:
        raise BadNameError(
            "has only 0 and 1, so it is a mask and not sample numbers: save "
            "np.flatnonzero(mask), or mask.astype(bool) as .npy"
        )
    return values


def _find(folder: Path, name: str) -> Path:
    # A table of the same name is often what the list was made from.
    for suffixes in ((".npy", ".txt"), (".csv", ".parquet")):
        found = [name + suffix for suffix in suffixes if os.path.lexists(folder / (name + suffix))]
        if len(found) == 1:
            return folder / found[0]
        if found:
            raise BadNameError(
                f"{str(folder)!r} has both {found[0]!r} and {found[1]!r}: remove one of them"
            )
    if not os.access(os.path.join(folder, ""), os.X_OK):
        raise BadNameError(f"--lists-dir {str(folder)!r} is not a folder that the daemon can read")
    remedy = "leave out the extension" if name.endswith(tuple(PARSERS)) else "save the list there"
    raise BadNameError(
        f"{str(folder)!r} has neither {name + '.npy'!r} nor {name + '.txt'!r}, nor a .csv or "
        f".parquet of that name: {remedy}"
    )


def _open_no_link(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY)


def _check_file(status: os.stat_result) -> None:
    if not stat.S_ISREG(status.st_mode):
        raise BadNameError("is not a regular file")
    if status.st_nlink > 1:
        raise BadNameError("is a hard link: copy the file")
    if status.st_size > MAX_FILE_BYTES:
        raise BadNameError(f"is over the limit of {MAX_FILE_BYTES >> 30} GiB")


def _may_read(lookup: Lookup, fd: int, status: os.stat_result) -> bool:
    """Follows the file's mode and POSIX ACL.

    The kernel cannot be asked, since the daemon lacks the right to act as another user.
    """
    if lookup.uid in (0, os.geteuid(), status.st_uid):
        return True
    # With an ACL, the mode's bits for the group are the most that any entry gives.
    group_may, others_may = (bool(status.st_mode & bit) for bit in (stat.S_IRGRP, stat.S_IROTH))
    entries = [(_ACL_OWNING_GROUP, _READ, 0)]
    with suppress(OSError):  # It has no ACL.
        entries = [*_ACL_ENTRY.iter_unpack(os.getxattr(fd, "system.posix_acl_access")[4:])]
    groups = _groups_of(lookup)
    matches = [bits for tag, bits, who in entries if tag == _ACL_USER and who == lookup.uid] or [
        bits
        for tag, bits, who in entries
        if (tag == _ACL_GROUP and who in groups)
        or (tag == _ACL_OWNING_GROUP and status.st_gid in groups)
    ]
    return group_may and any(bits & _READ for bits in matches) if matches else others_may


def _groups_of(lookup: Lookup) -> set[int]:
    """A request names only the first group. The others are unknown if /proc hides the reader."""
    with suppress(OSError):
        status = Path(f"/proc/{lookup.pid}/status").read_bytes()
        # The last of the four ids is the one for files. If it differs, this is another process.
        if found := re.search(rb"(?ms)^Uid:[^\n]*\t%d$.*^Groups:([^\n]*)" % lookup.uid, status):
            return {lookup.gid, *map(int, found[1].split())}
    return {lookup.gid}
