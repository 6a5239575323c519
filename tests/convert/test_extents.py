"""Large values of local files go straight into the shards, which get the same bytes."""

import io
import os
import tarfile

import numpy as np
import pytest

from mdsfs.convert import output_folder, samples
from mdsfs.convert.inputs import extents, tar_members
from mdsfs.convert.inputs.model import Hints
from mdsfs.convert.inputs.webdataset import WebDataset
from mdsfs.errors import ChangedError
from tests.convert.datasets import read, stored, tar, write
from tests.views.flat import megatron_index

SAME = "f = lambda record: record"
DRAW = np.random.default_rng(0)
DATA = [DRAW.bytes(size) for size in DRAW.choice([1, 100, 20_000, 50_000, 150_000], 60)]
LARGE = sum(len(data) for data in DATA if len(data) >= extents.MIN_BYTES)


@pytest.fixture
def sizes_read(monkeypatch):
    sizes = []

    def read_extents(files, rows, target):
        sizes.append(rows[:, 2].sum())
        extents.read_extents(files, rows, target)

    monkeypatch.setattr(samples, "read_extents", read_extents)
    return sizes


def in_files(folder):
    for n, data in enumerate(DATA):
        write(folder / f"{n % 3}/{n}", data)
    return {"whole_files": True}, LARGE


def in_tar(folder):
    """Its members are not in the columns' order, and some samples lack one or have a new one."""
    members = []
    for n, data in enumerate(DATA):
        members += [
            (f"{n}.png", data),
            (f"{n}.txt", b"x" * (1000 * n + 1)),
            (f"{n}.jpg", data[::-1]),
        ]
        members += [(f"{n}.cls", b"%d" % n)] * (n != 30) + [(f"{n}.wav", data)] * (n > 50)
    write(folder / "a.tar", tar(*members))
    return {}, 2 * LARGE


def in_megatron(folder):
    lengths = [0, 70_000, 0, *range(1500), 0]
    write(folder / "a.idx", megatron_index(lengths, 8, 2))
    write(folder / "a.bin", np.arange(sum(lengths)).astype("<u2").tobytes())
    return {}, 2 * sum(lengths)


def in_flat_tokens(folder):
    write(folder / "a.bin", np.append(DRAW.integers(200, size=300_000), 0).astype("<u2").tobytes())
    return {"hints": Hints("uint16", 0)}, 600_002


@pytest.mark.parametrize("make", [in_files, in_tar, in_megatron, in_flat_tokens])
@pytest.mark.parametrize("shard_size", [100_000, 8 << 20])
def test_shards_are_the_same_as_through_a_worker(
    tmp_path, convert, sizes_read, make, shard_size, monkeypatch
):
    monkeypatch.setattr("mdsfs.convert.probing._TYPED_BY_MAP", WebDataset.typed_by)
    given, left = make(tmp_path / "in")
    convert(tmp_path / "in", tmp_path / "mapped", code=SAME, shard_size=shard_size, **given)
    assert not sizes_read
    convert(tmp_path / "in", tmp_path / "plain", shard_size=shard_size, **given)
    assert sum(sizes_read) == left
    assert stored(tmp_path / "plain") == stored(tmp_path / "mapped")


def test_a_file_that_changes_before_its_shard_is_filled_stops_the_run(
    tmp_path, convert, out, monkeypatch
):
    source = write(tmp_path / "a.tar", tar(("a.jpg", bytes(20_000))))

    def change_and_read(*arguments):
        os.utime(source, (1, 1))
        extents.read_extents(*arguments)

    monkeypatch.setattr(samples, "read_extents", change_and_read)
    with pytest.raises(ChangedError, match="changed during the conversion"):
        convert(source, out)


def test_reads_and_writes_go_on_where_the_quick_call_is_refused(tmp_path, convert, monkeypatch):
    in_tar(tmp_path / "in")
    convert(tmp_path / "in", tmp_path / "quick", shard_size=8 << 20, compression=None)
    expected = read(tmp_path / "quick")
    assert [row["png"] for row in expected] == DATA
    monkeypatch.setattr(os, "preadv", lambda *_: 0)
    monkeypatch.setattr(output_folder, "_DIRECT_BYTES", 100_001)
    convert(tmp_path / "in", tmp_path / "slow", shard_size=8 << 20, compression=None)
    assert read(tmp_path / "slow") == expected


@pytest.mark.parametrize("form", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_the_members_of_a_tar_file_are_those_that_tarfile_finds(form, monkeypatch):
    names = ["a.x", "é.x", "b" * 98 + ".x", "c" * 60 + "/" + "d" * 60, "\udcff.x", "e.x", "f.x"]
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w", format=form) as archive:
        for n, name in enumerate(names * 3):
            member = tarfile.TarInfo(name)
            member.size, member.mtime = 256 * n, n / 2
            archive.addfile(member, io.BytesIO(b"\xff" * member.size))
    with tarfile.open(fileobj=io.BytesIO(file.getvalue())) as archive:
        expected = [(m.name, True, m.offset_data, m.size) for m in archive]
    calls, slow = [], tarfile.TarFile.next
    monkeypatch.setattr(tarfile.TarFile, "next", lambda self: calls.append(1) or slow(self))
    for in_place in True, False:
        file.seek(0)
        assert list(tar_members.members_of(tar_members.Tape(file, in_place))) == expected
    assert len(calls) < 2 * len(expected) * 2 / 3
