"""The loader installs alone."""

import subprocess
import sys
from importlib.metadata import distributions

from tests.rig.environment import ROOT, USERS_ENVIRONMENT


def test_a_git_url_gives_a_pure_wheel_that_needs_only_torch_and_numpy(tmp_path):
    command = [sys.executable, "-m", "pip", "install", "-qq", "--no-deps", "--no-compile"]
    command += ["--target", tmp_path, f"git+{ROOT.as_uri()}#subdirectory=loader"]
    subprocess.run(command, env=USERS_ENVIRONMENT, check=True)
    (installed,) = distributions(path=[str(tmp_path)])
    assert (installed.name, installed.requires) == ("mdsfs-loader", ["numpy>=1.26", "torch>=2.3"])
    assert "Tag: py3-none-any" in installed.read_text("WHEEL")
    listing = ["git", "ls-tree", "-r", "--name-only", "HEAD", "mdsfs_loader"]
    committed = subprocess.check_output(listing, cwd=ROOT / "loader", text=True).split()
    assert {str(file) for file in installed.files if ".dist-info" not in str(file)} == set(
        committed
    )
