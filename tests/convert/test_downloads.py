"""Inputs are checked against the store's checksums, and workers download whole files themselves."""

import hashlib
import pickle

import numpy as np
import pytest

from mdsfs.convert.inputs.finding import find_inputs
from mdsfs.convert.inputs.model import Hints, Reading
from mdsfs.errors import DatasetError
from mdsfs.options import Options
from tests.convert.datasets import files, read, tar, write
from tests.rig import faulty_http

DATA = [np.random.default_rng(n).bytes(30_000) for n in range(100)]
SAMPLES = [{"__key__": str(n), "bin": data} for n, data in enumerate(DATA)]
TAR = tar(*((f"{n}.bin", data) for n, data in enumerate(DATA)))


@pytest.mark.parametrize("etag_is_md5", [True, False])
def test_a_rerun_keeps_no_shard_of_a_damaged_download(
    tmp_path, convert, faulty, out, monkeypatch, etag_is_md5
):
    if not etag_is_md5:
        monkeypatch.setattr(faulty_http, "_tag", lambda *file: hashlib.md5(b"other").hexdigest())
    store = faulty(write(tmp_path / "in/a.tar", TAR).parent)
    given = {"options": Options(endpoint_url=store.endpoint), "shard_size": 100_000, "workers": 1}
    # The first download only shows the columns.
    store.inject("flip", "a.tar", times=2)
    monkeypatch.setattr("mdsfs.convert.conversion._BLOCK_BYTES", 15_000)
    with pytest.raises(DatasetError, match=r"a\.tar' arrived damaged: its md5"):
        convert(f"{store.url}/a.tar", out, **given)
    damaged = files(out, "shard.*")
    assert len(damaged) > 26, "the changed byte is in a stored shard"
    convert(f"{store.url}/a.tar", out, **given)
    assert read(out) == SAMPLES
    assert len(files(out, "shard.*")) == 34


def test_workers_download_whole_files_and_repeat_a_damaged_one(tmp_path, faulty, mdsfs, out):
    for n, data in enumerate(DATA[:5]):
        write(tmp_path / f"in/all/{n} é/{n}", data)
    store = faulty(tmp_path / "in")
    options = Options(endpoint_url=store.endpoint)
    (source,) = find_inputs([f"{store.url}/all"], "", options, Hints(), whole_files=True)
    (block,) = source.blocks(range(source.size), Reading(1 << 20, None, False), lambda size: None)
    assert len(pickle.dumps(block)) < len(DATA[0])
    assert not store.gets("all/*")

    store.inject("flip", "all/3*")
    mdsfs("convert", store / "all", out, files=True, order="name")
    assert [row["data"] for row in read(out)] == DATA[:5]
