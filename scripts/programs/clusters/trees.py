"""What a node needs from the network: Debian trees and wheels. Each is made once, and kept."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from scripts.programs.container import debian_root
from tests.rig.environment import ROOT, TOOLS, USERS_ENVIRONMENT

KEPT = TOOLS / "cluster"
_NODE_PACKAGES = (
    "python3,python3-venv,fuse3,procps,iproute2,tini,busybox-static,openssl",
    "slurmctld,slurmd,slurm-client,munge",
    "containerd,runc,containernetworking-plugins,iptables,buildah",
    "systemd,systemd-sysv,dbus,udev,kmod,qemu-system-x86",
    "default-jre-headless",
)
_APT = 'APT_CONFIG="$MMDEBSTRAP_APT_CONFIG" apt-get -qq'


def prepare(part: str) -> Path:
    """Fetches what this part needs, and gives the node's tree."""
    _fetch_wheels()
    if part == "kubernetes":
        _make_base_image()
    if part == "kernel":
        debian_root("cluster-kernel", "--variant=extract", "--include=linux-image-amd64")
    node = debian_root("cluster-node", *(f"--include={line}" for line in _NODE_PACKAGES))
    _install_dependencies(node)
    return node


def _fetch_wheels() -> None:
    """The dependencies of mdsfs, and all that the Containerfile needs to build it and pyfuse3."""
    wheels, project = KEPT / "wheels", ROOT / "pyproject.toml"
    wanted = project.read_text().partition("[project.scripts]")[0]
    stamp = wheels / "requirements"
    if stamp.exists() and stamp.read_text() == wanted:
        return
    print(f"fetching wheels into {wheels}", flush=True)
    shutil.rmtree(wheels, ignore_errors=True)
    builders = ["hatchling", "setuptools", "setuptools-scm", "wheel", "cython"]
    for arguments in (
        ["wheel", "--wheel-dir", wheels, f"{ROOT}[hdfs]", *builders],
        ["download", "--dest", wheels, "--no-deps", "--no-binary=pyfuse3", "pyfuse3"],
    ):
        pip = [sys.executable, "-m", "pip", "-qq", *arguments]
        subprocess.run(pip, env=USERS_ENVIRONMENT, check=True)
    stamp.write_text(wanted)


def _install_dependencies(node: Path) -> None:
    """Fills the node's /opt/mdsfs, so that each run has only the checkout itself to install."""
    stamp, wanted = node / "opt/mdsfs/requirements", (KEPT / "wheels/requirements").read_text()
    if stamp.exists() and stamp.read_text() == wanted:
        return
    shutil.rmtree(node / "wheels", ignore_errors=True)
    shutil.copytree(KEPT / "wheels", node / "wheels", copy_function=os.link)
    script = """python3 -m venv --clear /opt/mdsfs
        /opt/mdsfs/bin/pip install --quiet --no-index --find-links /wheels mdsfs[hdfs] hatchling"""
    subprocess.run(
        ["chroot", node, "sh", "-ec", script], env={"PATH": "/usr/sbin:/usr/bin"}, check=True
    )
    stamp.write_text(wanted)


def _make_base_image() -> None:
    """A bare Debian to build the Containerfile on, with the packages that it asks for in /debs."""
    lines = re.findall(
        r"--no-install-recommends \\\n(.*)", (ROOT / "deploy/Containerfile").read_text()
    )
    packages = " ".join(lines).replace("\\", "")
    download = f'{_APT} install --download-only -o Dir::Cache::Archives="$1/debs" {packages}'
    index = 'cd "$1/debs" && apt-ftparchive packages . >Packages'
    hook = f'mkdir -p "$1/debs/partial" && {download} && {index}'
    debian_root("cluster-base-image", f"--customize-hook={hook}")
