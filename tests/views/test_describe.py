"""The pieces that the views describe, held against the bytes that they read."""

import json
import random
import struct

import numpy as np
import pytest
import trio

from mdsfs.errors import MalformedError
from mdsfs.views import pieces as pieces_module
from mdsfs.views.pieces import LITERAL, MISSING, ZEROS
from mdsfs.views.samples import values
from mdsfs.views.tar import folder as tar
from tests.rig.corpus import Corpus
from tests.rig.mds import write_index, write_shard
from tests.views.flat import scan, with_tree

COLUMNS = {
    "text": "str",
    "label": "int",
    "fixed": "ndarray:uint8:3,5",
    "tokens": "ndarray:uint16",
    "points": "ndarray:float64",
    "any": "ndarray",
    "image": "pil",
    "broken": "ndarray:int32",
}
SHARDS = [17, 0, 12, 1, 25]
PLAN = "shuffled/seed=5,lanes=3,window=2/"


def sample(i, draw):
    return {
        "text": "é" * draw.randrange(4),
        "label": -i,
        "fixed": np.arange(i, i + 15).reshape(3, 5),
        "tokens": np.arange(draw.choice([0, 1, 9, 10, 99, 100, 1234])),
        "points": np.full((i % 3 + 1, 2), i / 7),
        "any": np.arange(i % 5 + 1, dtype=np.int32 if i < 35 else draw.choice(["u1", "f4"])),
        "image": struct.pack("<III", 2, i, 1) + b"L" + bytes([i]) * 2 * i,
        "broken": b"\xff" if i == 20 else [i],
    }


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Sample 20 has a malformed value, and shard 3 lacks the text."""
    folder, draw, entries = tmp_path_factory.mktemp("described"), random.Random(0), []
    for k, count in enumerate(SHARDS):
        columns = {name: kind for name, kind in COLUMNS.items() if (k, name) != (3, "text")}
        rows = [sample(sum(SHARDS[:k]) + i, draw) for i in range(count)]
        entries.append(write_shard(folder, f"{k}.mds", columns, rows))
    return write_index(folder, entries)


def bytes_of(pieces, source):
    """Follows the pieces into the source's own files."""
    sources = {k: (source / f"{k}.mds").read_bytes() for k in range(len(SHARDS))}
    sources[LITERAL] = pieces.literal
    return b"".join(
        bytes(size) if k == ZEROS else sources[k][start : start + size]
        for k, start, size in pieces.array.tolist()
    )


async def content(file):
    try:
        return file and await file.read(0, await file.size())
    except MalformedError:
        return None


@pytest.mark.parametrize("order", ["", PLAN])
def test_described_series_equal_their_files(source, tmp_path, monkeypatch, order):
    monkeypatch.setattr(values, "_DESCRIBED_FILES", 10)
    paths = [f"{tree}/{name}" for tree in ("samples", "values") for name in COLUMNS]
    paths.remove("samples/image")

    async def check(tree):
        assert await tree[order + "samples/image"].series.describe(0) is None
        for path in [*paths, "batches/1", "batches/4", "batches/100"]:
            series, gaps = tree[order + path].series, 0
            truths = [await content(series.file(number)) for number in range(series.count)]
            todo = random.Random(path).sample(range(series.count), series.count)
            while todo:
                run = await series.describe(todo[0])
                numbers = range(run.first, series.count, run.stride)[: run.count]
                assert todo[0] in numbers and len(numbers) == run.count
                assert run.stride == series.stride == (3 if order else 1)
                for place, number in enumerate(numbers):
                    described = bytes_of(run.files.take(np.array([place])).pieces, source)
                    if truths[number] is None:
                        assert (run.files.sizes[place], described) == (MISSING, b"")
                        gaps += 1
                    else:
                        assert described == truths[number], (path, number)
                        assert run.files.sizes[place] == len(described)
                todo = [number for number in todo if number not in numbers]
            assert bool(gaps) == any(word in path for word in ("text", "broken", "batches"))

    with_tree(check, source, tmp_path)


@pytest.mark.parametrize("plan", [None, "seed=5,lanes=2"])
@pytest.mark.parametrize(
    ("steps", "columns"),
    [
        (["select/slice=0.2:0.9,columns=tokens+label"], ["tokens", "label"]),
        (["packed/length=700,column=tokens,eos=7,seed=1"], ["tokens", "lengths"]),
        (["select/slice=0:0.6", "packed/length=500,column=tokens"], ["tokens", "documents"]),
    ],
)
def test_derived_datasets_are_described_as_they_are_read(source, tmp_path, steps, columns, plan):
    scan(source, tmp_path)

    async def check(tree):
        folder = tree.root
        for step in [*steps, *([f"shuffled/{plan}"] if plan else [])]:
            kind, name = step.split("/")
            folder = await folder.children[kind].make_child(name)
        trees = folder.children
        nodes = [trees[kind].children[c] for kind in ("samples", "values") for c in columns]
        for series in (node.series for node in [*nodes, trees["batches"].on_demand("2")]):
            assert series.count > 2
            for number in range(series.count):
                truth = await content(series.file(number))
                run = await series.describe(number)
                place = np.array([(number - run.first) // run.stride])
                assert bytes_of(run.files.take(place).pieces, source) == truth

    with_tree(check, source, tmp_path)


@pytest.mark.parametrize("limit", [3, 1 << 15])
def test_described_ranges_equal_their_files(source, tmp_path, monkeypatch, limit):
    monkeypatch.setattr(pieces_module, "MAX_DESCRIBED_PIECES", limit)
    monkeypatch.setattr(pieces_module, "_MAX_DESCRIBED_LITERAL", 300 * limit)
    monkeypatch.setattr(tar, "EXTENT_BYTES", 30_000)
    scan(source, tmp_path)
    paths = ["tar/0", "tar/3", "mds/2", "tokens/tokens/shards/4", "tokens/tokens/all.bin"]
    paths += ["batches/20/0", PLAN + "batches/3/0", "rows/7", "samples/image/50", "values/any/3"]

    async def check(tree):
        for path in paths:
            truth, offset, draw = await content(tree[path]), 0, random.Random(path)
            while offset < len(truth):
                extent = await tree[path].describe(offset)
                assert extent.start == offset < extent.stop
                assert len(extent.pieces.array) <= limit
                assert len(extent.pieces.literal) <= 300 * limit
                assert bytes_of(extent.pieces, source) == truth[offset : extent.stop], path
                again = await tree[path].describe(draw.randrange(offset, extent.stop))
                assert (again.start, again.stop) == (extent.start, extent.stop)
                offset = extent.stop
            assert offset == len(truth)
            assert await tree[path].describe(offset) is None
        assert await tree["tar/2"].describe(0) is None

    with_tree(check, source, tmp_path)


def test_headers_are_shared_and_neighbours_merged(tmp_path):
    rows = [{"t": np.full(4, i)} for i in range(50)]
    data = tmp_path / "data"
    write_index(data, [write_shard(data, "0.mds", {"t": "ndarray:uint16:4"}, rows)])

    async def check(tree):
        assert len((await tree["samples/t"].series.describe(9)).files.pieces.literal) == 128
        assert len((await tree["tokens/t/shards/0"].describe(0)).pieces.array) == 1
        assert (
            np.diff((await tree["batches/20"].series.describe(0)).files.firsts).tolist() == [2] * 3
        )

    with_tree(check, data, tmp_path / "cache")


def test_describing_uses_cached_shards_and_never_fetches(tmp_path, faulty):
    store = faulty(Corpus(shards=4, per_shard=20).write(tmp_path / "data"))
    plan = "shuffled/seed=1,window=1/"

    async def read_one(tree):
        for path in ("samples/input_ids", "batches/8", plan + "values/id", plan + "batches/8"):
            assert await tree[path].series.describe(0) is None
        for path in ("tar/0", "mds/0", "tokens/input_ids/shards/0", "batches/8/0", "rows/0"):
            assert await tree[path].describe(0) is None
        return json.loads(await tree.read(plan + "rows/0"))["id"]

    async def check(tree):
        assert (await tree[plan + "samples/input_ids"].series.describe(3)).count == 17
        assert (await tree[plan + "batches/8"].series.describe(0)).count == 2
        assert await tree[plan + "batches/8"].series.describe(2) is None
        run = await tree["values/id"].series.describe(number)
        assert (run.first, run.count) == (number // 20 * 20, 20)

    number = int(with_tree(read_one, store, tmp_path / "cache", prefetch_shards=0)[-10:])
    with_tree(check, store, tmp_path / "cache", prefetch_shards=0)
    assert len(store.gets()) == 1


@pytest.mark.parametrize(
    ("path", "tell", "fetched"),
    [
        ("samples/id", lambda node: [node.series.reading(range(n, n + 3)) for n in (0, 3)], 2),
        ("samples/id", lambda node: [node.series.reading(range(n, n + 1)) for n in (70, 3, 41)], 0),
        ("batches/8", lambda node: [node.series.reading(range(n, n + 1)) for n in (0, 1)], 2),
        ("tar/0", lambda file: file.was_read(0, 100), 2),
        ("mds/0", lambda file: file.was_read(0, 100), 2),
        ("shuffled/seed=1,window=2/values/id", lambda node: node.series.reading(range(1)), 2),
        ("shuffled/seed=1,window=2/batches/4", lambda node: node.series.reading(range(1)), 2),
    ],
)
def test_reads_by_the_relay_start_the_same_prefetch(tmp_path, faulty, path, tell, fetched):
    store = faulty(Corpus(shards=6, per_shard=20).write(tmp_path / "data"))

    async def check(tree):
        tell(tree[path])
        with trio.fail_after(30):
            while tree.context.shards._loads._prefetchers:
                await trio.sleep(0.01)
        assert len(store.gets()) == fetched

    with_tree(check, store, tmp_path / "cache", prefetch_shards=2)
