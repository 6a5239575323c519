"""Real worker processes, under a --map that remembers, returns too much, or dies."""

import json
import subprocess

import pytest

from tests.convert.datasets import read, write
from tests.rig.command import MDSFS
from tests.rig.needs import need


@pytest.fixture
def run(tmp_path, mdsfs):
    def convert(code, rows, **options):
        (tmp_path / "user.py").write_text(code)
        write(tmp_path / "in.jsonl", rows)
        return mdsfs("convert", "in.jsonl", "out", map="user:f", cwd=tmp_path, **options)

    return convert


def test_a_map_that_drops_repeats_loses_nothing_to_the_first_look(run, out):
    code = "seen = set()\nf = lambda r: None if r['n'] in seen else seen.add(r['n']) or r"
    done = run(code, [{"n": n // 2} for n in range(600)], workers=1)
    assert read(out) == [{"n": n} for n in range(300)]
    assert "600 records in, 300 samples out" in done.stdout


@pytest.mark.parametrize(
    ("ending", "message"),
    [
        ("sys.exit(0)", "in.jsonl, line 301: --map raised SystemExit"),
        ("ctypes.string_at(0)", "died (Segmentation fault), probably in --map"),
        ("os._exit(3)", "exited with status 3"),
    ],
)
def test_a_map_that_ends_its_worker_is_located(run, ending, message):
    code = f"import ctypes, os, sys\nf = lambda r: {ending} if r['n'] == 300 else r"
    done = run(code, [{"n": n} for n in range(2000)], workers=2, check=False)
    assert done.returncode == 1
    assert message in done.stderr
    lines = [int(part.split()[0].strip(":")) for part in done.stderr.split("line ")[1:]]
    assert lines[0] <= 301 <= lines[-1] < 1000


@pytest.mark.parametrize(("records", "each"), [(6000, 1), (2, 3000)])
def test_memory_does_not_follow_what_a_map_returns(tmp_path, out, records, each):
    need("time")
    code = f"f = lambda r: (r | {{'k': k, 'data': bytes(100_000)}} for k in range({each}))"
    (tmp_path / "user.py").write_text(code)
    write(tmp_path / "in.jsonl", [{"n": n} for n in range(records)])
    words = ["convert", "in.jsonl", out, "--map=user:f", "--shard-size=8M", "--workers=2", "--json"]
    done = subprocess.run(
        ["time", "-f", "%M", MDSFS, *words], cwd=tmp_path, capture_output=True, check=True
    )
    assert json.loads(done.stdout)["num_samples"] == 6000
    assert int(done.stderr.split()[-1]) < 300_000, "the samples have 600,000 KB"
