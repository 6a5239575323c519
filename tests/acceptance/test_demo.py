"""The README's first example works, and so do the demo and the lines that it offers."""

import re
import subprocess
import sys

import numpy as np
import pytest

from tests.convert.datasets import read
from tests.rig.command import MDSFS
from tests.rig.docs import code_blocks
from tests.rig.environment import ROOT, environment_with
from tests.rig.mounts import mount_points, unmount_lazily
from tests.rig.needs import need

PAGES = sorted(ROOT.glob("docs/*.md"))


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
    fetches = [line for line in output.splitlines() if line.startswith("Shards fetched so far")]
    assert [line.count(".mds.zstd") for line in fetches] == [0, 1, 2]
    assert "(8, 512)" in output


def test_its_last_lines_print_a_packed_batch_when_pasted(output, kept):
    lines = output.split("\n\n")[-1]
    done = subprocess.run(["sh", "-ec", lines], cwd="/", capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert kept / "mount" not in mount_points()
    # numpy prints the first and last three tokens of each row.
    runs = re.findall(r"\[ *(\d+ +\d+ +\d+) \.\.\. +(\d+ +\d+ +\d+)\]", done.stdout)
    assert len(runs) == 4, done.stdout
    pages = [ROOT / "docs" / sample["path"] for sample in read(kept / "corpus")]
    assert sorted(pages) == PAGES
    tokens = np.concatenate([[*page.read_bytes(), 256] for page in pages] + [[256] * 512])
    for first, last in runs:
        expected = zip((0, 1, 2, 509, 510, 511), f"{first} {last}".split(), strict=True)
        assert np.all([tokens[at : at - 512] == int(token) for at, token in expected], 0).any()


def test_the_readme_goes_from_text_to_packed_batches(tmp_path, peers):
    need("fuse")
    for name in "docs", "scripts":
        (tmp_path / name).symlink_to(ROOT / name)
    (trying,) = code_blocks("docs/install.md", "sh", "Trying it")
    mounting = code_blocks("README.md", "sh")[1].replace("s3://bucket/", "build/")
    commands, program = (
        "".join(blocks).replace("/tmp/corpus", "mount")
        for blocks in (
            [trying, "mdsfs unmount mount\n", mounting],
            code_blocks("README.md", "python"),
        )
    )
    environment = environment_with({"PATH": f"{MDSFS.parent}:/usr/bin:/bin"})
    try:
        subprocess.run(["sh", "-ec", commands], cwd=tmp_path, env=environment, check=True)
        printed = peers.run(program, cwd=tmp_path)
    finally:
        unmount_lazily(tmp_path / "mount")
    rows = sum(map(int, re.findall(r"torch.Size\(\[(\d), 512\]\)", printed)))
    assert rows == -(-sum(page.stat().st_size + 1 for page in PAGES) // 512)
