"""What every part does on its node: run commands and servers, wait, and report its steps."""

import json
import os
import subprocess
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from tests.rig.environment import ACCESS_KEY, SECRET_KEY, wait_until

ADDRESS = "10.99.0.1"
"""The node's own, on its loopback device."""
WORK = Path("/srv")
servers: dict[str, subprocess.Popen] = {}


def store_variables(endpoint: str) -> dict[str, str]:
    return {
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ENDPOINT_URL": endpoint,
    }


def run(script: str, *, check: bool = True, **settings) -> str:
    """The standard output of a shell script. `settings` are those of subprocess.run."""
    done = subprocess.run(["bash", "-ec", script], capture_output=True, text=True, **settings)
    assert not check or done.returncode == 0, f"{script}\n{done.stdout[-2000:]}{done.stderr}"
    return done.stdout.strip()


def serve(name: str, command: str) -> None:
    """Starts a server, which logs to /srv/NAME.log and ends with the node."""
    with open(WORK / f"{name}.log", "ab") as log:
        servers[name] = subprocess.Popen(["bash", "-c", f"exec {command}"], stdout=log, stderr=log)


def wait_for(condition: Callable[[], object], what: str, seconds: float = 300):
    """Polls slowly, since most conditions here start a program."""

    def poll():
        for name, server in servers.items():
            assert server.poll() is None, f"{name} has ended: see its log"
        return condition() or time.sleep(0.5)

    return wait_until(poll, what, seconds)


def mount_points() -> list[str]:
    return run("findmnt --raw --noheadings --types fuse.mdsfs --output TARGET", check=False).split()


def status(point: str | Path) -> dict:
    return json.loads(Path(point, "status.json").read_bytes())


def require_throwaway_node() -> None:
    if os.uname().nodename != "node1" or not Path("/checkout/scripts/cluster-check").exists():
        raise SystemExit("this reconfigures the machine: run scripts/cluster-check instead")


def run_steps(steps: Iterable[Callable[[], str | None]]) -> None:
    """Each step works on what the one before it left, and may return a remark."""
    require_throwaway_node()
    for step in steps:
        began = time.monotonic()
        remark = step() or "ok"
        assert not remark.startswith("NOT RUN"), remark  # As the systemd check's steps may say.
        seconds = time.monotonic() - began
        print(f"  {step.__name__.replace('_', ' ')}: {remark} ({seconds:.0f} s)", flush=True)
