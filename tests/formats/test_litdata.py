"""What a LitData index and its chunks mean, in the cases that the real writer seldom makes."""

import io
import json
import pickle
import struct
import sys

import numpy as np
import pytest
import zstandard

from mdsfs.errors import DamagedError, DatasetError
from mdsfs.formats.index import parse_index
from tests.formats.mounted import assert_eio, assert_npy, content
from tests.formats.oracle import Served, read_folder
from tests.formats.specimens import (
    arrow_chunk,
    chunk,
    framed_chunk,
    litdata_index,
    pytree,
    u32,
    write_litdata,
    write_old_litdata,
)
from tests.formats.stored_datasets import STORED


def parsed(*args, **config):
    return parse_index(json.dumps(litdata_index(*args, **config)).encode(), {})


@pytest.mark.parametrize(
    ("tree", "names"),
    [
        (0, ["value"]),
        ([0, [0]], ["0", "1.0"]),
        ({"b": {"x": 0, 7: [0, 0]}, "none": [], "a": 0}, ["b.x", "b.7.0", "b.7.1", "a"]),
    ],
)
def test_leaves_are_named_by_their_keys_and_positions(tree, names):
    assert [c.name for c in parsed(tree, ["int"] * len(names)).schemas[0].columns] == names


@pytest.mark.parametrize(
    ("spelling", "extension"),
    [
        ("video:MP4", "mp4"),
        ("nifti:nii.gz", "nii.gz"),
        ("file:pickle", "pickle"),
        ("file", "bin"),
        ("file:../../x", "bin"),
        ("pickle", "pkl"),
        ("no_header_numpy:14", "bin"),
        ("my_serializer", "bin"),
    ],
)
def test_a_file_keeps_its_extension_and_its_bytes(spelling, extension):
    encoding = parsed(0, [spelling]).schemas[0].columns[0].encoding
    assert (encoding.extension, encoding.render(b"\x80\4")) == (extension, b"\x80\4")


@pytest.mark.parametrize(
    ("tree", "config", "cause"),
    [
        ({"a.b": 0, "a": {"b": 0}}, {}, "both be named 'a.b'"),
        ({1: 0, "1": 0}, {}, "both be named '1'"),
        ([0, 0], {"encryption": {"algorithm": "fernet", "level": "chunk"}}, "encrypted"),
        ([0, 0], {"encryption": {"algorithm": "aes", "level": "sample"}}, "encrypted with .aes"),
        ([0, 0], {"chunks": [("chunk.bin", 1.5, 99)]}, r"not valid LitData.*chunk_size"),
        ([0, 0], {"item_loader": "MyLoader"}, "'MyLoader'"),
        ([0, 0, 0], {}, "3 leaves, but its data_format 2"),
        ([0, 0], {"data_spec": "[1, {"}, "data_spec cannot be read"),
        ([0, 0], {"chunks": [("../chunk.bin", 1, 99)]}, "outside the source"),
        ([0, 0], {"chunks": [("chunk.bin", 1, 99)] * 2}, "shards 0 and 1"),
    ],
)
def test_a_refusal_names_its_cause(tree, config, cause):
    with pytest.raises(DatasetError, match=cause):
        parsed(tree, ["int", "int"], **config)


@pytest.mark.parametrize(("name", "codec"), [("c.bin", None), ("c.zstd:7.bin", "zstd:7")])
def test_whole_floats_and_a_blank_compression_are_read(name, codec):
    entry = parsed(0, ["str"], [(name, 4.0, 99.0)], compression=" ").entry(0)
    assert (entry.samples, entry.raw_size, entry.forms[0].compression) == (4, 99, codec)


def test_a_dataset_with_no_chunks_is_empty():
    assert len(parse_index(b'{"chunks": [], "config": null}', {}).samples) == 0


def test_an_old_index_with_one_flat_tensor_and_no_loader_holds_tokens(tmp_path):
    stored = chunk(u32(1, 2), b"", u32(3))
    folder = write_litdata(tmp_path / "d", 0, ["no_header_tensor:15"], stored, 3, item_loader=None)
    assert [json.loads(row["tokens"].json) for row in read_folder(folder)] == [[1, 2], [], [3]]


def test_a_tensors_header_is_read_in_either_byte_order(tmp_path):
    leaves = [u32(14, 2, 1, 2, order=order) + struct.pack("<2h", 1, -2) for order in "<>"]
    folder = write_litdata(tmp_path / "d", 0, ["tensor"], chunk(*map(pytree, leaves)), 2)
    for row in read_folder(folder):
        loaded = np.load(io.BytesIO(row["value"].file))
        np.testing.assert_array_equal(loaded, np.array([[1, -2]], np.int16), strict=True)


def test_a_sample_with_too_few_leaves_fails_alone(tmp_path):
    stored = chunk(pytree(b"a", b"b"), pytree(b"short"), b"", pytree(b"c", b"d" * 9))
    rows = read_folder(write_litdata(tmp_path / "d", [0, 0], ["str", "str"], stored, 4))
    assert [row["0"].file for row in rows] == [b"a", None, None, b"c"]
    assert rows[1]["1"] == Served()


RECORD = {"id": 0, "text": 0}, ["int", "str"]
TYPES = {"id": "int", "text": {"type": "str", "optional": True}}


@pytest.mark.parametrize("pack", [bytes, zstandard.compress])
def test_a_field_that_can_be_null_is_json_whether_or_not_the_chunk_is_a_table(tmp_path, pack):
    types = TYPES | {"late": {"type": "bytes", "optional": True}}
    table = arrow_chunk({"id": 1, "text": "é", "late": None}, {"id": 2, "text": None, "late": b"a"})
    pytrees = chunk(*(pytree(struct.pack("<q", n), t.encode()) for n, t in [(1, "é"), (2, "")]))
    for name, stored, second in [("a", table, [2, None, "YQ=="]), ("b", pytrees, [2, "", None])]:
        rows = read_folder(write_litdata(tmp_path / name, *RECORD, pack(stored), 2, types=types))
        found = [[json.loads(served.file) for served in row.values()] for row in rows]
        assert found == [[1, "é", None], second]


def test_a_table_that_contradicts_the_index_is_damaged(tmp_path):
    table = arrow_chunk({"id": None, "text": "a"})
    with pytest.raises(DamagedError, match="'id' is not all int"):
        read_folder(write_litdata(tmp_path / "a", *RECORD, table, 1, types=TYPES))
    table = arrow_chunk({"id": 1, "text": "a"})
    with pytest.raises(DamagedError, match="the 2 samples"):
        read_folder(write_litdata(tmp_path / "b", *RECORD, table, 2, types=TYPES))


def test_tables_without_pyarrow_name_the_extra(tmp_path, monkeypatch):
    folder = write_litdata(tmp_path / "d", *RECORD, arrow_chunk({"id": 1}), 1, types=TYPES)
    monkeypatch.setitem(sys.modules, "pyarrow.ipc", None)
    with pytest.raises(DatasetError, match=r"mdsfs\[arrow\].*pip install pyarrow"):
        read_folder(folder)
    with pytest.raises(DatasetError, match=r"mdsfs\[arrow\]"):
        parsed(*RECORD, types=TYPES, ipc_compression="zstd")


def test_frames_that_hold_more_than_their_offsets_say_are_damaged(tmp_path):
    stored = framed_chunk(pytree(b"a")) + zstandard.compress(bytes(1 << 20))
    config = {"compression": "zstd", "compression_level": "batch"}
    with pytest.raises(DamagedError, match="more than"):
        read_folder(write_litdata(tmp_path / "d", 0, ["str"], stored, 1, **config))


def test_a_column_of_real_pickles_is_not_loaded_to_make_json(tmp_path):
    stored = chunk(pytree(bytes(8), pickle.dumps("a")))
    folder = write_litdata(tmp_path / "d", RECORD[0], ["int", "pickle"], stored, 1, types=TYPES)
    (row,) = read_folder(folder, {"text": "json"})
    assert (row["id"].json, row["text"].file, row["text"].json) == (b"0", None, None)


def test_a_scan_of_pickles_is_not_used_for_their_json(tmp_path, mount, mdsfs):
    folder, cache = STORED / "litdata-0.2.78/none_first", tmp_path / "cache"
    mdsfs("scan", folder, cache_dir=cache)
    assert pickle.loads(content(mount(folder, cache_dir=cache).sample("text", 3, "pkl"))) == " x "
    served = mount(folder, cache_dir=cache, column_dtype="text=json")
    assert content(served.sample("text", 3, "json")) == b'" x "'


@pytest.mark.parametrize(
    ("id", "dtype"),
    [(12, "c8"), (13, "c16"), (15, "?"), (11, "c8"), (12, "c16"), (13, "?")],
)
def test_an_old_dtype_id_is_told_by_the_size_or_else_left_as_bytes(tmp_path, id, dtype):
    """The first three ids are those of Linux, and the others those of Windows and Apple's chips."""
    array = np.array([[1, 0]], dtype)
    sample = pytree(u32(id, 2, 1, 2) + array.tobytes(), array.tobytes())
    folder = write_old_litdata(tmp_path / "d", ["numpy", f"no_header_numpy:{id}"], sample)
    (row,) = read_folder(folder)
    assert_npy(row["0"].file, array)
    assert id == 15 or row["1"].file == array.tobytes()
    assert_npy(read_folder(folder, {"1": array.dtype.name})[0]["1"].file, array[0])


@pytest.mark.parametrize(
    ("stored", "numbers"),
    [
        ([b"12345678", b"-1", b"9" * 19], [12345678, -1, None]),
        ([b"12345678", bytes(8)], [int.from_bytes(b"12345678", "little"), 0]),
    ],
)
def test_a_whole_old_chunk_decides_whether_its_ints_are_text(tmp_path, stored, numbers):
    rows = read_folder(write_old_litdata(tmp_path / "d", ["int"], *map(pytree, stored)))
    assert [row["0"].json and int(row["0"].json) for row in rows] == numbers


def test_chunks_with_either_size_are_read_in_place_by_ranges_and_offline(tmp_path, mount, faulty):
    """Appending to a dataset with a newer release leaves both kinds in one index."""
    stored, folder = chunk(pytree(b"text")), tmp_path / "data"
    folder.mkdir()
    sizes = {"old.bin": 8, "new.bin": len(stored), "neither.bin": 9}
    for name in sizes:
        (folder / name).write_bytes(stored)
    index = litdata_index(0, ["str"], [(name, 1, size) for name, size in sizes.items()])
    (folder / "index.json").write_text(json.dumps(index))
    store, cache = faulty(folder), {"cache_dir": tmp_path / "cache"}
    for source, options, cached in [
        (folder, {}, 0),
        (store, {"range_reads": True}, 0),
        (store, cache, 2),
        (store, cache | {"offline": True}, 2),
    ]:
        with mount(source, **options) as served:
            assert [content(served.sample("value", n, "txt")) for n in (0, 1)] == [b"text"] * 2
            assert_eio(served.sample("value", 2, "txt"))
            assert len(list(served.cache_dir.rglob("*.shard"))) == cached
