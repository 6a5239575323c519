"""`mdsfs install`: put the systemd unit and the mount helper in place, or take them away."""

import os
import re
import shlex
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import click
from platformdirs import user_config_path

from mdsfs.cli.flags import command
from mdsfs.cli.output import say
from mdsfs.errors import MdsfsError

UNIT = "mdsfs@.service"
_MARK = "# Written by `mdsfs install`, which replaces this file and can remove it.\n"


@command("install", "sudo mdsfs install", "mdsfs install --user", "sudo mdsfs install --undo")
@click.option("--user", is_flag=True, help="A unit for `systemctl --user`, and no mount helper.")
@click.option("--undo", is_flag=True, help="Remove what it wrote. Your env files and cache stay.")
def install(user: bool, undo: bool) -> None:
    """Put the systemd unit and the mount helper in place."""
    if not user and os.geteuid() != 0:
        # sudo's PATH has no virtual environment.
        again = shlex.join(["sudo", *sys.argv])
        raise MdsfsError(f"installing for the system needs root: run `{again}`, or add --user")
    settings = user_config_path() if user else Path("/etc")
    units = settings / "systemd" / ("user" if user else "system")
    example = settings / "mdsfs" / "example.env"
    helper = Path("/sbin/mount.mdsfs")
    systemctl = ["systemctl", *(["--user"] if user else [])]
    paths = [units / UNIT, example, *([] if user else [helper])]
    for path in paths:
        if os.path.lexists(path) and not _is_ours(path):
            raise MdsfsError(f"{path} was not written by `mdsfs install`; move it away first")
    if undo:
        _undo(paths, units, systemctl)
    else:
        _write(units / UNIT, unit_text(_script("mdsfs"), user=user), 0o644)
        _write(example, _example_text(user=user), 0o600)  # Its copies will hold keys.
        if not user:
            helper.unlink(missing_ok=True)
            helper.symlink_to(_script(helper.name))
            say(f"wrote {helper}, a link to {helper.readlink()}")
        say(f"Next, copy {example} to {example.with_name('NAME.env')}, edit it, and run:")
        say(f"  {' '.join(systemctl)} enable --now mdsfs@NAME")
    # Where no systemd runs, as in an image that is being built, it reads the unit when it starts.
    with suppress(FileNotFoundError):
        subprocess.run([*systemctl, "daemon-reload"], capture_output=True)


def unit_text(program: Path, *, user: bool) -> str:
    if re.search(r"""["'\\$\x00-\x1f]""", str(program)):
        raise MdsfsError(f"systemd cannot run {str(program)!r}; install mdsfs under a plainer path")
    text = _shipped(UNIT).replace("/usr/local/bin/mdsfs", f'"{program}"'.replace("%", "%%"))
    if user:
        text = re.sub(r"(?s)# Hardening\..*?\n\n", "", text)
        # A user's systemd has no such targets. Until the network is up, the fetch is retried.
        text = re.sub(r"(?m)^(Wants|After)=.*\n", "", text)
        text = text.replace("multi-user.target", "default.target")
    return text


def _example_text(*, user: bool) -> str:
    text = _shipped("example.env")
    if user:
        text = text.replace("/mnt/corpus", str(Path.home() / "corpus"))
        text = text.replace("MDSFS_ALLOW_OTHER", "#MDSFS_ALLOW_OTHER")
    return text


def _shipped(name: str) -> str:
    """A wheel has systemd/ inside the package, and a checkout has it beside."""
    package = Path(__file__).parents[1]
    folder = package if (package / "systemd").is_dir() else package.parent
    return (folder / "systemd" / name).read_text()


def _script(name: str) -> Path:
    """Where the installer put a console script, be it in a virtual environment or in ~/.local."""
    from importlib.metadata import files

    for file in files("mdsfs") or ():
        if file.name == name and Path(file.locate()).is_file():
            return Path(file.locate()).resolve()
    raise MdsfsError(f"the program {name} is missing; install the mdsfs package again")


def _is_ours(path: Path) -> bool:
    if path.is_symlink():
        return path.name == path.readlink().name == "mount.mdsfs"
    return path.read_bytes().startswith(_MARK.encode())


def _write(path: Path, text: str, mode: int) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(_MARK + text)
    path.chmod(mode)
    say(f"wrote {path}")


def _undo(paths: list[Path], units: Path, systemctl: list[str]) -> None:
    if enabled := sorted({link.name for link in units.glob("*.wants/mdsfs@*.service")}):
        raise MdsfsError(
            f"the unit is in use; first run: {' '.join([*systemctl, 'disable --now', *enabled])}"
        )
    present = [path for path in paths if os.path.lexists(path)]
    for path in present:
        path.unlink()
        say(f"removed {path}")
        if path.parent.name == "mdsfs" and not any(path.parent.iterdir()):
            path.parent.rmdir()
    if not present:
        say("nothing was installed")
