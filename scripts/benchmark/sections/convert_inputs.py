"""`mdsfs convert` on inputs that need little parsing: against `cp`, and against one core."""

import io
import os
import struct
import tarfile
from functools import partial
from pathlib import Path

import numpy as np

from scripts.benchmark.bench import page_in
from scripts.benchmark.datasets import jpegs, kept
from scripts.benchmark.runs import time_command
from scripts.benchmark.sections.convert import ours
from scripts.benchmark.sheet import speed_ratios

TARS = 4
DOCUMENTS_PER_IMAGE = 55
"""So that the tokens take as many bytes as the images."""
DISTINCT_IMAGES = 100


def _images(count: int) -> list[bytes]:
    return list(jpegs(DISTINCT_IMAGES)) * (count // DISTINCT_IMAGES)


@kept
def webdataset(data, folder: Path, count: int) -> None:
    images = _images(count)
    for number in range(TARS):
        with tarfile.open(folder / f"{number}.tar", "w") as archive:
            for n in range(number, count, TARS):
                for ending, content in ("cls", b"%d" % (n % 1000)), ("jpg", images[n]):
                    # A time with a fraction takes an extended header, as in webdataset's own files.
                    member = tarfile.TarInfo(f"{n:08d}.{ending}")
                    member.size, member.mtime = len(content), 0.5
                    archive.addfile(member, io.BytesIO(content))


@kept
def megatron(data, folder: Path, count: int) -> None:
    draw = np.random.default_rng(0)
    lengths = draw.integers(1, 2000, count, np.int32)
    with (folder / "corpus.bin").open("wb") as file:
        for some in np.array_split(lengths, 100):
            file.write(draw.integers(0, 50257, some.sum(), np.uint16))
    with (folder / "corpus.idx").open("wb") as file:
        file.write(struct.pack("<9sQBQQ", b"MMIDIDX", 1, 8, count, count + 1))
        file.writelines([lengths, 2 * (lengths.cumsum() - lengths), np.arange(count + 1)])


@kept
def class_folders(data, folder: Path, count: int) -> None:
    for n, image in enumerate(_images(count)):
        (folder / f"{n % 100}").mkdir(exist_ok=True)
        (folder / f"{n % 100}/{n}.jpg").write_bytes(image)


def _copy(bench, source: Path, count: int, then: str):
    with bench.folder() as folder:
        script = f'cp -r --reflink=never "$0" "$1/copy"; {then}'
        return time_command(["sh", "-ec", script, source, folder], count)[0]


def _copies(bench, source: Path, count: int):
    """The first copy is not counted: a virtual machine is slow to hand out memory that lay free."""
    return [_copy(bench, source, count, then) for then in ("", "", 'sync "$1"/copy/*')][1:]


def _files_on(cores: set[int], bench, source: Path, count: int):
    usual = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        return ours(bench, source, count, files=True)
    finally:
        os.sched_setaffinity(0, usual)


def measure(bench, sheet):
    images = bench.sizes.files
    for title, make, count in (
        ("Converting WebDataset tar", webdataset, images),
        ("Converting Megatron's files", megatron, DOCUMENTS_PER_IMAGE * images),
    ):
        page_in(source := make(bench.data, count))
        runs = bench.alternate(
            {
                "mdsfs convert": partial(ours, bench, source, count, compression="none"),
                ("limit: cp", "limit: cp, then sync"): partial(_copies, bench, source, count),
            }
        )
        sheet.table(title, "samples", runs)
        mdsfs, copy, synced = runs.values()
        sheet.figure(f"{title}, against `cp`", speed_ratios(mdsfs, copy), "×", "≥", 0.5)
        sheet.figure("The same against `cp` and `sync`", speed_ratios(mdsfs, synced), "×")
    # With the default compression, since without it the disk sets the pace.
    page_in(source := class_folders(bench.data, images))
    cores, half = os.sched_getaffinity(0), (bench, source / "*[02468]", images // 2)
    runs = bench.alternate(
        {
            "mdsfs convert": partial(_files_on, cores, *half),
            "mdsfs convert, on one core": partial(_files_on, {min(cores)}, *half),
        }
    )
    sheet.table("Converting a folder with `--files`", "samples", runs)
    sheet.figure("`convert --files`, on all cores against one", speed_ratios(*runs.values()), "×")
