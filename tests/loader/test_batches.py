"""What the loader's batches hold, against what the datasets' writers were given."""

import json
import struct
import subprocess
import sys
import textwrap

import numpy as np
import pytest
from PIL import Image

from tests.rig.mds import write_mds
from tests.rig.peers import peers_environment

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


@pytest.mark.parametrize(
    ("encoding", "good", "bad", "message"),
    [
        ("str", "a", b"\xff", "sample 5 is malformed in column 't'"),
        ("ndarray:int8", [1], b"\4\7", "sample 5 in shard 0: its value in column 't' is malformed"),
    ],
)
def test_a_malformed_value_is_named_at_its_own_step_and_can_be_skipped(
    tmp_path, mount, with_torch, encoding, good, bad, message
):
    def run(path):
        from mdsfs_loader import Loader

        loader, given, resumed = Loader(path, 2), [], Loader(path, 2)
        try:
            for batch in loader:
                given += batch["__index__"].tolist()
        except (OSError, ValueError) as error:
            resumed.load_state_dict(loader.state_dict())
            resumed.skip(1)
            return given + [n for batch in resumed for n in batch["__index__"].tolist()], str(error)

    samples = [{"t": bad if n == 5 else good} for n in range(8)]
    mounted = mount(write_mds(tmp_path / "data", {"t": encoding}, samples))
    given, error = with_torch(run, mounted / "")
    assert given == [0, 1, 2, 3, 6, 7]
    assert message in error


def test_json_may_begin_with_white_space(tmp_path, mount, load):
    mounted = mount(write_mds(tmp_path / "data", {"j": "json"}, [{"j": b"\n[1]"}, {"j": b"\t2"}]))
    assert load(mounted, 2)[0][0]["j"] == [[1], 2]


def test_litdatas_json_is_parsed_as_litdata_wrote_it(tmp_path, mount, load, with_torch):
    def write(folder, values):
        from litdata.streaming.serializers import _SERIALIZERS
        from litdata.streaming.writer import BinaryWriter

        folder.mkdir()
        writer = BinaryWriter(str(folder), chunk_size=1)
        for number, value in enumerate(values):
            writer[number] = {"n": number, "tags": value}
        writer.done()
        writer.merge()
        return [_SERIALIZERS["json"].serialize(value)[0][0] for value in values]

    records = [{"s": "é", "i": -1, "f": 0.5, "b": True, "n": None}] * 2
    values = [
        ["a", ""],
        "text",
        [1, 2**40],
        [0.5],
        [True],
        {"k": {"l": [1]}},
        records,
        [],
        [1, "a"],
    ]
    assert set(with_torch(write, tmp_path / "data", values)) >= {1, 2, 3, 4, 5, 6, 7}
    mounted = mount(tmp_path / "data")
    (batch,), _ = load(mounted, len(values))
    assert json.dumps(batch["tags"]) == json.dumps(values)


def test_bfloat16_becomes_the_frameworks_own(tmp_path, mount, with_torch):
    def run(path):
        import os

        from mdsfs_loader import Loader

        found = []
        for os.environ["MDSFS_LOADER_DIRECT"] in "false", "true":
            (batch,) = Loader(path, 1)
            found += [
                (str(value.dtype), value.tolist()) for value in (batch["x"][0], batch["y"][0])
            ]
        return found

    bits = np.array([0x3FC0, 0xC000], np.uint16)
    columns = {"x": "ndarray:uint16", "y": "ndarray:uint16:2"}
    data = write_mds(tmp_path / "data", columns, [{"x": bits, "y": bits}])
    mounted = mount(data, "--column-dtype=x=bfloat16", "--column-dtype=y=bfloat16")
    assert with_torch(run, mounted / "") == [("torch.bfloat16", [1.5, -2])] * 4
    code = "(batch,) = Loader(path, 1, framework='numpy'); print(batch['y'].dtype, batch['y'])"
    assert without_torch(code, mounted).split() == ["bfloat16", "[[1.5", "-2]]"]


def without_torch(code, path):
    """Runs the code in mdsfs's own environment, which has no torch, and gives what it prints."""
    start = f"from mdsfs_loader import Loader, causal_lm\npath = {str(path)!r}\n"
    command = [sys.executable, "-c", start + textwrap.dedent(code)]
    done = subprocess.run(command, env=peers_environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("workers", [0, 2])
def test_numpy_gives_the_same_batches_and_imports_no_torch(varied, with_torch, workers):
    def run(path, workers):
        import sys

        expected = exactly(plain(list(Loader(path, 4))))  # noqa: F821
        sys.modules["torch"] = None  # From here on, importing it fails.
        loader = Loader(path, 4, framework="numpy", num_workers=workers)  # noqa: F821
        first, batches = loader.indices(0), list(loader)
        assert exactly(batches) == expected  # noqa: F821
        assert exactly(first) == exactly(batches[0]["__index__"])  # noqa: F821
        assert all(batch["label"].flags.writeable for batch in batches)

    with_torch(run, varied / "shuffled/seed=1,lanes=4,epoch=0", workers)


def test_wrong_keywords_and_a_missing_torch_name_the_remedy(varied):
    code = """
        for options in {}, {"framework": "jax"}, {"framework": "numpy", "device": "cuda"}:
            try:
                Loader(path, 1, **options)
            except (ImportError, ValueError) as error:
                print(error)
    """
    assert without_torch(code, varied).splitlines() == [
        "torch is not installed: install it, or give the Loader framework='numpy'",
        "framework must be 'torch' or 'numpy', not 'jax'",
        "device and pin_memory are for framework='torch' only",
    ]


@pytest.mark.parametrize(("workers", "transform"), [(0, None), (0, dict), (2, None)])
def test_every_tensor_arrives_on_the_device(varied, with_torch, workers, transform):
    def run(path, workers, transform):
        import torch
        from mdsfs_loader import Loader

        def outline(value, device):
            if isinstance(value, dict | list):
                items = value.values() if isinstance(value, dict) else value
                return [outline(item, device) for item in items]
            if not torch.is_tensor(value):
                return value
            assert value.device.type == device
            return value.dtype, value.shape

        def on_the_cpu(batch):
            outline(batch, "cpu")
            return transform(batch)

        options = {"num_workers": workers, "transform": transform and on_the_cpu}
        expected = outline(list(Loader(path, 4)), "cpu")
        for device in "cpu", "meta":
            assert outline(list(Loader(path, 4, device=device, **options)), device) == expected

    with_torch(run, varied / "", workers, transform)


def test_a_gpu_gets_a_few_batches_in_one_copy_from_pinned_memory(data, with_torch):
    def run(path):
        import torch
        from mdsfs_loader import Loader

        def pin(tensor):
            pinned = tensor.clone()
            pinned.was_pinned = True
            return pinned

        def send(tensor, device, non_blocking):
            copies.append((tensor.was_pinned, str(device), non_blocking))
            return tensor

        copies, expected = [], exactly(plain(list(Loader(path, 2))))  # noqa: F821
        torch.Tensor.pin_memory, torch.Tensor.to = pin, send
        batches = list(Loader(path, 2, device="cuda:1"))
        assert exactly(plain(batches)) == expected  # noqa: F821
        return set(copies), len(copies) / len(batches) / len(batches[0])

    kinds, copies_a_column = with_torch(run, data / "")
    assert kinds == {(True, "cuda:1", True)}
    assert copies_a_column < 0.25


@pytest.mark.parametrize(("direct", "workers"), [("true", 0), ("false", 0), ("true", 2)])
def test_a_kept_label_keeps_little_else(tmp_path, mount, with_torch, direct, workers):
    def run(path, direct, workers):
        import os
        import tracemalloc
        from pathlib import Path

        from mdsfs_loader import Loader

        def mapped_files():
            return [
                line for line in Path("/proc/self/maps").read_text().splitlines() if "/" in line
            ]

        os.environ["MDSFS_LOADER_DIRECT"] = direct
        loader = Loader(path, 2, num_workers=workers)
        next(iter(loader))
        before = len(mapped_files()), len(os.listdir("/proc/self/fd"))
        tracemalloc.start()
        kept = [(batch["label"], batch["__index__"]) for batch in loader]
        assert (len(mapped_files()), len(os.listdir("/proc/self/fd"))) == before
        assert [n for labels, _ in kept for n in labels.tolist()] == list(range(200))
        used = tracemalloc.get_traced_memory()[0]
        first = next(iter(loader))["pixels"]
        del loader
        # The tracer does not see the loader's buffers, which were made before it began.
        held = max(tracemalloc.get_traced_memory()[0] - used, first.untyped_storage().nbytes())
        return used, held, first.nbytes

    samples = ({"label": n, "pixels": np.zeros(20_000, np.uint8)} for n in range(200))
    data = write_mds(tmp_path / "data", {"label": "int", "pixels": "ndarray:uint8:20000"}, samples)
    for_labels, for_pixels, size = with_torch(run, mount(data) / "", direct, workers)
    assert for_labels < 400_000  # The pixels have 4 MB.
    assert size <= for_pixels < 10 * size
