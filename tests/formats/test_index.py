"""An MDS index is read however it was saved, and refused in one line when it cannot be."""

import json
import logging

import numpy as np
import pytest

from mdsfs.errors import DatasetError, UsageError
from mdsfs.formats.index import parse_index
from mdsfs.formats.model import StoredFile
from tests.formats.indexes import shard, text_of


def zipped(basename, **changes):
    zip_data = {"basename": basename + ".zstd", "bytes": 77, "hashes": {"md5": "ab"}}
    return shard(basename, compression="zstd:7", zip_data=zip_data) | changes


def refusal(data: bytes) -> str:
    with pytest.raises(DatasetError) as caught:
        parse_index(data, {})
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_gives_each_shards_counts_and_forms():
    index = parse_index(text_of(zipped("a/é #+%.mds"), shard("b", samples=0, size=9)), {})
    assert index.format == "mds"
    assert index.samples.tolist() == [3, 0]
    assert index.raw_sizes.tolist() == [1000, 9]
    assert index.stored_sizes.tolist() == [77, 9]
    assert index.entry(0).forms == [
        StoredFile("a/é #+%.mds.zstd", 77, {"md5": "ab"}, "zstd:7"),
        StoredFile("a/é #+%.mds", 1000, {}, None),
    ]
    assert index.entry(0).schema is index.entry(1).schema


def reversed_keys(node):
    if isinstance(node, dict):
        return {"note": {"by": [None]}} | {k: reversed_keys(v) for k, v in reversed(node.items())}
    return [*map(reversed_keys, node)] if isinstance(node, list) else node


@pytest.mark.parametrize(
    "save",
    [
        lambda index: json.dumps(index, indent=2, ensure_ascii=False) + "\n",
        lambda index: json.dumps(index, indent="\t").replace("\n", "\r\n"),
        lambda index: json.dumps(index, separators=(" ,", " : ")),
        lambda index: "\ufeff" + json.dumps(index),
        lambda index: json.dumps(index).replace("/", "\\/"),
        lambda index: json.dumps(reversed_keys(index)).replace(
            '"hashes": {"note": {"by": [null]}}', '"hashes": {}'
        ),
    ],
    ids=["jq", "crlf", "spaces", "bom", "slashes", "reordered with extra keys"],
)
def test_an_index_that_was_saved_again_reads_the_same(save):
    columns = [("é", "str", None), ("x", "ndarray:uint8:2,3", 6)]
    original = text_of(shard("a/é", columns), shard("b", columns))
    index = parse_index(save(json.loads(original)).encode(), {})
    assert [index.entry(k).forms[0].name for k in (0, 1)] == ["a/é", "b"]
    assert index.samples.tolist() == [3, 3]
    (schema,) = index.schemas
    assert [(c.name, c.encoding.name, c.encoding.value_size) for c in schema.columns] == columns


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b" \r\n", "empty"),
        (b"\n<!DOCTYPE html>\n<html>", "HTML"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 9\n", "git lfs pull"),
        (text_of(shard()).decode().encode("utf-16"), "UTF-8"),
        (text_of(shard()) * 2, "not JSON"),
        (b"[1, 2]", "neither MDS nor LitData"),
        (b'{"weight_map": {}}', "neither MDS nor LitData"),
        (text_of(shard(), version=3), "version 3"),
        (text_of(shard(version=1)), "version 1"),
        (b'{"shards": []}', "no version"),
        (text_of(shard(format="parquet")), "'parquet' format"),
        (
            text_of(shard(samples=3.5)),
            "is not valid MDS: Expected `int`, got `float` - at `$.shards[0].samples",
        ),
        (text_of(shard(samples="three")), "$.shards[0].samples"),
        (text_of(shard(format="csv", newline="\n\n")), "do not show where each value ends"),
        (text_of(shard(format="xsv")), "do not show where each value ends"),
        (text_of(shard(format="json", columns=[("a", "int", 8)])), "columns: Expected `object`"),
        (text_of(shard(format="csv", column_encodings=["pkl"])), "'pkl' is not str, int or float"),
        (text_of(shard(samples=-1)), "-1 samples"),
        (text_of(shard(samples=249)), "cannot hold 249 samples in 1000 bytes"),
        (text_of(shard(size=-1)), "negative size"),
        (text_of(shard(size=5 << 30)), "limit is 4 GiB"),
        (text_of(shard(column_sizes=[])), "differ in length"),
        (text_of(shard(column_names=None)), "column_names"),
        (text_of(zipped("a", compression="lz4")), "unknown compression, 'lz4'"),
        (
            text_of(shard(raw_data={"basename": "a", "bytes": 99, "hashes": {"crc": "0"}})),
            "unknown kind of hash, 'crc'",
        ),
        (text_of(shard(columns=[("a", "int", 8), ("a", "int", 8)])), "both be named 'a'"),
        (text_of(shard(columns=[("é" * 128, "int", 8)])), "255 bytes"),
        (text_of(shard(columns=[("/" * 86, "int", 8)])), "255 bytes"),
        (text_of(shard("a"), shard("b", [("id", "str", None)])), "two encodings, 'int' and 'str'"),
        (text_of(shard("a"), shard("b", [("id", "int", None)])), "two sizes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_its_cause(data, cause):
    assert cause in refusal(data)


@pytest.mark.parametrize(
    ("changes", "codec"),
    [
        ({"samples": 3.0, "version": 2.0, "column_sizes": [8.0]}, "zstd:7"),
        ({"samples": "3", "version": "2"}, "zstd:7"),
        ({"raw_data": {"basename": "a", "bytes": 1e3}}, "zstd:7"),
        ({"compression": " ZSTD "}, "zstd"),
        ({"compression": ""}, "zstd"),
        ({"compression": " "}, "zstd"),
        ({"compression": " ", "zip_data": None}, None),
        ({"compression": "None"}, None),
    ],
)
def test_values_that_another_tool_has_rewritten_are_read(changes, codec):
    entry = parse_index(text_of(zipped("a", **changes)), {}).entry(0)
    assert (entry.samples, entry.raw_size, entry.forms[0].compression) == (3, 1000, codec)
    assert entry.schema.columns[0].encoding.dtype == np.int64


def test_an_index_cut_anywhere_is_said_to_be_cut():
    data = text_of(zipped("é"))
    for length in range(1, len(data)):
        assert "cut short" in refusal(data[:length])


@pytest.mark.parametrize("again", ["part/s.mds", "./part//s.mds", "part/./s.mds"])
def test_a_file_named_twice_is_refused_with_both_entries(again):
    message = refusal(text_of(shard("x"), shard("part/s.mds"), shard("y"), shard(again)))
    assert "shards 1 and 3" in message and "'part/s.mds'" in message


@pytest.mark.parametrize(
    "basename", ["/etc/passwd", "../s", "a/../../s", "a/..", "s3://b/s", "", ".", "a/", "a\0b"]
)
def test_a_basename_must_name_a_file_within_the_source(basename):
    assert "shard 0" in refusal(text_of(shard(basename)))
    zip_data = {"basename": basename, "bytes": 5, "hashes": {}}
    assert "shard 0" in refusal(text_of(zipped("sound", zip_data=zip_data)))


@pytest.mark.parametrize("basename", [".hidden/s", "a..b/..s", "a\\b", "c:s", "a\nb"])
def test_an_odd_basename_is_kept(basename):
    assert parse_index(text_of(shard(basename)), {}).entry(0).forms[0].name == basename


def test_shards_may_differ_in_columns():
    both = [("id", "int", 8), ("text", "str", None)]
    index = parse_index(text_of(shard("a"), shard("b", both), shard("c")), {})
    assert index.schema_numbers.tolist() == [0, 1, 0]
    assert [column.name for column in index.entry(1).schema.columns] == ["id", "text"]


@pytest.mark.parametrize(
    ("spelling", "size"),
    [("mine", None), ("mine:fixed", 4), ("uint8", None), ("ndarray:bfloat16", None)],
)
def test_an_unknown_or_redefined_encoding_is_bytes_with_one_warning(spelling, size, caplog):
    data = text_of(*(shard(name, [("x", spelling, size)]) for name in "ab"))
    with caplog.at_level(logging.WARNING):
        encoding = [parse_index(data, {}) for _ in range(2)][-1].schemas[0].columns[0].encoding
    assert (encoding.extension, encoding.render(b"\1abc")) == ("bin", b"\1abc")
    assert [spelling in message for message in caplog.messages] == [True]


def test_a_dtype_is_declared_for_bytes_only():
    columns = [("old", "bytes", None), ("new", "ndarray:int64", None), ("text", "str", None)]
    data = text_of(shard(columns=columns))
    index = parse_index(data, {"old": " Int64", "new": "int64", "absent": "uint8"})
    old, new, _ = (column.encoding for column in index.schemas[0].columns)
    assert (old.name, old.extension, old.dtype, new.dtype) == ("bytes", "npy", np.int64, np.int64)
    for dtypes, cause in [
        ({"old": "long"}, "not one of"),
        ({"old": "object"}, "not one of"),
        ({"text": "uint8"}, "'text' is 'str'"),
        ({"new": "int32"}, "'new' is 'ndarray:int64'"),
    ]:
        with pytest.raises(UsageError, match=cause):
            parse_index(data, dtypes)
