"""LitData's Parquet datasets: a mount shows what pyarrow was given."""

import datetime
import json
import os
import sys
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mdsfs.errors import DamagedError, DatasetError
from mdsfs.formats import conversion
from mdsfs.formats.encodings.plain import dump_json
from tests.formats.mounted import assert_eio, assert_npy, assert_views_agree, content, row_of
from tests.formats.oracle import read_folder
from tests.formats.releases.samples import NUMBERS
from tests.formats.specimens import write_parquet

DAY = datetime.date(2020, 1, 2)


def rows_of(folder, **dtypes):
    rows = read_folder(folder, dtypes)
    return [{name: json.loads(served.json) for name, served in row.items()} for row in rows]


@pytest.mark.parametrize(
    ("type", "given", "shown", "first_file"),
    [
        *((pa.from_numpy_dtype(d), np.array([1, 2], d), [1, 2], None) for d in NUMBERS),
        (pa.bool_(), [True, False], None, b"true \n"),
        (pa.string(), ["é", ""], None, "é".encode()),
        (pa.large_string(), ["a", "b"], None, b"a"),
        (pa.string_view(), ["a", "b"], None, b"a"),
        (pa.dictionary(pa.int8(), pa.string()), ["a", "a"], None, b"a"),
        (pa.binary(), [b"\xff", b""], ["/w==", ""], b"\xff"),
        (pa.binary(1), [b"a", b"b"], ["YQ==", "Yg=="], b"a"),
        (pa.uuid(), [bytes(16)], ["A" * 22 + "=="], bytes(16)),
        (pa.date32(), [DAY], ["2020-01-02"], b"2020-01-02"),
        (pa.timestamp("ns"), [1], ["1970-01-01 00:00:00.000000001"], None),
        (pa.timestamp("ms", "UTC"), [1], ["1970-01-01 00:00:00.001Z"], None),
        (pa.decimal128(30, 2), [Decimal("1" * 28 + ".10")], ["1" * 28 + ".10"], None),
        (pa.list_(pa.int16()), [[1, 2], []], None, None),
        (pa.large_list(pa.bool_()), [[True], [False, True]], None, None),
        (pa.list_(pa.float32(), 2), [[1, 2], [3, 4]], None, None),
        (pa.list_(pa.string()), [["a", None], []], None, b'["a",null]'),
        (pa.list_(pa.list_(pa.int8())), [[[1], []]], None, b"[[1],[]]"),
        (pa.list_(pa.struct({"on": pa.date32()})), [[{"on": DAY}]], [[{"on": "2020-01-02"}]], None),
        (pa.map_(pa.string(), pa.binary()), [[("k", b"a")]], [[["k", "YQ=="]]], None),
        (pa.int64(), [2**63 - 1, None], None, b"%-20d\n" % (2**63 - 1)),
        (pa.duration("ms"), [90500, -60000, 0], ["PT90.5S", "-PT60S", "PT0S"], b"PT90.5S"),
        (pa.list_(pa.duration("ns")), [[1, None]], [["PT0.000000001S", None]], None),
        (pa.null(), [None], None, b"null"),
    ],
    ids=lambda value: str(value) if isinstance(value, pa.DataType) else "",
)
def test_every_type(tmp_path, type, given, shown, first_file):
    write_parquet(tmp_path, pa.table({"x": pa.array(given, type)}))
    assert rows_of(tmp_path) == rows_of(tmp_path, x="json") == [{"x": x} for x in shown or given]
    assert first_file in (None, read_folder(tmp_path)[0]["x"].file)


def test_a_float16_from_an_older_pyarrow_is_a_number_in_json():
    assert dump_json([np.float16(1.5), b"a"]) == b'[1.5,"YQ=="]'


def test_extension_types_are_read_at_any_depth(tmp_path):
    uuids, shown = pa.array([bytes(16)], pa.uuid()), "A" * 22 + "=="
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(6).reshape(1, 2, 3))
    struct = pa.StructArray.from_arrays([uuids, tensors], ["id", "tensor"])
    columns = {
        "tensor": tensors,
        "struct": struct,
        "list": pa.ListArray.from_arrays([0, 1], struct),
        "map": pa.MapArray.from_arrays([0, 1], ["k"], uuids),
    }
    write_parquet(tmp_path, pa.table(columns))
    flat = list(range(6))
    expected = {"tensor": flat, "struct.id": shown, "struct.tensor": flat}
    expected |= {"list": [{"id": shown, "tensor": flat}], "map": [["k", shown]]}
    assert rows_of(tmp_path) == rows_of(tmp_path, tensor="json") == [expected]


def documents(first, count):
    rows = range(first, first + count)
    return pa.table(
        {
            "id": [f"doc {n}" for n in rows],
            "n": list(rows),
            "ids": pa.array([[n] * (n % 3) for n in rows], pa.list_(pa.uint16())),
            "vector": pa.array([[n, 0.5] for n in rows], pa.list_(pa.float32(), 2)),
            "image": [{"bytes": bytes([n]), "path": None} for n in rows],
        }
    )


def test_every_view_and_command_and_no_store_after_the_first_mount(tmp_path, mount, mdsfs, faulty):
    store = faulty(
        write_parquet(tmp_path / "data", documents(0, 5), documents(5, 0), documents(5, 3))
    )
    options = {"cache_dir": tmp_path / "cache", "column_dtype": "ids=int32"}
    assert "image.bytes" in mdsfs("info", store).stdout
    assert [request.name for request in store.requests] == ["index.json", "0.parquet"]
    mdsfs("verify", store, **options)
    mdsfs("scan", store, "--key=id", "--key=n", **options)
    served = mount(store, **options)
    assert_views_agree(served)
    for n in range(8):
        assert content(served.sample("image.bytes", n, "bin")) == bytes([n])
        assert_npy(content(served.sample("vector", n)), np.array([n, 0.5], np.float32))
        for link in (f"keys/id/doc {n}", f"keys/n/{n}"):
            assert json.loads((served / link).read_bytes())["n"] == n
    everything = np.array([n for n in range(8) for _ in range(n % 3)], np.int32)
    assert content(served / "tokens/ids/all.bin") == everything.tobytes()
    assert "litdata" in served.describe()["absent"]["mds"]

    store.requests.clear()
    served.kill_daemon()
    assert served.describe()["columns"]["vector"]["shape"] == [2]
    assert row_of(mount(store, offline=True, **options), 7)["id"] == "doc 7"
    assert not [request for request in store.requests if request.method == "GET"]


def test_a_null_in_a_later_file_fails_alone_and_names_the_remedy(tmp_path, mount, mdsfs):
    later = pa.table({"text": [None, "c"], "ids": [[1, None], [2]]})
    folder = write_parquet(tmp_path / "data", pa.table({"text": ["a"], "ids": [[0]]}), later)
    cache = tmp_path / "cache"
    mdsfs("scan", folder, cache_dir=cache, column_dtype="text=json")
    served = mount(folder, cache_dir=cache)
    assert_eio(served.sample("text", 1, "txt"))
    assert_eio(served.sample("ids", 1))
    assert "it is null; --column-dtype NAME=json" in served.log and "a null in it" in served.log
    assert content(served.sample("text", 2, "txt")) == b"c"
    as_json = mount(folder, "--column-dtype=text=json", "--column-dtype=ids=json", cache_dir=cache)
    assert content(as_json.sample("text", 2, "json")) == b'"c"'
    assert row_of(as_json, 1) == {"text": None, "ids": [1, None]}


def test_the_columns_come_from_the_next_file_if_the_first_is_unreadable(tmp_path, mdsfs):
    write_parquet(tmp_path, documents(0, 1), documents(1, 1))
    (tmp_path / "0.parquet").unlink()
    assert "vector" in mdsfs("info", tmp_path).stdout
    os.truncate(tmp_path / "1.parquet", 99)
    failed = mdsfs("info", tmp_path, check=False)
    assert failed.returncode == 1 and "to learn its columns, but '0.parquet'" in failed.stderr


@pytest.mark.parametrize(
    ("second", "cause"),
    [({"y": [1]}, "only some of the files have the column 'x'"), ({"x": [0.5]}, "is float64")],
)
def test_a_file_with_other_columns_is_damaged(tmp_path, second, cause):
    with pytest.raises(DamagedError, match=cause):
        read_folder(write_parquet(tmp_path, pa.table({"x": [1]}), pa.table(second)))


def test_a_long_footer_and_a_shard_too_large_to_hold(tmp_path, monkeypatch):
    monkeypatch.setattr(conversion, "_MAX_HELD_BYTES", 1 << 20)
    texts = [str(n) * 1000 for n in range(1000)]
    write_parquet(tmp_path, pa.table({"text": texts}), row_group_size=10)
    assert int.from_bytes((tmp_path / "0.parquet").read_bytes()[-8:-4], "little") > 64 << 10
    assert rows_of(tmp_path) == [{"text": text} for text in texts]


def test_parquet_without_pyarrow_names_the_extra(tmp_path, monkeypatch):
    write_parquet(tmp_path, documents(0, 1))
    monkeypatch.setitem(sys.modules, "pyarrow.ipc", None)
    with pytest.raises(DatasetError, match=r"mdsfs\[arrow\]"):
        read_folder(tmp_path)


def test_show_and_stats_know_of_nulls(mdsfs, tmp_path):
    whole = pa.table({"s": ["plain", "b"], "n": [1, 2]})
    write_parquet(tmp_path, whole, pa.table({"s": [None, "c"], "n": [None, 3]}))
    assert mdsfs("show", tmp_path, sample=0).stdout.split()[-7:] == [
        *("string,", "5", "bytes", "plain"),
        *("n:", "int64", "1"),
    ]
    assert mdsfs("show", tmp_path, sample=2).stdout.split().count("null") == 2
    mdsfs("scan", tmp_path)
    columns = json.loads(mdsfs("stats", tmp_path, json=True).stdout)["total"]["columns"]
    assert (columns["s"]["malformed"], columns["n"]["malformed"]) == (1, None)


def test_a_parquet_file_is_not_shared_between_a_columns_two_types(mount, tmp_path):
    (data := tmp_path / "data").mkdir()
    write_parquet(data, pa.table({"s": ["a"]}))
    for options, shown in ({}, "a"), ({"column_dtype": "s=json"}, '"a"'):
        file = mount(data, cache_dir=tmp_path / "cache", **options) / "parquet/000000.parquet"
        assert pq.read_table(pa.BufferReader(file.read_bytes()))["s"].to_pylist() == [shown]
