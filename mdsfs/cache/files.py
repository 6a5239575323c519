"""Opens and locks the files of the cache."""

import fcntl
import os
from io import FileIO
from pathlib import Path


class AutoClosingFile(FileIO):
    """Closes silently with its last reference, so that an abandoned thread leaks no lock."""

    def __del__(self) -> None:
        self.close()


def open_private(path: Path, flags: int) -> AutoClosingFile:
    return AutoClosingFile(
        os.open(path, flags | os.O_NOFOLLOW, 0o600), "r+" if flags & os.O_RDWR else "r"
    )


def try_lock(file: AutoClosingFile | int, kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
