"""`mdsfs stats`, held against numpy over the writer's input."""

import json
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest

from mdsfs.scan.statistics import statistics
from tests.formats.specimens import chunk, litdata_index
from tests.rig.mds import write_index, write_mds, write_shard
from tests.views.flat import scan, with_context, with_opened

COLUMNS = {"ids": "ndarray:int32", "label": "int16", "te\x1bxt": "str"}
PERCENTS = {"min": 0, "p10": 10, "p50": 50, "p90": 90, "p99": 99, "max": 100}


def percentiles(lengths):
    return {k: np.percentile(lengths, p, method="inverted_cdf") for k, p in PERCENTS.items()}


def assert_lengths(figures, lengths):
    assert figures["lengths"] == percentiles(lengths)
    assert figures["mean"] == pytest.approx(np.mean(lengths))
    bars = figures["histogram"]
    counts = [sum(bar["from"] <= n <= bar["to"] for n in lengths) for bar in bars]
    assert [bar["samples"] for bar in bars] == counts and sum(counts) == len(lengths)


def test_each_source_and_the_total(tmp_path, faulty, mdsfs):
    draw = np.random.default_rng(0)
    lengths = [draw.integers(0, 300, 50).tolist(), [*draw.integers(1, 9, 20).tolist(), 70_001]]
    for n, (name, low) in enumerate((("a", -5), ("b", 100))):
        rows = [
            {"ids": np.arange(low, low + size), "label": 1, "te\x1bxt": "é" * (size % 7)}
            for size in lengths[n]
        ]
        write_mds(tmp_path / "data" / name, COLUMNS, rows, per_shard=[10, 0, 40])
    bad = [{"ids": b"\x04\x09"}]
    folder = tmp_path / "data/c"
    write_index(folder, [write_shard(folder, "0.mds", {"ids": "ndarray:int32"}, bad)])
    store, options = faulty(tmp_path / "data"), {"cache_dir": tmp_path / "cache"}

    before = json.loads(mdsfs("stats", store / "*", json=True, **options).stdout)
    assert not before["scanned"] and f"`mdsfs scan '{store.url}/*' --cache-dir" in before["advice"]
    assert [source["samples"] for source in before["sources"]] == [50, 21, 1]
    on_disk = sum(path.stat().st_size for path in store.folder.rglob("*.mds"))
    assert before["total"]["raw_bytes"] == before["total"]["stored_bytes"] == on_disk
    ids, label, _ = before["total"]["columns"].values()
    assert (ids["samples"], ids["tokens"], ids["lengths"]) == (72, None, None)
    assert (label["samples"], label["bytes"], label["lengths"]["p50"]) == (71, 142, 2)
    assert "run `mdsfs scan" in mdsfs("stats", store / "*", **options).stdout and not store.gets()

    scan(store / "*", options["cache_dir"])
    store.requests.clear()
    after = json.loads(mdsfs("stats", store / "*", json=True, **options).stdout)
    assert after["scanned"] and after["advice"] is None and not store.gets()
    both = lengths[0] + lengths[1]
    extremes = [(-5, max(lengths[0]) - 6), (100, 70_100), (-5, 70_100)]
    parts = [*after["sources"][:2], after["total"]]
    for part, sizes, extreme in zip(parts, [*lengths, both], extremes, strict=True):
        ids, _, text = part["columns"].values()
        assert (ids["tokens"], ids["bytes"], ids["unit"]) == (sum(sizes), 4 * sum(sizes), "tokens")
        assert (ids["smallest"], ids["largest"]) == extreme
        assert_lengths(ids, sizes)
        assert_lengths(text, [2 * (size % 7) for size in sizes])
    assert list(after["sources"][2]["columns"]) == ["ids"]
    assert after["total"]["columns"]["ids"]["malformed"] == 1

    said = mdsfs("stats", store / "*", **options).stdout
    assert f"{sum(both):,}" in said and "-5 to 70,100" in said and "#" * 40 in said
    assert "65,536 to 131,071" in said and "\x1b" not in said and "te\\x1bxt" in said


@pytest.mark.parametrize(
    ("encoding", "first"), [("ndarray:uint16", "input_ids"), ("bytes", "text")]
)
def test_tokens_or_else_the_largest_column_come_first(tmp_path, mdsfs, encoding, first):
    ids = (lambda n: [7] * n) if first == "input_ids" else bytes
    rows = [{"id": "x" * n, "input_ids": ids(n), "text": "word " * n} for n in range(1, 41)]
    write_mds(tmp_path / "data", {"id": "str", "input_ids": encoding, "text": "str"}, rows)
    scan(tmp_path / "data", tmp_path / "cache")
    said = mdsfs("stats", tmp_path / "data", cache_dir=tmp_path / "cache").stdout
    _, figures, histogram, others = said.split("\n\n")
    assert figures.startswith(f"{first}, with lengths in") and "#" in histogram
    assert "#" not in others
    assert others.splitlines()[2].split()[:5] == ["id", "40", "820", "B", "20.5"]


def test_litdata_gives_its_tokens_without_a_scan(tmp_path):
    stored = chunk(bytes(6), bytes(4))
    index = litdata_index(
        0, ["no_header_numpy:5"], [("c", 2, len(stored))], item_loader="TokensLoader"
    )
    index["chunks"][0]["dim"] = 5
    (tmp_path / "index.json").write_text(json.dumps(index))

    async def count(context):
        return statistics(context.dataset, None)["total"]["columns"]["tokens"]

    found = with_context(count, tmp_path, tmp_path / "cache")
    assert (found["tokens"], found["bytes"], found["mean"], found["lengths"]) == (5, 10, 2.5, None)


def test_long_values_are_exact_and_memory_does_not_grow_with_the_samples(tmp_path):
    def sizes(shard):
        return np.random.default_rng(shard).integers(0, 1 << 31, 10_000).astype(np.uint32)

    fake_scan = SimpleNamespace(
        differing=(),
        open_files=len,
        sizes=lambda shard, _: SimpleNamespace(value_sizes=sizes(shard)),
    )

    async def measure(opened):
        tracemalloc.start()
        try:
            return statistics(opened.dataset, fake_scan), tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    entry = write_shard(tmp_path, "0.mds", {"x": "bytes"}, [{"x": b""}] * 10_000)
    peaks = []
    for shards in (4, 200):
        named = [
            entry | {"raw_data": entry["raw_data"] | {"basename": f"{n}"}} for n in range(shards)
        ]
        found, peak = with_opened(measure, write_index(tmp_path, named), tmp_path / "cache")
        truth = np.concatenate([sizes(shard) for shard in range(shards)])
        assert found["total"]["columns"]["x"]["lengths"] == percentiles(truth)
        peaks.append(peak)
    assert peaks[1] < 1.1 * peaks[0]
