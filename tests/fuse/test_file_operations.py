"""A mount behaves as a local read-only disk does."""

import errno
import json
import mmap
import os
import random
import re
import subprocess

import numpy as np
import pytest

from tests.rig.docs import code_blocks
from tests.rig.mds import write_mds

COUNT = 10_020
COLUMNS = {"blob": "bytes", "input_ids": "ndarray:uint32", "label": "int", "text": "str"}
LARGE = 7


def truth(index):
    size = 9 << 20 if index == LARGE else index % 5 * 40
    return {
        "blob": random.Random(index).randbytes(size),
        "input_ids": np.arange(index, index + 1 + index % 9, dtype=np.uint32),
        "label": -index,
        "text": "é" * (index % 3),
    }


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    rows = map(truth, range(COUNT))
    folder = tmp_path_factory.mktemp("a, ü\\b")
    return write_mds(folder, COLUMNS, rows, per_shard=[20, 0, 9000, 1000], compression="zstd")


@pytest.fixture(scope="module")
def m(module_mount, source):
    return module_mount(source)


def test_each_view_of_a_sample_holds_what_was_written(m):
    for index in [0, 19, 20, 9019, 9020, 9999, 10_000, COUNT - 1]:
        row = truth(index)
        assert np.array_equal(np.load(m.sample("input_ids", index)), row["input_ids"])
        assert m.value("input_ids", index).read_bytes() == row["input_ids"].tobytes()
        assert m.sample("blob", index, "bin").read_bytes() == row["blob"]
        assert m.sample("text", index, "txt").read_text() == row["text"]
        assert json.loads(m.sample("label", index, "json").read_text()) == row["label"]
        whole = json.loads((m / f"rows/{index // 10_000:06d}/{index:010d}.json").read_text())
        assert (whole["input_ids"], whole["text"]) == (row["input_ids"].tolist(), row["text"])


def test_pread_mmap_sendfile_and_cp_agree_on_a_file_too_large_to_fill(m, tmp_path):
    path, expected = m.sample("blob", LARGE, "bin"), truth(LARGE)["blob"]
    with path.open("rb") as file, (tmp_path / "sent").open("wb") as sent:
        for offset in [0, 4095, 5 << 20, len(expected) - 3, len(expected), len(expected) + 9]:
            assert os.pread(file.fileno(), 70_000, offset) == expected[offset : offset + 70_000]
        assert mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)[:] == expected
        assert os.sendfile(sent.fileno(), file.fileno(), 0, 1 << 30) == len(expected)
    subprocess.run(["cp", path, tmp_path / "copied"], check=True)
    assert (tmp_path / "sent").read_bytes() == (tmp_path / "copied").read_bytes() == expected


def test_direct_reads_get_the_header_and_the_body(m):
    path = m.sample("input_ids", 44)
    fd = os.open(path, os.O_RDONLY | os.O_DIRECT)
    try:
        pieces = [os.pread(fd, 50, offset) for offset in range(0, 250, 50)]
    finally:
        os.close(fd)
    assert b"".join(pieces) == path.read_bytes()


def test_listings_name_every_file_once(m):
    assert os.listdir(m / "samples/text") == ["000000", "000001"]
    assert os.listdir(m / "samples/text/000000") == [f"{i:010d}.txt" for i in range(10_000)]
    found = subprocess.run(
        ["find", m / "values/blob/000001", "-type", "f", "-printf", "%f %s\n"],
        capture_output=True,
        text=True,
        check=True,
    )
    expected = [f"{i:010d}.bin {len(truth(i)['blob'])}" for i in range(10_000, COUNT)]
    assert found.stdout.splitlines() == expected
    assert subprocess.check_output(["ls", "-a", m / "rows"]).split()[:2] == [b".", b".."]


@pytest.mark.parametrize(
    "name",
    [
        f"samples/text/000001/{COUNT:010d}.txt",
        "samples/text/000002",
        "samples/text/0",
        "samples/text/000000/0000010000.txt",
        "samples/text/000000/1.txt",
        "samples/text/000000/+000000001.txt",
        "samples/text/000000/00000000001.txt",
        "samples/text/000000/0000000001.TXT",
        "samples/text/000000/0000000001.txt.txt",
        "samples/text/0000000001.txt",
        "samples/Text",
        "samples/\udcff",
    ],
)
def test_any_other_spelling_does_not_exist(m, name):
    with pytest.raises(FileNotFoundError):
        (m / name).stat()


def test_writes_are_refused(m):
    path = m.sample("text", 1, "txt")
    for write in [path.unlink, (m / "new").mkdir, lambda: path.open("ab"), lambda: path.chmod(0)]:
        with pytest.raises(OSError) as refusal:
            write()
        assert refusal.value.errno == errno.EROFS


def test_stat_and_df_describe_the_dataset(m, source):
    assert (
        m.sample("text", 2, "txt").stat().st_mtime_ns == (source / "index.json").stat().st_mtime_ns
    )
    disk = os.statvfs(m)
    assert disk.f_flag & os.ST_RDONLY and disk.f_bavail == 0
    assert disk.f_blocks * disk.f_frsize > 9 << 20
    listed = subprocess.check_output(["findmnt", "-J", "-o", "SOURCE", m.path])
    assert json.loads(listed)["filesystems"] == [{"source": str(source)}]


def test_each_open_of_the_status_is_a_snapshot(m, tmp_path):
    subprocess.run(["cp", m / "status.json", tmp_path], check=True)
    assert json.loads((tmp_path / "status.json").read_bytes())["pid"] == m.pid
    with (m / "status.json").open("rb") as early:
        start = early.read(10)
        m.sample("blob", 9, "bin").read_bytes()
        later = m.status()
        assert json.loads(start + early.read()) != later


@pytest.mark.parametrize("page", ["README.md", "docs/tree.md"])
def test_the_manuals_examples_run(m, page):
    # The README's second block uses the loader, and tests/acceptance runs it.
    block, names = code_blocks(page, "python")[0], {}
    exec(re.sub("/mnt/data|/tmp/corpus", str(m), block), names)
    assert np.array_equal(names["tokens"], truth(names["i"])["input_ids"])
