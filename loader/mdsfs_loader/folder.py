"""A folder of a mount: what it holds, and how to read it while mounts come and go."""

import errno
import json
import logging
import os
import select
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

log = logging.getLogger("mdsfs_loader")

_TIMEOUT_VARIABLE = "MDSFS_LOADER_TIMEOUT"
_DEFAULT_TIMEOUT = 300
_DISCONNECTED = (errno.ENOTCONN, errno.ECONNABORTED)
_IDENTITY = ("fingerprint", "plan", "num_samples", "columns")

_Result = TypeVar("_Result")


class Folder:
    """`description` is its `dataset.json`, as it was when the loader was made."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.path.realpath(os.path.expanduser(path))
        self._timeout = _timeout()
        try:
            self.description = self._describe()
        except OSError as error:
            raise self.failure(error, f"{self.path} is not a dataset of an mdsfs mount") from None
        self.samples: int = self.description["num_samples"]
        self.plan: dict[str, Any] = self.description.get("plan") or {}
        self.lanes: int = self.plan.get("lanes", 1)

    def check_version(self) -> bool:
        """Raises OSError unless the folder has the data that it had.

        It waits for a mount that is gone, and returns whether it had to.
        """
        deadline = None
        while True:
            try:
                now = self._describe()
                break
            except OSError as error:
                if error.errno not in (*_DISCONNECTED, errno.ENOENT):
                    raise
                if deadline is None:
                    deadline = time.monotonic() + self._timeout
                    log.warning("%s is gone: waiting up to %g s for it", self.path, self._timeout)
                if time.monotonic() >= deadline:
                    reason = f"the mount is gone, and was not back within {self._timeout:g} s"
                    raise OSError(errno.ENOTCONN, f"{reason} ({_TIMEOUT_VARIABLE})") from None
                time.sleep(0.2)
        for key in _IDENTITY:
            if not _holds(now.get(key), self.description.get(key)):
                raise OSError(
                    errno.ESTALE,
                    f"other data is mounted there now: {key} was {self.description.get(key)}, "
                    f"and is {now.get(key)}",
                )
        return deadline is not None

    def failure(self, error: OSError, what: str) -> OSError:
        """Returns an error like the one given, which also quotes the mount's last error."""
        message = f"{what}: {error.strerror}"
        # From the top down, since a name such as `shuffled/status.json` would itself be an error.
        for folder in (*reversed(Path(self.path).parents), Path(self.path)):
            with suppress(OSError, ValueError, LookupError, TypeError):
                for last in json.loads((folder / "status.json").read_bytes())["last_errors"][-1:]:
                    message += f". The mount's last error, at {last['time']}: {last['message']}"
                break
        return OSError(error.errno, message)

    def _describe(self) -> dict[str, Any]:
        description: dict[str, Any] = json.loads(Path(self.path, "dataset.json").read_bytes())
        return description


class MountWatch:
    """Makes sure that a series of reads all come from the folder's version. Close it after use.

    Other data could be mounted between two reads, and neither read would fail. The kernel flags an
    open `mountinfo` whenever a mount changes, which is far cheaper to ask than `dataset.json`.
    Holding the folder open would do too, but nobody could then unmount it.
    """

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._mounts = os.open("/proc/self/mountinfo", os.O_RDONLY)
        self._changes = select.poll()
        self._changes.register(self._mounts, select.POLLPRI)
        self._is_checked = False

    def read(self, read: Callable[[str], _Result], path: str) -> _Result:
        """Returns `read(path)`, which it calls again if the mount went away and came back."""
        try:
            if not self._is_checked:
                self._folder.check_version()
                self._is_checked = True
            while True:
                try:
                    result = read(path)
                except OSError as error:
                    was_gone = self._folder.check_version() or error.errno in _DISCONNECTED
                    if was_gone or (error.errno == errno.ENOENT and self._changes.poll(0)):
                        continue
                    raise
                if self._changes.poll(0):
                    self._folder.check_version()
                return result
        except OSError as error:
            raise self._folder.failure(error, f"cannot read the batch {path}") from None

    def close(self) -> None:
        os.close(self._mounts)


def _holds(now: Any, before: Any) -> bool:
    """Compares two JSON values. An upgraded mount may have added keys."""
    if isinstance(now, dict) and isinstance(before, dict):
        return all(_holds(now.get(key), value) for key, value in before.items())
    return bool(now == before)


def _timeout() -> float:
    text = os.environ.get(_TIMEOUT_VARIABLE, "").strip()
    with suppress(ValueError):
        if (seconds := float(text or _DEFAULT_TIMEOUT)) >= 0:
            return seconds
    raise ValueError(f"{_TIMEOUT_VARIABLE} must be a number of seconds, not {text!r}")
