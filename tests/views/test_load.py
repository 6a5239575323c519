"""How the views behave with large files, many readers and cold shards, without a mount."""

import base64
import json
import random
import struct
import tracemalloc

import numpy as np
import pytest
import trio
from safetensors.numpy import load

from mdsfs.errors import MalformedError, MissingError
from mdsfs.formats.encodings import json_parts
from mdsfs.formats.encodings.arrays import reader_of
from mdsfs.formats.encodings.optional import PRESENT, Optional
from mdsfs.formats.encodings.plain import Text
from mdsfs.shards.shard import FileShard, InMemoryShard
from mdsfs.views import layouts
from mdsfs.views.batches import layout, maker
from mdsfs.views.samples import large_rows
from tests.rig.corpus import Corpus
from tests.rig.mds import write_mds
from tests.views.flat import scan, with_tree


def b64(content):
    return base64.b64encode(content).decode()


async def count_turns(work):
    """How often the loop could have answered another request while `work` ran."""
    turns = 0

    async def other_requests():
        nonlocal turns
        while True:
            turns += 1
            await trio.lowlevel.checkpoint()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(other_requests)
        await work()
        nursery.cancel_scope.cancel()
    return turns


@pytest.mark.parametrize("kept", [0, 8 << 20])
def test_any_range_of_a_large_row_is_its_json(tmp_path, monkeypatch, kept):
    monkeypatch.setattr(large_rows, "_KEPT_BYTES", kept)
    monkeypatch.setattr(json_parts, "PART_BYTES", 999)
    draw, numbers = random.Random(0), np.random.default_rng(0)
    images = [draw.randbytes(size) for size in (5000, 0, 31)]
    values = {
        "blob": ("bytes", draw.randbytes(70_001)),
        "cube": ("ndarray", numbers.integers(-99, 99, (3, 2, 2500), np.int16)),
        "empty": ("str", ""),
        "flat": ("ndarray:uint32", numbers.integers(0, 1 << 32, 9001)),
        "grid": ("ndarray:uint8:700,7", numbers.integers(0, 256, (700, 7))),
        "json": ("json", {"k": ["é" * 3000, 1, None]}),
        "list": ("jpeg_array", struct.pack("<4I", 3, *map(len, images)) + b"".join(images)),
        "n": ("int", -5),
        "text": ("str", "".join(draw.choices('a"\n\\é語😀', k=9000))),
    }
    sample = {name: value for name, (_, value) in values.items()}
    data = write_mds(
        tmp_path / "data", {name: kind for name, (kind, _) in values.items()}, [sample]
    )
    shown = {k: v.tolist() if isinstance(v, np.ndarray) else v for k, v in sample.items()}
    shown |= {"blob": b64(sample["blob"]), "list": list(map(b64, images)), "json": "JSON"}
    truth = json.dumps(shown, separators=(",", ":"), ensure_ascii=False)
    truth = truth.replace('"JSON"', json.dumps(sample["json"])).encode() + b"\n"

    async def check(tree):
        await tree.check("rows/0", truth, edges=[0, len(truth)], reads=150)

    with_tree(check, data, tmp_path / "cache")


def test_a_large_value_that_may_be_null_is_cut_into_parts_too():
    text = "é" * 100_000
    stored = PRESENT + text.encode()
    parts = list(json_parts.json_parts(Optional(Text("str")), reader_of(stored), 0, len(stored)))
    made = [p if isinstance(p, bytes) else p.convert(stored[p.start :][: p.size]) for p in parts]
    assert json.loads(b"".join(made)) == text and max(map(len, made)) < 50_000


def test_a_large_row_keeps_floats_that_json_lacks(tmp_path):
    floats = np.append(np.linspace(0, 1e-5, 9000), [np.nan, -np.inf])
    sample = {"f": floats, "j": [float("inf")] * 1000}
    data = write_mds(tmp_path / "data", {"f": "ndarray:float64", "j": "json"}, [sample])
    row = json.loads(with_tree(lambda tree: tree.read("rows/0"), data, tmp_path / "cache"))
    np.testing.assert_array_equal(row["f"], floats)
    assert row["j"] == sample["j"]


@pytest.mark.parametrize(
    ("kind", "stored"),
    [
        ("str", b"a" * (48 << 10) + b"\x80" + b"a" * 30_000),
        ("str", b"a" * ((48 << 10) - 1) + b"\xf0\x9f\x98\x80\x80" + b"a" * 30_000),
        ("str", b"a" * 70_000 + b"\xc3"),
        ("json", b'"%b", "label": 2' % (b"a" * 70_000)),
        ("json", b'"%b\xff"' % (b"a" * 70_000)),
        ("ndarray:uint8", b"\x06\xff\xff\xff\x00" + bytes(70_000)),
    ],
    ids=range(6),
)
def test_a_malformed_large_value_fails_its_row_before_any_byte_is_read(tmp_path, kind, stored):
    data = write_mds(tmp_path / "data", {"x": kind}, [{"x": stored}])

    async def check(tree):
        with pytest.raises(MalformedError, match="sample 0 in shard 0"):
            await tree["rows/0"].size()

    with_tree(check, data, tmp_path / "cache")


def test_a_large_row_is_never_held_whole_and_lets_other_requests_in(tmp_path):
    sample = {"blob": bytes(24 << 20), "text": "é" * (6 << 20), "tokens": np.arange(200_000)}
    columns = {"blob": "bytes", "text": "str", "tokens": "ndarray:uint32"}
    data = write_mds(tmp_path / "data", columns, [sample])

    async def check(tree):
        await tree.context.shards.use(0, lambda _: None)
        tracemalloc.start()
        try:
            size = await tree["rows/0"].size()
            held = tracemalloc.get_traced_memory()[0]
            for offset in range(0, size, 1 << 20):
                await tree["rows/0"].read(offset, min(1 << 20, size - offset))
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert size > 44 << 20 and held < 2 << 20 and peak < 12 << 20
        assert await count_turns(lambda: tree["rows/0"].read(size - (1 << 20), 1 << 20)) > 10

    with_tree(check, data, tmp_path / "cache")


def test_a_batch_lets_other_requests_in_between_its_shards(tmp_path, monkeypatch):
    monkeypatch.setattr("mdsfs.views.reader._TURN_SECONDS", 0)
    data = Corpus(shards=8, per_shard=20).write(tmp_path / "data", compression=None)

    async def check(tree):
        await tree.read("batches/160/0")
        assert await count_turns(lambda: tree.read("batches/160/0")) >= 4

    with_tree(check, data, tmp_path / "cache")


@pytest.fixture
def gathered(monkeypatch):
    """The size of each read of a batch's blocks, on the loop or in a thread."""
    sizes = []
    for kind in FileShard, InMemoryShard:

        def gather(*args, gather=kind.gather):
            blocks = gather(*args)
            sizes.extend(map(len, blocks))
            return blocks

        monkeypatch.setattr(kind, "gather", gather)
    return sizes


def test_many_readers_of_large_batches_have_each_made_once(tmp_path, monkeypatch, gathered):
    monkeypatch.setattr(maker, "EXTENT", 1 << 14)
    monkeypatch.setattr("mdsfs.shards.spans.MAX_GAP", 0)
    monkeypatch.setattr(layouts, "_USUAL_BYTES", 1 << 12)
    monkeypatch.setattr(layouts, "_LARGE_BYTES", 1 << 10)
    corpus = Corpus(shards=4, per_shard=160, mean_tokens=400)
    data, laid_out = corpus.write(tmp_path / "data", compression=None), []
    finish = layout.BatchBuilder.finish
    monkeypatch.setattr(layout.BatchBuilder, "finish", lambda b: laid_out.append(1) or finish(b))

    async def check(tree):
        batches = tree["shuffled/seed=1,lanes=32/batches/20"].series
        for shard in range(4):
            await tree.context.shards.table(shard)

        async def reader(number):
            size, content = await batches.file(number).size(), b""
            while len(content) < size:
                content += await batches.file(number).read(
                    len(content), min(4096, size - len(content))
                )
                await trio.lowlevel.checkpoint()
            batch = load(content)
            truth = np.concatenate(list(map(corpus.tokens, batch["__index__"])))
            np.testing.assert_array_equal(batch["input_ids"], truth)

        async with trio.open_nursery() as nursery:
            for number in range(32):
                nursery.start_soon(reader, number)
        assert len(laid_out) == 32
        assert 0.9 < sum(gathered) / tree.context.dataset.raw_sizes.sum() < 1

    with_tree(check, data, tmp_path / "cache")


def test_a_batch_of_many_columns_takes_a_read_for_each_sample_at_most(tmp_path, gathered):
    columns = {f"c{number:04d}": "int" for number in range(1000)}
    rows = [{name: 1000 * i + n for n, name in enumerate(columns)} for i in range(64)]
    data = write_mds(tmp_path / "data", columns, rows, per_shard=32)
    path = "shuffled/seed=1/batches/16/0"

    async def first_batch(tree):
        assert (await tree.context.shards.table(0)).nbytes < 0.51 * 32 * 8000
        return await tree.read(path)

    batch = load(with_tree(first_batch, data, tmp_path / "cache", prefetch_shards=0))
    for n, name in enumerate(columns):
        assert (batch[name] == 1000 * batch["__index__"] + n).all()
    assert 0 < len(gathered) <= 16


@pytest.mark.parametrize("path", ["batches/160/0", "tokens/input_ids/all.bin"])
def test_the_shards_of_one_read_are_fetched_together(tmp_path, faulty, path):
    store = faulty(Corpus(shards=8, per_shard=20).write(tmp_path / "data"))
    options = {"scan_file": str(tmp_path / "scan"), "prefetch_shards": 0}
    scan(store, tmp_path / "elsewhere", **options)
    before = len(store.gets())

    async def check(tree):
        async with trio.open_nursery() as nursery:
            with store.hold(), trio.fail_after(60):
                nursery.start_soon(tree.read, path)
                while len(store.gets()) < before + 8:
                    await trio.sleep(0.01)
                assert len(tree.context.counters.waits) == 1
        assert len(store.gets()) == before + 8

    with_tree(check, store, tmp_path / "cache", **options)


def test_a_missing_shard_among_several_fails_the_read_with_its_own_error(tmp_path, faulty):
    data = Corpus(shards=4, per_shard=5).write(tmp_path / "data")
    (data / "shard.00002.mds.zstd").unlink()

    async def check(tree):
        with pytest.raises(MissingError, match="shard 2"):
            await tree.read("batches/20/0")
        assert not tree.context.counters.waits

    with_tree(check, faulty(data), tmp_path / "cache")
