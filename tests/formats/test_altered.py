"""A cut or altered index or shard ends in a typed error, or in values that its structure allows."""

import dataclasses
import random

import pytest

from tests.formats.oracle import open_index, try_index, try_shard
from tests.formats.specimens import alter_json, write_specimens

KINDS = ["mds", "zstd", "pytrees", "tokens", "batch", "sample", "records", "arrow"]
KINDS += ["old", "csv", "json", "parquet", "fernet-sample", "fernet-chunk"]


@pytest.fixture(scope="module")
def specimens(tmp_path_factory):
    return {folder.name: folder for folder in write_specimens(tmp_path_factory.mktemp("specimens"))}


def alter_bytes(data: bytes, rng) -> bytes:
    at = rng.randrange(len(data))
    new = rng.choice([rng.randbytes(1), bytes([data[at] ^ 1]), b"\0", b"\xff" * 4, b'"'])
    return (data[:at] + new + data[at + len(new) :])[: len(data)]


def index_and_shard(folder):
    data, index = open_index(folder)
    return data, (folder / index.entry(0).forms[0].name).read_bytes()


@pytest.mark.parametrize("kind", KINDS)
def test_an_altered_index(specimens, kind):
    data, stored = index_and_shard(specimens[kind])
    rng, accepted = random.Random(kind), 0
    for _ in range(300):
        index = try_index(rng.choice([alter_json, alter_bytes])(data, rng))
        if index is not None and len(index.samples):
            accepted += 1
            try_shard(index.entry(0), stored)
    assert 0 < accepted < 300


@pytest.mark.parametrize("kind", KINDS)
def test_an_altered_shard(specimens, kind):
    data, stored = index_and_shard(specimens[kind])
    entry, rng = try_index(data).entry(0), random.Random(kind)
    assert len(try_shard(entry, stored)) == entry.samples
    refused = sum(try_shard(entry, alter_bytes(stored, rng)) is None for _ in range(200))
    assert 0 < refused < 200 or (kind.startswith("fernet") and refused > 190)


@pytest.mark.parametrize("kind", KINDS)
def test_a_cut_shard_is_refused_even_if_the_index_agrees_with_its_size(specimens, kind):
    data, stored = index_and_shard(specimens[kind])
    entry = try_index(data).entry(0)
    for length in range(len(stored.rstrip(b"="))):  # A Fernet token can do without its padding.
        agreeing = dataclasses.replace(entry, raw_size=length)
        assert try_shard(entry, stored[:length]) is None
        assert try_shard(agreeing, stored[:length]) is None
