"""A folder of a mount: what it holds, and how to read it while mounts come and go."""

import errno
import json
import logging
import os
import select
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from copy import copy
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

log = logging.getLogger("mdsfs_loader")

_TIMEOUT_VARIABLE = "MDSFS_LOADER_TIMEOUT"
_DEFAULT_TIMEOUT = 300
_DISCONNECTED = (errno.ENOTCONN, errno.ECONNABORTED)
_IDENTITY = ("fingerprint", "plan", "num_samples", "columns")

_Result = TypeVar("_Result")

_mounts_seen: set[Path] = set()
"""Where this process has found a mount. If one is empty now, it is probably being replaced."""


class Folder:
    """`description` is its `dataset.json`, as it was when the loader was made.

    That gains `source_sizes`: the samples that each source has before any plan.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.path.realpath(os.path.expanduser(path))
        self._timeout = _timeout()
        try:
            steps, _ = self._once_mounted(self._describe_steps)
        except OSError as error:
            raise self.failure(error, f"{self.path} is not a dataset of an mdsfs mount") from None
        mount, top = list(steps.items())[-1]
        _mounts_seen.add(mount)
        self.urls: list[str] = [source["url"] for source in top.get("sources", ())]
        self.steps = os.path.relpath(self.path, mount)
        unshuffled = next((step for step in steps.values() if not step.get("plan")), {})
        sizes = unshuffled.get("source_counts") or []
        self.description: dict[str, Any] = steps[Path(self.path)] | {"source_sizes": sizes}
        self.samples: int = self.description["num_samples"]
        self.plan: dict[str, Any] = self.description.get("plan") or {}
        self.lanes: int = self.plan.get("lanes", 1)
        self.follows_epoch = bool(self.description.get("epoch_path"))
        self._refuse_edited_lists(mount)

    def of_epoch(self, epoch: int) -> "Folder":
        """Returns the folder that has the order of that epoch.

        A name with an epoch makes the mount prefetch for the next one. Most runs have only one
        epoch, so that is read under the name that was given.
        """
        if not (epoch and self.follows_epoch):
            return self
        other = copy(self)
        relative = self.description["epoch_path"].replace("{epoch}", str(epoch))
        other.path = os.path.normpath(f"{self.path}/{relative}")
        other.description = self.description | {"plan": self.plan | {"epoch": epoch}}
        with closing(MountWatch(self)) as watch:
            watch.read(os.stat, other.path)
        return other

    def samples_at(self, positions: Sequence[int]) -> list[int]:
        """Returns the sample number at each of these positions."""

        def read(path: str) -> list[int]:
            with open(path, "rb", buffering=0) as file:
                start = os.fstat(file.fileno()).st_size - 8 * self.samples
                found = [os.pread(file.fileno(), 8, start + 8 * each) for each in positions]
            return [int.from_bytes(number, "little") for number in found]

        if "sources" in self.description:  # The top of a mount has no order.npy.
            return list(positions)
        with closing(MountWatch(self)) as watch:
            return watch.read(read, f"{self.path}/order.npy")

    def check_version(self) -> bool:
        """Raises OSError unless the folder has the data that it had.

        It waits for a mount that is gone, and returns whether it had to.
        """
        now, has_waited = self._once_mounted(partial(_describe, Path(self.path)), was_there=True)
        for key in _IDENTITY:
            if not _holds(now.get(key), self.description.get(key)):
                raise OSError(
                    errno.ESTALE,
                    f"other data is mounted there now: {key} was {self.description.get(key)}, "
                    f"and is {now.get(key)}",
                )
        return has_waited

    def failure(self, error: OSError, what: str) -> OSError:
        """Returns an error like the one given, with what the mount has to say about it."""
        message = f"{what}: {error.strerror}"
        if error.errno == errno.ENOENT:
            missing = Path(error.filename or self.path)
            if missing.name == "dataset.json" and missing.parent.is_dir():
                message = (
                    f"{what}: it has no dataset.json. Give a mount point, or a folder in one "
                    "such as shuffled/seed=1"
                )
            elif reason := _why_refused(missing):
                message = f"{what}: {reason}"
            return OSError(error.errno, message)
        # From the top down, since a name such as `shuffled/status.json` would itself be an error.
        for folder in (*reversed(Path(self.path).parents), Path(self.path)):
            with suppress(OSError, ValueError, LookupError, TypeError):
                for last in json.loads((folder / "status.json").read_bytes())["last_errors"][-1:]:
                    message += f". The mount's last error, at {last['time']}: {last['message']}"
                break
        return OSError(error.errno, message)

    def _once_mounted(
        self, read: Callable[[], _Result], was_there: bool = False
    ) -> tuple[_Result, bool]:
        """Returns `read()`, and whether it had to wait for the mount first."""
        deadline = None
        while True:
            try:
                return read(), deadline is not None
            except OSError as error:
                is_gone = error.errno in _DISCONNECTED
                if error.errno == errno.ENOENT:
                    is_gone = was_there or self._is_unmounted(was_seen=deadline is not None)
                if not is_gone:
                    raise
            if deadline is None:
                deadline = time.monotonic() + self._timeout
                log.warning("%s is gone: waiting up to %g s for it", self.path, self._timeout)
            if time.monotonic() >= deadline:
                reason = f"the mount is gone, and was not back within {self._timeout:g} s"
                raise OSError(errno.ENOTCONN, f"{reason} ({_TIMEOUT_VARIABLE})")
            time.sleep(0.2)

    def _is_unmounted(self, was_seen: bool) -> bool:
        """Tells a mount that will be back from a mistake in the path, after ENOENT."""
        path = Path(self.path)
        was_seen = was_seen or not _mounts_seen.isdisjoint((path, *path.parents))
        if not was_seen:
            return False
        is_mounted = any(os.path.exists(folder / "dataset.json") for folder in path.parents[::-1])
        return not is_mounted or os.path.exists(path / "dataset.json")  # It may have just returned.

    def _describe_steps(self) -> dict[Path, dict[str, Any]]:
        """Returns the `dataset.json` of this folder, and of each step up to the mount's top."""
        folder = Path(self.path)
        steps = {folder: _describe(folder)}
        # A bind mount may begin below the top.
        while "sources" not in steps[folder] and (folder.parent.parent / "dataset.json").exists():
            folder = folder.parent.parent
            steps[folder] = _describe(folder)
        return steps

    def _refuse_edited_lists(self, mount: Path) -> None:
        names: list[str] = []
        for key in "list", "except":
            if given := (self.description.get("selection") or {}).get(key):
                names += [given] if isinstance(given, str) else given
        if names and self.urls:
            with closing(MountWatch(self)) as watch:
                status = json.loads(watch.read(_content, f"{mount}/status.json"))
            for name in names:
                if message := status.get("edited_lists", {}).get(name):
                    raise ValueError(f"cannot read {self.path}: {message}")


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
            raise self._folder.failure(error, f"cannot read {path}") from None

    def close(self) -> None:
        os.close(self._mounts)


def _content(path: str) -> bytes:
    return Path(path).read_bytes()


def _describe(folder: Path) -> dict[str, Any]:
    description: dict[str, Any] = json.loads((folder / "dataset.json").read_bytes())
    os.statvfs(folder)  # The kernel serves that file from its cache even when the mount is dead.
    return description


def _why_refused(path: Path) -> str | None:
    """Asks the last folder of the path that exists why it lacks the next name."""
    for step in (*reversed(path.parents), path):
        if not os.path.exists(step):
            with suppress(OSError, ValueError, KeyError):
                return str(json.loads((step.parent / ".why").read_bytes())[step.name])
            break
    return None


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
