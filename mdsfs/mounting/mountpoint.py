"""The mount point: what is on it, whether we may mount there, and taking a mount off it."""

import errno
import json
import logging
import os
import re
import subprocess
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from mdsfs.errors import MdsfsError, UsageError
from mdsfs.mounting import commands
from mdsfs.mounting.kernel_calls import call, has_sys_admin
from mdsfs.mounting.table import FSTYPE, Mount, mount_on, mount_table
from mdsfs.options import Options

log = logging.getLogger(__name__)

T = TypeVar("T")

ANSWER_SECONDS = 25
"""How long a command waits for a mount. The relay replaces a daemon that hangs sooner than this."""
_DEAD = (errno.ENOTCONN, errno.ECONNABORTED)
_MNT_DETACH, _UMOUNT_NOFOLLOW = 2, 8


def locate(typed: str) -> Path:
    """The path as the mount table spells it."""
    if not typed.strip() or "://" in typed:
        raise UsageError("the mount point must be a folder on this machine, given last")
    return Path(os.path.realpath(os.path.expanduser(typed)))


def create(path: Path) -> None:
    try:
        if not mount_on(path):
            path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise MdsfsError(
            f"cannot create the mount point {path}: {error.strerror}; choose another folder"
        ) from None


def our_mount_on(path: Path) -> Mount:
    mount = mount_on(path)
    if mount is None or not (mount.fstype == FSTYPE or _is_served_by_us(mount)):
        ours = [str(mount.path) for mount in mount_table() if mount.fstype == FSTYPE]
        hint = f"mdsfs is mounted on {', '.join(ours[:5])}" if ours else "there is none here"
        raise MdsfsError(f"{path} is not an mdsfs mount point; {hint}")
    return mount


def _is_served_by_us(mount: Mount) -> bool:
    """A program that mounts for us, and hands us /dev/fd/N, chooses the type itself."""
    with suppress(OSError):
        if mount.fstype.partition(".")[0] == "fuse":
            return _ask(mount.path, lambda: commands.ask(mount.path, commands.PROBLEM)) is not None
    return False


def is_dead(path: Path) -> bool:
    # `stat` would not do: the kernel answers it from its cache long after the relay has gone.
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
    """Asks with a deadline, since a relay that is stopped or stuck would never answer."""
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
    try:
        # Another filesystem's mount is as good as a folder: every container volume is one.
        occupied = not (mount and mount.fstype in ("autofs", FSTYPE)) and os.listdir(path)
    except FileNotFoundError:
        raise MdsfsError(f"the mount point {path} does not exist; create it with mkdir") from None
    except OSError as error:
        raise MdsfsError(
            f"cannot mount on {path}: {error.strerror}; choose an empty folder of your own"
        ) from None
    if occupied:
        what = f"the {mount.fstype} that is mounted on it" if mount else "it"
        raise MdsfsError(
            f"the mount point {path} is busy: {what} is not empty, and a mount would hide its "
            "files; choose an empty folder"
        )
    if options.lists_dir and not os.path.isdir(options.lists_dir):
        log.warning("--lists-dir %r is not a folder, so it has no lists", str(options.lists_dir))
    for own in (options.cache_dir, options.log_file, options.trace, options.lists_dir):
        if own and Path(os.path.realpath(own)).is_relative_to(path):
            raise MdsfsError(f"{own} would lie inside the mount, which is read-only; move it out")
    if os.geteuid() != 0 and not has_sys_admin():
        _check_unprivileged(path, options)


def _check_unprivileged(path: Path, options: Options) -> None:
    if not (dead_mount_on(path) or os.access(path, os.W_OK)):
        raise MdsfsError(f"cannot mount on {path}: you may not write to it; choose your own folder")
    settings = Path("/etc/fuse.conf")
    allowed = os.access(settings, os.R_OK) and re.search(
        rb"(?m)^\s*user_allow_other\s*$", settings.read_bytes()
    )
    # If we cannot read the file, leave the decision to fusermount3, which is setuid and can.
    unreadable = settings.exists() and not os.access(settings, os.R_OK)
    if options.allow_other and not (allowed or unreadable):
        raise MdsfsError(
            "--allow-other needs the line user_allow_other in /etc/fuse.conf; "
            "ask an administrator to add it, or mount as root"
        )


def unmount(path: Path, *, lazy: bool) -> None:
    try:
        try:
            call("umount2", bytes(path), _UMOUNT_NOFOLLOW | _MNT_DETACH * lazy)
        except PermissionError:
            _ask_fusermount(path, lazy=lazy)
    except OSError as error:
        if error.errno == errno.EBUSY:
            raise MdsfsError(
                f"{path} is busy: a process has a file open or its working folder there; "
                "end it, or use --lazy"
            ) from None
        cause = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
        raise MdsfsError(
            f"cannot unmount {path} ({cause}); only its owner or root can do so"
        ) from None


def _ask_fusermount(path: Path, *, lazy: bool) -> None:
    done = subprocess.run(
        ["fusermount3", "-u", *(["-z"] if lazy else []), path],
        env={**os.environ, "LC_ALL": "C"},
        capture_output=True,
        text=True,
        errors="replace",
    )
    if done.returncode:
        raise OSError(errno.EBUSY if "resource busy" in done.stderr else 0, done.stderr.strip())
