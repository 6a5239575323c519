"""From the command to the first sample, and what a command imports."""

import re
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

from scripts.benchmark.bench import plan
from scripts.benchmark.runs import check_sums, cpu_seconds, memory_mib, time_command
from scripts.benchmark.sheet import time_ratios
from tests.rig.command import MDSFS
from tests.rig.environment import environment_with
from tests.rig.peers import PEERS_PYTHON

WITH_TORCH = "mdsfs, and the reader imports torch"

_OURS = """
import numpy
tokens = numpy.load(sys.argv[1])
"""
_LITDATA = """
import litdata
dataset = litdata.StreamingDataset(sys.argv[1], cache_dir=sys.argv[2], shuffle=True)
tokens = next(iter(dataset))["input_ids"]
"""
_LAST = "print(time.monotonic(), tokens.sum(), flush=True); os._exit(0)"

_OTHER_STORES = re.compile(
    r"mdsfs\.stores\.(azure|gcs|hdfs|http|hub|web_\w+|zip)|mdsfs\.formats\.litdata"
    r"|azure|google\.auth|huggingface_hub|pyarrow|fsspec"
)


def _first_sample(bench, start: float, program: str, *args):
    code = "\n".join(["import os, sys, time", program, _LAST])
    run, printed = time_command([PEERS_PYTHON, "-c", code, *args])
    end, total = printed.split()[-2:]
    check_sums([int(total)], bench.data.sums(), count=1)
    return replace(run, seconds=float(end) - start)


def _imported(log: str) -> set[str]:
    """The modules that a log written under PYTHONVERBOSE names."""
    modules = set(re.findall(r"^import '([\w.]+)'", log, re.MULTILINE))
    assert "mdsfs" in modules, log
    return modules


def _heavy_imports(*args) -> int:
    env = environment_with({"PYTHONVERBOSE": "1"})
    done = subprocess.run([MDSFS, *args], env=env, capture_output=True, text=True, check=True)
    return len(_imported(done.stderr) & {"boto3", "numpy"})


def measure(bench, sheet):
    source, peers = bench.corpus_url(), bench.in_store(bench.data.by_peers() / "litdata-zstd")
    first = Path(plan(), "samples/input_ids/000000/0000000000.npy")
    mounting = []

    def ours(program=_OURS):
        start = time.monotonic()
        with bench.mount(source) as mount:
            mounting.append(time.monotonic() - start)
            run = _first_sample(bench, start, program, mount / first)
            return replace(
                run, daemon_cpu=cpu_seconds(mount.pid), daemon_memory=memory_mib(mount.pid)
            )

    def litdata():
        with bench.folder() as cache:
            return _first_sample(bench, time.monotonic(), _LITDATA, peers, cache)

    litdata()  # Untimed, so that its modules are compiled and in the page cache, as ours are next.
    with bench.mount(source, env={"PYTHONVERBOSE": "1"}) as mount:
        mount.sample("input_ids", 0).read_bytes()
        foreign = [name for name in _imported(mount.log) if _OTHER_STORES.match(name)]
        heavy = _heavy_imports("--help") + _heavy_imports("status", mount.path)

    runs = bench.alternate(
        {"mdsfs": ours, "litdata zstd": litdata, WITH_TORCH: lambda: ours("import torch" + _OURS)}
    )
    sheet.table("To the first shuffled sample, cold store", "s", runs)
    ratios = time_ratios(runs["mdsfs"], runs["litdata zstd"])
    sheet.figure("First sample, time against litdata", ratios, "×", "≤", 1)
    ratios = time_ratios(runs[WITH_TORCH], runs["litdata zstd"])
    sheet.figure("The same, if our reader imports torch as well", ratios, "×")
    sheet.figure("Mounting from S3", mounting, "s")
    print("  modules of other stores:", *foreign or ["none"], file=sys.stderr)
    sheet.figure("Modules of other stores or of LitData that it loads", [len(foreign)], "", "=", 0)
    sheet.figure("Imports of boto3 or numpy by `--help` and `status`", [heavy], "", "=", 0)
