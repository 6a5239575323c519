"""Reads a mount's files as a user would."""

import errno
import io
import json
import tarfile

import numpy as np
import pyarrow.parquet
import pytest


def content(path) -> bytes:
    """A file's bytes. `stat`, asked first, must have told their number."""
    size = path.stat().st_size
    data = path.read_bytes()
    assert len(data) == size, path
    return data


def row_of(mount, index: int) -> dict:
    return json.loads(content(mount / f"rows/{index // 10_000:06d}/{index:010d}.json"))


def sample_path(mount, described: dict, column: str, index: int):
    return mount / described["columns"][column]["path"].format(bucket=index // 10_000, index=index)


def members(archive: bytes) -> dict[str, bytes]:
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        return {member.name: tar.extractfile(member).read() for member in tar}


def assert_npy(file: bytes, array) -> None:
    np.testing.assert_array_equal(np.load(io.BytesIO(file)), array, strict=True)


def assert_eio(path) -> None:
    with pytest.raises(OSError) as caught:
        path.read_bytes()
    assert caught.value.errno == errno.EIO


def assert_views_agree(mount) -> None:
    """`tar/`, `batches/`, `tokens/` and a plan hold what `samples/` and `values/` do."""
    described = mount.describe()
    count, columns = described["num_samples"], described["columns"]
    archives = [members(content(path)) for path in sorted((mount / "tar").iterdir())]
    in_tars = {name: file for archive in archives for name, file in archive.items()}
    batch = content(mount / f"batches/{count}/000000/{0:010d}.safetensors")
    header_size = int.from_bytes(batch[:8], "little")
    tensors, data = json.loads(batch[8 : 8 + header_size]), batch[8 + header_size :]
    assert len(in_tars) == count * len(columns)
    for column in columns:
        paths = [sample_path(mount, described, column, index) for index in range(count)]
        names = [f"{path.stem}.{column}{path.suffix}" for path in paths]
        assert [in_tars[name] for name in names] == list(map(content, paths)), column
        values = b"".join(content(mount.value(column, index)) for index in range(count))
        assert data[slice(*tensors[column]["data_offsets"])] == values, column
        if column in described["tokens"]:
            shards = sorted((mount / f"tokens/{column}/shards").iterdir())
            assert b"".join(map(content, shards)) == values, column
    plan = mount / "shuffled/seed=1"
    for position, index in enumerate(np.load(plan / "order.npy").tolist()):
        assert row_of(plan, position) == row_of(mount, index)


def assert_derived_views_agree(mount) -> None:
    """A selection holds the mount's own rows, and `parquet/` its text."""
    described = mount.describe()
    count, columns = described["num_samples"], described["columns"]
    rows, last = [row_of(mount, index) for index in range(count)], list(columns)[-1]
    taken = []
    for bounds in ("0:0.5", "0.5:1"):
        part = mount / f"select/slice={bounds},columns={last}"
        for position, index in enumerate(np.load(part / "order.npy").tolist()):
            assert row_of(part, position) == {last: rows[index][last]}
            taken.append(index)
    assert sorted(taken) == list(range(count))
    files = (io.BytesIO(content(path)) for path in sorted((mount / "parquet").iterdir()))
    table = [row for file in files for row in pyarrow.parquet.read_table(file).to_pylist()]
    assert [row["__index__"] for row in table] == list(range(count))
    for column in (name for name in columns if columns[name]["path"].endswith(".txt")):
        assert [row[column] for row in table] == [row[column] for row in rows], column
