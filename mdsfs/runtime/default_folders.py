"""Where the cache and the log go by default, also with a read-only root or no home folder."""

import os
import socket
from collections.abc import Callable
from pathlib import Path

from platformdirs import user_cache_path, user_log_path

FORMAT_FOLDER = "v1"
"""All that a cache folder holds is in this folder."""


def default_cache_dir() -> Path:
    """The first usual place that we may write to. If there is none, the cache will say so."""
    if os.environ.get("XDG_CACHE_HOME") and (chosen := _in_home(user_cache_path)):
        return chosen[0]
    folders = [
        # This way root's commands, fstab entries and system units share one cache.
        *([Path("/var/cache/mdsfs")] if os.geteuid() == 0 else []),
        *_in_home(user_cache_path),
        *(Path(temporary, f"mdsfs-{outer_uid()}") for temporary in ("/var/tmp", "/tmp")),
    ]
    return next(filter(_can_write, folders), folders[0])


def default_log_files(mount_point: Path, cache_dir: Path) -> list[Path]:
    """Best first. The name has the host's name, because a cluster's nodes share home folders."""
    name = os.fsdecode(os.fsencode(mount_point).replace(b"/", b"-")[-160:])
    folders = [*_in_home(user_log_path), cache_dir]
    return [folder / f"{socket.gethostname()}{name}.log" for folder in folders]


def outer_uid() -> int:
    """Our uid outside our user namespace. Under `unshare -r` every user is root inside."""
    uid, table = os.geteuid(), Path("/proc/self/uid_map")
    for line in table.read_text().splitlines() if table.exists() else []:
        inside, outside, count = map(int, line.split())
        if inside <= uid < inside + count:
            return outside + uid - inside
    return uid


def _in_home(locate: Callable[[str], Path]) -> list[Path]:
    """Empty for a uid with no home, for which platformdirs raises or gives a relative path."""
    try:
        return [folder] if (folder := locate("mdsfs")).is_absolute() else []
    except RuntimeError:
        return []


def _can_write(folder: Path) -> bool:
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    return os.path.isdir(nearest) and os.access(nearest, os.W_OK | os.X_OK)
