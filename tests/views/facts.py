"""Datasets whose indexes record a tokenizer."""

import json

from tests.rig.mds import write_mds

BASE = {
    "name": "base", "size": 1000, "special": {"<s>": 998, "</s>": 999}, "vocabulary": "a",
    "bos": None, "eos": None,
}  # fmt: skip
SOURCES = {
    "ends": BASE | {"bos": 998, "eos": 999},
    "eos": BASE | {"eos": 999},
    "bare": BASE,
    "unknown": None,
    "chat": BASE | {"name": "chat", "size": 1001, "special": {"<end>": 1000}, "eos": 1000},
    "other": BASE | {"name": "other", "vocabulary": "b", "eos": 999},
}


def write_with_facts(folder, columns, samples, tokenizer, **facts):
    write_mds(folder, columns, samples, per_shard=6, hashes=["xxh3_64"])
    if tokenizer or facts:
        index = json.loads((folder / "index.json").read_text())
        index["mdsfs"] = {"version": 1, "tokenizer": tokenizer, **facts}
        (folder / "index.json").write_text(json.dumps(index))
    return folder
