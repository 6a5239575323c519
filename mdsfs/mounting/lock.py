"""The small files through which a user's commands on one mount point know of each other."""

import fcntl
import hashlib
import json
import os
import stat
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mdsfs.errors import MdsfsError
from mdsfs.mounting.table import mount_on
from mdsfs.runtime.default_folders import outer_uid

_FOLDER = "mdsfs-mounts"


def runtime_file(mount_point: Path, suffix: str) -> Path:
    """Gives a path for the mount point's state, in a local folder that no other user can enter."""
    place = os.readlink(b"/proc/self/ns/mnt") + os.fsencode(mount_point)
    uid = os.geteuid()
    own = f"/run/user/{uid}" if uid else "/run"
    ours = f"{_FOLDER}-{outer_uid()}"
    for folder in (Path(own, _FOLDER), Path("/tmp", ours), Path("/dev/shm", ours)):
        with suppress(OSError):
            folder.mkdir(mode=0o700, exist_ok=True)
            found = folder.lstat()
            is_ours = (found.st_uid, found.st_mode & ~stat.S_ISGID) == (uid, stat.S_IFDIR | 0o700)
            if is_ours and os.access(folder, os.W_OK):
                return folder / (hashlib.sha256(place).hexdigest()[:32] + suffix)
    raise MdsfsError(f"mdsfs needs a private folder {_FOLDER} in {own}, /tmp or /dev/shm")


class MountLock:
    """A command holds this while it mounts, since every rank of a job may try to mount at once."""

    def __init__(self, mount_point: Path, seconds: float) -> None:
        self.found = mount_on(mount_point)
        """What was mounted there before we waited."""
        self._path = runtime_file(mount_point, ".lock")
        deadline = time.monotonic() + seconds
        while not self._try():
            if time.monotonic() > deadline:
                raise MdsfsError(
                    f"another `mdsfs mount` on {mount_point} has not finished in {seconds:g} s; "
                    "wait for it, or end it"
                )
            time.sleep(0.05)

    def _try(self) -> bool:
        self._file = self._path.open("ab")
        with suppress(BlockingIOError):
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if self._is_in_place():
                return True
        self._file.close()
        return False

    def _is_in_place(self) -> bool:
        with suppress(FileNotFoundError):
            return os.path.samestat(os.fstat(self._file.fileno()), self._path.stat())
        return False

    def release(self) -> None:
        # A fork that failed to mount has released it already, and the file may be another's now.
        if not self._file.closed and self._is_in_place():
            self._path.unlink()
        self._file.close()

    def leave_to_parent(self) -> None:
        self._file.close()

    def __enter__(self) -> "MountLock":
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


@dataclass(frozen=True)
class Pin:
    """The version that is being served, in a file that outlives a crash of the relay.

    It holds the `fingerprint`, and the stores' `moments` after which a shard counts as changed:
    shards can be replaced under an index that is left alone.
    """

    path: Path

    def read(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self.path.read_bytes()))
        except FileNotFoundError:
            return {}

    def write(self, **fields: object) -> None:
        draft = self.path.with_suffix(".new")
        draft.write_text(json.dumps(fields))
        os.utime(draft, (0, 0))
        draft.replace(self.path)

    def hold(self) -> None:
        """Locks the file until this process ends."""
        fcntl.flock(os.open(self.path, os.O_RDONLY), fcntl.LOCK_SH)

    @contextmanager
    def awaiting_relay(self, seconds: float) -> Iterator[None]:
        """After the block, waits for the relay to clean up. A bind mount may keep it running."""
        with ExitStack() as stack:
            file = None
            with suppress(FileNotFoundError):
                file = stack.enter_context(self.path.open("rb"))
            yield
            deadline = time.monotonic() + seconds
            while file and time.monotonic() < deadline:
                with suppress(BlockingIOError):
                    return fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                time.sleep(0.01)

    def note_reading(self) -> None:
        with suppress(OSError):
            os.utime(self.path)

    def seconds_since_reading(self) -> float:
        try:
            return time.time() - self.path.stat().st_mtime
        except FileNotFoundError:
            return float("inf")

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)


def mount_pin(mount_point: Path) -> Pin:
    return Pin(runtime_file(mount_point, ".version"))
