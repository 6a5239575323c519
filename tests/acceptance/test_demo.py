"""The demo runs to its end and cleans up, and the lines that it offers work."""

import re
import subprocess
import sys

import numpy as np
import pytest

from scripts.programs.demo import CORPUS
from tests.rig.environment import ROOT, environment_with
from tests.rig.mounts import mount_points
from tests.rig.needs import need


@pytest.fixture(scope="module")
def kept(tmp_path_factory):
    return tmp_path_factory.mktemp("demo") / "it's kept"


@pytest.fixture(scope="module")
def output(tmp_path_factory, kept):
    need("fuse")
    temporary = tmp_path_factory.mktemp("temporary")
    done = subprocess.run(
        [sys.executable, "-m", "scripts.programs.demo", kept],
        cwd=ROOT,
        env=environment_with({"TMPDIR": temporary}),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert list(temporary.iterdir()) == []
    return done.stdout


def test_the_demo_shows_that_only_what_is_read_is_fetched(output):
    fetches = [line for line in output.splitlines() if line.startswith("Fetched so far")]
    assert "shard" not in fetches[0]
    assert "shard.00002.mds.zstd" in fetches[1]
    assert "shard.00000" not in fetches[-1]


def test_its_last_lines_print_a_packed_batch_when_pasted(output, kept):
    lines = output.split("\n\n")[-1]
    done = subprocess.run(["sh", "-ec", lines], cwd="/", capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert kept / "mount" not in mount_points()
    # numpy prints the first and last three tokens of each row.
    runs = re.findall(r"\[ *(\d+ +\d+ +\d+) \.\.\. +(\d+ +\d+ +\d+)\]", done.stdout)
    assert len(runs) == 4, done.stdout
    tokens = np.concatenate([np.append(CORPUS.tokens(i), 0) for i in range(len(CORPUS))])
    for first, last in runs:
        expected = zip((0, 1, 2, 509, 510, 511), f"{first} {last}".split(), strict=True)
        assert np.all([tokens[at : at - 512] == int(token) for at, token in expected], 0).any()
