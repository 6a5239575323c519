"""Fixtures for using the cache without a mount, which costs milliseconds in place of a second."""

import contextlib

import pytest

from tests.rig.corpus import Corpus
from tests.shards.client import Client, Data


@pytest.fixture
def data(tmp_path):
    """Eight zstd shards of about 40 KB, with hashes."""
    return Data(Corpus(8, 20, 500), tmp_path / "data", hashes=["xxh64"])


@pytest.fixture
def store(faulty, data):
    return faulty(data.folder)


@pytest.fixture
def cache_dir(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def client(cache_dir, monkeypatch):
    """`client(source, **options)` gives an open `Client`. A test's clients share a cache."""
    # Reports are spaced by the real clock, in which a test's minutes can pass between two of them.
    monkeypatch.setattr("mdsfs.shards.fetch.download._REPORT_SECONDS", -1)
    with contextlib.ExitStack() as stack:
        yield lambda source, **options: stack.enter_context(
            Client(source, **{"cache_dir": cache_dir, **options})
        )
