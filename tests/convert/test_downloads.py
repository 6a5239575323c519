"""Inputs are checked against the store's checksums, and workers download whole files themselves."""

import hashlib
import math
import pickle
import sys
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mdsfs.convert.inputs.finding import find_inputs
from mdsfs.convert.inputs.model import Hints, Reading
from mdsfs.convert.inputs.stored_file import InputFile
from mdsfs.convert.output_folder import OutputFolder
from mdsfs.errors import DatasetError
from mdsfs.options import Options
from mdsfs.stores.s3.store import S3Store
from tests.convert.datasets import files, read, records, stored, tar, write
from tests.rig import faulty_http
from tests.views.flat import megatron_index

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
    # The first two downloads only show the columns, and the next two are damaged alike.
    store.inject("flip", "a.tar", times=4)
    monkeypatch.setattr("mdsfs.convert.conversion._BLOCK_BYTES", 15_000)
    with pytest.raises(DatasetError, match=r"a\.tar' arrived damaged: its md5"):
        convert(f"{store.url}/a.tar", out, **given)
    damaged = files(out, "shard.*")
    assert len(damaged) > 26, "the changed byte is in a stored shard"
    convert(f"{store.url}/a.tar", out, **given)
    assert read(out) == SAMPLES
    assert len(files(out, "shard.*")) == 34


@pytest.mark.parametrize("is_damaged", [True, False])
@pytest.mark.parametrize("name", ["a.tar", "b.bin"])
def test_with_tls_a_run_that_died_before_the_checksum_leaves_only_right_shards(
    tmp_path, convert, faulty, out, monkeypatch, name, is_damaged
):
    write(tmp_path / "in/a.tar", TAR)
    write(tmp_path / "in/b.bin", b"".join(DATA))
    write(tmp_path / "in/b.idx", megatron_index([15_000] * 100, 8, 2))
    monkeypatch.setattr(InputFile, "_lacks_tls", False)
    monkeypatch.setattr("mdsfs.convert.conversion._BLOCK_BYTES", 4096)
    monkeypatch.setattr("mdsfs.convert.sections.SHARDS_PER_SECTION", 100)
    store, put = faulty(tmp_path / "in"), OutputFolder._put
    given = {"options": Options(endpoint_url=store.endpoint), "shard_size": 100_000}
    convert(tmp_path / "in" / name, tmp_path / "local", **given)

    def put_or_die(*arguments):
        """Of 34 shards, the 26th has the changed byte."""
        if len(list(out.glob("shard.*"))) == 27:
            raise SystemExit
        return put(*arguments)

    if is_damaged:
        store.inject("flip", name, times=math.inf)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(OutputFolder, "_put", put_or_die)
        convert(f"{store.url}/{name}", out, **given)
    store.heal()
    written = convert(f"{store.url}/{name}", out, **given).shards_written
    assert stored(out) == stored(tmp_path / "local")
    assert written == (34 if is_damaged else 7)
    assert len(files(out, "shard.*")) == 34


@pytest.mark.parametrize("name", ["a.tar", "b.jsonl", "c.bin", "c.idx", "d.parquet"])
def test_without_tls_no_damaged_byte_reaches_a_shard(tmp_path, convert, faulty, name):
    """That holds for spans, which have no checksum, and before a whole file's checksum comes."""
    write(tmp_path / "in/a.tar", tar(*((f"{n}.bin", data) for n, data in enumerate(DATA[:3]))))
    write(tmp_path / "in/b.jsonl", rows := records(400))
    write(tmp_path / "in/c.bin", DATA[0])
    write(tmp_path / "in/c.idx", megatron_index([150] * 100, 8, 2))
    pq.write_table(pa.table({"text": [row["text"] for row in rows]}), tmp_path / "in/d.parquet")
    convert(tmp_path / "in" / name, tmp_path / "local", shard_size=1500)
    store = faulty(tmp_path / "in")
    get, seen = S3Store._get, set()

    @contextmanager
    def damage_first_get(self, file, wanted, span):
        """Each span is damaged the first time that it is asked for."""
        with get(self, file, wanted, span) as found:
            data = bytearray(b"".join(found.chunks))
            if file.parts[-1] == name and (asked := span or range(len(data))) not in seen:
                seen.add(asked)
                data[len(data) // 2] ^= 1
            yield replace(found, chunks=iter([bytes(data)]))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(S3Store, "_get", damage_first_get)
        options = Options(endpoint_url=store.endpoint)
        convert(f"{store.url}/{name}", tmp_path / "remote", options=options, shard_size=1500)
    assert seen
    assert stored(tmp_path / "remote") == stored(tmp_path / "local")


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


@pytest.mark.skipif(sys.version_info < (3, 11), reason="obstore needs Python 3.11")
def test_most_small_files_skip_boto3(tmp_path, convert, faulty, out, monkeypatch):
    for n, data in enumerate(DATA):
        write(tmp_path / f"in/all/{n:03d}", data)
    store, slow, get = faulty(tmp_path / "in"), [], S3Store._get
    monkeypatch.setattr(S3Store, "_get", lambda *given: slow.append(given) or get(*given))
    store.inject("flip", "all/099")
    options = Options(endpoint_url=store.endpoint, max_downloads=4)
    convert(f"{store.url}/all", out, whole_files=True, order="name", options=options)
    assert [row["data"] for row in read(out)] == DATA
    assert len(slow) < 10
