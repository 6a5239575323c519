"""What a daemon uses of the machine, as the kernel sees it."""

import contextlib
import os
import re
import stat
from collections.abc import Iterable
from pathlib import Path


def family(pid: int) -> list[int]:
    """A process and its descendants: for a relay, all the processes of its mount."""
    children = []
    for listed in Path(f"/proc/{pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):
            children += map(int, listed.read_text().split())
    return [pid, *(member for child in children for member in family(child))]


def resources(pid: int) -> dict[str, float]:
    """A process's own memory in MiB (page cache aside), its threads and its descriptors."""
    status = Path(f"/proc/{pid}/status").read_text()
    return {
        "memory": int(re.search(r"RssAnon:\s+(\d+)", status)[1]) / 1024,
        "threads": int(re.search(r"Threads:\s+(\d+)", status)[1]),
        "descriptors": len(os.listdir(f"/proc/{pid}/fd")),
    }


def open_files(pid: int) -> list[str]:
    """What a process's descriptors point to. One that is closed meanwhile is left out."""
    targets = []
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            targets.append(os.readlink(link))
    return targets


def _blocks(folder: Path, pids: Iterable[int]) -> dict[tuple[str, int], int]:
    paths = {f"{parent}/{name}": None for parent, _, names in os.walk(folder) for name in names}
    for pid in (member for root in pids for member in family(root)):
        with contextlib.suppress(OSError):
            for link in os.scandir(f"/proc/{pid}/fd"):
                with contextlib.suppress(OSError):
                    target = os.readlink(link)
                    if target.startswith(f"{folder}/") and target.endswith(" (deleted)"):
                        paths[link.path] = target
    found = {}
    for path, target in paths.items():
        with contextlib.suppress(OSError):
            about = os.stat(path)
            if stat.S_ISREG(about.st_mode) and (target is None or os.readlink(path) == target):
                name = target.removesuffix(" (deleted)") if target else path
                found[name, about.st_ino] = about.st_blocks * 512
    return found


def disk_use(folder: Path, pids: Iterable[int] = ()) -> int:
    """The bytes that a folder's files take, with those unlinked but held open by `pids`
    or their descendants.

    One pass could count both an evicted file and the one that took its room, so this makes two
    and counts what both saw.
    """
    first, second = _blocks(folder, pids), _blocks(folder, pids)
    by_inode = {key[1]: min(size, second[key]) for key, size in first.items() if key in second}
    return sum(by_inode.values())
