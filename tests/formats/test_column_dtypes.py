"""--column-dtype makes one column of tokens that sources store in different ways."""

import io
import json

import numpy as np
import pyarrow.parquet
import pytest
import safetensors.numpy

from mdsfs.errors import UsageError
from mdsfs.formats.index import parse_index
from tests.formats.indexes import shard, text_of
from tests.formats.mounted import assert_eio, assert_npy, assert_views_agree, content, row_of
from tests.formats.oracle import read_folder
from tests.formats.specimens import chunk, pytree, u32, write_litdata
from tests.rig.mds import write_index, write_mds, write_shard

IDS = [[1, 65535, 3], [4, 5, 6]]


def tokens(folder, encoding, dtype, ids=IDS, **settings):
    arrays = [np.array(one, dtype) for one in ids]
    values = [array.tobytes() for array in arrays] if encoding == "bytes" else arrays
    samples = [{"id": row, "tokens": value} for row, value in enumerate(values)]
    return write_mds(folder, {"id": "int", "tokens": encoding}, samples, **settings)


def test_every_way_to_store_tokens_joins_in_every_view(tmp_path, mount, mdsfs, faulty):
    tokens(tmp_path / "a", "bytes", "uint32")
    tokens(tmp_path / "b", "ndarray:uint32", "uint32")
    tokens(tmp_path / "c", "ndarray:uint16", "uint16", compression="zstd", hashes=["sha1"])
    tokens(tmp_path / "d", "ndarray:uint16:3", "uint16", hashes=["sha1"])
    tokens(tmp_path / "e", "ndarray", "uint16")
    source = faulty(tmp_path) / "*"
    options = {"column_dtype": "tokens=uint32", "cache_dir": tmp_path / ".cache"}
    refused = mdsfs("info", source, check=False)
    assert refused.returncode == 1 and "--column-dtype 'tokens'=DTYPE" in refused.stderr
    assert "'tokens'=uint32" in mdsfs("info", tmp_path / "b", tmp_path / "c", check=False).stderr
    for command in ("verify", "scan"):
        mdsfs(command, source, **options)
    served, everything = mount(source, **options), np.array(IDS * 5, np.uint32)
    for index, ids in enumerate(everything):
        assert_npy(content(served.sample("tokens", index)), ids)
        assert row_of(served, index) == {"id": index % 2, "tokens": ids.tolist()}
    assert_views_agree(served)
    assert content(served / "tokens/tokens/all.bin") == everything.tobytes()
    packed = content(served / f"packed/length=6/batches/5/000000/{0:010d}.safetensors")
    np.testing.assert_array_equal(
        safetensors.numpy.load(packed)["tokens"], everything.reshape(5, 6), strict=True
    )
    assert "--column-dtype" in served.describe()["absent"]["mds"] and not (served / "mds").exists()


def test_bytes_beside_arrays_need_no_conversion_even_in_one_index(tmp_path, mount):
    array = np.array(IDS[0], np.int64)
    entries = [
        write_shard(tmp_path, "a.mds", {"tokens": "bytes"}, [{"tokens": array.tobytes()}]),
        write_shard(tmp_path, "b.mds", {"tokens": "ndarray:int64"}, [{"tokens": array}]),
    ]
    served = mount(write_index(tmp_path, entries), column_dtype="tokens=int64")
    for index in range(2):
        assert_npy(content(served.sample("tokens", index)), array)
    raw = json.loads(content(served / "mds/index.json"))["shards"]
    assert [entry["column_encodings"] for entry in raw] == [["bytes"], ["ndarray:int64"]]
    assert not list(served.cache_dir.rglob("*.shard"))


def test_mounts_that_widen_differently_share_a_cache_and_survive_an_append(tmp_path, mount, faulty):
    columns, samples = {"x": "ndarray:uint8"}, [{"x": np.arange(8, dtype=np.uint8)}]
    (folder := tmp_path / "data").mkdir()
    entries = [write_shard(folder, f"{name}.mds", columns, samples) for name in "ab"]
    store = faulty(folder)
    for count, dtypes in [(1, ["uint8", "uint16", "int64"]), (2, ["uint16", "uint8"])]:
        write_index(folder, entries[:count])
        for dtype in dtypes:
            with mount(store, cache_dir=tmp_path / "cache", column_dtype=f"x={dtype}") as served:
                assert_npy(content(served.sample("x", 0)), np.arange(8, dtype=dtype))


def test_a_plain_ndarray_has_token_files_once_it_has_a_dtype(tmp_path, mount):
    arrays = [np.array([1, 2], "uint8"), np.array([[3], [4]], "int32"), np.array([5], "int64")]
    write_mds(tmp_path, {"x": "ndarray"}, [{"x": array} for array in arrays], per_shard=2)
    plain, declared = mount(tmp_path), mount(tmp_path, column_dtype="x=int32")
    assert not (plain / "tokens/x").exists()
    assert "--column-dtype x=" in plain.describe()["absent"]["tokens/x"]
    assert content(declared / "tokens/x/shards/000000.bin") == u32(1, 2, 3, 4)
    assert_npy(content(declared.sample("x", 1)), arrays[1])
    assert_eio(declared.sample("x", 2))
    assert "it is int64, which --column-dtype cannot widen to int32" in declared.log


@pytest.mark.parametrize(
    ("stored", "declared"),
    [("uint32", "uint16"), ("uint32", "int32"), ("int8", "uint64"), ("int32", "float64")],
)
def test_an_array_is_never_narrowed(stored, declared):
    with pytest.raises(UsageError, match=f"{declared} cannot hold every {stored}"):
        parse_index(text_of(shard(columns=[("x", f"ndarray:{stored}", None)])), {"x": declared})


def test_a_malformed_array_does_not_become_valid_by_being_widened(tmp_path):
    as_long_as_uint32 = bytes([1 << 2, 2]) + bytes(8)
    write_mds(tmp_path, {"x": "ndarray:uint16"}, [{"x": as_long_as_uint32}])
    assert read_folder(tmp_path, {"x": "uint32"})[0]["x"].file is None


def test_litdata_tokens_and_tensors_are_widened(tmp_path):
    bare, loader = chunk(b"\1\0\2\0", b"odd", b""), {"item_loader": "TokensLoader"}
    folder = write_litdata(tmp_path / "a", 0, ["no_header_numpy:5"], bare, 3, **loader)
    values = [row["tokens"].value for row in read_folder(folder, {"tokens": "int32"})]
    assert values == [u32(1, 2), None, b""]
    tensor = chunk(pytree(u32(14, 2, 1, 2, order=">") + b"\1\0\xfe\xff"))
    (row,) = read_folder(
        write_litdata(tmp_path / "b", 0, ["tensor"], tensor, 1), {"value": "int64"}
    )
    assert_npy(row["value"].file, np.array([[1, -2]], np.int64))


def test_json_is_for_bytes_but_never_for_a_pickle(tmp_path):
    write_mds(tmp_path, {"a": "bytes", "b": "pkl"}, [{"a": b'{"k": 1}', "b": b"N."}])
    assert read_folder(tmp_path, {"a": "json"})[0]["a"].json == b'{"k": 1}'
    with pytest.raises(UsageError, match="never loads a pickle"):
        read_folder(tmp_path, {"b": "json"})


def test_tokens_stored_as_json_become_arrays_and_can_be_packed(tmp_path, mount, mdsfs):
    folder = write_mds(tmp_path / "data", {"ids": "json"}, [{"ids": ids} for ids in [*IDS, []]])
    options = {"column_dtype": "ids=uint16", "cache_dir": tmp_path / "cache"}
    mdsfs("scan", folder, **options)
    served = mount(folder, **options)
    assert_npy(content(served.sample("ids", 0)), np.array(IDS[0], np.uint16))
    assert_views_agree(served)
    packed = served / f"packed/length=6/samples/ids/000000/{0:010d}.npy"
    assert_npy(content(packed), np.array(IDS, np.uint16).ravel())
    plain = mount(folder, cache_dir=tmp_path / "cache")
    assert json.loads(content(plain.sample("ids", 0, "json"))) == IDS[0]


@pytest.mark.parametrize(
    ("dtype", "fitting", "misfits"),
    [
        ("uint16", [0, 65535], [[65536], [-1], [1.0], [True], [None], [[1]], ["1"], 1, "", None]),
        ("uint64", [2**64 - 1], [[2**64], [10**400]]),
        ("float32", [0.5, 3, float("nan"), float("inf")], [[0.1], [2**24 + 1], [1e39], [10**400]]),
        ("bool", [True, False], [[1]]),
    ],
)
def test_a_json_value_that_does_not_fit_its_dtype_has_no_file(tmp_path, dtype, fitting, misfits):
    write_mds(tmp_path, {"x": "json"}, [{"x": x} for x in (fitting, *misfits)])
    first, *others = (row["x"].file for row in read_folder(tmp_path, {"x": dtype}))
    assert_npy(first, np.array(fitting, dtype))
    assert others == [None] * len(misfits)


def test_bfloat16_is_named_in_every_view_and_reaches_torch(tmp_path, mount, mdsfs, peers):
    values = np.array([[1.5, -2.0], [2.0**100, 0.0]], np.float32)
    bits = (values.view(np.uint32) >> 16).astype(np.uint16)
    columns = {"raw": "bytes", "shaped": "ndarray:uint16", "fixed": "ndarray:int16:2,2"}
    sample = {"raw": bits.tobytes(), "shaped": bits, "fixed": bits.view(np.int16)}
    folder = write_mds(tmp_path / "data", columns, [sample] * 2)
    flags = [f"--column-dtype={name}=BFloat16" for name in columns]
    mdsfs("scan", folder, *flags, cache_dir=tmp_path / "cache")
    shown = mdsfs("show", folder, *flags, sample=0).stdout
    assert "bfloat16 array" in shown and "1.5" in shown
    served = mount(folder, *flags, cache_dir=tmp_path / "cache")
    assert {facts["dtype"] for facts in served.describe()["columns"].values()} == {"bfloat16"}
    assert_views_agree(served)
    untyped = np.load(served.sample("shaped", 0))
    assert untyped.dtype == "V2" and untyped.view(np.uint16).tolist() == bits.tolist()
    expected = {"raw": values.ravel().tolist(), "shaped": values.tolist(), "fixed": values.tolist()}
    assert row_of(served, 1) == expected
    table = pyarrow.parquet.read_table(io.BytesIO(content(served / "parquet/000000.parquet")))
    assert table["fixed"].to_pylist() == [values.tolist()] * 2
    refused = mdsfs("convert", served / "", tmp_path / "copy", check=False)
    assert refused.returncode and "MDS has no bfloat16" in refused.stderr
    code = """
        import json, os, sys, torch, safetensors.torch
        from mdsfs_loader import Loader

        file = safetensors.torch.load_file(f"{sys.argv[1]}/batches/2/000000/{0:010d}.safetensors")
        assert file["fixed"].dtype == file["raw"].dtype == torch.bfloat16
        found = []
        for os.environ["MDSFS_LOADER_DIRECT"] in "false", "true":
            (batch,) = Loader(sys.argv[1], 2)
            last = {name: batch[name][1] for name in ("raw", "shaped", "fixed")}
            assert {tensor.dtype for tensor in last.values()} == {torch.bfloat16}
            found.append({name: tensor.tolist() for name, tensor in last.items()})
        print(json.dumps(found))
    """
    assert peers.json(code, served / "") == [expected] * 2


def test_a_litdata_tensor_of_bfloat16_needs_the_option(tmp_path):
    tensor = chunk(pytree(u32(10, 2, 1, 2, order=">") + b"\xc0\x3f\0\xc0"))
    folder = write_litdata(tmp_path / "data", 0, ["tensor"], tensor, 1)
    assert read_folder(folder)[0]["value"].file is None
    assert read_folder(folder, {"value": "bfloat16"})[0]["value"].json == b"[[1.5,-2.0]]"


def test_floats_are_never_rounded_to_bfloat16():
    with pytest.raises(UsageError, match="bfloat16 cannot hold every float32"):
        parse_index(text_of(shard(columns=[("x", "ndarray:float32", None)])), {"x": "bfloat16"})
