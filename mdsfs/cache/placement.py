"""Creates a cache folder, and refuses a place where it would not be safe."""

import fcntl
import os
import re
import shutil
import socket
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from mdsfs.cache.files import open_private, try_lock
from mdsfs.cache.ledger import LEDGER_BYTES, Ledger
from mdsfs.errors import CacheError
from mdsfs.mounting.table import mount_holding

_SHARED_FILESYSTEM = re.compile(
    r"nfs|cifs|smb|lustre|gpfs|beegfs|ceph|wekafs|fuse(?!.*overlay|blk)"
)
_WATCHED_BY_KUBELET = ("/", "/etc/hosts")
_KUBELET_RESERVE = 0.17
"""By default kubelet evicts at 15%. The rest is for what others write between two of our looks."""
_OUR_NAMES = {"counts", "decrypted", "ledger", "scans", "shards", "sources"}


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
    _check_ledger_is_ours(below)
    for folder in (root, *below):
        folder.mkdir(0o700, exist_ok=True)
        if (owner := folder.stat().st_uid) != os.geteuid():
            raise CacheError(
                f"The cache folder {folder} belongs to uid {owner}. Give a folder of your "
                "own with --cache-dir, or share that user's mount through --allow-other."
            )
    # The root may be shared, as /tmp is, so it is the folders below it that keep others out.
    if set(os.listdir(below[0])) <= _OUR_NAMES:
        below[0].chmod(0o700)
    if shared and not _locks_work(below[0] / "ledger"):
        raise CacheError(
            f"The cache folder {root} is on {shared}, which is mounted without flock. Mount it "
            "with flock or localflock, or give --cache-dir a folder on a local disk."
        )
    return not shared


def reserve_of(folder: Path) -> int:
    """The bytes that must stay free on the folder's disk, so that kubelet evicts no pod."""
    if "KUBERNETES_SERVICE_HOST" not in os.environ:
        return 0
    # kubelet watches the disks of the images and of the pods' own files, such as /etc/hosts. A
    # container's root is an overlay, which has its disk's size but not its device number.
    with suppress(OSError):
        size = shutil.disk_usage(folder).total
        if any(shutil.disk_usage(watched).total == size for watched in _WATCHED_BY_KUBELET):
            return int(size * _KUBELET_RESERVE)
    return 0


def _check_ledger_is_ours(folders: Sequence[Path]) -> None:
    """A damaged ledger is known by its size, and by the folders that were made before it."""
    path = folders[0] / "ledger"
    with suppress(FileNotFoundError, PermissionError), open_private(path, os.O_RDONLY) as file:
        size = os.fstat(file.fileno()).st_size
        is_damaged = size <= LEDGER_BYTES and all(folder.is_dir() for folder in folders)
        if size and not is_damaged and Ledger.read(file) is None:
            raise CacheError(
                f"{path} is not a file of mdsfs, which needs that name for its cache. "
                "Give --cache-dir another folder."
            )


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
