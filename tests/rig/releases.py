"""The source of earlier releases, from the repository's history."""

import subprocess
from pathlib import Path

from tests.rig.environment import ROOT

LAST_RELEASE = "b1c831c"


def unpack_release(folder: Path, commit: str = LAST_RELEASE) -> Path:
    """Gives the folder. With it as PYTHONPATH, the mdsfs command runs that release."""
    folder.mkdir(parents=True, exist_ok=True)
    archive = subprocess.check_output(["git", "archive", commit, "mdsfs"], cwd=ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
    return folder
