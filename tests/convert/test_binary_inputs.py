"""Arrow, WebDataset and token files give what their own readers give."""

import gzip
import io
import json
import struct
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mdsfs.convert import columns
from mdsfs.convert.inputs import tokens
from mdsfs.convert.inputs.model import Hints
from mdsfs.errors import MdsfsError
from mdsfs.options import Options
from tests.convert.datasets import GPT2, about, encodings, read, records, shards, stored, tar, write
from tests.views.flat import megatron_index

ROWS = [{"id": row["id"], "text": row["text"]} for row in records(300)]
EOS = 50256
DOCUMENTS = [[*range(200 + n, 200 + n + n * 37 % 300), EOS] for n in range(200)]
FLAT = np.concatenate(DOCUMENTS).astype("<u2")
CUT = Hints("uint16", EOS)

WRITE_AND_READ = """
import json, sys
import datasets, numpy as np, torch, webdataset
from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder

found = {}
rows = [{"n": n, "text": f"é{n}", "ids": [n] * (n % 4 + 1)} for n in range(300)]
table = datasets.Dataset.from_list([row | {"grid": [[row["n"]] * 3] * 2} for row in rows])
table = table.cast_column("grid", datasets.Array2D((2, 3), "int16"))
table.shuffle(seed=1).save_to_disk("saved", num_shards=3)
saved = datasets.load_from_disk("saved")
saved.map(lambda row: {"n": -1})  # It leaves a cache in the folder.
found["saved"] = list(saved)
datasets.DatasetDict(first=saved, second=saved).save_to_disk("both")
saved.select_columns(["n", "text"]).to_csv("table.csv", index=True)
found["table.csv"] = [{"n": row["n"], "text": row["text"]} for row in saved]

for name in "plain.tar", "packed.tar.gz":
    with webdataset.TarWriter(name) as writer:
        for n in range(200):
            sample = {"jpg": bytes([n]) * n * 9, "txt": f"é{n}", "cls": n, "json": [n, 0.5]}
            sample["seg.npy"] = np.full((2, n % 3 + 1), n, np.int16)
            writer.write({"__key__": f"v1.0/{'long' * n}{n}", **sample})
    found[name] = [
        {"__key__": s["__key__"], "jpg": s["jpg"].hex(), "seg.npy": s["seg.npy"].tolist()}
        | {ending: s[ending] for ending in ("txt", "cls", "json")}
        for s in webdataset.WebDataset(name, shardshuffle=False).decode()
    ]

builder = IndexedDatasetBuilder("corpus.bin", np.int32)
for n in range(300):
    for sentence in range(n % 4):
        builder.add_item(torch.arange(70000 + n, 70000 + n + 9 * sentence + n % 50))
    builder.end_document()
builder.finalize("corpus.idx")
corpus = IndexedDataset("corpus")
marks = corpus.document_indices.tolist()
found["corpus.idx"] = found["corpus.bin"] = found["corpus.*"] = [
    {"input_ids": [token for n in range(start, stop) for token in corpus[n].tolist()]}
    for start, stop in zip(marks, marks[1:])
]
print(json.dumps(found))
"""


def test_each_input_gives_what_its_own_reader_gives(tmp_path, convert, peers):
    found = peers.json(WRITE_AND_READ, cwd=tmp_path, timeout=110)
    assert list(tmp_path.glob("saved/cache-*.arrow"))
    for n, (name, expected) in enumerate(found.items()):
        convert(tmp_path / name, out := tmp_path / str(n), shard_size=2048)
        rows = [row | {"jpg": row["jpg"].hex()} if "jpg" in row else row for row in read(out)]
        assert len(rows) >= 200
        assert rows == expected, name
    assert encodings(tmp_path / "0")["grid"].startswith("ndarray:int16")
    assert encodings(out) == {"input_ids": "ndarray:int32"}
    with pytest.raises(MdsfsError, match="several splits"):
        convert(tmp_path / "both", tmp_path / "refused")
    next(tmp_path.glob("saved/data-00001*")).unlink()
    with pytest.raises(MdsfsError, match=r"data-00001.*missing"):
        convert(tmp_path / "saved", tmp_path / "refused")


def arrow(new_writer):
    table = pa.Table.from_pylist(ROWS)
    table = table.set_column(1, "text", table["text"].dictionary_encode())
    with new_writer(file := io.BytesIO(), table.schema) as writer:
        writer.write_table(table)
    return file.getvalue()


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


TAR = tar(*((f"{n}.{ending}", b"%d" % n) for n in range(50) for ending in ("txt", "cls")))
SAMPLES = [{"__key__": str(n), "txt": str(n), "cls": n} for n in range(50)]
INDEX = megatron_index([*map(len, DOCUMENTS)], 8, 2)
STREAM = arrow(pa.ipc.new_stream)


def test_a_kind_is_known_by_its_first_bytes(tmp_path, convert):
    pq.write_table(pa.Table.from_pylist(ROWS), parquet := io.BytesIO())
    kinds = parquet.getvalue(), STREAM, gzip.compress(STREAM), arrow(pa.ipc.new_file), TAR
    for n, content in enumerate(kinds):
        convert(write(tmp_path / f"{n}/part", content).parent, out := tmp_path / f"{n}.mds")
        assert read(out) == (SAMPLES if content is TAR else ROWS)


@pytest.mark.parametrize(
    ("name", "content", "hints", "message"),
    [
        ("a.tar", TAR[: 20 * 1024], Hints(), "sample 9: .*cut short"),
        ("a.tar", TAR[: 20 * 1024 + 600], Hints(), "not a whole tar"),
        ("a.tar", TAR[:4096] + b"?" + TAR[4097:], Hints(), "damaged"),
        ("a.tar.gz", gzip.compress(TAR[: 20 * 1024]), Hints(), "cut short"),
        ("a.tar", TAR + TAR, Hints(), "more follows"),
        ("a.tar", tar(("a.txt", b"1"), ("b.txt", b"1"), ("a.cls", b"1")), Hints(), "--sort=name"),
        ("a.tar", tar(("a.txt", b"1"), ("a.TXT", b"1")), Hints(), "twice"),
        ("a.tar", tar(("a.txt", b"1"), ("b.txt", None)), Hints(), "not a plain file"),
        ("a.tar", tar(("a.txt", b"1"), ("b", b"1")), Hints(), "no ending"),
        ("a.tar", tar(("a.cls", b"1"), ("b.cls", b"cat")), Hints(), "sample 1: 'b.cls'"),
        ("a.tar", tar(("a.jsonl", b"{}")), Hints(), "Unpack"),
        ("a.tar", TAR, Hints(eos=0), "--eos is for"),
        ("a.arrow", STREAM[:-8], Hints(), "cut short"),
        ("a.arrow", STREAM * 2, Hints(), "more follows"),
        ("a.bin", FLAT.tobytes(), Hints(), "--tokens DTYPE"),
        ("a.bin", FLAT.tobytes()[:-1], CUT, "cut short"),
        ("a.bin", FLAT.tobytes(), Hints("uint16", 7), "has no token 7"),
        ("a.bin", FLAT[:2000].tobytes(), Hints("uint32"), "check --tokens"),
        ("a.bin", FLAT.astype("<u4").tobytes(), CUT, "check --tokens"),
        ("a.npy", npy(FLAT.astype("<i4")), CUT, "holds int32"),
        ("a.npy", npy(FLAT)[:-2], CUT, "cut short"),
        ("a.idx", INDEX, Hints(), "no .bin"),
        ("paired.bin", FLAT[:-1].tobytes(), Hints(), "does not describe"),
        ("paired.bin", FLAT.tobytes() * 2, Hints(), "does not describe"),
        ("paired.bin", FLAT.tobytes(), Hints(eos=7), "document 0: it does not end with 7"),
        ("paired.bin", FLAT[:-1].tobytes() + b"xx", Hints(eos=EOS), "document 199: it does not"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_refusal_names_its_cause(tmp_path, convert, out, name, content, hints, message):
    write(tmp_path / "paired.idx", INDEX)
    with pytest.raises(MdsfsError, match=message):
        convert(write(tmp_path / name, content), out, hints=hints)
    assert not (out / "index.json").exists()


FLAT_FILES = {
    "raw.bin": FLAT.tobytes(),
    "olmo.npy": FLAT.tobytes(),
    "numpy.npy": npy(FLAT),
    "llmc.bin": struct.pack("<3i1012x", 20240520, 1, len(FLAT)) + FLAT.tobytes(),
}


@pytest.mark.parametrize("name", FLAT_FILES)
def test_flat_tokens_are_cut_after_each_eos(tmp_path, convert, out, name):
    convert(write(tmp_path / name, FLAT_FILES[name]), out, hints=CUT, shard_size=1024)
    assert [row["input_ids"] for row in read(out)] == DOCUMENTS
    assert shards(out)[-1]["raw_data"]["basename"].startswith("shard.00006"), "seven sections"


def test_tokens_are_encoded_a_block_at_a_time_to_the_same_bytes(tmp_path, convert, monkeypatch):
    write(tmp_path / "a.idx", INDEX)
    source = write(tmp_path / "a.bin", FLAT.tobytes())
    convert(source, tmp_path / "singly", code="f = lambda record: record", shard_size=8192)
    monkeypatch.delattr(columns, "shaped")
    convert(source, tmp_path / "at once", shard_size=8192)
    assert stored(tmp_path / "at once") == stored(tmp_path / "singly")


def test_a_converted_tar_mounts_and_its_own_tar_converts(tmp_path, convert, mount, out):
    convert(write(tmp_path / "a.tar", TAR), out)
    top = mount(out)
    assert json.loads((top / "rows/000000/0000000007.json").read_text()) == SAMPLES[7]
    convert(top / "tar/*.tar", tmp_path / "again")
    assert [(row["txt.txt"], row["cls.json"]) for row in read(tmp_path / "again")] == [
        (str(n), n) for n in range(50)
    ]


def test_a_missing_member_is_absent(tmp_path, convert, out):
    members = ("a.txt", b"x"), ("b.txt", b"y"), ("b.cls", b"7"), ("._c.cls", b"?"), ("c.cls", b"8")
    convert(write(tmp_path / "a.tar", tar(*members)), out)
    assert [(row.get("txt"), row.get("cls")) for row in read(out)] == [
        ("x", None),
        ("y", 7),
        (None, 8),
    ]


def test_flat_tokens_lose_no_token(tmp_path, convert, monkeypatch, caplog):
    monkeypatch.setattr(tokens, "BLOCK_TOKENS", 1000)
    source = write(tmp_path / "a.npy", npy(FLAT[:-3]))
    convert(source, tmp_path / "blocks", hints=Hints("uint16"), shard_size=1024)
    cuts = pairwise([*range(0, len(FLAT) - 3, 1000), -3])
    assert read(tmp_path / "blocks") == [{"input_ids": FLAT[a:b].tolist()} for a, b in cuts]
    assert about(tmp_path / "blocks")["tokenizer"] is None
    convert(source, tmp_path / "cut", hints=CUT, shard_size=1024)
    assert [r["input_ids"] for r in read(tmp_path / "cut")] == [
        *DOCUMENTS[:-1],
        [*DOCUMENTS[-1][:-3], EOS],
    ]
    assert "does not end with 50256" in caplog.text


def test_a_packing_adds_no_second_eos(tmp_path, mdsfs, mount, out):
    done = mdsfs(
        "convert", write(tmp_path / "a.bin", FLAT.tobytes()), out, tokens="uint16", eos=EOS
    )
    assert f"ends with eos={EOS}" in done.stdout
    write(tmp_path / "a.jsonl", [{"text": "words"}])
    mdsfs("convert", tmp_path / "a.jsonl", tmp_path / "text", tokenizer=GPT2)
    top = mount(out, tmp_path / "text")
    for name in "length=64", f"length=64,eos={EOS}":
        rows = [
            np.load(top / f"packed/{name}/samples/input_ids/000000/{n:010d}.npy") for n in (0, 1)
        ]
        assert np.concatenate(rows).tolist() == FLAT[:128].tolist()
    assert json.loads((top / "dataset.json").read_text())["tokenizer"]["size"] == 50257


def test_inputs_in_a_store_that_breaks_downloads_are_read_whole(tmp_path, convert, faulty):
    contents = {"a.tar": TAR, "b.arrow": STREAM, "c.bin": FLAT.tobytes(), "c.idx": INDEX}
    for name, content in (contents | {"d.npy": npy(FLAT)}).items():
        write(tmp_path / "in" / name, content)
    store = faulty(tmp_path / "in")
    for name in "a.tar", "b.arrow", "c.idx", "d.npy":
        given = {"hints": CUT if name == "d.npy" else Hints(), "shard_size": 2048}
        convert(tmp_path / "in" / name, tmp_path / f"{name}.local", **given)
        store.inject("cut", f"{name[0]}.*", times=2)
        options = Options(endpoint_url=store.endpoint)
        convert(f"{store.url}/{name}", tmp_path / name, options=options, **given)
        assert stored(tmp_path / name) == stored(tmp_path / f"{name}.local")
