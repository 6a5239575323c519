"""A private mount namespace, so that the machine's own /etc, /sbin and /dev/fuse stay as found."""

import contextlib
import os
import shutil
import signal
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.rig.corpus import Corpus
from tests.rig.environment import ROOT

CORPUS = Corpus(shards=2, per_shard=5, mean_tokens=20)
SAMPLE = "values/input_ids/000000/0000000007.bin"
SAMPLE_BYTES = CORPUS.tokens(7).tobytes()
USERS = {"owner": 61001, "guest": 61002}

_PREPARE = """
set -e
mount -t tmpfs -o mode=755 none /run
mount -t tmpfs -o mode=755 none /var/cache
for folder in /etc "$(realpath /sbin)"; do
    layer=/run/layers$folder
    mkdir -p $layer/upper $layer/work
    mount -t overlay -o lowerdir=$folder,upperdir=$layer/upper,workdir=$layer/work none $folder
done
mknod -m 666 /run/fuse c 10 229
mount --bind /run/fuse /dev/fuse
: >/etc/fuse.conf
: >/etc/fstab
echo ready
exec cat
"""


class Node:
    """Has the users `owner` and `guest`, each with a home, and a dataset at `.data`."""

    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="mdsfs-node-", dir="/tmp")).resolve()
        self.folder.chmod(0o755)
        self.data = CORPUS.write(self.folder / "data")
        self._holder = subprocess.Popen(
            ["unshare", "--mount", "--propagation=private", "sh", "-c", _PREPARE],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._holder.stdout.readline() == b"ready\n"
        self.pid = self._holder.pid
        self._namespace = os.readlink(f"/proc/{self.pid}/ns/mnt")
        assert self._namespace != os.readlink("/proc/self/ns/mnt")
        # Our copy of another test's mount would keep its daemon alive after it is unmounted.
        self.unmount_all()
        self._show_python()
        for name, uid in {"root": 0, **USERS}.items():
            self.new_folder(name, name)
            if uid:
                self.append("/etc/passwd", f"{name}:x:{uid}:{uid}::{self.folder / name}:/bin/sh")
                self.append("/etc/group", f"{name}:x:{uid}:")
        return self

    def __exit__(self, *_):
        self.unmount_all()
        self._holder.stdin.close()
        self._holder.wait()
        # A daemon that a failed test left behind. Only our descendants are in this namespace.
        for link in Path("/proc").glob("[0-9]*/ns/mnt"):
            with contextlib.suppress(OSError):
                if os.readlink(link) == self._namespace:
                    os.kill(int(link.parts[2]), signal.SIGKILL)
        shutil.rmtree(self.folder, ignore_errors=True)

    def run(self, *command, user="root", check=True, env=None):
        """Output is bytes on stdout and text on stderr. The environment is all but empty."""
        uid = USERS.get(user, 0)
        environ = {
            "PATH": "/usr/sbin:/usr/bin:/sbin:/bin",
            "HOME": self.folder / user,
            **(env or {}),
        }
        done = subprocess.run(
            [
                *("nsenter", f"--target={self.pid}", "--mount"),
                *("setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups"),
                *command,
            ],
            env=environ,
            capture_output=True,
            timeout=60,
        )
        done.stderr = done.stderr.decode()
        assert "Traceback" not in done.stderr, done.stderr
        assert not check or done.returncode == 0, done.stderr
        return done

    def path(self, inside) -> Path:
        """A file of the node, from outside it."""
        return Path(f"/proc/{self.pid}/root{inside}")

    def append(self, file, line):
        with self.path(file).open("a") as opened:
            opened.write(line + "\n")

    def new_folder(self, name, user="root") -> Path:
        folder = self.folder / name
        folder.mkdir(exist_ok=True)
        os.chown(folder, USERS.get(user, 0), USERS.get(user, 0))
        return folder

    def mounts(self) -> list[Path]:
        lines = Path(f"/proc/{self.pid}/mounts").read_text().splitlines()
        return [Path(line.split()[1]) for line in lines if line.split()[2] == "fuse.mdsfs"]

    def unmount_all(self):
        for path in self.mounts():
            self.run("umount", "--lazy", "--no-canonicalize", path, check=False)

    def _show_python(self):
        """Where Python or the checkout lies in a closed folder, show that much of it alone."""
        closed = {}
        for needed in sorted({Path(sys.base_prefix).resolve(), Path(sys.prefix).resolve(), ROOT}):
            for above in reversed(needed.parents):
                if not above.stat().st_mode & stat.S_IXOTH:
                    closed.setdefault(above, []).append(needed)
                    break
        for number, (above, folders) in enumerate(closed.items()):
            cover = Path(f"/run/cover{number}")
            for folder in folders:
                self.run("mkdir", "-p", cover / folder.relative_to(above))
                self.run("mount", "--bind", folder, cover / folder.relative_to(above))
            self.run("mount", "--rbind", cover, above)
