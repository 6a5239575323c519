"""Runs Python in the environment that holds torch, mosaicml-streaming, litdata and webdataset."""

import json
import subprocess
import textwrap

from tests.rig.environment import ROOT, TOOLS, environment_with

PEERS_PYTHON = TOOLS / "peers" / "bin" / "python"


def peers_environment(changes=None) -> dict[str, str]:
    """Like `environment_with`, and it lets the peers' Python import this checkout's loader."""
    environment = environment_with(changes)
    paths = filter(None, [environment.get("PYTHONPATH"), str(ROOT / "loader")])
    return environment | {"PYTHONPATH": ":".join(paths)}


class Peers:
    """Importing torch takes seconds, so do as much as you can in one call."""

    python = PEERS_PYTHON

    def run(self, code: str, *args, env=None, cwd=None, timeout: float = 100) -> str:
        """Run `code`, which may be indented, with `args` in sys.argv[1:]. Give its output."""
        done = subprocess.run(
            [self.python, "-c", textwrap.dedent(code), *map(str, args)],
            env=peers_environment(env),
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=timeout,
        )
        assert done.returncode == 0, f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
        return done.stdout

    def json(self, code: str, *args, **settings):
        """Like `run`, but parse the last line of the output as JSON."""
        return json.loads(self.run(code, *args, **settings).splitlines()[-1])
