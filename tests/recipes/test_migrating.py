"""The migration guide's code: the peers' loaders before, and a mount after, give the same data."""

import json
import re
import shlex
from collections import Counter

import pytest

from tests.rig.corpus import Corpus
from tests.rig.docs import code_blocks
from tests.rig.environment import ROOT

pytestmark = pytest.mark.timeout(500)

PAGE = "docs/migrating.md"
HEADINGS = ["From mosaicml-streaming", "From litdata"]
SOURCES = {
    "web": Corpus(shards=3, per_shard=60, mean_tokens=300, seed=1),
    "code": Corpus(shards=2, per_shard=20, mean_tokens=300, seed=2),
}
TOKENS = 20_000

RUNNER = """
import json, sys

results = {"rows": []}
for code in json.loads(sys.argv[1]):
    rows = []
    exec(code, globals() | {"train": lambda batch: rows.extend(row.tolist() for row in batch)})
    results["rows"].append(rows)
"""
WRITE_TOKENS = f"""
import numpy, torch
from litdata import TokensLoader
from litdata.streaming import Cache

cache = Cache("bucket/tokens", chunk_size=3000, item_loader=TokensLoader())
for number, document in enumerate(numpy.array_split(numpy.arange(1, {TOKENS} + 1), 37)):
    cache[number] = torch.tensor(document, dtype=torch.int32)
cache.done()
cache.merge()
"""
LIST_ARGUMENTS = """
import inspect, litdata, streaming
from litdata.streaming.item_loader import ParquetLoader

def arguments(*callables):
    found = (p for one in callables for p in inspect.signature(one).parameters.values())
    return [p.name for p in found if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]

results["arguments"] = [
    arguments(streaming.StreamingDataset.__init__, streaming.Stream),
    arguments(
        litdata.StreamingDataset.__init__,
        litdata.CombinedStreamingDataset.__init__,
        litdata.StreamingDataLoader.__init__,
        litdata.TokensLoader,
        ParquetLoader,
        litdata.train_test_split,
    ),
]
"""
REPORT = "print(json.dumps(results))"


@pytest.fixture(scope="module")
def runs(peers, module_mount, tmp_path_factory):
    """For each heading: the rows before, the rows after, and the peer's argument names."""
    folder = tmp_path_factory.mktemp("migrating")
    for name, corpus in SOURCES.items():
        corpus.write(folder / "bucket" / name)

    def local(text):
        return text.replace("s3://bucket", f"{folder}/bucket").replace("/mnt/", f"{folder}/")

    befores, afters = zip(*(code_blocks(PAGE, "python", name) for name in HEADINGS), strict=True)
    program = WRITE_TOKENS + RUNNER + LIST_ARGUMENTS + REPORT
    before = peers.json(program, json.dumps([*map(local, befores)]), cwd=folder, timeout=300)

    for command in code_blocks(PAGE, "sh"):
        words = shlex.split(local(command))[2:]
        paths = [word for word in words if word.startswith("/")]
        module_mount(*words[len(paths) :], *paths[:-1], mountpoint=paths[-1])
    reader = "from mdsfs_loader import Loader"
    after = peers.json(reader + RUNNER + REPORT, json.dumps([*map(local, afters)]), timeout=150)
    results = zip(before["rows"], after["rows"], before["arguments"], strict=True)
    return dict(zip(HEADINGS, results, strict=True))


def test_a_mix_has_the_same_size_and_shares_as_streamings(runs):
    before, after, _ = runs["From mosaicml-streaming"]
    source_of = {
        tuple(corpus.tokens(index).tolist()): name
        for name, corpus in SOURCES.items()
        for index in range(len(corpus))
    }
    for rows in (before, after):
        assert Counter(source_of[tuple(row)] for row in rows) == {"web": 140, "code": 60}


def test_packed_rows_are_litdatas_blocks_and_the_tokens_that_it_drops(runs):
    before, after, _ = runs["From litdata"]
    assert sorted(before) == sorted(row for row in after if all(row))
    assert sorted(token for row in after for token in row if token) == [*range(1, TOKENS + 1)]
    assert len(after) > len(before) > 0


@pytest.mark.parametrize("heading", HEADINGS)
def test_every_argument_of_the_peers_is_in_the_tables(runs, heading):
    section = (ROOT / PAGE).read_text().partition(f"## {heading}")[2].partition("\n## ")[0]
    tables = "".join(re.findall(r"^\|.*", section, re.MULTILINE))
    names = set(runs[heading][2]) - {"self"}
    assert len(names) > 20
    assert {name for name in names if f"`{name}`" not in tables} == set()
