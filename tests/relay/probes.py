"""Looks into a real mount's processes."""

import contextlib
import os
import re
import sys
from pathlib import Path

from tests.rig import patching
from tests.rig.command import MDSFS
from tests.rig.environment import ROOT, wait_until


def daemon_requests(mount) -> int:
    """For a mount with the patch `count_requests`."""
    return (mount.path.parent / "requests").stat().st_size


def served_by_the_relay(mount, read):
    """Calls `read` until it needs nothing of the daemon, and gives that call's result."""

    def attempt():
        before, result = daemon_requests(mount), read()
        return daemon_requests(mount) == before and [result]

    return wait_until(attempt, "the relay to serve alone")[0]


def read_afresh(path, offset=0, size=1 << 24) -> bytes:
    """Reads past the page cache."""
    with open(path, "rb", buffering=0) as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return os.pread(file.fileno(), size, offset)


def fillers_of(mount) -> list[int]:
    """Each pusher, followed by its lister."""
    found = []
    for pid in mount.pids:
        with contextlib.suppress(OSError):
            found += [pid] * (b"mdsfs filler" in Path(f"/proc/{pid}/cmdline").read_bytes())
    return found


def requests_to_the_relay(mount) -> int:
    """Counts its writes, of which each request takes one."""
    return int(re.search(r"syscw: (\d+)", Path(f"/proc/{mount.pid}/io").read_text())[1])


def patched_relay(folder: Path, *patches) -> Path:
    """Gives a `program` for a mount, whose relay runs the patches first."""
    program, saved = folder / "mdsfs", folder / "relay.pickle"
    patching.save(saved, list(patches))
    start = f"sys.path.append({str(ROOT)!r}); from tests.rig.patching import apply"
    lines = f"#!{sys.executable}", f"import sys; {start}; apply({str(saved)!r})", MDSFS.read_text()
    program.write_text("\n".join(lines))
    program.chmod(0o755)
    return program
