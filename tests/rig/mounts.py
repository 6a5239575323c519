"""Real mounts, each served by an `mdsfs mount -f` process that cannot outlive its test."""

import contextlib
import json
import os
import re
import signal
import subprocess
import threading
from pathlib import Path

from tests.rig import patching
from tests.rig.command import MDSFS, arguments
from tests.rig.environment import ROOT, environment_with, wait_until
from tests.rig.usage import family

_RUN_PATCH = """import os, sys
if "mdsfs.daemon.main" in "".join(sys.orig_argv):
    from tests.rig.patching import apply
    apply(os.path.join(os.path.dirname(__file__), "daemon.pickle"))
"""


def mount_points() -> list[Path]:
    """Every mount point, dead ones included."""
    lines = Path("/proc/self/mountinfo").read_bytes().splitlines()
    escaped = (line.split(b" ")[4] for line in lines)
    plain = (re.sub(rb"\\([0-7]{3})", lambda m: bytes([int(m[1], 8)]), path) for path in escaped)
    return [Path(os.fsdecode(path)) for path in plain]


def is_mounted(path: Path) -> bool:
    return Path(path) in mount_points()


def unmount_lazily(path: Path) -> None:
    """Take away whatever is mounted at `path`, if anything is."""
    for _ in range(mount_points().count(Path(path))):
        subprocess.run(["fusermount3", "-uz", path], capture_output=True, timeout=30)


class Mount:
    """One mount, serving when the constructor returns. Use it in `with`, or call `close`.

    `args` and `options` are as for `command.arguments`. `folder` takes the log and, unless they
    are given, the mount point and a fresh cache. `mount / "dataset.json"` is a path inside.
    `patch` is what each of its daemons runs first: see `patching.py`. `pid` is the relay's.

    A reader that waits on FUSE ignores signals, pytest's timeout among them, so a watchdog kills
    the relay after `timeout` seconds.
    """

    def __init__(
        self,
        folder: Path,
        *args,
        mountpoint=None,
        env=None,
        timeout=110,
        program=MDSFS,
        patch=None,
        **options,
    ):
        folder.mkdir(parents=True, exist_ok=True)
        self._patch = folder / "patch" / "daemon.pickle"
        if patch is not None:
            self._patch.parent.mkdir()
            self._patch.with_name("sitecustomize.py").write_text(_RUN_PATCH)
            self.patch_daemons(patch)
            env = {**(env or {}), "PYTHONPATH": f"{self._patch.parent}:{ROOT}"}
        self.path = Path(mountpoint or folder / "mount")
        if not is_mounted(self.path):
            self.path.mkdir(exist_ok=True)
        self.cache_dir = options.setdefault("cache_dir", folder / "cache")
        self.allow_traceback = False
        """Set this in a test that provokes an unforeseen exception."""
        self._log = folder / "daemon.log"
        self._timed_out = self._closed = False
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                [program, "mount", "-f", *arguments(*args, self.path, **options)],
                env=environment_with(env),
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self.pid = self.process.pid
        self._watchdog = threading.Timer(timeout, self._time_out)
        self._watchdog.daemon = True
        self._watchdog.start()
        try:
            wait_until(self._serves, "the mount", 60)
        except BaseException:
            self.process.kill()
            self.close()
            raise

    def _serves(self) -> bool:
        assert self.process.poll() is None, f"mdsfs exited {self.process.returncode}\n{self.log}"
        try:
            # A dead mount still answers stat from the kernel's cache, but not statvfs.
            os.statvfs(self.path / "dataset.json")
        except OSError:
            return False
        return True

    def _time_out(self) -> None:
        self._timed_out = True
        self.process.kill()

    def __fspath__(self) -> str:
        return str(self.path)

    __str__ = __fspath__

    def __truediv__(self, name) -> Path:
        return self.path / name

    @property
    def log(self) -> str:
        """All that the daemon has printed."""
        return self._log.read_text(errors="replace")

    def status(self) -> dict:
        return json.loads((self / "status.json").read_bytes())

    def describe(self) -> dict:
        return json.loads((self / "dataset.json").read_bytes())

    def sample(self, column: str, index: int, extension: str = "npy") -> Path:
        return self / f"samples/{column}/{index // 10_000:06d}/{index:010d}.{extension}"

    def value(self, column: str, index: int) -> Path:
        return self / f"values/{column}/{index // 10_000:06d}/{index:010d}.bin"

    def patch_daemons(self, patch) -> None:
        """For those that start from now on, on a mount that was given `patch`."""
        patching.save(self._patch, patch)

    @property
    def pids(self) -> list[int]:
        return family(self.pid)

    @property
    def daemon_pid(self) -> int:
        return self.status()["daemon_pid"]

    def daemons(self) -> list[int]:
        """Also one that is only starting."""
        found = []
        for pid in self.pids:
            with contextlib.suppress(OSError):
                found += [pid] * (b"mdsfs.daemon.main" in Path(f"/proc/{pid}/cmdline").read_bytes())
        return found

    def kill_daemon(self, signum=signal.SIGKILL) -> None:
        os.kill(self.daemon_pid, signum)

    def kill(self) -> None:
        """kill -9 of the relay, which leaves a dead mount behind."""
        self.process.kill()
        self.process.wait()

    def close(self) -> None:
        """Stop the daemon and unmount. Fails if it hung or logged a traceback."""
        if self._closed:
            return
        self._closed = True
        self._watchdog.cancel()
        self.process.terminate()
        try:
            self.process.wait(20)
        except subprocess.TimeoutExpired:
            self._timed_out = True
            self.kill()
        unmount_lazily(self.path)
        assert not self._timed_out, f"the daemon had to be killed\n{self.log}"
        assert self.allow_traceback or "Traceback (most recent" not in self.log, self.log

    def __enter__(self) -> "Mount":
        return self

    def __exit__(self, *_) -> None:
        self.close()
