"""Follows docs/inspecting.md from the scan to training, with the page's own code."""

import json
import subprocess

import numpy as np

from tests.cli.word_tokenizer import TOKENIZER
from tests.rig.command import MDSFS
from tests.rig.docs import code_blocks
from tests.rig.environment import environment_with
from tests.rig.mds import write_mds

PAGE = "docs/inspecting.md"
RECORD = """
seen = []
train_step = lambda batch: seen.extend(batch["__index__"].tolist())
"""


def test_from_a_query_to_training(tmp_path, minio, point, peers):
    draw = np.random.default_rng(0)
    documents = [draw.integers(1, 4, draw.integers(1, 300)) for _ in range(400)]
    for n in range(0, 400, 9):
        documents[n][-1] = 50256
    rows = [{"id": f"document-{n}", "input_ids": ids} for n, ids in enumerate(documents)]
    columns = {"id": "str", "input_ids": "ndarray:uint16"}
    data = write_mds(tmp_path / "data", columns, rows, per_shard=100, compression="zstd")
    source = minio.upload(data)
    (tmp_path / "lists").mkdir()
    (tmp_path / "tokenizer.json").write_text(json.dumps(TOKENIZER))

    def localised(code):
        for theirs, ours in (
            ("s3://bucket/corpus", source.url),
            ("/mnt/corpus", point),
            ("/srv/lists", tmp_path / "lists"),
            ("openai-community/gpt2", tmp_path / "tokenizer.json"),
        ):
            code = code.replace(theirs, str(ours))
        return code

    (commands,) = code_blocks(PAGE, "sh")
    said = subprocess.run(
        ["bash", "-ec", f'mdsfs() {{ "{MDSFS}" "$@"; }}\n{localised(commands)}'],
        env=environment_with(
            {"MDSFS_ENDPOINT_URL": source.endpoint, "MDSFS_CACHE_DIR": str(tmp_path / "cache")}
        ),
        stdout=subprocess.PIPE,
        text=True,
        timeout=100,
        check=True,
    ).stdout
    assert "indexed 'id': no duplicates" in said and f"{sum(map(len, documents)):,}" in said
    assert " ".join(("", "the", "cat", "sat")[n] for n in documents[17]) in said
    assert json.loads(said.splitlines()[-1]) == {
        "id": "document-17",
        "input_ids": documents[17].tolist(),
    }

    (loop,) = code_blocks(PAGE, "python", "From a query to training")
    seen = peers.json(f"{RECORD}\n{localised(loop)}\nprint(seen)")
    wanted = [n for n, ids in enumerate(documents) if len(ids) >= 64 and 50256 not in ids]
    assert sorted(seen) == wanted != seen and 200 < len(wanted) < 350
