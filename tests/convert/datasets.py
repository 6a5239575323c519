"""Inputs for conversions, and a reader of MDS that shares no code with mdsfs."""

import io
import json
import random
import struct
import tarfile

import numpy as np
import xxhash
import zstandard

from tests.rig.environment import ROOT, TOOLS

BYTE_TOKENIZER = ROOT / "scripts/byte-tokenizer.json"
GPT2, ROBERTA, T5, SMOL = (
    TOOLS / "tokenizers" / name / "tokenizer.json"
    for name in ("gpt2", "roberta-base", "t5-small", "SmolLM2-135M-Instruct")
)
_WORDS = ["the", "naïve", "cat", "猫", "\n", "\u2028", '"', "🙂", "<|end", "sat", "1984"]


def records(count, seed=0):
    chance = random.Random(seed)
    return [
        {
            "id": seed * 1_000_000 + n,
            "text": " ".join(chance.choices(_WORDS, k=chance.randrange(40))),
            "score": n / 4,
            "meta": {"n": n, "a": [None, True]},
        }
        for n in range(count)
    ]


def lines(rows) -> bytes:
    return b"".join(json.dumps(row, ensure_ascii=False).encode() + b"\n" for row in rows)


def tar(*members):
    """Takes names with their bytes, or with None for a link."""
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        for name, data in members:
            info = tarfile.TarInfo(name)
            info.size, info.type = len(data or b""), tarfile.REGTYPE if data else tarfile.LNKTYPE
            archive.addfile(info, io.BytesIO(data or b""))
    return file.getvalue()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else lines(content))
    return path


def files(folder, pattern="[!.]*"):
    """By default, the dataset without the conversion's own notes."""
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.glob(pattern) if p.is_file()}


def shards(folder):
    return json.loads((folder / "index.json").read_text())["shards"]


def about(folder):
    return json.loads((folder / "index.json").read_text())["mdsfs"]


def stored(folder):
    """The bytes of each shard, and then of each scan. Their names depend on the inputs' names."""
    names = [(shard["zip_data"] or shard["raw_data"])["basename"] for shard in shards(folder)]
    return [(folder / name).read_bytes() for name in names + about(folder)["scans"]]


def encodings(folder):
    shard = shards(folder)[0]
    return dict(zip(shard["column_names"], shard["column_encodings"], strict=True))


def read(folder):
    """Every sample, with arrays as lists."""
    found = []
    for shard in shards(folder):
        stored = shard["zip_data"] or shard["raw_data"]
        raw = (folder / stored["basename"]).read_bytes()
        assert xxhash.xxh3_64_hexdigest(raw) == stored["hashes"]["xxh3_64"]
        raw = zstandard.decompress(raw) if shard["zip_data"] else raw
        assert xxhash.xxh3_64_hexdigest(raw) == shard["raw_data"]["hashes"]["xxh3_64"]
        for start in struct.unpack_from(f"<{shard['samples']}I", raw, 4):
            count = shard["column_sizes"].count(None)
            sizes = iter(struct.unpack_from(f"<{count}I", raw, start))
            start += 4 * count
            found.append(sample := {})
            keys = ("column_names", "column_encodings", "column_sizes")
            for name, encoding, size in zip(*map(shard.get, keys), strict=True):
                size = size or next(sizes)
                sample[name] = _value(encoding, raw[start : start + size])
                start += size
    return found


def _value(encoding, stored):
    kind, *details = encoding.split(":")
    if kind == "ndarray" and len(details) == 2:
        return np.frombuffer(stored, details[0]).reshape(json.loads(f"[{details[1]}]")).tolist()
    if kind == "ndarray":
        shape = np.frombuffer(stored, f"<u{1 << (stored[0] & 3)}", stored[0] >> 2, 1)
        return np.frombuffer(stored[1 + shape.nbytes :], details[0]).reshape(shape).tolist()
    if kind.startswith(("int", "uint", "float")):
        return np.frombuffer(stored, kind).item()
    return {"str": bytes.decode, "json": json.loads}.get(kind, bytes)(stored)
