"""The guides' recipes that need no model. tests/recipes runs the others."""

import io
import json
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.rig.command import MDSFS
from tests.rig.corpus import Corpus
from tests.rig.docs import code_blocks
from tests.rig.environment import ROOT, environment_with
from tests.rig.mds import write_mds

LOADER, PRETRAINING = "docs/loader.md", "docs/pretraining.md"
FINE_TUNING, IMAGES = "docs/fine-tuning.md", "docs/images.md"
TESTED = {
    LOADER: [
        "The loader",
        "A torchrun loop",
        "A validation loss for each source",
        "Hugging Face's Trainer",
        "Lightning",
        "JAX",
    ],
    PRETRAINING: ["From text to batches", "Mixing sources", "When the loss spikes"],
    FINE_TUNING: [
        "From conversations to batches",
        "Fine-tuning with a loss mask",
        "Batching by length",
    ],
    IMAGES: ["Images with latents"],
}
SMALLER = {"length=4096": "length=64", "lanes=64": "lanes=4", "=1000000": "=113", "0.99": "0.9"}
SOURCES = [Corpus(3, 400, mean_tokens=40, seed=1), Corpus(3, 300, mean_tokens=40, seed=2)]
DOCUMENTS = [corpus.tokens(i).tolist() for corpus in SOURCES for i in range(len(corpus))]


def scaled_down(text, **mounts):
    for large, small in (SMALLER | {f"/mnt/{name}": path for name, path in mounts.items()}).items():
        text = text.replace(large, str(small))
    return text


def on_two_ranks(code):
    """Returns, for each rank, the arguments of each call of `train_step`."""
    import os
    from unittest.mock import patch

    ranks = [[], []]
    for rank, calls in enumerate(ranks):
        names = {"rank": rank, "world_size": 2, "done": 0}
        names["train_step"] = lambda *given, calls=calls: calls.append(plain(list(given)))  # noqa: F821
        with patch.dict(os.environ, RANK=str(rank), WORLD_SIZE="2"):
            exec(code, names)
    return ranks


@pytest.fixture(scope="module")
def corpus(mdsfs, module_mount, tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus")
    sources = [source.write(folder / str(number)) for number, source in enumerate(SOURCES)]
    (folder / "leaked.txt").write_text("3\n5\n")
    mdsfs("scan", *sources, cache_dir=folder / "cache")
    return module_mount(*sources, cache_dir=folder / "cache", lists_dir=folder)


@pytest.mark.parametrize("page", TESTED)
def test_every_block_of_a_guide_is_under_a_heading_that_a_test_runs(page):
    blocks = [code for heading in TESTED[page] for code in code_blocks(page, "python", heading)]
    assert blocks == code_blocks(page, "python")


def test_the_loader_reads_every_path_of_the_table_to_its_end(corpus, load):
    table = (ROOT / PRETRAINING).read_text().partition("| For |")[2].partition("\n\n")[0]
    paths = re.findall(r"`((?:select|packed|shuffled)/\S+)`", table)
    assert len(paths) >= 8
    for folder in (corpus / scaled_down(path) for path in paths):
        given = np.concatenate([batch["__index__"] for batch in load(folder, 100)[0]])
        assert sorted(given) == sorted(np.load(folder / "order.npy")) != [], folder


def test_each_image_comes_once_with_its_caption_and_latents(tmp_path, point, with_torch):
    def jpeg(i):
        Image.new("RGB", (8 + i % 3, 8), (i, 255 - i, 0)).save(
            file := io.BytesIO(), "JPEG", quality=98
        )
        return file.getvalue()

    count = 129
    rows = ({"image": jpeg(i), "caption": f"n°{i}"} for i in range(count))
    write_mds(tmp_path / "images", {"image": "jpeg", "caption": "str"}, rows)
    encode, code = code_blocks(IMAGES, "python", "Images with latents")
    (tmp_path / "encode.py").write_text(encode)
    model = "import numpy as np\nvae = lambda image: np.asarray(image, np.float16)[:2]\n"
    (tmp_path / "my_model.py").write_text(model)
    (commands,) = code_blocks(IMAGES, "sh", "Images with latents")
    commands = scaled_down(commands, images=point).replace("s3://bucket/", "")
    environment = environment_with({"PATH": f"{MDSFS.parent}:/usr/bin:/bin"})
    subprocess.run(["sh", "-ec", commands], cwd=tmp_path, env=environment, check=True, timeout=100)
    ranks = with_torch(on_two_ranks, scaled_down(code, images=point))
    assert list(map(len, ranks)) == [3, 3]
    samples = [row for lists in ranks[0] + ranks[1] for row in zip(*lists, strict=True)]
    assert sorted(int(caption[2:]) for _, caption, _ in samples) == list(range(count))
    for image, caption, found in samples:
        i = int(caption[2:])
        assert image.shape == (3, 8, 8 + i % 3)
        np.testing.assert_allclose(image[:, 0, 0].astype(int), (i, 255 - i, 0), atol=3)
        latent = np.asarray(Image.open(io.BytesIO(jpeg(i))), np.float16)[:2]
        np.testing.assert_array_equal(found, latent, strict=True)


def test_batching_by_length_repeats_no_document_and_pads_little(corpus, with_torch):
    (code,) = code_blocks(FINE_TUNING, "python", "Batching by length")
    ranks = with_torch(on_two_ranks, scaled_down(code, corpus=corpus))
    assert list(map(len, ranks)) == [64, 64]
    rows = [row for calls in ranks for (batch,) in calls for row in batch]
    unused = sorted(DOCUMENTS)
    for row in rows:
        unused.remove(np.trim_zeros(row, "b").tolist())
    # Unsorted batches of these lengths would be two thirds padding.
    assert sum(map(np.count_nonzero, rows)) > 0.85 * sum(map(len, rows))


def go_round_a_spike(start, code, saved_after):
    import contextlib
    import io

    steps, printed = [], io.StringIO()
    exec(start, names := {"spike": 5, "train_step": steps.append})
    whole = [(inputs, names["loader"].state_dict()) for inputs in names["loader"]]
    with contextlib.redirect_stdout(printed):
        exec(code, names | {"state": whole[saved_after][1]})
    return plain([inputs for inputs, _ in whole]), plain(steps), printed.getvalue()  # noqa: F821


@pytest.mark.parametrize("saved_after", [2, 4])
def test_the_batch_of_a_spike_is_found_and_skipped(corpus, with_torch, mdsfs, saved_after):
    start, code = (
        scaled_down(code_blocks(page, "python", heading)[0], corpus=corpus)
        for page, heading in ((LOADER, "The loader"), (PRETRAINING, "When the loss spikes"))
    )
    whole, resumed, printed = with_torch(go_round_a_spike, start, code, saved_after)
    np.testing.assert_equal(resumed, whole[saved_after + 1 : 5] + whole[6:])
    commands = [line.split() for line in printed.splitlines()]
    rows = Path(commands[0][2].partition("/shuffled")[0], "samples/input_ids/000000")
    found = [np.load(rows / f"{int(command[-1]):010d}.npy") for command in commands]
    np.testing.assert_equal(found, whole[5]["input_ids"])
    assert str(found[0][0]) in mdsfs(*commands[0][1:]).stdout


def test_batch_files_alone_give_each_row_once(corpus, with_torch):
    start = code_blocks(LOADER, "python", "The loader")[0]
    (loop,) = code_blocks("docs/frameworks.md", "python", "Without the loader")
    code = scaled_down(start + loop, corpus=corpus)
    ranks = with_torch(on_two_ranks, code)
    info = json.loads((corpus / "select/slice=0:0.9/packed/length=64/dataset.json").read_text())
    given = [i for calls in ranks for (batch,) in calls for i in batch["__index__"]]
    assert sorted(given) == list(range(info["num_samples"]))
