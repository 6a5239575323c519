"""Small datasets of every kind, put together byte by byte. They seed the tests that alter bytes."""

import base64
import bz2
import functools
import gzip
import hashlib
import json
import struct
from itertools import accumulate

import brotli
import cramjam
import numpy as np
import pyarrow
import pyarrow.parquet
import zstandard
from cryptography.fernet import Fernet

from tests.formats.oracle import SECRETS
from tests.rig.mds import write_index, write_mds

COMPRESSORS = {
    "zstd": zstandard.compress,
    "gz": lambda data: gzip.compress(data, 1),
    "bz2": lambda data: bz2.compress(data, 1),
    "br": lambda data: brotli.compress(data, quality=2),
    "snappy": lambda data: bytes(cramjam.snappy.compress_raw(data)),
}


def u32(*numbers, order="<") -> bytes:
    return struct.pack(f"{order}{len(numbers)}I", *numbers)


def pixels(width, height, mode: bytes, data: bytes) -> bytes:
    return u32(width, height, len(mode)) + mode + data


def items(*values: bytes) -> bytes:
    return u32(len(values), *map(len, values)) + b"".join(values)


MDS_VALUES = {
    "ndarray": bytes([34, 2 << 2, 2, 1]) + struct.pack("<2f", 1.5, float("nan")),
    "ndarray:uint16": bytes([1 << 2 | 1, 3, 0]) + struct.pack("<3H", 1, 2, 3),
    "ndarray:int8:2,2": b"\1\2\3\xff",
    "int": struct.pack("<q", -7),
    "float16": b"\0\x3c",
    "str": "é".encode(),
    "str_int": b"12",
    "str_float": b"1e-3",
    "json": b'{"a": [1, NaN]}',
    "bytes": b"\0\1",
    "pil": pixels(2, 1, b"RGB", b"abcdef"),
    "list[pil]": u32(0) + items(pixels(9, 1, b"1", b"\xff\x80"), pixels(1, 1, b"I;16B", b"ab")),
    "jpeg_array": items(b"one", b"two"),
}

LITDATA_VALUES = {
    "int": struct.pack("<q", 7),
    "bool": b"\1",
    "str": b"hi",
    "numpy": u32(11, 2, 1, 1) + struct.pack("<2f", 1, 2),
    "tensor": u32(14, 2, 2, 1, order=">") + b"\1\0\2\0",
    "no_header_tensor:16": u32(5, 6),
    "json": b"\5" + u32(1, 1) + b"k\6" + u32(2, 1, 1) + b"a\x10\x11" + u32(1) + b"z",
}


def spec_of(sample) -> dict:
    if isinstance(sample, dict):
        kind, context, children = "builtins.dict", json.dumps(list(sample)), sample.values()
    elif isinstance(sample, list):
        kind, context, children = "builtins.list", "null", sample
    else:
        kind, context, children = None, None, ()
    return {"type": kind, "context": context, "children_spec": [*map(spec_of, children)]}


def pytree(*leaves: bytes) -> bytes:
    return u32(*map(len, leaves)) + b"".join(leaves)


def chunk(*samples: bytes) -> bytes:
    offsets = accumulate(map(len, samples), initial=4 * (len(samples) + 2))
    return u32(len(samples), *offsets) + b"".join(samples)


def framed_chunk(*samples: bytes) -> bytes:
    count, frames = len(samples), [*map(zstandard.compress, samples)]
    head = b"LDFZ01\0\0" + struct.pack("<HHIII", 1, 0, count, 1, count)
    head += u32(*accumulate(map(len, samples), initial=0))
    starts = accumulate(map(len, frames), initial=len(head) + 24 * count)
    for row, (start, frame) in enumerate(zip(starts, frames, strict=False)):
        head += struct.pack("<IIQII", row, 1, start, len(frame), len(samples[row]))
    return head + b"".join(frames)


def arrow_chunk(*rows: dict) -> bytes:
    table, sink = pyarrow.Table.from_pylist(rows), pyarrow.BufferOutputStream()
    with pyarrow.ipc.new_file(sink, table.schema) as writer:
        writer.write_table(table)
    ipc = sink.getvalue().to_pybytes()
    return chunk(*[b""] * len(rows)) + ipc + u32(len(ipc)) + b"LDARW01\0"


def litdata_index(tree, formats, chunks=(), **config) -> dict:
    """`tree` has the shape of a sample. `chunks` are (name, samples, bytes)."""
    usual = {
        "data_format": list(formats),
        "data_spec": json.dumps([1, spec_of(tree)]),
        "item_loader": "PyTreeLoader",
        "compression": None,
        "encryption": None,
    }
    keys = ("filename", "chunk_size", "chunk_bytes")
    return {"chunks": [dict(zip(keys, c, strict=True)) for c in chunks], "config": usual | config}


def write_litdata(folder, tree, formats, stored: bytes, samples: int, **config):
    """A dataset of one chunk."""
    folder.mkdir(parents=True)
    (folder / "chunk-0-0.bin").write_bytes(stored)
    index = litdata_index(tree, formats, [("chunk-0-0.bin", samples, len(stored))], **config)
    (folder / "index.json").write_text(json.dumps(index))
    return folder


def write_old_litdata(folder, formats, *samples: bytes):
    """As before 0.2.17: the config has few keys, and the size leaves out the header."""
    write_litdata(folder, [0] * len(formats), formats, chunk(*samples), len(samples))
    index = json.loads((folder / "index.json").read_text())
    index["chunks"][0]["chunk_bytes"] = sum(map(len, samples))
    del index["config"]["encryption"], index["config"]["item_loader"]
    (folder / "index.json").write_text(json.dumps(index))
    return folder


def write_parquet(folder, *tables, **settings):
    folder.mkdir(parents=True, exist_ok=True)
    chunks = []
    for number, table in enumerate(tables):
        path = folder / f"{number}.parquet"
        pyarrow.parquet.write_table(table, path, **settings)
        chunks.append((path.name, len(table), path.stat().st_size))
    index = litdata_index(0, [], chunks, item_loader="ParquetLoader", data_spec=None)
    (folder / "index.json").write_text(json.dumps(index))
    return folder


def write_text_shard(folder, format, columns, text: str, samples: int, **entry):
    """A dataset of one shard in the format `json`, `csv` or `tsv`."""
    folder.mkdir(parents=True, exist_ok=True)
    raw_data = {"basename": "shard", "bytes": (folder / "shard").write_bytes(text.encode())}
    entry |= {"format": format, "samples": samples, "raw_data": raw_data}
    named = {"column_names": list(columns), "column_encodings": list(columns.values())}
    return write_index(folder, [entry | ({"columns": columns} if format == "json" else named)])


@functools.cache
def _fernet():
    salt = base64.urlsafe_b64decode(json.loads(SECRETS[0])["salt"])
    key = hashlib.pbkdf2_hmac("sha256", SECRETS[1].encode(), salt, 480_000)
    return Fernet(base64.urlsafe_b64encode(key))


def encrypt(data: bytes) -> bytes:
    return _fernet().encrypt(data)


def write_specimens(root) -> list:
    """Folders of one shard each."""
    columns = {f"c{number}": encoding for number, encoding in enumerate(MDS_VALUES)}
    sample = {name: MDS_VALUES[encoding] for name, encoding in columns.items()}
    tree, formats = {"a": [0] * (len(LITDATA_VALUES) - 1), "b": 0}, LITDATA_VALUES
    item = pytree(*LITDATA_VALUES.values())
    sampled = zstandard.compress(item)
    record, kinds = {"id": 0, "text": 0}, ["int", "str"]
    types = {"id": "int", "text": {"type": "str", "optional": True}}
    table = arrow_chunk({"id": 1, "text": "a"}, {"id": 2, "text": None})
    tokens = chunk(np.arange(3, dtype="<u2").tobytes(), b"", b"\1\0")
    text_columns = {"n": "int", "s": "str", "x": "float"}
    parquet = pyarrow.table({"n": [1], "s": [{"a": "é"}], "ids": [[1, 2]], "tags": [["a"]]})
    return [
        write_mds(root / "mds", columns, [sample] * 2),
        write_mds(root / "zstd", columns, [sample] * 2, compression="zstd", hashes=["sha1"]),
        write_litdata(root / "pytrees", tree, formats, chunk(item, item), 2),
        write_litdata(
            root / "tokens", 0, ["no_header_numpy:5"], tokens, 3, item_loader="TokensLoader"
        ),
        *(
            write_litdata(
                root / level, tree, formats, stored, 2, compression="zstd", compression_level=level
            )
            for level, stored in [
                ("batch", framed_chunk(item, item)),
                ("sample", chunk(sampled, sampled)),
            ]
        ),
        write_litdata(
            root / "records", record, kinds, chunk(pytree(bytes(8), b"a")), 1, types=types
        ),
        write_litdata(root / "arrow", record, kinds, table, 2, types=types),
        write_old_litdata(
            root / "old", ["int", "numpy"], pytree(b"12", u32(12, 2, 1, 1) + bytes(8))
        ),
        write_text_shard(root / "csv", "csv", text_columns, "n,s,x\n1,é,0.5\n-2,,inf\n", 2),
        write_text_shard(root / "json", "json", text_columns, '{"n":1,"s":"a","x":0.5}\n', 1),
        write_parquet(root / "parquet", parquet, compression="none", store_schema=False),
        *(
            write_litdata(
                root / f"fernet-{level}",
                0,
                ["str"],
                stored,
                1,
                encryption={"algorithm": "fernet", "level": level},
            )
            for level, stored in [
                ("sample", chunk(encrypt(pytree(b"a")))),
                ("chunk", encrypt(chunk(pytree(b"a")))),
            ]
        ),
    ]


_ODD_VALUES = [
    *(None, True, 0, -1, 1, 2, 8, 1.5, 2**32 - 1, 2**32, 2**63, -(2**70), 10**400),
    *("", ".", "..", "/", "a/../b", "\0", "a\nb", "\ud800", "x" * 5000, "zstd:99", "md5"),
    *("ndarray:uint8:0", "ndarray:int8:9999999999,9999999999", "file:../x", "TokensLoader"),
    *("ParquetLoader", "csv", "xsv", " ", 4.0, "rsa", "chunk"),
    *([], {}, [None], [[]], {"": None}, {"optional": True}, {"fields": {"a": {"optional": 1}}}),
    *MDS_VALUES,
    *LITDATA_VALUES,
]


def alter_json(data: bytes, rng) -> bytes:
    """The document with one value replaced, dropped or repeated, even within JSON in a string."""

    def alter(node):
        if isinstance(node, str) and node.startswith("[") and rng.random() < 0.9:
            return json.dumps(alter(json.loads(node)))
        if not isinstance(node, dict | list) or not node or rng.random() < 0.05:
            return rng.choice(_ODD_VALUES)
        key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
        if (chance := rng.random()) < 0.05:
            del node[key]
        elif chance < 0.1 and isinstance(node, list):
            node.append(node[key])
        else:
            node[key] = alter(node[key])
        return node

    return json.dumps(alter(json.loads(data))).encode()
