"""The demo runs to its end, and cleans up."""

import subprocess
import sys

from tests.rig.environment import ROOT, environment_with
from tests.rig.needs import need


def run(module, *args, folder):
    need("fuse")
    done = subprocess.run(
        [sys.executable, "-m", module, *args],
        cwd=ROOT,
        env=environment_with({"TMPDIR": folder}),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert list(folder.iterdir()) == []
    return done.stdout


def test_the_demo_shows_that_only_what_is_read_is_fetched(tmp_path):
    output = run("scripts.programs.demo", folder=tmp_path)
    fetches = [line for line in output.splitlines() if line.startswith("Fetched so far")]
    assert "shard" not in fetches[0]
    assert "shard.00002.mds.zstd" in fetches[1]
    assert "shard.00000" not in fetches[-1]
