import io
import json
import subprocess
import sys
import tarfile

import numpy as np
import pytest

from mdsfs.errors import MalformedError
from mdsfs.views.tokens.folder import describe_tokens
from tests.rig.corpus import Corpus
from tests.rig.environment import ROOT
from tests.rig.mds import write_index, write_mds, write_shard
from tests.views.flat import megatron_index, scan, with_tree

ALL = ["all.bin", "all.idx", "all.uint16.bin"]


async def described(tree):
    return describe_tokens(tree.context.dataset, tree.context.scans.now)


def joined(arrays, dtype):
    return b"".join(np.asarray(array).astype(dtype).tobytes() for array in arrays)


@pytest.mark.parametrize("range_reads", [False, True])
@pytest.mark.parametrize("neighbour", [3, 100_000])
def test_any_stretch_equals_that_of_a_plain_copy(tmp_path, faulty, range_reads, neighbour):
    lengths = [[0, 5, 300, 0], [], [0, 0], [70_000], None, [1, 0, 2, 4000, 1, 256, 0]]
    draw, data = np.random.default_rng(0), tmp_path / "data"
    entries, by_shard = [], []
    for k, sizes in enumerate(lengths):
        arrays = [draw.integers(0, 65_536, size) for size in ([0] * 3 if sizes is None else sizes)]
        columns = {"s": "bytes"} | ({} if sizes is None else {"t": "ndarray:uint32"})
        rows = [{"s": bytes(neighbour), "t": array} for array in arrays]
        entries.append(write_shard(data, f"{k}.mds", columns, rows))
        by_shard.append(arrays)
    store = faulty(write_index(data, entries))
    arrays = [array for shard in by_shard for array in shard]
    starts = np.cumsum([0, *map(len, arrays)])
    scan(store, tmp_path / "elsewhere", scan_file=str(tmp_path / "scan"))

    async def check(tree):
        for name, width in (("all.bin", 4), ("all.uint16.bin", 2)):
            truth, edges = joined(arrays, f"<u{width}"), {*(width * starts).tolist()}
            await tree.check(f"tokens/t/{name}", truth, edges=edges, reads=30)
        index = megatron_index([*map(len, arrays)], 4, 4)
        await tree.check("tokens/t/all.idx", index, edges=range(0, len(index), 5))
        for k, shard in enumerate(by_shard):
            if lengths[k] is None:
                assert tree[f"tokens/t/shards/{k}"] is None
            else:
                await tree.check(f"tokens/t/shards/{k}", joined(shard, "<u4"), reads=10)
        assert (tree.context.counters.downloads == 0) == range_reads

    options = {"scan_file": str(tmp_path / "scan"), "range_reads": range_reads}
    with_tree(check, store, tmp_path / "cache", **options)


def test_without_a_scan_there_are_shards_and_advice(tmp_path):
    columns = {
        "a/b": "ndarray:int16",
        "fixed": "ndarray:uint8:2,2",
        "floats": "ndarray:float32",
        "free": "ndarray",
        "n": "int",
    }
    rows = [dict.fromkeys(columns, np.full((2, 2), i, np.int16)) | {"n": i} for i in range(6)]
    data = write_mds(tmp_path / "data", columns, rows, per_shard=3, compression="zstd")

    async def check(tree):
        assert {name: [*node.children] for name, node in tree["tokens"].children.items()} == {
            "a%2Fb": ["shards"],
            "fixed": ["shards"],
        }
        absent = (await described(tree))["a/b"]["absent"]
        assert [*absent] == ALL and all("`mdsfs scan`" in why for why in absent.values())
        assert tree["tokens/fixed/shards/1"].size_now() == 12
        assert tree["tokens/a%2Fb/shards/1"].size_now() is None
        await tree.check("tokens/a%2Fb/shards/1", joined([[3] * 4, [4] * 4, [5] * 4], "<i2"))
        await tree.check("tokens/fixed/shards/0", bytes([0] * 4 + [1] * 4 + [2] * 4))

    with_tree(check, data, tmp_path / "cache")


def test_ids_are_never_narrowed_unless_they_fit(tmp_path):
    cases = {
        # column: dtype, ids, Megatron's code, whether they fit uint16
        "a": ("uint32", [0, 65_535], 4, True),
        "b": ("uint32", [0, 65_536], 4, False),
        "c": ("uint32", [0, 2**31 - 1], 4, False),
        "d": ("uint32", [0, 2**31], None, False),
        "e": ("int64", [-1, 5], 5, False),
        "f": ("uint64", [0, 2**63 - 1], 5, False),
        "g": ("uint64", [0, 2**64 - 1], None, False),
        "h": ("uint8", [0, 255], 1, True),
        "i": ("int8", [0, 127], 2, True),
        "j": ("int16", [-32_768, 0], 3, False),
        "k": ("uint16", [0, 65_535], 8, True),
        "l": ("int32:2", [7, 9], 4, True),
        "m": ("int32", [], 4, True),
    }
    columns = {name: f"ndarray:{case[0]}" for name, case in cases.items()}
    extreme = {name: case[1] for name, case in cases.items()}
    mild = {name: [0, 0][: len(ids)] for name, ids in extreme.items()}
    data = write_mds(tmp_path / "data", columns, [mild, extreme, mild], per_shard=1)
    scan(data, tmp_path / "cache")

    async def check(tree):
        for name, (spelling, ids, code, fits) in cases.items():
            dtype, facts = np.dtype(spelling.split(":")[0]), (await described(tree))[name]
            flat = np.array(mild[name] + ids + mild[name], dtype)
            truths = {
                "all.bin": flat.tobytes(),
                "all.idx": code and megatron_index([len(ids)] * 3, code, dtype.itemsize),
                "all.uint16.bin": flat.astype("<u2").tobytes() if fits else None,
            }
            assert facts["largest"] == max(flat.tolist(), default=None)
            for file, truth in truths.items():
                if truth is None:
                    assert file not in tree[f"tokens/{name}"].children
                    assert str(max(ids)) in facts["absent"][file]
                else:
                    assert file not in facts["absent"]
                    await tree.check(f"tokens/{name}/{file}", truth, edges=range(8), reads=0)

    with_tree(check, data, tmp_path / "cache")


def test_dataset_json_says_why_a_file_is_absent(tmp_path):
    rows = [{"input_ids": [0, 128_255, 4]}]
    data = write_mds(tmp_path / "data", {"input_ids": "ndarray:uint32"}, rows)
    scan(data, tmp_path / "cache")
    expected = {
        "path": "tokens/input_ids",
        "dtype": "uint32",
        "count": 3,
        "source_counts": [3],
        "smallest": 0,
        "largest": 128_255,
        "idx_dtype": "int32",
        "absent": {"all.uint16.bin": "the ids run from 0 to 128255, which uint16 cannot hold"},
    }
    assert with_tree(described, data, tmp_path / "cache") == {"input_ids": expected}
    page = (ROOT / "docs/formats.md").read_text()
    assert [key for key in expected if f"`{key}`" not in page] == []


def test_a_malformed_value_is_not_left_out(tmp_path):
    rows = [{"t": b"odd" if i == 3 else bytes([i, 0])} for i in range(4)]
    data = write_mds(tmp_path / "data", {"t": "bytes"}, rows, per_shard=2)
    scan(data, tmp_path / "cache", column_dtype={"t": "uint16"})

    async def check(tree):
        assert [*tree["tokens/t"].children] == ["shards"]
        assert "sample 3 is malformed" in (await described(tree))["t"]["absent"]["all.bin"]
        assert await tree.read("tokens/t/shards/0") == b"\0\0\1\0"
        with pytest.raises(MalformedError, match="'t' of sample 3"):
            await tree["tokens/t/shards/1"].size()

    with_tree(check, data, tmp_path / "cache", column_dtype={"t": "uint16"})


def test_a_mapping_of_all_bin_pins_no_shard(tmp_path, faulty, mdsfs, mount):
    corpus = Corpus(shards=12, per_shard=100)
    store = faulty(corpus.write(tmp_path / "data"))
    options = {"cache_dir": tmp_path / "cache", "cache_size": "2M"}
    mdsfs("scan", store, **options)
    m = mount(store, **options)
    copy = "import numpy, sys; sys.stdout.buffer.write(bytes(numpy.memmap(sys.argv[1], mode='r')))"
    mapped = subprocess.check_output([sys.executable, "-c", copy, m / "tokens/input_ids/all.bin"])
    assert mapped == joined(map(corpus.tokens, range(len(corpus))), "<u4")
    assert m.describe()["tokens"]["input_ids"]["count"] == len(mapped) // 4
    assert len(mapped) > 5 << 20
    assert (
        sum(path.stat().st_size for path in m.cache_dir.rglob("*") if path.is_file()) < 2.1 * 2**20
    )


def test_litdata_has_tar_and_tokens(tmp_path):
    arrays = [np.arange(size, dtype=np.uint16) for size in (3, 700, 1)]
    offsets = np.cumsum([4 * (len(arrays) + 2), *(array.nbytes for array in arrays)])
    chunk = np.array([len(arrays), *offsets], "<u4").tobytes() + joined(arrays, "<u2")
    (data := tmp_path / "data").mkdir()
    (data / "chunk-0-0.bin").write_bytes(chunk)
    leaf = {"type": None, "context": None, "children_spec": []}
    entry = {"filename": "chunk-0-0.bin", "chunk_size": 3, "chunk_bytes": len(chunk), "dim": 704}
    config = {
        "item_loader": "TokensLoader",
        "compression": None,
        "data_format": ["no_header_numpy:5"],
        "data_spec": json.dumps([1, leaf]),
        "encryption": None,
    }
    (data / "index.json").write_text(json.dumps({"chunks": [entry], "config": config}))
    scan(data, tmp_path / "cache")

    async def check(tree):
        (name,) = tree["tokens"].children
        await tree.check(f"tokens/{name}/all.bin", joined(arrays, "<u2"))
        await tree.check(f"tokens/{name}/all.idx", megatron_index([3, 700, 1], 8, 2))
        with tarfile.open(fileobj=io.BytesIO(await tree.read("tar/0"))) as archive:
            read = [np.load(io.BytesIO(archive.extractfile(m).read())).tolist() for m in archive]
        assert read == [array.tolist() for array in arrays]

    with_tree(check, data, tmp_path / "cache")


def test_a_plain_ndarray_column_has_token_files_once_it_is_given_a_dtype(tmp_path):
    arrays = [np.arange(size, dtype=np.uint16) for size in (3, 300, 1, 40)]
    data = write_mds(tmp_path / "data", {"t": "ndarray"}, [{"t": a} for a in arrays], per_shard=2)
    declared = {"column_dtype": {"t": "uint32"}}

    async def without(tree):
        assert not tree["tokens"].children
        assert "--column-dtype" in json.loads(await tree.read("dataset.json"))["absent"]["tokens/t"]

    async def with_dtype(tree):
        assert "tokens/t" not in json.loads(await tree.read("dataset.json"))["absent"]
        await tree.check("tokens/t/shards/1", joined(arrays[2:], "<u4"))
        await tree.check("tokens/t/all.bin", joined(arrays, "<u4"))

    with_tree(without, data, tmp_path / "cache")
    scan(data, tmp_path / "cache", **declared)
    with_tree(with_dtype, data, tmp_path / "cache", **declared)
