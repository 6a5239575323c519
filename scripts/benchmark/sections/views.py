"""The mds, tokens and tar views, read from end to end."""

import contextlib
import os
import shutil
import sys
import tarfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import xxhash

from scripts.benchmark.bench import page_in
from scripts.benchmark.runs import WrongData
from scripts.benchmark.sheet import speed_ratios
from tests.rig.mounts import unmount_lazily
from tests.rig.programs import running

BARE = "limit: bare pyfuse3"
TARS = 2


def _whole(paths) -> list[tuple[Path, int]]:
    return [(path, path.stat().st_size) for path in paths]


def _digest(parts) -> np.ndarray:
    digest = xxhash.xxh3_64()
    for path, size in parts:
        with path.open("rb") as file:
            digest.update(file.read(size))
    return np.array([digest.intdigest()], np.uint64)


def _read_ahead(folder: Path) -> Path:
    device = folder.stat().st_dev
    return Path(f"/sys/class/bdi/{os.major(device)}:{os.minor(device)}/read_ahead_kb")


@contextlib.contextmanager
def _bare_mount(bench, path: Path, read_ahead: str):
    with bench.folder() as folder:
        (point := folder / "mount").mkdir()
        command = [sys.executable, "-m", "scripts.benchmark.bare_filesystem", path, point]
        try:
            with running(command, folder / "log", (point / "file").exists) as pid:
                if _read_ahead(point).read_text() != read_ahead:
                    _read_ahead(point).write_text(read_ahead)  # As mdsfs does, where it may.
                yield point / "file", pid
        finally:
            unmount_lazily(point)


def _archive_size(data, path: Path, first: int) -> int:
    """Checks the tokens in a tar. Zeros may follow its end: those are neither read nor counted."""
    with tarfile.open(path) as archive:
        members = [member for member in archive if member.name.endswith(".input_ids.npy")]
        tokens = [archive.extractfile(member).read()[128:] for member in members]
        if tokens != [
            data.corpus.tokens(first + n).tobytes() for n in range(data.corpus.per_shard)
        ]:
            raise WrongData(f"{path.name} does not hold its samples")
        return archive.offset


def measure(bench, sheet):
    data, source = bench.data, bench.corpus_url()
    cache, flat = bench.warm_cache(source), data.truth() / "tokens.bin"
    with bench.folder() as folder:
        scan = {"scan_file": folder / "scan"}
        bench.mdsfs("scan", source, cache_dir=cache, **scan)
        with bench.mount(source, cache, **scan) as mount:
            read_ahead = _read_ahead(mount.path).read_text()
            tars = [Path(shutil.copy(mount / f"tar/{n:06d}.tar", folder)) for n in range(TARS)]
        archives = [
            (p, _archive_size(data, p, n * data.corpus.per_shard)) for n, p in enumerate(tars)
        ]
        shards = _whole(sorted(data.unpacked().glob("*.mds")))
        os.sync()
        page_in(data.truth(), folder)

        def sequential(truth, paths, daemon):
            sizes = [size for _, size in truth]
            parts = list(zip(paths, sizes, strict=True))
            run = bench.read("sequential", digests[truth[0]], parts=parts, daemon=daemon)
            return replace(run, amount=sum(sizes) / 1e6)

        def view(truth, names):
            with bench.mount(source, cache, **scan) as mount:
                return sequential(truth, [mount / name for name in names], mount.pid)

        def bare():
            with _bare_mount(bench, flat, read_ahead) as (path, pid):
                return sequential(_whole([flat]), [path], pid)

        digests = {truth[0]: _digest(truth) for truth in (_whole([flat]), shards, archives)}
        shard_names = [f"mds/shard.{n:06d}.mds" for n in range(len(shards))]
        runs = bench.alternate(
            {
                "mdsfs mds/": lambda: view(shards, shard_names),
                BARE: bare,
                "mdsfs all.bin": lambda: view(_whole([flat]), ["tokens/input_ids/all.bin"]),
                "mdsfs tar/": lambda: view(archives, [f"tar/{path.name}" for path in tars]),
            }
        )
        sheet.table("Sequential read, warm disk cache", "MB", runs, 1)
        for name, bound in (("mds/", 0.5), ("all.bin", 0.5), ("tar/", 0.5)):
            ratios = speed_ratios(runs[f"mdsfs {name}"], runs[BARE])
            sheet.figure(f"`{name}`, rate against a bare filesystem", ratios, "×", "≥", bound)
        _webdataset(bench, sheet, source, cache, tars[0])


def _webdataset(bench, sheet, source, cache, local: Path):
    def read(path, **settings):
        sums = bench.data.sums(1)
        return bench.read("tars", sums, paths=[path], samples=len(sums), **settings)

    def ours():
        with bench.mount(source, cache) as mount:
            return read(mount / "tar" / local.name, daemon=mount.pid)

    runs = bench.alternate({"mdsfs tar/": ours, "a local copy of the tar": lambda: read(local)})
    sheet.table("WebDataset, warm disk cache", "samples", runs, 1)
    sheet.figure("WebDataset, rate against local tars", speed_ratios(*runs.values()), "×", "≥", 0.8)
