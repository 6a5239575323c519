"""The loader installs alone, and trains a JAX model where there is no torch."""

import json
import subprocess
import sys
from importlib.metadata import distributions

import pytest

from tests.rig.corpus import Corpus
from tests.rig.docs import code_blocks
from tests.rig.environment import ROOT, TOOLS, USERS_ENVIRONMENT, environment_with
from tests.rig.needs import need

JAX_PYTHON = TOOLS / "jax/bin/python"
JAX_RUNS = """
import importlib.util, json, os, sys
import jax, jax.numpy as jnp
import mdsfs_loader

assert not importlib.util.find_spec("torch") and not importlib.util.find_spec("mdsfs")

def loss(table, tokens, positions, labels):
    log_odds = jax.nn.log_softmax(table[tokens[:, :-1] % 16])
    picked = jnp.take_along_axis(log_odds, labels[:, 1:, None] % 16, axis=2)[..., 0]
    return -jnp.mean(picked, where=labels[:, 1:] != -100)

def run(crash_at):
    def counted(batch):
        if len(steps) == crash_at:
            raise KeyboardInterrupt
        steps.append(batch["__index__"].tolist())
        return causal_lm(batch)

    steps, names = [], {"params": jnp.zeros((16, 16)), "loss": loss}
    mdsfs_loader.causal_lm = counted
    try:
        exec(sys.argv[1], names)
    except KeyboardInterrupt:
        pass
    assert names["loader"].direct
    return steps, names["params"].tolist()

causal_lm = mdsfs_loader.causal_lm
unbroken = run(None)
os.remove("checkpoint.pkl")
print(json.dumps([unbroken, run(len(unbroken[0]) // 3 + 7), run(None)]))
"""


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    command = [sys.executable, "-m", "pip", "install", "-qq", "--no-deps", "--no-compile"]
    command += ["--target", folder, f"git+{ROOT.as_uri()}#subdirectory=loader"]
    subprocess.run(command, env=USERS_ENVIRONMENT, check=True)
    return folder


def test_the_jax_recipe_trains_and_resumes_as_if_unbroken(target, tmp_path, mount, mdsfs):
    need(JAX_PYTHON.exists(), "JAX: run scripts/setup --all")
    data = Corpus(shards=3, per_shard=60, mean_tokens=40).write(tmp_path / "data")
    mdsfs("scan", data, cache_dir=tmp_path / "cache")
    (code,) = code_blocks("docs/loader.md", "python", "JAX")
    smaller = {"4096": "64", "lanes=64": "lanes=2", "% 1000": "% 5"}
    for large, small in smaller.items():
        code = code.replace(large, small)
    code = code.replace("/mnt/corpus", str(mount(data, cache_dir=tmp_path / "cache")))
    environment = environment_with({"PYTHONPATH": target, "JAX_PLATFORMS": "cpu"})
    printed = subprocess.check_output(
        [JAX_PYTHON, "-c", JAX_RUNS, code], cwd=tmp_path, env=environment
    )
    (steps, params), (_, params_at_crash), (rest, resumed_params) = json.loads(printed)
    assert rest == steps[len(steps) // 3 + 5 :]
    assert resumed_params == params != params_at_crash


def test_a_git_url_gives_a_pure_wheel_that_needs_only_numpy(target):
    (installed,) = distributions(path=[str(target)])
    assert (installed.name, installed.requires) == ("mdsfs-loader", ["numpy>=1.26"])
    assert "Tag: py3-none-any" in installed.read_text("WHEEL")
    listing = ["git", "ls-tree", "-r", "--name-only", "HEAD", "mdsfs_loader"]
    committed = subprocess.check_output(listing, cwd=ROOT / "loader", text=True).split()
    assert {str(file) for file in installed.files if ".dist-info" not in str(file)} == set(
        committed
    )
