"""Splits a path in a live mount into its steps, or says which one is wrong."""

import errno
import json
import os
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from mdsfs.errors import MdsfsError
from mdsfs.mounting.table import FSTYPE, mount_holding
from mdsfs.plans import packing, plan, selection
from mdsfs.plans.phased import plan as phased
from mdsfs.views.batches import folder as batches
from mdsfs.views.nodes import WHY

_KINDS = {
    "select": ("selection", selection.KEYS),
    "packed": ("packing", packing.KEYS),
    "shuffled": ("plan", plan.KEYS),
    "then": ("phase", phased.KEYS),
    "batches": ("batch folder", batches.KEYS),
}
_NAMES_SHOWN = 16


@dataclass(frozen=True)
class PathStep:
    folder: Path
    kind: str
    """The name of the folder above, such as `packed`. It is empty for the top of the mount."""

    @cached_property
    def description(self) -> dict[str, Any]:
        description: dict[str, Any] = json.loads((self.folder / "dataset.json").read_bytes())
        return description


class WrongPathError(MdsfsError):
    def __init__(self, step: str, reason: str, kind: str) -> None:
        noun, keys = _KINDS.get(kind, ("", ()))
        self.details = {"step": step, "reason": reason, "keys": list(keys)}
        takes = f" A {noun} takes the keys {', '.join(keys)}."
        is_news = keys and ", ".join(keys) not in reason
        super().__init__(f"{step!r} is wrong: {reason}.{takes if is_news else ''}")


@dataclass(frozen=True)
class MountPath:
    steps: list[PathStep]
    """The top of the mount, and then each selection, packing, plan and phase."""
    batch_size: int | None

    @property
    def top(self) -> PathStep:
        return self.steps[0]

    def last(self, *kinds: str) -> PathStep:
        """Returns the last step of these kinds, or the top."""
        return next((step for step in reversed(self.steps) if step.kind in kinds), self.top)


def top_of(text: str) -> tuple[Path, tuple[str, ...]] | None:
    """Returns the mdsfs mount that holds a path, and the names below it."""
    path = Path(os.path.realpath(os.path.expanduser(text)))
    if "://" in text or (mount := mount_holding(path)) is None or mount.fstype != FSTYPE:
        return None
    return mount.path, path.relative_to(mount.path).parts


def open_path(text: str) -> MountPath:
    """A path may go on below its last step, as to a batch file. Raises `WrongPathError`."""
    if (found := top_of(text)) is None:
        raise MdsfsError(
            f"{text!r} is not in an mdsfs mount: mount the dataset, and give a path below the "
            "mount point"
        )
    folder, names = found
    try:
        os.statvfs(folder / "status.json")
    except FileNotFoundError:
        raise MdsfsError(
            f"only a part of an mdsfs mount is bound to {str(folder)!r}: give the path below the "
            "mount point itself"
        ) from None
    steps, batch_size = [PathStep(folder, "")], None
    if "content_fingerprints" not in steps[0].description:
        raise MdsfsError(
            f"an earlier release of mdsfs serves {str(folder)!r}, and does not tell what this "
            "command needs: unmount it between jobs, and mount it again"
        )
    for name in names:
        kind = folder.name if folder != steps[-1].folder == folder.parent else ""
        _check(folder := folder / name, kind)
        if kind == "batches":
            batch_size = batches.parse_batch_name(name)[0]
        elif kind in _KINDS:
            steps.append(PathStep(folder, kind))
    if folder != steps[-1].folder == folder.parent and folder.name in _KINDS:
        raise WrongPathError(folder.name, "a name must follow it", folder.name)
    return MountPath(steps, batch_size)


def _check(path: Path, kind: str) -> None:
    try:
        # Unlike `stat`, this fetches no shard to learn a file's size.
        os.close(os.open(path, os.O_PATH))
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENAMETOOLONG):
            raise
        step = f"{kind}/{path.name}" if kind in _KINDS else path.name
        reason = _reason(path) if error.errno == errno.ENOENT else "the name is too long"
        raise WrongPathError(step, reason, kind) from None


def _reason(path: Path) -> str:
    """The failed lookup has just left the reason in the folder's hidden file."""
    with suppress(FileNotFoundError, KeyError):
        return str(json.loads(path.with_name(WHY).read_bytes())[path.name])
    names = sorted(os.listdir(path.parent))
    shown = ", ".join(names) if len(names) <= _NAMES_SHOWN else f"{names[0]} to {names[-1]}"
    return f"there is no such name in {str(path.parent)!r}, which has {shown or 'nothing'}"
