"""Reads the kernel's table of mounts."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

FSTYPE = "fuse.mdsfs"
_LOCAL_DISKS = frozenset(
    {"ext2", "ext3", "ext4", "xfs", "btrfs", "f2fs", "zfs", "tmpfs", "ramfs", "overlay", "squashfs"}
)


@dataclass(frozen=True, slots=True)
class Mount:
    path: Path
    fstype: str
    source: str
    device: str
    """As `major:minor`."""
    options: frozenset[str]

    @property
    def is_local_disk(self) -> bool:
        return self.fstype in _LOCAL_DISKS


def mount_table() -> list[Mount]:
    """Every mount that this process sees. If two share a path, the later hides the earlier."""
    mounts = []
    for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
        mount_fields, _, filesystem = line.partition(b" - ")
        _, _, device, _, path, options, *_ = map(_unescape, mount_fields.split(b" "))
        fstype, source, fs_options = map(_unescape, filesystem.split(b" ")[:3])
        all_options = frozenset(f"{options},{fs_options}".split(","))
        mounts.append(Mount(Path(path), fstype, source, device, all_options))
    return mounts


def mount_on(path: Path) -> Mount | None:
    """The topmost mount on this path, which is the one that the path leads to."""
    return next((mount for mount in reversed(mount_table()) if Path(mount.path) == path), None)


def mount_holding(path: Path) -> Mount | None:
    """The mount that contains a resolved path. Inside a chroot there may be none."""
    parents = [mount for mount in reversed(mount_table()) if path.is_relative_to(mount.path)]
    return max(parents, key=lambda mount: len(mount.path.parts), default=None)


def _unescape(field: bytes) -> str:
    return os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), field))
