"""Names, opens, locks and identifies the files of the cache."""

import fcntl
import os
import re
from collections.abc import Container
from contextlib import suppress
from io import FileIO
from pathlib import Path

SHARD_FILE = re.compile(r"([0-9a-f]{32})-(\d{6})(|-[0-9a-f]{16})\.(?:shard|part)")
PARQUET_PREFIX = b"parq".hex()
"""Starts the part of a Parquet file's name that in a shard's name is its source's version."""
SCAN_PREFIX = b"scan".hex()
"""Likewise, for a block of a scan or of a key index."""

FileIdentity = tuple[int, int, int]
"""The inode, the size and the mtime. While they stay the same, so do the bytes."""


class AutoClosingFile(FileIO):
    """Closes silently with its last reference, so that an abandoned thread leaks no lock."""

    def __del__(self) -> None:
        self.close()


def open_private(path: Path, flags: int) -> AutoClosingFile:
    return AutoClosingFile(
        os.open(path, flags | os.O_NOFOLLOW, 0o600), "r+" if flags & os.O_RDWR else "r"
    )


def remove_with_derived(folder: Path, versions: Container[str]) -> None:
    """Removes these versions' shards, and every file that was made from any shard.

    The ledger is left too high, as after a crash, until its next count.
    """
    for path in folder.glob("shards/*"):
        match = SHARD_FILE.fullmatch(path.name)
        if match and (match[1] in versions or match[1].startswith(PARQUET_PREFIX)):
            with suppress(FileNotFoundError), open_private(path, os.O_RDWR) as file:
                file.truncate(0)
                path.unlink()


def try_lock(file: AutoClosingFile | int, kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def identity_of(status: os.stat_result) -> FileIdentity:
    return status.st_ino, status.st_size, status.st_mtime_ns


def settled_identity(fd: int) -> FileIdentity:
    """For a file that is about to be checked. It blocks.

    A write sets the mtime first and copies its bytes afterwards, so it could land after the check
    and leave no sign. `SEEK_DATA` takes the inode's lock, and thus waits for such a write.
    """
    identity = identity_of(os.fstat(fd))
    with suppress(OSError):  # The file is empty.
        os.lseek(fd, 0, os.SEEK_DATA)
    return identity
