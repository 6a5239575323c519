"""JSON in every layout and compression, and CSV, give their records or a refusal by cause."""

import bz2
import csv
import gzip
import io
import json
import lzma
import math
import pickle

import pytest
import zstandard

from mdsfs.convert.inputs import json_lines
from mdsfs.convert.inputs.json_values import JsonValues
from mdsfs.convert.inputs.model import Hints
from mdsfs.errors import DatasetError, MdsfsError
from tests.convert.datasets import lines, read, records, stored, write

ROWS = records(300)
CLEAN = lines(ROWS)
ARRAY = json.dumps(ROWS, indent=2, ensure_ascii=False).encode()
PRETTY = "\n".join(json.dumps(row, indent=1) for row in ROWS).encode()


def long_window(content):
    """As `zstd --long=31` writes from a pipe."""
    parameters = zstandard.ZstdCompressionParameters(window_log=31, hash_log=10, chain_log=10)
    packer = zstandard.ZstdCompressor(compression_params=parameters).compressobj()
    return packer.compress(content) + packer.flush()


SAVED = {
    "array.json": ARRAY,
    "one-line.json": json.dumps(ROWS).encode(),
    "windows.json": b"\xef\xbb\xbf\r\n" + ARRAY.replace(b"\n", b"\r\n"),
    "array.json.gz": gzip.compress(ARRAY),
    "pretty.jsonl": PRETTY,
    "adjacent.json": "".join(map(json.dumps, ROWS)).encode(),
    "a.jsonl.bz2": bz2.compress(CLEAN[:777]) + bz2.compress(CLEAN[777:]),
    "a.jsonl.xz": lzma.compress(CLEAN[:777]) + lzma.compress(CLEAN[777:]),
    "RC_2020-01.zst": long_window(CLEAN),
    "gzip-unsaid.jsonl": gzip.compress(CLEAN),
    "part-00000": CLEAN,
    "part.00000-of-00001": lzma.compress(ARRAY),
}


@pytest.mark.parametrize("name", SAVED)
def test_json_in_any_layout_gives_the_same_samples(tmp_path, convert, out, name):
    convert(write(tmp_path / "in" / name, SAVED[name]).parent, out, shard_size=2048)
    assert read(out) == ROWS


def test_an_array_is_read_wherever_its_chunks_end():
    rows = [*records(3), {"a": [-math.inf, 1e-7, 2**70, False, None], "b": '\\"]},🙂', "c": {}}]
    for is_ascii in False, True:
        text = json.dumps(rows, indent=1, ensure_ascii=is_ascii).encode()
        for cut in range(1, len(text)):
            found = JsonValues(iter([text[:cut], text[cut : cut + 3], text[cut + 3 :]])).lines()
            assert list(map(json.loads, found)) == rows


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", b'[{"a": 1},\n{"a": 2}', "record 3: .*ends too soon"),
        ("a.json", b'[{"a": 1},\n{"a": 2,},\n{"a": 3}]', "record 2: .*not valid JSON.*line 2"),
        ("a.json", b'[{"a": 1}\n{"a": 2}]', "record 2: .*Expecting ','"),
        ("a.json", b'[{"a": 1}, 2]', "record 2: it is not a JSON object"),
        ("a.json", b'[{"a": "x"}, {"a": "\xff"}]', "record 2: .*utf-8"),
        ("a.json", b'[{"a": "%b"}]' % (b"x" * (3 << 20)), "record 1: .*over the limit"),
        ("a.jsonl", b'[{"role": "user"}]\n[{"role": "user"}]\n', "more follows the array"),
        ("a.json", b'{"version": "1", "data": [{"text": "a"}]}', r"jq -c '\.data\[\]'"),
        ("a.json", b'{\n"ok": 1, "r": {"my rows": [{"a": 1}]}}', r"""'\.r\."my rows"\[\]'"""),
        ("a.json", b'{"text": {"0": "a", "1": "b"}}\n', "all the records. Save them"),
        ("a.jsonl.xz", lzma.compress(CLEAN)[:-9], "cut short"),
        ("a.jsonl.xz", lzma.compress(CLEAN) + b"?" + lzma.compress(CLEAN) * 9, "damaged"),
        ("a.jsonl.bz2", bz2.compress(CLEAN)[:-9], "cut short"),
        ("a.jsonl", pickle.dumps(ROWS), "a Python pickle"),
        ("a.jsonl.lz4", b"\x04\x22\x4d\x18more", "LZ4"),
        ("a.csv", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a", b"Obj\x01more", "Avro"),
        ("a", b"text,label\na,1\n", "name it .csv"),
        ("a.csv", "a,b\n1,2\n".encode("utf-16"), "UTF-16"),
        ("a.csv", "a,b\n1,x\n2,é\n".encode("cp1252"), "row 3: it is not UTF-8"),
        ("a.csv", b"a,b\n1,x\n2,x,y\n", "row 3: it has 3 cells"),
        ("a.csv", b'a,b\n1,"x\n2,y\n', "row 2: .*--quotes text"),
        ("a.tsv", b'a\tb\n1\t"x\n2\t5"\n', "row 2: .*--quotes text"),
        ("a.csv", b"a,b;c\n1,2;3\n", "delimiter could be"),
        ("a.csv", b"Report\na;b\nx;y\n", "first row must name"),
        ("a.csv", b"Report,\na,b\nx,y\n", "first row must name"),
        ("a.csv", b"a,a\n1,2\n", "two columns named 'a'"),
        ("a.tsv", b"a cat\thttps://example.com/1\n", "no header"),
        ("a.csv", b"x,1\ny,2\n", "no header"),
        ("a.csv", b"a;b\nx;0,5\ny;1,5\n", "row 2: its 'b' is '0,5'.*--as-text b"),
        ("a.csv", b"a;b\nx;1.234\ny;12\n", "thousands"),
        ("a.csv", b"a\n1\n2\n#DIV/0!\n", "row 4: .*--as-text a"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_refusal_names_its_cause(tmp_path, convert, out, monkeypatch, name, content, message):
    monkeypatch.setattr(json_lines, "MAX_RECORD_BYTES", 1 << 20)
    with pytest.raises(MdsfsError, match=message):
        convert(write(tmp_path / name, content), out)
    assert not (out / "index.json").exists()


def test_a_lone_object_is_a_record_if_it_is_known_to_be_one(tmp_path, convert):
    chat, wrapper = {"messages": [{"role": "user"}]}, {"data": [{"n": 1}, {"n": 2}]}
    cases = [
        ("a.json", chat, {}, [chat]),
        ("b.jsonl", wrapper, {}, [wrapper]),
        ("c.json", wrapper, {"columns": ("data",)}, [wrapper]),
        ("d.json", wrapper, {"code": "f = lambda r: r['data']"}, wrapper["data"]),
    ]
    for name, document, given, expected in cases:
        convert(write(tmp_path / name, [document]), tmp_path / name[0], **given)
        assert read(tmp_path / name[0]) == expected


def test_half_a_surrogate_pair_is_replaced_and_counted(tmp_path, mdsfs, out):
    rows = [{"text": "whole 🙂", "meta": {}}, {"text": "cut \ud83d", "meta": {"\udc00": 1}}]
    write(tmp_path / "in/a.jsonl", "\n".join(map(json.dumps, rows)).encode())
    write(tmp_path / "in/b.json", json.dumps(rows).encode())
    done = mdsfs("convert", tmp_path / "in", out)
    assert "2 records had half of a surrogate pair" in done.stdout
    assert read(out) == [rows[0], {"text": "cut \ufffd", "meta": {"\ufffd": 1}}] * 2


TABLE = [
    {"id": n, "text": row["text"] + ",;\t.", "score": n / 4, "zip": f"{n:03d}", "ok": n % 2 == 0}
    for n, row in enumerate(ROWS)
]


def as_csv(rows=TABLE, **dialect):
    writer = csv.DictWriter(file := io.StringIO(), TABLE[0], **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return file.getvalue().encode()


TABLES = {
    "plain.csv": as_csv(lineterminator="\n"),
    "excel.CSV": b"\xef\xbb\xbf" + as_csv(delimiter=";") + b";;;;\r\n\r\n",
    "stated.csv": b"sep=|\r\n" + as_csv(delimiter="|"),
    "quoted.csv.gz": gzip.compress(as_csv(quoting=csv.QUOTE_ALL)),
    "tabs.tsv": as_csv(delimiter="\t"),
    "tabs.csv": as_csv(delimiter="\t"),
    "joined.csv": as_csv(TABLE[:100]) + as_csv(TABLE[100:]),
}


@pytest.mark.parametrize("name", TABLES)
def test_a_table_as_people_save_it_gives_the_bytes_of_json_lines(tmp_path, convert, out, name):
    convert(write(tmp_path / "clean.jsonl", TABLE), tmp_path / "clean")
    convert(write(tmp_path / "in" / name, TABLES[name]).parent, out)
    assert stored(out) == stored(tmp_path / "clean")


def test_codes_stay_text_and_an_empty_cell_is_absent(tmp_path, convert, out):
    content = b",phone,hash,n,word\n0,+4930,1,NA,NA\n1,12,99999999999999999999,,\n2,13,3, 5, x\n"
    code = "f = lambda record: {'record': record}"
    convert(write(tmp_path / "a.csv", content), out, code=code)
    assert [row["record"] for row in read(out)] == [
        {"phone": "+4930", "hash": "1", "n": None, "word": "NA"},
        {"phone": "12", "hash": "9" * 20, "n": None, "word": None},
        {"phone": "13", "hash": "3", "n": 5, "word": " x"},
    ]


def test_the_first_table_gives_the_types_of_all(tmp_path, convert, out):
    write(tmp_path / "in/a.csv", b"code,n\nx,1\n")
    write(tmp_path / "in/b.csv", b"n,code\n007,12\n")
    with pytest.raises(DatasetError, match=r"b\.csv, row 2: its 'n' is '007'.*--as-text n"):
        convert(tmp_path / "in", tmp_path / "refused")
    convert(tmp_path / "in", out, hints=Hints(as_text=("n",)))
    assert read(out) == [{"code": "x", "n": "1"}, {"code": "12", "n": "007"}]


def test_quotes_can_be_ordinary_characters(tmp_path, mdsfs, out):
    source = write(tmp_path / "a.tsv", b'a\tb\n1\t"Hi" he said\n2\t"x\n3\t5"\n')
    mdsfs("convert", source, out, "--quotes=text", "--as-text=a")
    assert read(out) == [
        {"a": a, "b": b} for a, b in zip("123", ['"Hi" he said', '"x', '5"'], strict=True)
    ]
