"""A block of usual records is encoded at once, to the same shards as a record at a time."""

import pytest

from mdsfs.convert import converter
from tests.convert.datasets import about, lines, stored, write

USUAL = {"n": 1, "text": "é", "score": 0.5, "ids": [1, 2], "meta": {"a": None}}
BEGINNING = lines([USUAL | {"n": -n, "text": "é" * (n % 9)} for n in range(1100)])


@pytest.mark.parametrize(
    "last",
    [
        lines([USUAL | {"score": 2}]),
        lines([USUAL | {"n": 2**53 + 1}, USUAL | {"n": 0.5}]),
        lines([USUAL | {"text": None}]),
        lines([USUAL | {"new": 1}]),
        lines([USUAL]).replace(b"score", b"other"),
        lines([USUAL | {"text": "HALF"}]).replace(b"HALF", rb"\ud83d"),
        b"\n" + lines([USUAL]),
    ],
    ids=["usual", "large", "null", "new", "renamed", "mended", "blank"],
)
def test_records_give_the_same_shards_and_counts(tmp_path, convert, monkeypatch, last):
    source, results = write(tmp_path / "a.jsonl", BEGINNING + last), []
    encode = converter.encode_records
    monkeypatch.setattr(converter, "encode_records", lambda *_: None)
    convert(source, tmp_path / "singly", shard_size=20_000)

    def counting(*arguments):
        results.append(encode(*arguments))
        return results[-1]

    monkeypatch.setattr(converter, "encode_records", counting)
    convert(source, tmp_path / "at once", shard_size=20_000)
    assert results[0]
    assert stored(tmp_path / "at once") == stored(tmp_path / "singly")
    assert about(tmp_path / "at once") == about(tmp_path / "singly")
