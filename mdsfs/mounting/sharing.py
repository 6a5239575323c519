"""Counts the jobs on a mount, so that the last one can unmount it."""

import fcntl
import os
from contextlib import suppress
from pathlib import Path

from mdsfs.mounting import mountpoint
from mdsfs.mounting.lock import mount_pin, runtime_file
from mdsfs.mounting.table import mount_on


def _note_of(path: Path) -> Path:
    """This file names the relay of a mount that was made for jobs. No job ends any other mount."""
    return runtime_file(path, ".jobs")


def keep_after_jobs(path: Path) -> None:
    """Whoever has run `mdsfs mount` expects the mount to stay, even if a job had made it."""
    _note_of(path).unlink(missing_ok=True)


class MountUser:
    """A job's shared `flock` on the mount's root, which the kernel drops however the job ends.

    Create it, and call `leave`, only with the mount point's lock held.
    """

    def __init__(self, path: Path, new_relay: int | None) -> None:
        """`new_relay` is the relay's process, if this job has just made the mount."""
        self._path = path
        self._mount = mount_on(path)
        self._note = _note_of(path)
        self._relay = str(new_relay or mountpoint.read_status(path)["pid"])
        if new_relay:
            self._note.write_text(self._relay)
        self._root = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        fcntl.flock(self._root, fcntl.LOCK_SH)

    def leave(self) -> bool:
        """Tells whether this job was the last, and so has unmounted."""
        try:
            with suppress(BlockingIOError, FileNotFoundError):
                fcntl.flock(self._root, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if self._note.read_text() == self._relay and mount_on(self._path) == self._mount:
                    mountpoint.unmount(self._path, lazy=True)
                    mount_pin(self._path).remove()
                    self._note.unlink()
                    return True
            return False
        finally:
            os.close(self._root)
