"""Keeps decrypted shards in the cache only while a mount or a command uses them.

    v1/decrypted/NAME.note   the versions that one user decrypts, a line each; it holds a flock

A note is written before any of its shards. Whoever finds one that is not locked removes them.
"""

import fcntl
import os
import secrets
import threading
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from mdsfs.cache.files import (
    AutoClosingFile,
    open_private,
    remove_with_derived,
    try_lock,
)
from mdsfs.runtime.default_folders import FORMAT_FOLDER
from mdsfs.runtime.journal import Journal

_FOLDER = "decrypted"


class DecryptedNote:
    def __init__(self, root: Path, versions: Collection[str], journal: Journal | None) -> None:
        """With a journal, the relay holds the lock too, so it lasts from daemon to daemon."""
        self._root = root
        self._versions = versions
        self._journal = journal
        self._lock = threading.Lock()
        kept = journal.files().get(_FOLDER) if journal else None
        self._file = None if kept is None else AutoClosingFile(os.dup(kept))

    def write(self) -> None:
        """Call this before each download, since the cache may have been deleted meanwhile."""
        with self._lock:
            while self._versions and not (self._file and os.fstat(self._file.fileno()).st_nlink):
                folder = self._root / FORMAT_FOLDER / _FOLDER
                folder.mkdir(0o700, exist_ok=True)
                name = f"{secrets.token_hex(16)}.note"
                file = open_private(folder / name, os.O_RDWR | os.O_CREAT)
                fcntl.flock(file, fcntl.LOCK_EX)
                file.write("\n".join(self._versions).encode())
                os.fsync(file.fileno())
                if self._journal:
                    self._journal.put_file(_FOLDER, file.fileno())
                self._file = file

    def close(self) -> None:
        if self._file:
            self._file.close()
            remove_decrypted(self._root)


def remove_decrypted(root: Path) -> None:
    """Removes the decrypted shards that nothing uses. After a failure, the notes stay."""
    ended: dict[Path, list[str]] = {}
    in_use: set[str] = set()
    with suppress(OSError):
        for path in (root / FORMAT_FOLDER / _FOLDER).glob(f"{'[0-9a-f]' * 32}.note"):
            with suppress(FileNotFoundError), open_private(path, os.O_RDONLY) as file:
                has_ended = try_lock(file, fcntl.LOCK_SH)
                versions = file.read().decode(errors="replace").split()
                if not has_ended:
                    in_use.update(versions)
                elif versions:  # An empty one may be about to be locked and written.
                    ended[path] = versions
        if unused := {version for versions in ended.values() for version in versions} - in_use:
            remove_with_derived(root / FORMAT_FOLDER, unused)
        for path in ended:
            path.unlink(missing_ok=True)
