"""Each kind of input gives its records, in order, however people have saved it."""

import datetime
import decimal
import gzip
import itertools
import json
import math
import zipfile
from codecs import BOM_UTF8

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

from mdsfs.convert.inputs import json_lines
from mdsfs.errors import DatasetError, MdsfsError
from mdsfs.options import Options
from tests.convert.datasets import about, encodings, lines, read, records, shards, stored, write
from tests.rig.mds import write_mds

ROWS = records(300)
CLEAN = lines(ROWS)
FIRST, REST = lines(ROWS[:100]), lines(ROWS[100:])
SAVED = {
    "bom.jsonl": BOM_UTF8 + CLEAN,
    "joined-boms.jsonl": BOM_UTF8 + b"\n" + FIRST + BOM_UTF8 + REST,
    "crlf.JSONL": CLEAN.replace(b"\n", b"\r\n"),
    "blank.ndjson": b"\n \n" + CLEAN.replace(b"\n", b"\n\r\n"),
    "unended.json": CLEAN.rstrip(),
    "escaped.jsonl": "\n".join(json.dumps(row) for row in ROWS).encode(),
    "sorted.jsonl": lines(dict(sorted(row.items())) for row in ROWS),
    "members.jsonl.gz": gzip.compress(CLEAN[:777]) + gzip.compress(CLEAN[777:]),
    "frames.json.zst": zstandard.compress(CLEAN[:777]) + zstandard.compress(CLEAN[777:]),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_gives_the_bytes_of_a_clean_one(tmp_path, convert, out, name):
    convert(write(tmp_path / "clean.jsonl", CLEAN), tmp_path / "clean", shard_size=8192)
    for other in (
        name,
        "README.md",
        "_SUCCESS",
        ".a.jsonl.crc",
        "_temporary/0.jsonl",
        ".git/x",
        "dataset_infos.json",
    ):
        write(tmp_path / "in" / other, SAVED.get(other, b"no JSON"))
    convert(f"{tmp_path}/in/", out, shard_size=8192)
    assert read(out) == ROWS
    assert len(shards(out)) > 3
    assert stored(out) == stored(tmp_path / "clean")


def test_a_cut_at_any_byte_of_a_line_loses_and_repeats_nothing(tmp_path, convert):
    for padding in range(12):
        rows = [{"n": n} for n in range(3000)] + [{"n": 10**padding}]
        convert(write(tmp_path / "in.jsonl", rows), tmp_path / str(padding), shard_size=1024)
        assert read(tmp_path / str(padding)) == rows
    rows = [{"text": "x" * size} for size in (1, 50_000, 2, 9000, 3)]
    convert(write(tmp_path / "in.jsonl", rows), tmp_path / "long", shard_size=1024)
    assert read(tmp_path / "long") == rows


def test_inputs_keep_their_order_and_small_files_share_shards(tmp_path, convert):
    names = ["a/2.jsonl", "a/10.jsonl", "a/deep/x.jsonl", "b[1]/y.jsonl", "empty.jsonl"]
    for name in names:
        write(tmp_path / "in" / name, [{"name": name}] * (name != "empty.jsonl"))
    cases = {
        ("",): [1, 0, 2, 3],
        ("b[1]", "a/2.jsonl", "a/2.jsonl", "a"): [3, 0, 1, 2],
        ("a/*.jsonl",): [1, 0],
        ("*/?.jsonl",): [0, 3],
        ("**/[xy].jsonl",): [2, 3],
    }
    for n, (inputs, expected) in enumerate(cases.items()):
        convert(*(tmp_path / "in" / name for name in inputs), out := tmp_path / str(n))
        assert read(out) == [{"name": names[k]} for k in expected]
        assert len(shards(out)) == 1


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"id": 1, "text": "', "not valid JSON"),
        (b"[1]", "not a JSON object"),
        (b'{"id": 1, "text": "\xff"}', "utf-8"),
        (b'{"id": "1", "text": ""}', "'id' is '1'.* int"),
        (b'{"id": true, "text": ""}', "'id' is True"),
        (b'{"id": 9223372036854775808, "text": ""}', "'id' is 9"),
        (b'{"id": 1, "text": "%b"}' % (b"x" * (1 << 20)), "over the limit of 1 MiB"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_line_is_named(tmp_path, convert, out, monkeypatch, line, message, compress):
    monkeypatch.setattr(json_lines, "MAX_RECORD_BYTES", 1 << 20)
    good = b'{"id": 0, "text": "a few words"}\n\n' * 1100
    content = good + line + b"\n" + good
    name = "in.jsonl" + ".gz" * compress
    write(tmp_path / name, gzip.compress(content) if compress else content)
    with pytest.raises(DatasetError, match=f"{name}, line 2201: .*{message}"):
        convert(tmp_path / name, out, shard_size=2048)
    assert not (out / "index.json").exists()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl.gz", gzip.compress(CLEAN)[:-4], "cut short"),
        ("a.jsonl.zst", zstandard.compress(FIRST) + zstandard.compress(REST)[:-9], "cut short"),
        ("a.jsonl", CLEAN.decode().encode("utf-16"), "UTF-16 .*UTF-8"),
        ("a.jsonl", b"\n", "no sample"),
        ("a.parquet", b"PAR1", "not a whole Parquet"),
        ("a.txt", b"words", "--files"),
        ("index.json", b"{}", "mount it"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_an_unusable_file_is_explained(tmp_path, convert, out, name, content, message):
    with pytest.raises(MdsfsError, match=message):
        convert(write(tmp_path / "in" / name, content).parent, out)
    assert not (out / "index.json").exists()


def test_types_come_from_the_first_records(tmp_path, convert, out):
    columns = {
        "float": ([1, 2.5, math.inf], "float64"),
        "ids": ([[], [1, -2], [2**62]], "ndarray:int64"),
        "weights": ([[1], [0.5, 2], []], "ndarray:float64"),
        "hash": ([1, 2**64 - 1, 0], "uint64"),
        "flag": ([True, False, None], "json"),
        "optional": ([None, "a", 2**70], "json"),
        "tags": ([[], ["a"], [math.inf]], "json"),
    }
    rows = [{name: values[n] for name, (values, _) in columns.items()} for n in range(3)]
    convert(write(tmp_path / "in.jsonl", rows), out)
    assert encodings(out) == {name: encoding for name, (_, encoding) in columns.items()}
    assert read(out) == rows


@pytest.mark.parametrize(
    "values",
    [
        "0.5, 2**53 + 1",
        "[0.5], [2**53 + 1]",
        "[0.5], [0.5, 2**53 + 1]",
        "[1], [1, True]",
        "[1], [2**63]",
        "[1], ['1']",
        "np.float32(1), 0.1",
        "np.uint8([1]), [256]",
        "np.uint64([1]), np.int64([-1])",
        "np.int8([1]), np.float32([0.5])",
        "np.float32([1]), np.float64([0.1])",
        "b'a', 'a'",
        "{}, {'a': object()}",
    ],
)
def test_no_value_is_narrowed(tmp_path, convert, out, values):
    source = write(tmp_path / "in.jsonl", [{"n": 0}, {"n": 1}])
    with pytest.raises(DatasetError, match="line 2: the field 'x'"):
        convert(source, out, code=f"f = lambda record: {{'x': ({values})[record['n']]}}")


def test_map_gives_none_one_or_many_and_then_columns_are_chosen(tmp_path, convert, out):
    code = """
def f(record):
    record["grid"] = grid = np.zeros((2, 3), ">i2")
    for k in range(record["id"] % 3):
        grid[:] = k
        yield record
"""
    convert(write(tmp_path / "in.jsonl", ROWS), out, code=code, columns=("grid", "id"))
    assert encodings(out) == {"grid": "ndarray:int16", "id": "int"}
    assert read(out) == [{"grid": [[k] * 3] * 2, "id": n} for n in range(300) for k in range(n % 3)]


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("f = lambda r: r if r['id'] < 200 else r['x']", r"line 201: .*KeyError.*user_map.py:2"),
        ("f = lambda r: r['text']", "line 1: --map gave .*dictionaries"),
        ("g = 1", "has no function 'f'"),
        ("import absent", "cannot import"),
    ],
)
def test_a_faulty_map_is_explained(tmp_path, convert, out, code, message):
    with pytest.raises(MdsfsError, match=message):
        convert(write(tmp_path / "in.jsonl", ROWS), out, code=code)


def test_parquet_keeps_its_values_and_the_dtypes_of_its_lists(tmp_path, convert, out):
    count = 2000
    table = pa.table(
        {
            "id": pa.array(range(count), pa.int32()),
            "ids": pa.array([[n] * (n % 5) for n in range(count)], pa.list_(pa.uint16())),
            "raw": [b"\xff" * (n % 3) for n in range(count)],
            "day": [datetime.date(2020, 1, 2)] * count,
            "price": [decimal.Decimal("1.10")] * count,
            "lang": pa.array(["en"] * count).dictionary_encode(),
            "image": [{"bytes": b"abc", "path": None}] * count,
            "late": [None if n == 1900 else n for n in range(count)],
        }
    )
    pq.write_table(table, source := tmp_path / "in.parquet", row_group_size=150)
    convert(source, out, shard_size=2048, columns=tuple(table.column_names[:-1]))
    changed = {"day": "2020-01-02", "price": "1.10", "image.bytes": b"abc"}
    assert read(out) == [row | changed for row in table.drop(["late", "image"]).to_pylist()]
    assert encodings(out)["ids"] == "ndarray:uint16"
    convert(source, tmp_path / "mapped", code="f = lambda record: {'ids': record['ids'] + [7]}")
    assert read(tmp_path / "mapped")[2] == {"ids": [2, 2, 7]}


def test_a_parquet_tensor_keeps_its_dtype_and_its_shape_unless_permuted(tmp_path, convert, out):
    values = np.arange(12, dtype=np.float32).reshape(2, 2, 3)
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray
    table = pa.table({"plain": tensors(values), "permuted": tensors(values.transpose(0, 2, 1))})
    pq.write_table(table, tmp_path / "in.parquet")
    convert(tmp_path / "in.parquet", out)
    assert set(encodings(out).values()) == {"ndarray:float32"}
    assert read(out) == [{"plain": x.tolist(), "permuted": x.ravel().tolist()} for x in values]


def test_files_and_their_zip_give_the_same_samples_in_order_of_name(tmp_path, convert):
    contents = {f"d{n % 3}/é {n}.bin": bytes([n]) * (n * 37 % 900) for n in range(100)}
    with zipfile.ZipFile(tmp_path / "in.ZIP", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in (contents | {"d0/.DS_Store": b"x"}).items():
            archive.write(write(tmp_path / "in" / name, data), name)
    for source, out in ("in.ZIP", "zipped"), ("in", "in/out"), ("in", "in/out"):
        convert(tmp_path / source, tmp_path / out, whole_files=True, shard_size=2048, order="name")
        assert read(tmp_path / out) == [{"data": d, "path": n} for n, d in sorted(contents.items())]


def test_inputs_in_a_store_that_breaks_downloads_are_read_whole(tmp_path, convert, faulty):
    write(tmp_path / "in/raw/a.jsonl", CLEAN)
    write(tmp_path / "in/raw/b.jsonl.gz", gzip.compress(CLEAN))
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "in/raw/c.parquet")
    store = faulty(tmp_path / "in")
    on_web = [f"{store.http_url}/raw/{name}" for name in ("a.jsonl", "b.jsonl.gz", "c.parquet")]
    for n, urls in enumerate([[f"{store.url}/raw"], on_web]):
        for name in "abc":
            store.inject("cut", f"raw/{name}.*", times=2)
        options = Options(endpoint_url=store.endpoint)
        convert(*urls, tmp_path / str(n), shard_size=2048, options=options)
        assert read(tmp_path / str(n)) == ROWS * 3


def test_objects_that_mark_folders_in_s3_are_not_files(convert, moto, out):
    bucket = moto.new_bucket()
    objects = {"raw": b"", "raw/": b"", "raw/a": b"", "raw/a/x": b"1", "raw/empty": b""}
    for key, content in objects.items():
        moto.client.put_object(Bucket=bucket, Key=key, Body=content)
    options = Options(endpoint_url=moto.endpoint)
    convert(f"s3://{bucket}/raw", out, whole_files=True, options=options, order="name")
    assert read(out) == [{"path": "a/x", "data": b"1"}, {"path": "empty", "data": b""}]


def test_a_folder_of_a_mount_keeps_its_order_and_encodings(tmp_path, convert, mdsfs, mount, out):
    columns = {"ids": "ndarray:uint16", "grid": "ndarray:float32:2,2", "n": "int", "x": "float32"}
    columns |= {"photo": "jpeg", "meta": "json", "text": "str", "a.b": "ndarray:int8"}
    rows = [
        {"ids": [n] * (n % 7 + 1), "grid": [[n, 0.5], [1, 2]], "n": n, "x": n / 2}
        | {"photo": b"\xff\xd8%d" % n, "meta": [n], "text": f"é{n}", "a.b": [[n], [1]]}
        for n in range(120)
    ]
    write_mds(tmp_path / "data", columns, rows, per_shard=50)
    mdsfs("scan", tmp_path / "data", cache_dir=tmp_path / "cache")
    top = mount(tmp_path / "data", cache_dir=tmp_path / "cache")
    plan = top / "shuffled/seed=1,lanes=3"
    convert(plan, out, shard_size=1024)
    assert encodings(out) == columns
    assert read(out) == [rows[n] for n in np.load(plan / "order.npy")]

    convert(top / "shuffled/seed=2", one_lane := tmp_path / "one lane", shard_size=1024)
    assert read(one_lane) == [rows[n] for n in np.load(top / "shuffled/seed=2/order.npy")]

    convert(top / "packed/length=16,eos=999,column=ids", packed := tmp_path / "packed")
    assert encodings(packed)["ids"] == "ndarray:uint16:16"
    tokens = [token for row in read(packed) for token in row["ids"][: sum(row["lengths"])]]
    assert tokens == [token for row in rows for token in [*row["ids"], 999]]

    as_bytes = write_mds(tmp_path / "bytes", columns | {"photo": "bytes"}, rows[:1])
    with pytest.raises(DatasetError, match="sample 0: the column 'photo' is bytes here, and jpeg"):
        convert(top.path, mount(as_bytes).path, tmp_path / "mixed")

    convert(top.path, mapped := tmp_path / "mapped", code="f = lambda r: r | {'x': str(r['x'])}")
    assert encodings(mapped) == columns | {"x": "str"}


@pytest.mark.parametrize(
    ("others", "pattern", "message"),
    [
        (["b.jsonl.lz4"], "", "left out: 'b.jsonl.lz4'"),
        (["b.jsonl.lz4"], "*", "left out: 'b.jsonl.lz4'"),
        (["_extra/b.jsonl"], "", "left out: '_extra/b.jsonl'"),
        (["deep/.b.jsonl"], "", "left out: 'deep/.b.jsonl'"),
        ([".old/b.jsonl"], "", "left out: '.old'"),
        (["a.jsonl.gz"], "", "two copies"),
        (["a.parquet"], "*", "two copies"),
        (["train-0.jsonl", "test-0.jsonl"], "", r"splits.*in/train-0\.jsonl"),
        (["train/0.jsonl", "val/0.jsonl"], "*/*.jsonl", "several splits"),
        (["test.jsonl"], "", "'test.jsonl', which is named as a test split, beside 'a.jsonl'"),
        (["val/0.jsonl"], "**/*.jsonl", "named as a validation split"),
        (["_delta_log/0.json"], "", "Delta"),
        (["_delta_log/0.json"], "*.jsonl", "Delta"),
        ([".hoodie/x"], "", "Hudi"),
        (["metadata/v1.metadata.json"], "", "Iceberg"),
    ],
)
def test_data_is_neither_left_out_nor_merged(tmp_path, convert, out, others, pattern, message):
    for name in "a.jsonl", *others:
        write(tmp_path / "in" / name, ROWS[:3])
    with pytest.raises(MdsfsError, match=message):
        convert(tmp_path / "in" / pattern, out)
    assert not out.exists()


def test_what_a_folder_would_refuse_is_read_if_it_is_named(tmp_path, convert, out):
    names = "train.jsonl", "test.jsonl", ".more.jsonl", "_extra/a.jsonl"
    for n, name in enumerate(names):
        write(tmp_path / "in" / name, [{"n": n}] * (n + 1))
    (tmp_path / "link").symlink_to("in")
    inputs = "in/train*", "in/test*", "in/.more.jsonl", "in/_extra", "link/train.jsonl"
    convert(*(tmp_path / name for name in inputs), out)
    assert read(out) == [{"n": n} for n in range(4) for _ in range(n + 1)]
    assert about(out)["inputs"] == [
        {"url": str(tmp_path / "in" / name), "samples": n + 1} for n, name in enumerate(names)
    ]


def test_whole_files_are_neither_left_out_nor_merged(tmp_path, convert, out):
    for name in "train/test_tube/1.jpg", "train/cat/.2.jpg", "val/cat/3.jpg":
        write(tmp_path / "in" / name, b"x")
    with pytest.raises(MdsfsError, match=r"left out: 'cat/\.2\.jpg'"):
        convert(tmp_path / "in/train", out, whole_files=True)
    with pytest.raises(MdsfsError, match="several splits"):
        convert(tmp_path / "in/*", out, whole_files=True)
    convert(tmp_path / "in/train/*", out, whole_files=True)
    assert read(out) == [{"path": "test_tube/1.jpg", "data": b"x"}]


def test_class_folders_are_mixed_as_by_a_uniform_shuffle(tmp_path, convert):
    names = [f"{label:02d}/{n:02d}" for label in range(100) for n in range(20)]
    for tree, name in itertools.product("ab", names):
        write(tmp_path / tree / f"{name}-{name[:2]}", f"{name}{tree * 99}".encode())
    convert(tmp_path / "a", tmp_path / "a.mds", whole_files=True, shard_size=8192)
    convert(*sorted((tmp_path / "b").iterdir()), tmp_path / "b.mds", whole_files=True)
    order, other = ([row["data"][:5].decode() for row in read(tmp_path / f"{t}.mds")] for t in "ab")
    assert order == other
    assert sorted(order) == names
    assert order[:3] == ["65/17", "92/00", "91/05"], "a released order may never change"
    classes = [len({name[:2] for name in order[n : n + 128]}) for n in range(0, 1920, 128)]
    # A uniform shuffle gives 73.5 on average.
    assert 70 < np.mean(classes) < 77


def test_masks_are_arrays_and_nested_keys_keep_their_order(tmp_path, convert, out):
    call = {"name": "save", "arguments": {"path": "a.txt", "content": "hi"}}
    rows = [{"loss_mask": [False, True], "call": call}, {"loss_mask": [], "call": call}]
    convert(write(tmp_path / "in.jsonl", rows), out)
    assert encodings(out) == {"call": "json", "loss_mask": "ndarray:uint8"}
    assert read(out) == rows
    assert json.dumps(read(out)[0]["call"]) == json.dumps(call)


def test_files_that_would_lose_their_folders_are_refused(tmp_path, convert, out):
    classes = [write(tmp_path / name / "1.jpg", b"x").parent for name in ("cat", "dog")]
    with pytest.raises(MdsfsError, match=r"2 files would have the path '1\.jpg'"):
        convert(*classes, out, whole_files=True)
