"""streaming's JSON, CSV, TSV and XSV shards, in the cases that the stored datasets lack."""

import json
import shutil

import pytest

from mdsfs.errors import DamagedError
from tests.formats.mounted import assert_views_agree, row_of
from tests.formats.oracle import read_folder
from tests.formats.releases import samples
from tests.formats.specimens import write_text_shard
from tests.formats.stored_datasets import STORED
from tests.rig.mds import write_mds

RELEASE = STORED / "mosaicml-streaming-0.13.0"


def test_text_shards_mount_beside_mds_and_work_with_every_command(tmp_path, mount, mdsfs):
    mds = write_mds(tmp_path / "mds", {"id": "int", "text": "str"}, [{"id": 9, "text": "last"}])
    sources, cache = [RELEASE / "record-json", RELEASE / "record-csv", mds], tmp_path / "cache"
    assert "csv+json+mds" in mdsfs("info", *sources).stdout
    mdsfs("verify", *sources, cache_dir=cache)
    mdsfs("scan", *sources, key="id", cache_dir=cache)
    served = mount(*sources, cache_dir=cache)
    expected = [samples.record(row) for row in range(samples.ROWS)] * 2 + [
        {"id": 9, "text": "last"}
    ]
    assert [row_of(served, index) for index in range(11)] == expected
    assert json.loads((served / f"keys/id/{-(2**63)}").read_bytes()) == expected[1]
    assert "csv+json+mds" in served.describe()["absent"]["mds"] and not (served / "mds").exists()
    assert_views_agree(mount(*sources[:2], cache_dir=cache, column_dtype="score=json"))


@pytest.mark.parametrize("name", ["record-csv", "record-json"])
def test_the_hash_of_the_uncompressed_text_is_checked(tmp_path, mdsfs, name):
    folder = shutil.copytree(RELEASE / name, tmp_path / name)
    index = json.loads((folder / "index.json").read_text())
    hashes = index["shards"][0]["raw_data"]["hashes"]
    hashes.update({kind: digest[::-1] for kind, digest in hashes.items()})
    (folder / "index.json").write_text(json.dumps(index))
    done = mdsfs("verify", folder, cache_dir=tmp_path / "cache", check=False)
    assert done.returncode == 1 and "but the index says" in done.stdout + done.stderr


def test_an_integer_past_64_bits_is_never_cut(tmp_path):
    write_text_shard(tmp_path, "csv", {"n": "int"}, f"n\n{2**63}\nTrue\n-1\n", 3)
    assert [row["n"].json for row in read_folder(tmp_path)] == [None, b"1", b"-1"]
    as_json = read_folder(tmp_path, {"n": "json"})
    assert [json.loads(row["n"].file) for row in as_json] == [2**63, True, -1]


@pytest.mark.parametrize(
    ("format", "text"),
    [
        ("csv", 'n,s\n1,"a\r\nx,b\n2,b,c\n'),
        ("json", '{"n": 1, "s": "\\"a\\r"}\n{"n": "2", "s": "b"}\n[]\n'),
    ],
)
def test_nothing_is_unquoted_and_a_bad_line_fails_alone(tmp_path, format, text):
    rows = read_folder(write_text_shard(tmp_path, format, {"n": "int", "s": "str"}, text, 3))
    assert [row["s"].file for row in rows] == [b'"a\r', None, None]


def test_json_needs_no_newline_and_keeps_odd_floats(tmp_path):
    write_text_shard(tmp_path, "json", {"x": "float"}, '{"x": NaN}{"x": -Infinity}', 2, newline="")
    assert [row["x"].json for row in read_folder(tmp_path)] == [b"NaN", b"-Infinity"]


@pytest.mark.parametrize(
    ("format", "text", "cause"),
    [
        ("csv", "s\na\nb\n", "the 1 samples"),
        ("csv", "other\na\n", "the index's columns"),
        ("tsv", "s\na\nb", "end with a newline"),
        ("json", '{"s": "a"', "not valid JSON"),
    ],
)
def test_text_that_disagrees_with_the_index_is_damaged(tmp_path, format, text, cause):
    with pytest.raises(DamagedError, match=cause):
        read_folder(write_text_shard(tmp_path, format, {"s": "str"}, text, 1))
