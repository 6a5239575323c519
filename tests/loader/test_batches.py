"""What the loader's batches hold, against what the datasets' writers were given."""

import json
import struct

import numpy as np
import pytest
from PIL import Image

from tests.rig.mds import write_mds

COLUMNS = {
    "text": "str",
    "meta": "json",
    "label": "int",
    "score": "float16",
    "patch": "ndarray:uint8:3,5",
    "tokens": "ndarray:uint16",
    "latent": "ndarray:float32",
    "any": "ndarray",
    "blob": "bytes",
    "picture": "pil",
}
MODES = ["RGB", "1", "L", "I;16B", "RGBA", "F", "LA"]
LATENTS = [(4, 6, 10), (4, 10, 6), (3,)]


def image(i):
    mode = MODES[i % len(MODES)]
    content = np.random.default_rng(i).integers(0, 100, 1000, np.uint8).tobytes()
    return Image.frombytes(mode, (9 + i % 2, 3), content)


def row(i):
    """What the loader should give for sample `i`."""
    pixels = np.asarray(image(i))
    return {
        "text": "é" * (i % 4),
        "meta": {"n": [i, None]},
        "label": np.array(-i),
        "score": np.array(i / 4, np.float16),
        "patch": np.arange(i, i + 15, dtype=np.uint8).reshape(3, 5),
        "tokens": np.arange(i, i + i % 6 + 1, dtype=np.uint16),
        "latent": np.random.default_rng(i).random(LATENTS[i % 3], np.float32),
        "any": np.full((2,) * (i % 2 + 1), i, ["int8", "float64", "uint32"][i // 5 % 3]),
        "blob": bytes([i]) * i,
        "picture": pixels.astype(pixels.dtype.newbyteorder("=")),
    }


def stored(i):
    picture = image(i)
    head = struct.pack("<III", *picture.size, len(picture.mode)) + picture.mode.encode()
    return row(i) | {"picture": head + picture.tobytes()}


def assert_same(value, truth):
    if isinstance(truth, np.ndarray):
        np.testing.assert_array_equal(value, truth, strict=True)
    else:
        assert (type(value), value) == (type(truth), truth)


@pytest.fixture(scope="module")
def varied(tmp_path_factory, module_mount):
    """The last seven samples have only a label."""
    folder = tmp_path_factory.mktemp("varied")
    full = write_mds(folder / "full", COLUMNS, map(stored, range(43)), per_shard=9)
    bare = write_mds(folder / "bare", {"label": "int"}, map(row, range(43, 50)))
    return module_mount(full, bare)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("plan", ["", "shuffled/seed=1,lanes=4"])
def test_every_kind_of_value_keeps_its_type_and_shape(varied, load, plan, workers):
    # The first batch has another size, so that each later one is cut from two files.
    path = varied / "select/sources=0" / plan
    first, state = load(path, 3, stop=1)
    rest, _ = load(path, 4, state, num_workers=workers)
    assert sorted(i for batch in first + rest for i in batch["__index__"]) == list(range(43))
    for batch in first + rest:
        assert batch.keys() == {"__index__", *COLUMNS}
        stacked = {name for name, values in batch.items() if not isinstance(values, list)}
        assert stacked == {"__index__", "label", "score", "patch"}
        for place, index in enumerate(batch["__index__"].tolist()):
            for name, truth in row(index).items():
                values = batch[name]
                assert_same(values[place, ...] if name in stacked else values[place], truth)


def test_an_absent_value_is_none(varied, load):
    batches, _ = load(varied / "shuffled/seed=1,lanes=4", 5)
    assert sum(len(batch["label"]) for batch in batches) == 50
    for batch in batches:
        assert batch.pop("label").tolist() == (-batch["__index__"]).tolist()
        for place, index in enumerate(batch.pop("__index__").tolist()):
            for name, values in batch.items():
                assert_same(values[place], row(index)[name] if index < 43 else None)


def test_columns_keep_names_that_the_file_needs_for_itself(tmp_path, mount, load):
    numbers = ["__index__", "__metadata__", "x.offsets", "x.offsets_", "x.shapes", "n", "n.offsets"]
    columns = dict.fromkeys(numbers, "int") | {"x": "ndarray:int8", "n.present": "str"}
    sample = {name: n for n, name in enumerate(numbers, 1)} | {"x": [[1], [2]], "n.present": "hi"}
    mounted = mount(write_mds(tmp_path / "data", columns, [sample] * 2))
    (batch,), _ = load(mounted / "shuffled/seed=1,lanes=2", 2)
    assert sorted(batch.pop("__index__")) == [0, 1]
    sample["__index___"] = sample.pop("__index__")
    assert {name: np.array(values).tolist() for name, values in batch.items()} == {
        name: [value] * 2 for name, value in sample.items()
    }


def test_a_malformed_value_names_its_sample_and_column(tmp_path, mount, load):
    mounted = mount(write_mds(tmp_path / "data", {"t": "str"}, [{"t": "a"}, {"t": b"\xff"}]))
    with pytest.raises(AssertionError, match="ValueError: sample 1 is malformed in column 't'"):
        load(mounted, 2)


def test_litdatas_binary_json_is_parsed_as_litdata_wrote_it(with_torch):
    def round_trip(values):
        from litdata.streaming.serializers import _SERIALIZERS
        from mdsfs_loader.values import decode_json

        stored = [_SERIALIZERS["json"].serialize(value)[0] for value in values]
        return [data[0] for data in stored], [decode_json(memoryview(data)) for data in stored]

    records = [{"s": "é", "i": -1, "f": 0.5, "b": True, "n": None}] * 2
    values = [
        ["a", ""],
        [1, 2**40],
        [0.5],
        [True],
        {"k": {"l": [1], "s": "x"}},
        records,
        [],
        [1, "a"],
    ]
    tags, decoded = with_torch(round_trip, values)
    assert json.dumps(decoded) == json.dumps(values)
    assert set(tags) >= {1, 2, 3, 4, 5, 6}


def test_bfloat16_becomes_torchs_own(with_torch):
    def parse_both_forms():
        import numpy as np
        import torch
        from mdsfs_loader.arrays import join, parse
        from mdsfs_loader.columns import Columns
        from safetensors.torch import save

        values = [torch.tensor([1.5, -2], dtype=dtype) for dtype in (torch.bfloat16, torch.float32)]
        others = {"__index__": torch.tensor([0]), "x.offsets": torch.tensor([0, 2])}
        parts = [parse(np.array(bytearray(save({"x": x, **others})))) for x in values]
        columns = Columns({"x": {"encoding": "tensor", "path": "x.npy"}})
        given = columns.batch(parts[0])["x"] + columns.batch(join(parts))["x"]
        assert repr(given) == repr(values[:1] + values)

    with_torch(parse_both_forms)
