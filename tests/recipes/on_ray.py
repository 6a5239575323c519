"""The recipes for Ray. This file's name keeps them out of the usual tests: see scripts/recipes."""

import json
import os
import subprocess
import tempfile

import pytest

from tests.convert.datasets import files, read, records, write
from tests.recipes.page import QUIET, RUNNER, TOKENS, mount_corpus, recipe
from tests.rig.command import MDSFS
from tests.rig.docs import code_blocks
from tests.rig.environment import environment_with
from tests.rig.needs import need

# Ray listens on every interface and looks for the cloud that it runs in, so it gets a network
# with only loopback. The namespace of processes ends the cluster with the test.
ISOLATED = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
PROLOGUE = """
import socket, subprocess
assert [name for _, name in socket.if_nameindex()] == ["lo"]
subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
import ray
ray.init("local", num_cpus=2, include_dashboard=False, object_store_memory=200 << 20)
"""


def run_on_ray(code, tmp_path, peers):
    """Returns the recipe's calls of `train`."""
    need("unshare")
    need("ip")
    recipes = json.dumps({"Ray": code})
    path = f"{MDSFS.parent}:{os.environ['PATH']}"
    as_root = ["--map-root-user"] if os.geteuid() else []
    # Ray puts sockets here, and pytest's own folders are too deep for their names.
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run(
            [*ISOLATED, *as_root, peers.python, "-c", PROLOGUE + RUNNER, recipes],
            env=environment_with(QUIET | {"RAY_TMPDIR": scratch, "PATH": path}),
            cwd=tmp_path,
            check=True,
            timeout=300,
        )
    calls = json.loads((tmp_path / "results.json").read_text())["Ray"]
    assert not isinstance(calls, str), calls
    return calls


@pytest.mark.timeout(400)
def test_ray_tasks_convert_to_the_bytes_of_one_run(tmp_path, mdsfs, peers):
    """The cluster's network has no S3 server, so folders stand in for the bucket."""
    rows = records(8000)
    write(tmp_path / "raw/a.jsonl", rows)
    mdsfs("convert", tmp_path / "raw", tmp_path / "whole", shard_size="16K")
    (code,) = code_blocks("docs/convert.md", "python", "Parts and resuming")
    code = code.replace("s3://bucket", str(tmp_path)).replace(
        "*paths", "*paths, '--shard-size=16K'"
    )
    run_on_ray(code, tmp_path, peers)
    assert list(tmp_path.glob("corpus/shard.00007.*")), "not every part had a section"
    assert files(tmp_path / "corpus") == files(tmp_path / "whole")
    assert read(tmp_path / "corpus") == rows


@pytest.mark.timeout(400)
def test_ray_data_gets_every_sample(tmp_path, moto, mdsfs, module_mount, peers):
    corpus = mount_corpus(tmp_path, moto, mdsfs, module_mount)
    calls = run_on_ray(recipe("Ray Data", "python", corpus), tmp_path, peers)
    assert sorted((index, tokens) for tokens, index in calls) == list(enumerate(TOKENS))
