"""Other people's readers, run as the manual has it, read the source's data through a mount."""

import json
import re
import shutil
import subprocess

import numpy as np
import pytest

from tests.recipes.page import CORPUS, FLAT, QUIET, RUNNER, TOKENS, mount_corpus, recipe
from tests.rig.environment import ROOT
from tests.rig.needs import need

IN_ORDER = [
    "LocalDataset",
    "StreamingDataset",
    "WebDataset",
    "Hugging Face datasets",
    "Megatron",
    "torchvision",
    "Grain",
]
IN_PYTHON = [*IN_ORDER, "nanoGPT"]
# StreamingDataset neither ends nor fails on a missing shard: it waits for the file.
MUST_FAIL = [name for name in IN_PYTHON if name != "StreamingDataset"]
pytestmark = pytest.mark.timeout(400)


@pytest.fixture(scope="module")
def corpus(tmp_path_factory, moto, mdsfs, module_mount):
    return mount_corpus(tmp_path_factory.mktemp("corpus"), moto, mdsfs, module_mount)


@pytest.fixture(scope="module")
def partial_copy(corpus, tmp_path_factory):
    """What a reader finds if the mount goes away after its first files: the rest are missing."""
    folder = tmp_path_factory.mktemp("partial")
    first_files = ["dataset.json", "mds/index.json", "mds/shard.000000.mds", "tar/000000.tar"]
    first_files += ["tokens/input_ids/all.idx", "samples/input_ids/000000/0000000000.npy"]
    for name in [*first_files, "values/input_ids/000000/0000000000.bin"]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(corpus / name, folder / name)
    return folder


@pytest.fixture(scope="module")
def results(corpus, partial_copy, peers, tmp_path_factory):
    folder = tmp_path_factory.mktemp("readers")
    recipes = {name: recipe(name, "python", corpus) for name in IN_PYTHON}
    recipes |= {f"partial {name}": recipe(name, "python", partial_copy) for name in MUST_FAIL}
    peers.run(RUNNER, json.dumps(recipes), env=QUIET, cwd=folder, timeout=380)
    return json.loads((folder / "results.json").read_text())


@pytest.fixture(scope="module")
def trained(results):
    def calls(name):
        assert not isinstance(results[name], str), results[name]
        return results[name]

    return calls


@pytest.mark.parametrize("reader", IN_ORDER)
def test_a_reader_gets_every_sample_in_order(trained, reader):
    assert [tokens for (tokens,) in trained(reader)] == TOKENS


def test_a_nanogpt_loop_gets_the_tokens_at_its_offsets(trained):
    calls = trained("nanoGPT")
    assert len(calls) == 100
    assert [tokens for tokens, _ in calls] == [FLAT[start : start + 257] for _, start in calls]


def test_gnu_tar_unpacks_every_value(corpus, tmp_path):
    need("jq")
    script = recipe("GNU tar", "sh", corpus)
    done = subprocess.run(["sh", "-c", script], cwd=tmp_path, capture_output=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, b"")
    unpacked = tmp_path / "unpacked"
    assert len(list(unpacked.iterdir())) == 2 * len(CORPUS)
    for i, tokens in enumerate(TOKENS):
        assert np.load(unpacked / f"{i:010d}.input_ids.npy").tolist() == tokens
        assert (unpacked / f"{i:010d}.id.txt").read_text() == CORPUS.name(i)


def compiled(mount, folder):
    code = (ROOT / "tests/recipes/ids.c").read_text()
    (folder / "ids.c").write_text(code.replace("/mnt/corpus", str(mount)))
    subprocess.run(["gcc", "-Wall", "-Werror", "ids.c", "-o", "ids"], cwd=folder, check=True)
    return folder / "ids"


def test_a_c_program_reads_every_value(corpus, tmp_path):
    command = [compiled(corpus, tmp_path), str(corpus.describe()["num_samples"])]
    lines = subprocess.check_output(command, timeout=60).splitlines()
    assert [[*map(int, line.split())] for line in lines] == TOKENS


def test_no_reader_takes_a_missing_file_for_the_end_of_the_data(results, partial_copy, tmp_path):
    for name in MUST_FAIL:
        assert re.search("FileNotFoundError|AssertionError|ValueError", results[f"partial {name}"])
    need("jq")
    script = recipe("GNU tar", "sh", partial_copy)
    for command in (["sh", "-c", script], [compiled(partial_copy, tmp_path), str(len(CORPUS))]):
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
        assert done.returncode != 0
        assert "No such file" in done.stderr
