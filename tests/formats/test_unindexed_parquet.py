"""Parquet files with no index mount from their footers."""

import os
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import trio

from mdsfs.errors import DatasetError, MissingError, UsageError
from mdsfs.formats.index import parse_index
from mdsfs.formats.litdata.footers import Footer, read_footers
from mdsfs.options import Options
from mdsfs.plans.slices import is_numbered
from mdsfs.shards.versions.choice import read_dataset
from mdsfs.shards.versions.updates import has_newer_version
from tests.formats.mounted import assert_eio, assert_npy, assert_views_agree, content, row_of
from tests.plans import reference
from tests.rig.environment import wait_until
from tests.rig.mds import write_mds
from tests.stores.sites import SITES
from tests.views.derived import entries_of, refusal


def write(path, first=0, count=2, **columns):
    rows = range(first, first + count)
    path.parent.mkdir(parents=True, exist_ok=True)
    ids = pa.array([[n] * (n + 1) for n in rows], pa.list_(pa.uint16()))
    pq.write_table(pa.table(columns or {"n": pa.array(rows, pa.int64()), "ids": ids}), path)
    return path


def opened(source, **options):
    return trio.run(read_dataset, [str(source)], Options(**options))


def test_footers_are_read_in_parallel_and_only_once(tmp_path, mount, mdsfs, faulty):
    data, cache = tmp_path / "data", tmp_path / "cache"
    for number in range(4):
        write(data / f"part-{number}.parquet", 2 * number)
    store = faulty(data)
    source = store / "part-*.parquet"
    with ThreadPoolExecutor() as pool, store.hold("*.parquet"):
        scan = pool.submit(mdsfs, "scan", source, cache_dir=cache)
        wait_until(lambda: len(store.gets("*.parquet")) == 4, "four footers at once")
    scan.result()
    store.requests.clear()

    served = mount(source, cache_dir=cache)
    assert served.describe()["format"] == "parquet"
    assert [row_of(served, n) for n in range(8)] == [
        {"n": n, "ids": [n] * (n + 1)} for n in range(8)
    ]
    assert_views_agree(served)
    assert len(np.load(served / f"packed/length=3/samples/ids/000000/{0:010d}.npy")) == 3
    offline = mount(source, cache_dir=cache, offline=True)
    assert offline.describe()["fingerprint"] == served.describe()["fingerprint"]
    assert row_of(offline, 7)["n"] == 7
    assert not store.gets("*.parquet")

    write(data / "part-4.parquet", 8)
    served.kill_daemon()
    assert served.describe()["num_samples"] == 8
    longer = mount(source, cache_dir=cache)
    assert [row_of(longer, n)["n"] for n in range(10)] == list(range(10))
    assert {get.name for get in store.gets("*.parquet")} == {"part-4.parquet"}


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("data", True),
        ("0 1 2", True),
        ("2020/train-00000-of-00002 2020/train-00001-of-00002", True),
        ("part-0 part-1 part-10 part-2", False),
        ("part-1 part-2", False),
        ("part-0 part-2", False),
        ("part-0-a part-1-b", False),
        ("en/part-0 fr/part-0", False),
    ],
)
def test_which_names_count_as_numbered(names, expected):
    assert is_numbered([f"{name}.parquet" for name in names.split()]) is expected


def test_a_new_file_never_moves_a_held_out_sample_into_training(tmp_path, mount):
    def held_out(served, keys):
        folder = served / f"select/slice=0.8:1,{keys}"
        return [row_of(folder, n)["n"] for n in range(len(np.load(folder / "order.npy")))]

    def by_the_manual(files, places):
        pairs = zip(places, files, strict=True)
        shards = [(place, 50, file.stat().st_size, file.name) for place, file in pairs]
        return reference.selection([shards], ("0.8", 1))

    files = [write(tmp_path / f"data/part-{k}.parquet", 50 * k, 50) for k in range(3)]
    mds = write_mds(tmp_path / "mds", {"n": "int64"}, ({"n": n} for n in range(60)), per_shard=20)
    before = mount(tmp_path / "data")
    assert held_out(before, "") == held_out(before, "version=1") == by_the_manual(files, range(3))
    stable = held_out(before, "version=2")
    assert stable == by_the_manual(files, [0] * 3) != held_out(before, "")

    write(tmp_path / "data/extra.parquet", 1000, 50)
    after = mount(mds, tmp_path / "data")
    assert "source 1 are not numbered from 0" in refusal(after, "select/slice=0:0.8")
    assert [n for n in held_out(after, "sources=1,version=2") if n < 1000] == stable
    of_mds = reference.selection([entries_of(mds)], ("0.8", 1))
    assert held_out(after, "sources=0") == held_out(after, "sources=0,version=2") == of_mds
    assert (after / "select/columns=n").is_dir()


def test_a_file_that_is_replaced_is_never_served_under_the_old_version(tmp_path, mount):
    write(tmp_path / "data/a.parquet")
    served = mount(tmp_path / "data", prefetch_shards=0)
    time.sleep(0.1)  # So that the file's time is later than the mount's.
    write(tmp_path / "data/a.parquet", 1, 3)
    served.kill_daemon()
    assert_eio(served.sample("ids", 0))
    again = mount(tmp_path / "data", cache_dir=served.cache_dir)
    assert [row_of(again, n)["n"] for n in range(again.describe()["num_samples"])] == [1, 2, 3]


@pytest.mark.parametrize("kind", ["hub", "http-plain", "zip-local"])
def test_other_stores_with_a_restart_and_offline(kind, tmp_path, mount):
    files = {
        f"data/train-{n}.parquet": write(tmp_path / "file", 2 * n).read_bytes() for n in (0, 1)
    }
    (tmp_path / "site").mkdir()
    with SITES[kind](tmp_path / "site") as site:
        site.put(files | {"data/test-0.parquet": b"never read"})
        source = site.source.format("data/train-*.parquet")
        served = mount(source, prefetch_shards=0, **site.options)
        assert row_of(served, 0)["n"] == 0
        served.kill_daemon()
        assert row_of(served, 3)["n"] == 3
        assert row_of(mount(source, offline=True, cache_dir=served.cache_dir), 3)["n"] == 3


def test_the_top_of_a_dataset_on_the_hub_is_a_source(tmp_path):
    content = write(tmp_path / "file").read_bytes()
    (tmp_path / "site").mkdir()
    with SITES["hub"](tmp_path / "site") as site:
        top = site.source.format("")
        site.put({"README.md": b"text", "data/a.parquet": content})
        assert opened(top, **site.options).sources[0].index.names() == ["data/a.parquet"]


def test_two_stars_are_refused_since_they_would_match_one_depth_only(tmp_path):
    write(tmp_path / "a/0.parquet")
    write(tmp_path / "a/b/0.parquet")
    with pytest.raises(UsageError, match="one SOURCE for each depth"):
        opened(tmp_path / "**/*.parquet")


@pytest.mark.parametrize(
    ("source", "names"),
    [
        ("*.PARQUET", ["b.PARQUET"]),
        ("a.parquet", ["a.parquet"]),
        ("a*", ["a.parquet"]),
        ("spark.parquet/", ["part-0.parquet"]),
        ("*.parquet", ["a.parquet", "spark.parquet/part-0.parquet"]),
        ("lang=*", ["lang=de/0.parquet", "lang=en/0.parquet"]),
        ("*/0.parquet", ["lang=de/0.parquet", "lang=en/0.parquet"]),
    ],
)
def test_which_files_a_source_stands_for(tmp_path, source, names):
    for name in "a", ".hidden", "_spark", "spark.parquet/part-0", "lang=en/0", "lang=de/0":
        write(tmp_path / f"{name}.parquet")
    write(tmp_path / "b.PARQUET")
    (tmp_path / "README.md").touch()
    assert opened(f"{tmp_path}/{source}").sources[0].index.names() == names


def test_a_column_with_another_type_in_any_file_is_json_and_a_null_is_absent(tmp_path, mount):
    tensor = pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(6).reshape(1, 2, 3))
    write(tmp_path / "0.parquet", text=["a"], ids=pa.array([[1]], pa.list_(pa.int32())), t=tensor)
    write(tmp_path / "1.parquet", text=[])
    write(tmp_path / "2.parquet", t=tensor, ids=[[2, 3]], text=pa.array([None], pa.string()))
    served = mount(tmp_path, column_dtype="ids=uint16")
    assert content(served.sample("text", 0, "txt")) == b"a"
    assert not served.sample("text", 1, "txt").exists()
    assert row_of(served, 1)["text"] is None
    assert_npy(content(served.sample("ids", 1)), np.array([2, 3], np.uint16))
    assert_npy(content(served.sample("t", 1)), np.arange(6).reshape(2, 3))


def patterns_in(refusal):
    return re.findall(r"'([^']*)'", str(refusal.value))


def test_files_below_a_folder_are_read_unless_it_has_its_own(tmp_path):
    names = [f"a/{n:02d}/deep/0.parquet" for n in range(30)] + ["b/0.parquet"]
    for name in *names, "_temporary/0/0.parquet", ".cache/0.parquet":
        write(tmp_path / name)
    for source in tmp_path, tmp_path / "*":
        assert opened(source).sources[0].index.names() == names
    write(tmp_path / "top.parquet")
    with pytest.raises(DatasetError, match=r"both in .* and below it") as refusal:
        opened(tmp_path)
    found = [opened(each).sources[0].index.names() for each in patterns_in(refusal)[-2:]]
    assert found == [["top.parquet"], ["b/0.parquet"]]


@pytest.mark.parametrize("layout", ["{}-{}.parquet", "data/{}/{}.parquet"])
def test_splits_are_merged_only_if_each_is_a_source(tmp_path, layout):
    for split, number in ("train", 0), ("train", 1), ("test", 0):
        write(tmp_path / layout.format(split, number))
    for source in tmp_path, tmp_path / "*":
        with pytest.raises(DatasetError, match=r"several splits \(train, test\)") as refusal:
            opened(source)
    training, *both = patterns_in(refusal)[1:]
    assert opened(training).num_samples == 4
    assert trio.run(read_dataset, both, Options()).num_samples == 6


def test_a_test_split_is_not_merged_with_a_file_that_names_no_split(tmp_path):
    write(tmp_path / "data.parquet")
    write(tmp_path / "test.parquet")
    with pytest.raises(DatasetError, match="named as a test split"):
        opened(tmp_path)


@pytest.mark.parametrize(
    ("log", "file", "kind"),
    [
        ("_delta_log/0.json", "part-0.parquet", "Delta"),
        ("_delta_log/0.json", "day=1/part-0.parquet", "Delta"),
        ("metadata/v1.metadata.json", "data/day=1/0.parquet", "Iceberg"),
        (".hoodie/hoodie.properties", "day=1/0.parquet", "Hudi"),
    ],
)
def test_a_table_is_refused_however_its_files_are_reached(tmp_path, log, file, kind):
    write(tmp_path / "table" / log)
    path = write(tmp_path / "table" / file)
    for source in tmp_path, tmp_path / "table", path.parent, path.with_name("*.parquet"):
        with pytest.raises(DatasetError, match=f"/table' is a table in the {kind} format"):
            opened(source)
    assert opened(path).num_samples == 2


def test_files_that_do_not_belong_together_are_named(tmp_path):
    write(tmp_path / "first-0.parquet")
    write(tmp_path / "z.parquet", other=[1])
    with pytest.raises(
        DatasetError, match=r"'first-0.parquet' and 'z.parquet' have no column in common"
    ):
        opened(tmp_path)
    os.truncate(tmp_path / "z.parquet", 50)
    with pytest.raises(DatasetError, match=r"z.parquet': it does not end as a Parquet file"):
        opened(tmp_path)


@pytest.mark.parametrize(
    ("file", "source", "advice"),
    [
        ("a.jsonl.gz", "", "mdsfs convert"),
        ("a.jsonl", "a.jsonl", "mdsfs convert"),
        ("a.jsonl", "*.jsonl", "mdsfs convert"),
        ("data/a.jsonl", "", "mdsfs convert"),
        ("config.json", "", "Give the folder that holds it"),
    ],
)
def test_a_source_with_neither_says_what_to_do(tmp_path, file, source, advice):
    write(tmp_path / file)
    with pytest.raises(MissingError, match=advice):
        opened(tmp_path / source)


def test_a_new_or_changed_file_is_noticed_as_a_newer_version(tmp_path):
    write(tmp_path / "a.parquet")
    dataset = opened(tmp_path)

    def is_newer():
        return trio.run(has_newer_version, [str(tmp_path)], dataset, Options())

    assert not is_newer()
    write(tmp_path / "b.parquet")
    assert is_newer()
    (tmp_path / "b.parquet").unlink()
    time.sleep(0.1)
    write(tmp_path / "a.parquet")
    assert is_newer()


def test_the_stored_index_of_version_1_opens():
    data = (Path(__file__).parent / "stored/footers-1.json").read_bytes()
    index = parse_index(data, {})
    assert (index.format, index.names()) == ("parquet", ["a.parquet", "b/c.parquet"])
    assert index.samples.tolist() == [2, 3]
    assert index.conversions == {"text": "json", "t": "list<float32>[2,3]"}
    assert read_footers(data) == {}, "its footers are read again, as kinds have changed"


def test_the_stored_index_of_version_2_opens():
    data = (Path(__file__).parent / "stored/footers-2.json").read_bytes()
    assert parse_index(data, {}).conversions == {"text": "string?", "took": "string+?"}
    columns = ("text", "string"), ("took", "string+")
    assert read_footers(data)["a.parquet"] == Footer('900-"tag"', 900, 2, columns)
