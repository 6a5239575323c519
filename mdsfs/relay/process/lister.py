"""A tiny process that lists folders of the mount when it is told to, for read-ahead.

Neither the relay nor the daemon may use its own mount: a thread that waits for its own process's
answer can never be killed.
"""

import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from mdsfs.relay.process.spawning import spawn

_PROGRAM = """import os  # mdsfs read-ahead
while paths := os.read(0, 65536):
    for path in paths.split(b"\\0")[:-1]:
        try:
            os.listdir(path)
        except OSError:
            pass
"""
_RESPAWN_SECONDS = 10.0


class Lister:
    def __init__(self, mount_point: Path | None) -> None:
        """Without a mount point, there is nothing to list and the process never starts."""
        self.pid = -1
        self._mount_point = mount_point
        self._process: subprocess.Popen[bytes] | None = None
        self._spawn_at = 0.0 if mount_point else float("inf")

    def start(self) -> None:
        """Starts the process if it is not running. Without it, readers look up their own files."""
        if (self._process and self._process.poll() is None) or time.monotonic() < self._spawn_at:
            return
        self._spawn_at = time.monotonic() + _RESPAWN_SECONDS
        self._process, self.pid = None, -1
        with suppress(OSError):
            self._process = spawn(
                [sys.executable, "-I", "-S", "-c", _PROGRAM],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                start_new_session=True,
            )
            assert self._process.stdin is not None
            os.set_blocking(self._process.stdin.fileno(), False)
            self.pid = self._process.pid

    def have_listed(self, folder: str) -> None:
        if self._process and self._process.stdin:
            path = os.fsencode(f"{self._mount_point}/{folder}\0")
            with suppress(OSError):
                os.write(self._process.stdin.fileno(), path)
