"""Runs each part of the check on a throwaway node of its own."""

import argparse
import contextlib
import fcntl
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from scripts.programs.clusters import trees
from tests.rig.environment import ROOT, TOOLS, wait_until

PARTS = ("slurm", "kubernetes", "kernel", "hdfs")
PART_SECONDS = 3600


@contextlib.contextmanager
def own_cgroups() -> Iterator[list[Path]]:
    """A new cgroup below ours in each version 1 hierarchy. The node can see no others."""
    lines = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    made = [
        Path(f"/sys/fs/cgroup/{names.removeprefix('name=')}{ours}", f"mdsfs-check-{os.getpid()}")
        for _, names, ours in lines
        if names
    ]
    for folder in made:
        folder.mkdir()
        for name in ("cpuset.cpus", "cpuset.mems"):  # They start empty, which admits no process.
            if (folder / name).exists():
                (folder / name).write_text((folder.parent / name).read_text())
    try:
        yield made
    finally:
        for folder in made:
            remove = ["find", folder, "-depth", "-type", "d", "-delete"]
            wait_until(
                lambda remove=remove: subprocess.run(remove, capture_output=True).returncode == 0,
                f"the last process to leave {folder}",
            )


def run_part(part: str) -> bool:
    tree = trees.prepare(part)
    scratch = Path(tempfile.mkdtemp(prefix=f"mdsfs-{part}-", dir="/var/tmp"))
    unshare = ["unshare", "--mount", "--pid", "--net", "--ipc", "--uts", "--cgroup", "--kill-child"]
    with own_cgroups() as cgroups:
        done = subprocess.run(
            [*unshare, Path(__file__).with_name("node.sh"), tree, scratch, ROOT, TOOLS, part],
            env={"PATH": "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "LANG": "C.UTF-8"},
            stdin=subprocess.DEVNULL,
            preexec_fn=lambda: [(folder / "cgroup.procs").write_text("0") for folder in cgroups],
            timeout=PART_SECONDS,
        )
    if done.returncode:
        print(f"the node's logs are in {scratch}/disk/srv and {scratch}/upper/var/log")
    else:
        shutil.rmtree(scratch)
    return done.returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser("scripts/cluster-check", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    parts = [part.lower() for part in parser.parse_args().parts] or PARTS
    if unknown := set(parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()!r}: choose from {', '.join(PARTS)}")
    if {"slurm", "kubernetes"} & set(parts) and not Path("/sys/fs/cgroup/freezer/tasks").exists():
        parser.error("slurm and kubernetes are set up for a host with cgroup version 1")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    trees.KEPT.mkdir(parents=True, exist_ok=True)
    with open(trees.KEPT / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Another run could rebuild the tree under our node.
        failed = False
        for part in parts:
            began = time.monotonic()
            passed = run_part(part)
            failed |= not passed
            verdict = "passed" if passed else "FAILED"
            print(f"{part} {verdict} in {time.monotonic() - began:.0f} s\n", flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    main()
