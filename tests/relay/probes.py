"""Looks into a real mount's processes."""

import contextlib
import os
import re
import sys
import textwrap
from pathlib import Path

from tests.rig.command import MDSFS
from tests.rig.environment import wait_until

WATCHED_DAEMON = """
import os
from mdsfs.fuse.operations import Operations

def counted(real, fd=os.open("requests", os.O_WRONLY | os.O_APPEND | os.O_CREAT)):
    return lambda *arguments: os.write(fd, b".") and real(*arguments)

for name in "lookup", "getattr", "read":
    setattr(Operations, name, counted(getattr(Operations, name)))
"""
"""A daemon that counts its requests."""

SYNCHRONOUS = """from mdsfs.relay.kernel import handshake
handshake.holds_inodes_while_reading = lambda release: False
"""
"""A relay that takes the kernel for an older one."""


def daemon_requests(mount) -> int:
    """For a mount with the patch WATCHED_DAEMON."""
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


def patched_relay(folder: Path, code: str) -> Path:
    """Gives a `program` for a mount, whose relay runs `code` first."""
    program = folder / "mdsfs"
    program.write_text(f"#!{sys.executable}\n{textwrap.dedent(code)}\n{MDSFS.read_text()}")
    program.chmod(0o755)
    return program
