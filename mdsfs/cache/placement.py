"""Creates a cache folder, and refuses a place where it would not be safe."""

import fcntl
import os
import re
import socket
from collections.abc import Sequence
from pathlib import Path

from mdsfs.cache.files import open_private, try_lock
from mdsfs.errors import CacheError
from mdsfs.mounts import mount_holding

_SHARED_FILESYSTEM = re.compile(
    r"nfs|cifs|smb|lustre|gpfs|beegfs|ceph|wekafs|fuse(?!.*overlay|blk)"
)


def create_folders(root: Path, below: Sequence[Path]) -> bool:
    """Tells whether they are on a local disk. The first folder `below` holds the others."""
    mount = mount_holding(root.resolve())
    shared = mount.fstype if mount and _SHARED_FILESYSTEM.match(mount.fstype) else None
    if shared and not _is_named_after_host(root):
        raise CacheError(
            f"The cache folder {root} is on {shared}, where other nodes could use it too. Give "
            "--cache-dir a folder on a local disk, or one that is named after this node, such as "
            f"{root}/$(hostname)."
        )
    root.mkdir(0o700, parents=True, exist_ok=True)
    for folder in (root, *below):
        folder.mkdir(0o700, exist_ok=True)
        if (owner := folder.stat().st_uid) != os.geteuid():
            raise CacheError(
                f"The cache folder {folder} belongs to uid {owner}. Give a folder of your "
                "own with --cache-dir, or share that user's mount through --allow-other."
            )
    # A folder that holds other things too, such as /tmp, keeps its mode.
    if os.listdir(root) == [below[0].name]:
        root.chmod(0o700)
    if shared and not _locks_work(below[0] / "ledger"):
        raise CacheError(
            f"The cache folder {root} is on {shared}, which is mounted without flock. Mount it "
            "with flock or localflock, or give --cache-dir a folder on a local disk."
        )
    return not shared


def _is_named_after_host(root: Path) -> bool:
    """Then only this node uses the folder, so its locks need to work only among our processes."""
    host = socket.gethostname().lower()
    names = {host, host.partition(".")[0]}
    return "localhost" not in names and root.name.lower() in names


def _locks_work(path: Path) -> bool:
    flags = os.O_RDWR | os.O_CREAT
    with open_private(path, flags) as first, open_private(path, flags) as second:
        try:
            fcntl.flock(first, fcntl.LOCK_EX)
            return not try_lock(second, fcntl.LOCK_EX)
        except OSError:
            return False
