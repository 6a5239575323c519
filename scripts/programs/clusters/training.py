"""Steers one run of train.py, and checks what it read."""

import json
import shutil
import sys
import zlib
from pathlib import Path

from scripts.programs.clusters.node import ADDRESS, WORK, wait_for
from tests.rig.corpus import Corpus
from tests.rig.faulty import FaultyStore

CORPUS = Corpus(shards=16, per_shard=150, mean_tokens=300)
STEPS = len(CORPUS) // 8
PYTHON = f"""#!/bin/sh
export PYTHONPATH=/checkout/loader:/tools/peers/lib/python3.{sys.version_info.minor}/site-packages
exec /usr/bin/python3 "$@"
"""
"""A `python` that has torch and the loader."""


def start_store() -> FaultyStore:
    """Serves the corpus as s3://bucket/corpus, which the recipes and manifests name."""
    CORPUS.write(WORK / "bucket/corpus")
    return FaultyStore(WORK / "bucket", address=(ADDRESS, 0))


class Training:
    def __init__(self, name: str, allowed: int = 20, script: str = "train.py"):
        self.folder = WORK / name
        self.folder.mkdir()
        self.folder.chmod(0o777)
        shutil.copy(Path(__file__).with_name(script), self.folder / "train.py")
        self.allow(allowed)

    def allow(self, steps: int = STEPS + 1) -> None:
        self._allowed = steps
        (self.folder / "draft").write_text(str(steps))
        (self.folder / "draft").replace(self.folder / "allowed")

    def batches(self) -> list[dict]:
        files = sorted(self.folder.glob("batches.*"))
        return [json.loads(line) for file in files for line in file.read_text().split("\n")[:-1]]

    def wait_until_paused(self, ranks: int = 1) -> None:
        wait_for(lambda: len(self.batches()) >= ranks * self._allowed, f"step {self._allowed}", 900)

    def advance(self, steps: int = 60) -> None:
        """Takes enough steps to need shards that were not read before."""
        self.allow(len(self.batches()) + steps)
        self.wait_until_paused()

    def checkpoint(self) -> dict:
        saved = json.loads((self.folder / "checkpoint").read_text())
        assert saved["step"] == len(self.batches()) < STEPS
        return saved

    def order(self) -> list[list[int]]:
        """The samples of each batch, having checked that each came once, with the right tokens."""
        batches = self.batches()
        read = [pair for b in batches for pair in zip(b["samples"], b["sums"], strict=True)]
        truth = [(i, zlib.crc32(CORPUS.tokens(i).tobytes())) for i in range(len(CORPUS))]
        assert sorted(read) == truth
        return [batch["samples"] for batch in batches]
