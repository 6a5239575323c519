"""Batch files without a mount, as the safetensors library reads them."""

import json

import numpy as np
import pytest
from safetensors.numpy import load

from mdsfs.errors import BadNameError, MalformedError
from mdsfs.views.batches import maker
from mdsfs.views.tree import build_tree
from tests.plans import reference
from tests.rig.corpus import Corpus
from tests.rig.mds import write_mds
from tests.views.flat import with_context

COLUMNS = {
    "text": "str",
    "label": "int",
    "tiny": "int8",
    "score": "float16",
    "image": "ndarray:uint8:3,5",
    "tokens": "ndarray:uint16",
    "points": "ndarray:float64",
    "any": "ndarray",
    "blob": "bytes",
}
SHARDS = [7, 0, 12, 1, 9, 14]


def row(i):
    return {
        "text": "é" * (i % 4),
        "label": -i,
        "tiny": i,
        "score": i / 4,
        "image": np.arange(i, i + 15).reshape(3, 5),
        "tokens": np.arange(i % 6 + 1) + i,
        "points": np.full((i % 3 + 1, 2), i / 7),
        "any": np.arange(i % 5 + 1, dtype=np.int32),
        "blob": bytes([i]) * i,
    }


@pytest.fixture(scope="module")
def varied(tmp_path_factory):
    folder = tmp_path_factory.mktemp("varied")
    return write_mds(folder, COLUMNS, map(row, range(sum(SHARDS))), per_shard=SHARDS)


def series(context, size, plan=None):
    root = build_tree(context, bytes)
    folder = root.children["shuffled"].on_demand(plan) if plan else root
    return folder.children["batches"].on_demand(str(size)).series


async def content(file):
    return await file.read(0, await file.size())


def contents(source, cache, size, plan=None, **options):
    async def work(context):
        batches = series(context, size, plan)
        return [await content(batches.file(number)) for number in range(batches.count)]

    return with_context(work, source, cache, **options)


def header_of(data):
    length = int.from_bytes(data[:8], "little")
    return 8 + length, json.loads(data[8 : 8 + length])


def values(batch, name):
    return np.split(batch[name], batch[f"{name}.offsets"][1:-1])


def assert_holds(data, numbers):
    batch, rows = load(data), list(map(row, numbers))
    fixed = {"label": "int64", "tiny": "int8", "score": "float16", "image": "uint8"}
    truth = {name: np.array([r[name] for r in rows], dtype) for name, dtype in fixed.items()}
    truth["__index__"] = np.array(numbers, np.int64)
    flat = {
        "text": [np.frombuffer(r["text"].encode(), np.uint8) for r in rows],
        "blob": [np.frombuffer(r["blob"], np.uint8) for r in rows],
        "tokens": [r["tokens"].astype(np.uint16) for r in rows],
        "points": [r["points"].ravel() for r in rows],
        "any": [r["any"] for r in rows],
    }
    for name, arrays in flat.items():
        truth[name] = np.concatenate(arrays)
        truth[f"{name}.offsets"] = np.cumsum([0, *map(len, arrays)])
    assert batch.keys() == truth.keys()
    start, header = header_of(data)
    for name, array in truth.items():
        np.testing.assert_array_equal(batch[name], array, strict=True)
        assert (start + header[name]["data_offsets"][0]) % array.itemsize == 0


@pytest.mark.parametrize("size", [1, 5, 43, 65_536])
def test_plain_batches_hold_every_sample_in_order(varied, tmp_path, size):
    runs = [range(43)[start : start + size] for start in range(0, 43, size)]
    for data, numbers in zip(contents(varied, tmp_path, size), runs, strict=True):
        assert_holds(data, numbers)


@pytest.mark.parametrize(("lanes", "size"), [(1, 10), (3, 7), (4, 5), (4, 10), (50, 2)])
def test_a_batch_is_the_next_samples_of_its_lane(varied, tmp_path, lanes, size):
    order = reference.order([SHARDS], seed=3, lanes=lanes, window=2)
    runs = [order[n % lanes :: lanes][n // lanes * size :][:size] for n in range(200)]
    batches = contents(varied, tmp_path, size, f"seed=3,lanes={lanes},window=2")
    assert not any(runs[len(batches) :])
    for data, numbers in zip(batches, runs, strict=False):
        assert_holds(data, numbers)


def test_a_file_of_many_extents_has_the_same_bytes_at_any_offset(varied, tmp_path, monkeypatch):
    (truth,) = contents(varied, tmp_path, 43, "seed=1")
    monkeypatch.setattr(maker, "EXTENT", 97)
    monkeypatch.setattr(maker, "_LIGHT_VALUES", 4)

    async def work(context):
        file = series(context, 43, "seed=1").file(0)
        assert file.size_now() is None
        for offset in reversed(range(0, len(truth), 61)):
            size = min(offset % 300 + 1, len(truth) - offset)
            assert await file.read(offset, size) == truth[offset : offset + size]
        assert await content(file) == truth

    with_context(work, varied, tmp_path)


def test_a_column_that_some_shards_lack_says_where_it_is_present(tmp_path):
    rows = [{"label": 5, "text": "", "both": 1}, {"label": 6, "text": "x", "both": 2}]
    full = write_mds(tmp_path / "a", {"label": "int", "text": "str", "both": "int"}, rows)
    bare = write_mds(tmp_path / "b", {"both": "int"}, rows)
    mixed, without = map(load, contents([full, bare], tmp_path / "cache", 3))
    assert {name: tensor.tolist() for name, tensor in mixed.items()} == {
        "__index__": [0, 1, 2],
        "both": [1, 2, 1],
        "label": [5, 6],
        "label.offsets": [0, 1, 2, 2],
        "label.present": [True, True, False],
        "text": [ord("x")],
        "text.offsets": [0, 0, 1, 1],
        "text.present": [True, True, False],
    }
    assert {k: v.dtype for k, v in without.items()} == {k: v.dtype for k, v in mixed.items()}


def test_arrays_of_several_dtypes_stay_bytes_and_are_named(tmp_path):
    arrays = [np.array([1.5, 2], np.float32), np.array([2**60 + 1]), np.array([7], np.uint16)]
    source = write_mds(tmp_path / "data", {"x": "ndarray"}, ({"x": array} for array in arrays))
    mixed, alone = contents(source, tmp_path / "cache", 2)
    dtypes = json.loads(header_of(mixed)[1]["__metadata__"]["x.dtypes"])
    for stored, dtype, array in zip(values(load(mixed), "x"), dtypes, arrays[:2], strict=True):
        np.testing.assert_array_equal(stored.view(dtype), array, strict=True)
    np.testing.assert_array_equal(load(alone)["x"], arrays[2], strict=True)


def test_complex128_stays_bytes_since_safetensors_lacks_it(tmp_path):
    stored = np.array([1 + 2j, 3j]).tobytes()
    source = write_mds(tmp_path / "data", {"x": "bytes"}, [{"x": stored}] * 2)
    (batch,) = contents(source, tmp_path / "cache", 2, column_dtype={"x": "complex128"})
    assert json.loads(header_of(batch)[1]["__metadata__"]["x.dtypes"]) == ["complex128"] * 2
    assert [value.tobytes() for value in values(load(batch), "x")] == [stored] * 2


@pytest.mark.parametrize("name", ["size=5,shapes=true", " Shapes=True, size=5"])
def test_shapes_are_the_only_addition_to_a_batch(varied, tmp_path, name):
    plain, shaped = (contents(varied, tmp_path, n, "seed=3,lanes=2") for n in (5, name))
    assert contents(varied, tmp_path, "size=5", "seed=3,lanes=2") == plain
    for without, batch in zip(map(load, plain), map(load, shaped), strict=True):
        for column in "tokens", "points", "any":
            truth = [row(i)[column].shape for i in batch["__index__"]]
            np.testing.assert_array_equal(
                batch.pop(f"{column}.shapes"), np.array(truth), strict=True
            )
        np.testing.assert_equal(batch, without)


def test_shapes_are_padded_to_the_most_axes_in_their_batch(tmp_path):
    arrays = [np.zeros(shape, np.uint8) for shape in [(4, 6, 10), (300, 2), (5,), (7,)]]
    scalar, empty = bytes([0, 9]), bytes([2 << 2, 0, 3])
    samples = [{"x": value} for value in (*arrays, scalar, empty)]
    sources = [
        write_mds(tmp_path / "a", {"x": "ndarray:uint8"}, samples, per_shard=3),
        write_mds(tmp_path / "b", {"x": "ndarray:uint8:1,2"}, [{"x": [[1, 2]]}]),
        write_mds(tmp_path / "c", {"y": "int"}, [{"y": 1}]),
    ]
    batches = contents(sources, tmp_path / "cache", "size=2,shapes=true")
    assert [load(batch)["x.shapes"].tolist() for batch in batches] == [
        [[4, 6, 10], [300, 2, -1]],
        [[5], [7]],
        [[-1, -1], [0, 3]],
        [[1, 2], [-1, -1]],
    ]

    async def described(context):
        batches = series(context, "size=2,shapes=true")
        for number in range(batches.count):
            await batches.file(number).size()
        return (await batches.describe(0)).files.sizes.tolist()

    assert with_context(described, sources, tmp_path / "cache") == list(map(len, batches))


@pytest.mark.parametrize(
    ("name", "reason"),
    [("shapes=true", "needs a size"), ("size=0", "from 1"), ("size=1,shapes=2", "true or false")],
)
def test_a_bad_key_of_a_batch_folder_is_named(varied, tmp_path, name, reason):
    async def work(context):
        with pytest.raises(BadNameError, match=reason):
            series(context, name)

    with_context(work, varied, tmp_path)


def test_columns_whose_names_are_taken_get_an_underscore(tmp_path):
    names = ["__index__", "__metadata__", "x.offsets", "x.offsets_", 'a/"b"']
    sample = {"x": "hi"} | {name: number for number, name in enumerate(names, 1)}
    source = write_mds(tmp_path / "data", {"x": "str"} | dict.fromkeys(names, "int"), [sample])
    (batch,) = map(load, contents(source, tmp_path / "cache", 1))
    assert {name: tensor.tolist() for name, tensor in batch.items()} == {
        "__index__": [0],
        "x": list(b"hi"),
        "x.offsets": [0, 2],
        "__index___": [1],
        "__metadata___": [2],
        "x.offsets__": [3],
        "x.offsets_": [4],
        'a/"b"': [5],
    }


def test_a_malformed_value_fails_its_own_batch_alone(tmp_path):
    samples = [{"x": b"\xff" if i == 5 else [i]} for i in range(9)]
    source = write_mds(tmp_path / "data", {"x": "ndarray:int32"}, samples, per_shard=4)

    async def work(context):
        batches = series(context, 3)
        assert load(await content(batches.file(0)))["x"].tolist() == [0, 1, 2]
        with pytest.raises(MalformedError, match=r"sample 5 in shard 1: .* column 'x'"):
            await batches.file(1).size()
        assert batches.file(1).size_now() is None
        assert load(await content(batches.file(2)))["x"].tolist() == [6, 7, 8]

    with_context(work, source, tmp_path / "cache")


@pytest.mark.parametrize("name", ["0", "016", "65537", "-1", "+1", "1.0", " 1", "x", "\u0663"])
def test_a_size_has_one_spelling_and_a_limit(varied, tmp_path, name):
    async def work(context):
        with pytest.raises(BadNameError, match="from 1 to 65536"):
            series(context, name)

    with_context(work, varied, tmp_path)


@pytest.mark.parametrize(
    ("columns", "sample_bytes", "largest"), [(32, 1000, 32_768), (1, 1 << 15, 32_768)]
)
def test_a_size_is_bounded_by_its_values_and_bytes(tmp_path, columns, sample_bytes, largest):
    names = [f"c{number}" for number in range(columns)]
    source = write_mds(tmp_path / "data", dict.fromkeys(names, "str"), [dict.fromkeys(names, "")])
    index = json.loads((source / "index.json").read_text())
    index["shards"][0]["samples"] = 65_536
    index["shards"][0]["raw_data"]["bytes"] = 65_536 * sample_bytes
    (source / "index.json").write_text(json.dumps(index))

    async def work(context):
        assert series(context, largest).count == 2
        with pytest.raises(BadNameError, match=f"that is {largest} samples"):
            series(context, largest + 1)

    with_context(work, source, tmp_path / "cache")


def test_a_cache_of_one_shard_is_enough(tmp_path):
    corpus = Corpus(shards=4, per_shard=100)
    source = corpus.write(tmp_path / "data")
    budget = max(
        s["raw_data"]["bytes"] for s in json.loads((source / "index.json").read_text())["shards"]
    )
    batches = contents(source, tmp_path / "cache", 200, "seed=1", cache_size=budget * 3 // 2)
    for batch in map(load, batches):
        for number, tokens in zip(batch["__index__"], values(batch, "input_ids"), strict=True):
            np.testing.assert_array_equal(tokens, corpus.tokens(number))


def test_a_batch_of_a_fixed_size_waits_and_fails_at_open(tmp_path, faulty, mount):
    """People map these files, and a failure in a page fault would be SIGBUS."""
    source = write_mds(tmp_path / "data", {"x": "int"}, [{"x": n} for n in range(8)], per_shard=4)
    (source / "shard.00001.mds").unlink()
    folder = mount(faulty(source)) / "batches/4/000000"
    first, second = sorted(folder.iterdir())
    assert load(first.read_bytes())["x"].tolist() == [0, 1, 2, 3]
    with pytest.raises(OSError, match="Input/output"):
        second.open("rb").close()
