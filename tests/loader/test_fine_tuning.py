"""The manual's recipe for fine-tuning with a loss mask."""

from collections import Counter
from itertools import pairwise

import numpy as np

from tests.rig.docs import code_blocks
from tests.rig.mds import write_mds


def run_recipe(code):
    batches = []
    exec(code, {"train_step": batches.append})
    return plain(batches)  # noqa: F821


def test_each_epoch_trains_on_every_answer_once_and_on_no_prompt(
    with_torch, mount, mdsfs, tmp_path
):
    draw, examples = np.random.default_rng(0), []
    for length in [4096, 4097, 9000, *draw.integers(2, 1500, 200)]:
        ids = draw.integers(3, 50_000, length)
        labels = np.where(np.arange(length) < draw.integers(1, length), -100, ids)
        examples.append({"input_ids": ids, "labels": labels})
    columns = {"input_ids": "ndarray:uint16", "labels": "ndarray:int32"}
    source = write_mds(tmp_path / "chat", columns, examples, per_shard=70)
    mdsfs("scan", source, cache_dir=tmp_path / "cache")
    mounted = mount(source, cache_dir=tmp_path / "cache")
    (code,) = code_blocks("docs/fine-tuning.md", "python", "Fine-tuning with a loss mask")
    batches = with_torch(run_recipe, code.replace("/mnt/chat", str(mounted.path)))

    seen = Counter()
    for batch in batches:
        ids, labels = batch["input_ids"].ravel(), batch["labels"].ravel()
        for a, b in pairwise([*np.flatnonzero(batch["position_ids"] == 0), len(ids)]):
            if ids[a:b].any() or (labels[a:b] != -100).any():  # The rest is padding.
                seen[(*ids[a:b].tolist(), *labels[a:b].tolist())] += 1
    kept = [example for example in examples if len(example["input_ids"]) <= 4096]
    assert seen == {(*e["input_ids"].tolist(), *e["labels"].tolist()): 3 for e in kept}
