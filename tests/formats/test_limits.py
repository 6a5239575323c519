"""Past each limit the refusal is clear, and comes within a cap on memory and processor time."""

import json
import subprocess
import sys

import pytest

from mdsfs.formats.index import parse_index
from tests.formats.indexes import repeated, shard, text_of
from tests.formats.specimens import litdata_index

_CAPPED = """
import os, resource, sys
from mdsfs.errors import DatasetError
from mdsfs.formats.index import parse_index

data = sys.stdin.buffer.read() or bytes((1 << 30) + 1)  # Untouched pages cost nothing.
held = int(open("/proc/self/statm").read().split()[0]) * os.sysconf("SC_PAGE_SIZE")
resource.setrlimit(resource.RLIMIT_AS, (held + (128 << 20),) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (15, 15))
try:
    print(parse_index(data, {}).samples.sum(), "samples")
except DatasetError as error:
    print(error)
"""


def many_columns(count: int, first=0) -> list:
    return [(f"c{number}", "int", 8) for number in range(first, first + count)]


def deep_spec() -> bytes:
    node = '{"type": "builtins.list", "context": "null", "children_spec": ['
    spec = f"[1, {node * 50_000}{']}' * 50_000}]"
    return json.dumps(litdata_index(0, [], [("a", 0, 8)], data_spec=spec)).encode()


CASES = {
    "size": (lambda: b"", "over the limit of 1 GiB"),
    "nesting": (lambda: b'{"shards": [], "x": ' + b"[" * 10**7, "nested too deeply"),
    "nested leaves": (deep_spec, "nested too deeply"),
    "shards": (
        lambda: repeated({"format": "mds", "samples": 1, "raw_data": 0}, 1_000_001),
        "1,000,001 shards, and the limit is 1,000,000",
    ),
    "chunks": (lambda: repeated({"filename": ""}, 1_000_001, "chunks"), "1,000,001 shards"),
    "samples": (
        lambda: repeated(shard("#", samples=10**9, size=2**32 - 2), 101),
        "limit is 100,000,000,000",
    ),
    "columns": (lambda: text_of(shard(columns=many_columns(32_769))), "limit of 32,768"),
    "columns of all shards": (
        lambda: text_of(*(shard(f"{n}", many_columns(20_000, n)) for n in (0, 20_000))),
        "limit of 32,768",
    ),
    "a flood of columns": (lambda: text_of(shard(column_names=["ab"] * 10**7)), "limit of 32,768"),
    "a flood of entries": (lambda: b'{"version":2,"shards":[%b{}]}' % (b"{}," * 10**7), "format"),
    "within every limit": (
        lambda: repeated(shard("part/#", samples=12_000, size=1 << 26), 100_000),
        "1200000000 samples",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_outcome_comes_within_the_caps(case):
    make, outcome = CASES[case]
    done = subprocess.run([sys.executable, "-c", _CAPPED], input=make(), capture_output=True)
    assert done.returncode == 0, done.stderr
    assert outcome in done.stdout.decode()


def test_what_is_just_within_a_limit_is_read():
    columns = [("n" * 255, "int", 8), *many_columns(32_767)]
    data = text_of(shard("b" * 4096, columns, size=2**32 - 2))
    index = parse_index(data[:-1] + b', "x": ' + b"[" * 500 + b"]" * 500 + b"}", {})
    assert len(index.schemas[0].columns) == 32_768
