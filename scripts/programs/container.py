"""A throwaway Debian with a real systemd, booted by systemd-nspawn on this machine's network."""

import contextlib
import os
import shlex
import signal
import stat
import subprocess
import sys
from pathlib import Path

from tests.rig.environment import ROOT, TOOLS, USERS_ENVIRONMENT, wait_until

SUITES = {(3, 11): "bookworm", (3, 13): "trixie"}
"""The wheels are built out here, so the root's Python must be the same as ours."""


def debian_root(name: str, *options: str) -> Path:
    """A Debian tree that mmdebstrap makes with these options. It is kept until they change."""
    if sys.version_info[:2] not in SUITES:
        sys.exit(f"this needs .venv to have one of these Pythons: {list(SUITES)}")
    root, stamp = TOOLS / name, TOOLS / f"{name}.options"
    command = ["mmdebstrap", "--quiet", "--variant=minbase", "--dpkgopt=force-unsafe-io"]
    command += [*options, SUITES[sys.version_info[:2]]]
    if not (root.is_dir() and stamp.exists() and stamp.read_text() == shlex.join(command)):
        print(f"making a Debian root in {root}", flush=True)
        stamp.unlink(missing_ok=True)
        subprocess.run(["rm", "-rf", "--one-file-system", root], check=True)
        root.mkdir(parents=True)
        subprocess.run([*command, root], env=USERS_ENVIRONMENT, check=True)
        stamp.write_text(shlex.join(command))
    return root


class Machine:
    """Runs scripts and writes files on this machine, which must be a throwaway one."""

    root = Path("/")

    def _enter(self) -> list[str]:
        return []

    def start(self, script: str, user: str = "root") -> subprocess.Popen:
        become = ["setpriv", f"--reuid={user}", f"--regid={user}", "--init-groups", "--reset-env"]
        return subprocess.Popen(
            [*self._enter(), *become, "sh", "-ec", script],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def run(self, script: str, user: str = "root", check: bool = True) -> str:
        """What the script printed, on either stream."""
        process = self.start(script, user)
        output = process.communicate(timeout=180)[0].strip()
        assert not check or process.returncode == 0, f"{script}\n{output}"
        return output

    def write(self, path: str, text: str) -> None:
        file = self.root / path.lstrip("/")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)


class Container(Machine):
    """A copy of the pristine root, with the wheels of mdsfs and its dependencies in /wheels.

    A `bare` one has neither the wheels nor Python.
    """

    def __init__(self, folder: Path, *, bare: bool = False):
        pristine = debian_root("debian-root", "--include=systemd,systemd-sysv,dbus,python3,fuse3")
        self.root = folder / "root"
        self._console = folder / "console.log"
        self._nspawn = None
        subprocess.run(["cp", "-a", pristine, self.root], check=True)
        if bare:
            purge = ["apt-get", "purge", "-qq", "python3*", "libpython3*"]
            subprocess.run(["chroot", self.root, *purge], capture_output=True, check=True)
        else:
            wheel = [sys.executable, "-m", "pip", "wheel", "-qq", "-w", self.root / "wheels"]
            subprocess.run([*wheel, ROOT, "pip"], env=USERS_ENVIRONMENT, check=True)
        # A node of its own, because systemd in there sets the device's mode.
        self._binds = []
        for name in ("fuse", "autofs"):
            if (device := Path("/dev", name)).exists():
                os.mknod(folder / name, stat.S_IFCHR, device.stat().st_rdev)
                (folder / name).chmod(0o666)
                self._binds.append(f"--bind={folder / name}:{device}")

    def boot(self) -> None:
        under_systemd = Path("/run/systemd/system").is_dir()
        unit = "--property=DeviceAllow=char-misc rwm" if under_systemd else "--keep-unit"
        command = ["systemd-nspawn", "-b", "-D", self.root, "--register=no", "--link-journal=no"]
        with self._console.open("ab") as console:
            self._nspawn = subprocess.Popen(
                [*command, unit, "--console=read-only", *self._binds],
                stdin=subprocess.DEVNULL,
                stdout=console,
                stderr=console,
            )
        self._init = wait_until(self._find_init, "systemd to start")
        wait_until(
            lambda: self.run("systemctl is-system-running", check=False) in ("running", "degraded"),
            "the boot",
            120,
        )

    def _find_init(self) -> str | None:
        assert self._nspawn.poll() is None, self._console.read_text()
        pid = self._nspawn.pid
        for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
            with contextlib.suppress(OSError):
                if Path(f"/proc/{child}/comm").read_text() == "systemd\n":
                    return child
        return None

    def _enter(self) -> list[str]:
        return ["nsenter", "--all", f"--target={self._init}"]

    def power_off(self) -> None:
        if self._nspawn and self._nspawn.poll() is None:
            self._nspawn.send_signal(signal.SIGTERM)  # With -b, an orderly shutdown.
            try:
                self._nspawn.wait(60)
            except subprocess.TimeoutExpired:
                os.kill(int(self._init), signal.SIGKILL)
                raise
