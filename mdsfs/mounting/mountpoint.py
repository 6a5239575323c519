"""The mount point: what is on it, whether we may mount there, and taking a mount off it."""

import errno
import json
import os
import re
import subprocess
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from mdsfs.errors import MdsfsError, UsageError
from mdsfs.mounting import commands
from mdsfs.mounts import FSTYPE, Mount, mount_on, mount_table
from mdsfs.options import Options

T = TypeVar("T")

ANSWER_SECONDS = 25
"""Longer than it takes to replace a daemon that hangs."""
_DEAD = (errno.ENOTCONN, errno.ECONNABORTED)


def locate(typed: str) -> Path:
    """The path as the mount table spells it."""
    if not typed.strip() or "://" in typed:
        raise UsageError("the mount point must be a folder on this machine, given last")
    return Path(os.path.realpath(os.path.expanduser(typed)))


def our_mount_on(path: Path) -> Mount:
    mount = mount_on(path)
    if mount is None or mount.fstype != FSTYPE:
        ours = [str(mount.path) for mount in mount_table() if mount.fstype == FSTYPE]
        hint = f"mdsfs is mounted on {', '.join(ours[:5])}" if ours else "there is none here"
        raise MdsfsError(f"{path} is not an mdsfs mount point; {hint}")
    return mount


def is_dead(path: Path) -> bool:
    # Not stat, which the kernel answers from its cache long after the daemon is gone.
    try:
        _ask(path, lambda: os.statvfs(path))
    except OSError as error:
        return error.errno in _DEAD
    return False


def read_status(path: Path) -> dict[str, Any]:
    """The status.json of another process's mount."""
    with _explaining(path):
        if problem := _ask(path, lambda: commands.ask(path, commands.PROBLEM)):
            raise MdsfsError(f"readers of {path} are waiting, as {problem}")
        return dict(json.loads(_ask(path, (path / "status.json").read_bytes)))


def restart_daemon(path: Path) -> None:
    with _explaining(path):
        _ask(path, lambda: os.statvfs(path))
        problem = commands.ask(path, commands.RESTART)
    if problem is None:
        raise MdsfsError(
            f"{path} was mounted by a release that cannot restart; "
            "unmount it between jobs, and mount it again"
        )
    if problem:
        raise MdsfsError(problem)


@contextmanager
def _explaining(path: Path) -> Iterator[None]:
    try:
        yield
    except PermissionError:
        raise MdsfsError(
            f"you may not read {path}; ask its owner to let you in with --allow-other"
        ) from None
    except OSError as error:
        if error.errno not in _DEAD:
            raise
        raise MdsfsError(
            f"the mount on {path} is dead; mount it again, or clear it with `mdsfs unmount`"
        ) from None


def _ask(path: Path, question: Callable[[], T]) -> T:
    """A relay that is stopped or stuck would keep us waiting for ever."""
    pool = ThreadPoolExecutor(1)
    answer = pool.submit(question)
    if not wait([answer], ANSWER_SECONDS).done:
        raise MdsfsError(
            f"the mount on {path} has not answered in {ANSWER_SECONDS} s; "
            "if it is not merely suspended, kill its process and mount again"
        )
    pool.shutdown()
    return answer.result()


def live_mount_on(path: Path) -> Mount | None:
    mount = mount_on(path)
    return mount if mount and mount.fstype == FSTYPE and not is_dead(path) else None


def dead_mount_on(path: Path) -> Mount | None:
    mount = mount_on(path)
    return mount if mount and mount.fstype == FSTYPE and is_dead(path) else None


def clear_dead_mounts(path: Path) -> None:
    while dead_mount_on(path):
        unmount(path, lazy=True)


def check_free(path: Path, options: Options) -> None:
    """Say what would go wrong before the index is fetched, more clearly than the kernel would."""
    mount = mount_on(path)
    if mount and mount.fstype not in ("autofs", FSTYPE):
        raise MdsfsError(
            f"the mount point {path} is busy: {mount.fstype} is mounted on it; "
            "unmount that, or choose another folder"
        )
    try:
        occupied = not mount and os.listdir(path)
    except FileNotFoundError:
        raise MdsfsError(f"the mount point {path} does not exist; create it with mkdir") from None
    except OSError as error:
        raise MdsfsError(
            f"cannot mount on {path}: {error.strerror}; choose an empty folder of your own"
        ) from None
    if occupied:
        raise MdsfsError(
            f"the mount point {path} is busy: it is not empty, and a mount would hide its files; "
            "choose an empty folder"
        )
    for own in (options.cache_dir, options.log_file, options.trace, options.lists_dir):
        if own and Path(os.path.realpath(own)).is_relative_to(path):
            raise MdsfsError(f"{own} would lie inside the mount, which is read-only; move it out")
    _check_device()
    if os.geteuid() != 0:
        _check_unprivileged(path, options)


def _check_device() -> None:
    try:
        os.close(os.open("/dev/fuse", os.O_RDWR))
    except PermissionError:
        raise MdsfsError(
            "you may not open the FUSE device /dev/fuse; its mode should be 0666, "
            "and a container needs --device /dev/fuse"
        ) from None
    except OSError:
        raise MdsfsError(
            "there is no FUSE device at /dev/fuse; run `modprobe fuse`, "
            "or start the container with --device /dev/fuse --cap-add SYS_ADMIN"
        ) from None


def _check_unprivileged(path: Path, options: Options) -> None:
    if not (dead_mount_on(path) or os.access(path, os.W_OK)):
        raise MdsfsError(f"cannot mount on {path}: you may not write to it; choose your own folder")
    settings = Path("/etc/fuse.conf")
    allowed = os.access(settings, os.R_OK) and re.search(
        rb"(?m)^\s*user_allow_other\s*$", settings.read_bytes()
    )
    # fusermount3 is setuid, and has the last word on a file that we cannot read.
    unreadable = settings.exists() and not os.access(settings, os.R_OK)
    if options.allow_other and not (allowed or unreadable):
        raise MdsfsError(
            "--allow-other needs the line user_allow_other in /etc/fuse.conf; "
            "ask an administrator to add it, or mount as root"
        )


def unmount(path: Path, *, lazy: bool) -> None:
    if os.geteuid() == 0:
        command = ["umount", "--no-canonicalize", *(["--lazy"] if lazy else [])]
    else:
        command = ["fusermount3", "-u", *(["-z"] if lazy else [])]
    done = subprocess.run(
        [*command, path],
        env={"PATH": os.environ.get("PATH", os.defpath), "LC_ALL": "C"},
        capture_output=True,
        text=True,
        errors="replace",
    )
    if not done.returncode:
        return
    if re.search(r"(target is|resource) busy", done.stderr):
        raise MdsfsError(
            f"{path} is busy: a process has a file open or its working folder there; "
            "end it, or use --lazy"
        )
    raise MdsfsError(
        f"cannot unmount {path} ({done.stderr.strip()}); only its owner or root can do so"
    )
