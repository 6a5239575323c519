"""Any value may be absent, and a mount and convert give a Parquet file the same columns."""

import datetime
import io
import json
import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy

from mdsfs.errors import DatasetError, UsageError
from mdsfs.formats.arrow_columns import parquet_batches
from tests.convert.datasets import BYTE_TOKENIZER, about, shards, write
from tests.formats.mounted import content, members, row_of
from tests.formats.oracle import read_folder

COUNT = 90
SOMETIMES = """
def f(record):
    n = record["n"]
    values = {
        "title": f"é{n}", "big": 2**53 + n, "photo": bytes([n]) * (n % 4),
        "latent": np.full((2, n % 3 + 1), n, np.float16), "late": n if n > 70 else None,
    }
    absent = [name for k, name in enumerate(values) if 30 < n < 80 and n % (k + 2) == 0]
    kept = {name: value for name, value in values.items() if name not in absent}
    return record | kept | dict.fromkeys(absent[: n % 2])
"""
NAMES = "title", "big", "photo", "latent", "late"
PEERS_READ = """
    import json, shutil, sys, streaming
    from mdsfs_loader import Loader

    def plain(value):
        value = [*value] if type(value) is bytes else value
        return value.tolist() if hasattr(value, "tolist") else value

    folder, top, *names = sys.argv[1:]
    copy = shutil.copytree(folder, folder + "-copy")  # It decompresses shards in place.
    theirs = streaming.StreamingDataset(local=copy, allow_unsafe_types=True)
    found = [[[plain(theirs[n].get(name)) for name in names] for n in range(len(theirs))]]
    batches = [[batch[name] for name in names] for batch in Loader(top, 7)]
    found.append([list(map(plain, row)) for batch in batches for row in zip(*batch)])
    print(json.dumps(found))
"""


def plain(value):
    if isinstance(value, bytes):
        return list(value)
    return value.tolist() if isinstance(value, np.ndarray) else value


def rows_of(folder):
    """As `rows/` has them, with no nulls."""
    rows = ({name: json.loads(v.json) for name, v in row.items()} for row in read_folder(folder))
    return [{name: value for name, value in row.items() if value is not None} for row in rows]


@pytest.fixture
def sometimes(tmp_path, convert, out):
    rows = [{"n": n, "text": "x" * n} for n in range(COUNT)]
    settings = {"shard_size": 2048, "tokenizer": BYTE_TOKENIZER, "code": SOMETIMES}
    convert(write(tmp_path / "in.jsonl", rows), out, **settings)
    exec(SOMETIMES, scope := {"np": np})
    assert len({tuple(shard["column_encodings"]) for shard in shards(out)}) > 1
    return [scope["f"](row) for row in rows]


def test_the_peers_and_the_loader_get_none_or_the_value(sometimes, out, mount, peers):
    expected = [[plain(row.get(name)) for name in NAMES] for row in sometimes]
    assert peers.json(PEERS_READ, out, mount(out).path, *NAMES) == [expected] * 2


@pytest.mark.parametrize("with_scan", [True, False])
def test_every_view_shows_what_is_absent(sometimes, out, mount, mdsfs, with_scan):
    if not with_scan:
        (out / about(out)["scans"][0]).unlink()
    top = mount(out)
    columns = top.describe()["columns"]
    if with_scan:
        row = json.loads((top / "packed/length=6/rows/000000/0000000000.json").read_text())
        assert row["input_ids"] == [256, 120, 256, 120, 120, 256]
    assert [columns[name]["encoding"] for name in NAMES] == [
        *("str", "int", "bytes", "ndarray:float16", "int")
    ]
    order = np.load(top / "shuffled/seed=1/order.npy")
    titled = [f"{n:010d}.txt" for n, k in enumerate(order) if sometimes[k].get("title")]
    assert sorted(os.listdir(top / "shuffled/seed=1/samples/title/000000")) == titled
    archives = (content(path) for path in sorted((top / "tar").iterdir()))
    in_tar = {name: data for archive in archives for name, data in members(archive).items()}
    table = pq.read_table(top / "parquet").to_pylist()
    batch = safetensors.numpy.load(content(top / f"batches/{COUNT}/000000/0000000000.safetensors"))
    for name in NAMES:
        values = [row.get(name) for row in sometimes]
        present = [value is not None for value in values]
        assert batch[f"{name}.present"].tolist() == present
        assert [row[name] is not None for row in table] == present
        paths = [top / columns[name]["path"].format(bucket=0, index=n) for n in range(COUNT)]
        assert [path.exists() for path in paths] == present
        assert len(os.listdir(paths[0].parent)) == sum(present)
        for n, (path, value) in enumerate(zip(paths, values, strict=True)):
            member = in_tar.get(f"{n:010d}.{name}{path.suffix}")
            assert (row_of(top, n).get(name) is None) == (member is None) == (value is None)
            if value is not None:
                parse = {".txt": bytes.decode, ".json": json.loads, ".bin": bytes}.get(path.suffix)
                found = parse(member) if parse else np.load(io.BytesIO(member))
                assert (plain(found), content(path)) == (plain(value), member)
    for name in "title", "big":
        assert [row[name] for row in table] == [row.get(name) for row in sometimes]
    mdsfs("verify", out)
    if not with_scan:
        mdsfs("scan", out)
    figures = json.loads(mdsfs("stats", out, json=True).stdout)["total"]["columns"]
    for name in NAMES:
        count = sum(row.get(name) is not None for row in sometimes)
        assert (figures[name]["samples"], figures[name]["malformed"]) == (count, 0)


def test_a_mount_with_absent_values_converts_to_the_same(sometimes, out, mount, convert, tmp_path):
    top = mount(out)
    convert(top.path, tmp_path / "again")
    assert rows_of(tmp_path / "again") == rows_of(out)
    facts = top.describe()
    origin = [facts["fingerprint"], *facts["content_fingerprints"]]
    assert about(tmp_path / "again")["made_from"] == origin
    uneven = "f = lambda r: [r] * {0: 2, 1: 0}.get(r['n'], 1)"
    for n, (folder, code) in enumerate([(top.path, uneven), (top / "shuffled/seed=1", None)]):
        convert(folder, tmp_path / str(n), code=code)
        assert about(tmp_path / str(n))["made_from"] is None


@pytest.mark.parametrize(
    ("first", "later", "encoding"),
    [
        (1, [0.5], "float64"),
        (1, [None, 0.5], "float64"),
        (2**53 + 1, [0.5], "json"),
        (None, ["a", 1], "json"),
        (None, [2**70], "json"),
        (None, [[1, 2], *[None] * 200, [], *[None] * 200, [{"a": 1}]], "json"),
        (None, [None, *[1] * 200, None, *[1] * 200, 0.5], "float64"),
    ],
)
def test_what_comes_after_the_first_records_is_kept_exactly(
    tmp_path, convert, out, mount, first, later, encoding
):
    values = [first] * 1001 + later
    rows = [{"ids": [n]} | ({} if x is None else {"x": x}) for n, x in enumerate(values)]
    source = write(tmp_path / "in.jsonl", rows)
    for part in 2, 1:
        convert(source, out, shard_size=1024, part=part, parts=2)
    assert rows_of(out) == rows
    top = mount(out)
    assert top.describe()["columns"]["x"]["encoding"] == encoding
    assert (top / "tokens/ids/all.bin").stat().st_size == 8 * len(rows)
    for n in range(999, len(rows), 50):
        if values[n] is not None:
            assert json.loads(content(top.sample("x", n, "json"))) == values[n]


def test_append_takes_absent_values_but_not_other_data(tmp_path, convert, out):
    rows = [{"text": "a", "n": 1}, {"text": None, "n": 2, "new": [1]}, {"n": 3}]
    for n, row in enumerate(rows):
        convert(write(tmp_path / f"{n}.jsonl", [row]), out, append=True)
    assert rows_of(out) == [rows[0], {"n": 2, "new": [1]}, rows[2]]
    with pytest.raises(UsageError, match="needs the dataset's columns"):
        convert(write(tmp_path / "other.jsonl", [{"text": "b", "m": 1}]), out, append=True)
    with pytest.raises(DatasetError, match="no field 'txet'"):
        convert(tmp_path / "0.jsonl", tmp_path / "typo", columns=("txet",))


def array_2d(values):
    extension = {
        "ARROW:extension:name": "datasets.features.features.Array2DExtensionType",
        "ARROW:extension:metadata": '[[2, 3], "float32"]',
    }
    field = pa.field("grid", pa.list_(pa.list_(pa.float32())), metadata=extension)
    return pa.table([pa.array(values, field.type)], schema=pa.schema([field]))


FAR = datetime.datetime(9999, 12, 31)
GRID = [[0.5, 1, 2], [3, 4, 5]]
TIME = "1970-01-01 00:00:01.000000001"
PARQUET = {
    "nulls": (
        {"0": {"id": [2**53 + 1, None], "ids": [None, [1]], "jpg": [b"a", None]}},
        [{"id": 2**53 + 1, "jpg": "YQ=="}, {"ids": [1]}],
    ),
    "an extra column, and pandas' index": (
        {"0": {"a": [1]}, "1": {"a": [2], "b": ["x"], "__index_level_0__": [7]}},
        [{"a": 1}, {"a": 2, "b": "x"}],
    ),
    "images": (
        {"0": {"image": [{"bytes": b"a", "path": None}, None], "label": [0, 1]}},
        [{"image.bytes": "YQ==", "label": 0}, {"label": 1}],
    ),
    "partitions": (
        {"label=e%2Fn/0": {"a": [1]}, "label=__HIVE_DEFAULT_PARTITION__/0": {"a": [2]}},
        [{"a": 2}, {"a": 1, "label": "e/n"}],
    ),
    "arrays of two axes": (
        {"0": array_2d([GRID, None, GRID])},
        [{"grid": GRID}, {}, {"grid": GRID}],
    ),
    "times": (
        {
            "0": {
                "took": pa.array([90500], pa.duration("ms")),
                "m": pa.array([{"at": 10**9 + 1}], pa.struct({"at": pa.timestamp("ns")})),
                "l": pa.array([[10**9 + 1]], pa.list_(pa.timestamp("ns"))),
            }
        },
        [{"took": "PT90.5S", "m.at": TIME, "l": [TIME]}],
    ),
    "Spark's times": (
        {"0": {"far": [FAR], "fine": pa.array([10**9 + 1], pa.timestamp("ns"))}},
        [{"far": "9999-12-31 00:00:00.000000000", "fine": TIME}],
    ),
}


@pytest.mark.parametrize("case", PARQUET)
def test_a_mount_and_convert_read_parquet_alike(tmp_path, convert, mount, out, case):
    tables, expected = PARQUET[case]
    for name, table in tables.items():
        path = write(tmp_path / f"in/{name}.parquet", b"")
        pq.write_table(pa.table(table), path, use_deprecated_int96_timestamps="Spark" in case)
    convert(tmp_path / "in", out)
    convert(tmp_path / "in", tmp_path / "mapped", code="f = lambda record: record")
    top = mount(tmp_path / "in")
    served = [row_of(top, n) for n in range(len(expected))]
    assert [{k: v for k, v in row.items() if v is not None} for row in served] == expected
    assert rows_of(out) == rows_of(tmp_path / "mapped") == expected
    theirs = top.describe()["columns"]
    for name, value in {**read_folder(out)[0]}.items():
        assert value.file is None or theirs[name]["path"].endswith(".npy") == value.file.startswith(
            b"\x93NUMPY"
        )
    if case == "images":
        assert content(top.sample("image.bytes", 0, "bin")) == b"a"
        assert read_folder(out)[0]["image.bytes"].file == b"a"


@pytest.mark.parametrize("with_scan", [True, False])
def test_an_absent_boolean_has_no_file_as_in_parquet(with_scan, tmp_path, convert, mount, out):
    flags = [True, False] * 20 + [None] * 40 + [True, None, False, None] * 10
    (tmp_path / "in").mkdir()
    for part in range(2):
        other = [None, ["x"], None] * 40
        table = pa.table({"ok": flags[:: part * 2 - 1], "other": other, "text": ["x" * 90] * 120})
        pq.write_table(table, tmp_path / f"in/{part}.parquet")
        convert(tmp_path / f"in/{part}.parquet", out, shard_size=2048, append=bool(part))
    for name in about(out)["scans"] * (not with_scan):
        (out / name).unlink()

    def files(top, column):
        paths = (top / "samples" / column).glob("*/*")
        return {int(path.stem): json.loads(content(path)) for path in paths}

    converted, direct = mount(out), mount(tmp_path / "in")
    truth = {n: flag for n, flag in enumerate(flags[::-1] + flags) if flag is not None}
    assert files(converted, "ok") == files(direct, "ok") == truth
    assert files(converted, "other") == files(direct, "other")
    batch = safetensors.numpy.load(content(converted / "batches/240/000000/0000000000.safetensors"))
    assert np.flatnonzero(batch["ok.present"]).tolist() == list(truth)
    assert [row_of(converted, n)["ok"] for n in range(240)] == flags[::-1] + flags
    assert "warning" not in converted.log or not with_scan


def test_a_map_that_changes_nothing_keeps_the_dtypes_of_lists(tmp_path, convert, out):
    lists = {"ids": pa.list_(pa.uint16()), "emb": pa.list_(pa.float32(), 2)}
    table = pa.table({name: pa.array([[1, 2]], kind) for name, kind in lists.items()})
    pq.write_table(table, tmp_path / "in.parquet")
    convert(tmp_path / "in.parquet", out, code="f = lambda record: record")
    assert shards(out)[0]["column_encodings"] == ["ndarray:float32", "ndarray:uint16"]


def test_a_footer_that_counts_no_rows_is_not_believed(tmp_path, mount):
    pq.write_table(pa.table({"a": range(61)}), path := tmp_path / "0.parquet")
    # The file's count is a field of Thrift's, and comes just before the list of row groups.
    whole = path.read_bytes()
    assert whole.count(b"\x16\x7a\x19\x1c") == 1
    path.write_bytes(whole.replace(b"\x16\x7a\x19\x1c", b"\x16\x00\x19\x1c"))
    assert pq.read_metadata(path).num_rows == 0
    assert row_of(mount(path), 60) == {"a": 60}


def test_repeated_large_values_are_read_in_small_batches(tmp_path):
    pq.write_table(pa.table({"turns": [["x" * 100_000]] * 200}), path := tmp_path / "0.parquet")
    batches = list(parquet_batches(lambda: pq.ParquetFile(path), None, None, (4096, 1 << 20)))
    assert sum(map(len, batches)) == 200
    assert max(batch.nbytes for batch in batches) < 2 << 20


def test_the_last_lines_give_the_true_types_and_count_absent_values(tmp_path, mdsfs, out):
    said = mdsfs("convert", write(tmp_path / "in.jsonl", [{"a": "x"}, {"a": None}]), out).stdout
    assert "columns: a (str)" in said
    assert "1 record lacked a field" in said


def test_partitions_are_columns_of_any_input(tmp_path, convert, out):
    write(tmp_path / "in/label=en/0.jsonl", [{"text": "cat"}])
    write(tmp_path / "in/label=fr/0.csv", b"text\nchat\n")
    convert(tmp_path / "in", out)
    assert rows_of(out) == [{"label": "en", "text": "cat"}, {"label": "fr", "text": "chat"}]


@pytest.mark.parametrize("has_statistics", [True, False])
def test_tokens_with_a_null_are_not_packed_until_it_is_left_out(
    has_statistics, tmp_path, mount, mdsfs
):
    tokens = pa.array([None if n == 3 else [n] * 4 for n in range(5)], pa.list_(pa.int32(), 4))
    source, options = tmp_path / "a.parquet", {"cache_dir": tmp_path / "cache"}
    pq.write_table(pa.table({"input_ids": tokens}), source, write_statistics=has_statistics)
    (tmp_path / "lists").mkdir()
    (tmp_path / "lists/null.txt").write_text("3\n")
    mdsfs("scan", source, **options)
    top = mount(source, lists_dir=tmp_path / "lists", **options)
    assert not (top / "packed/length=8").exists()
    assert "the tokens of sample 3 are malformed in 'input_ids', or absent" in top.log
    paths = sorted((top / "select/except=null/packed/length=8/rows").glob("*/*"))
    assert [json.loads(path.read_text())["input_ids"][::4] for path in paths] == [[0, 1], [2, 4]]
