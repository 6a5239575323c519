"""A file a sample, in a plan's order."""

import contextlib
import os
from functools import partial

import numpy as np
import xxhash

from scripts.benchmark.bench import page_in, plan
from scripts.benchmark.sheet import PLAN_FILES, speed_ratios
from tests.rig.mounts import is_mounted, unmount_lazily
from tests.rig.programs import running

LISTED = "mdsfs, listing included"
STREAMING = "mosaicml StreamingDataset"
_RCLONE_AT_ITS_BEST = (
    "--read-only --vfs-cache-mode full --vfs-fast-fingerprint --vfs-cache-max-age 24h "
    "--no-checksum --no-modtime --use-server-modtime --dir-cache-time 24h --attr-timeout 24h "
    "--buffer-size 0 --poll-interval 0 --s3-provider Minio --s3-env-auth"
)


@contextlib.contextmanager
def _rclone(bench, url, cache):
    with bench.folder() as folder:
        (point := folder / "mount").mkdir()
        command = ["rclone", "mount", url.replace("s3://", ":s3:"), point, "--cache-dir", cache]
        command += [*_RCLONE_AT_ITS_BEST.split(), "--s3-endpoint", bench.endpoint]
        env = {"AWS_CA_BUNDLE": None}  # It fails on this one, and obeys SSL_CERT_FILE.
        try:
            with running(command, folder / "log", lambda: is_mounted(point), env) as pid:
                yield point, pid
        finally:
            unmount_lazily(point)


def measure(bench, sheet):
    objects = bench.sizes.files // 10
    url = bench.uploaded(bench.data.objects(objects))
    indexes = np.random.default_rng(7).permutation(objects).tolist()
    with bench.folder() as cache:

        def rclone(readers):
            with _rclone(bench, url, cache) as (point, pid):
                settings = {"folder": point, "indexes": indexes, "listing": "before"}
                sums = bench.data.sums()[indexes]
                return bench.read("files", sums, readers=readers, daemon=pid, **settings)

        rclone(8)  # Fills its cache.
        os.sync()
        for readers in bench.readers:
            _compare(bench, sheet, readers, rclone)
            _documents_in_turns(bench, sheet, readers)
            _images_in_turns(bench, sheet, readers)


def _compare(bench, sheet, readers, rclone):
    data, source = bench.data, bench.corpus_url()
    page_in(data.plain_files(), data.mds_raw())
    cache = bench.warm_cache(source)
    count = len(data.corpus)
    with bench.mount(source, cache) as mount:
        indexes = np.load(mount / plan(readers) / "order.npy")[:count].tolist()

    def files(**settings):
        return bench.read("files", data.sums()[indexes], readers=readers, **settings)

    def ours(listing=None, epochs=1):
        with bench.mount(source, cache) as mount:
            folder = mount / plan(readers) / "samples/input_ids"
            settings = {"folder": folder, "indexes": [*range(count)], "daemon": mount.pid}
            return [files(listing=listing, **settings) for _ in range(epochs)]

    def streaming():
        some = bench.sizes.files * 2 // 5
        settings = {"folder": data.mds_raw(), "samples": some, "count": some}
        return bench.read("streaming_epoch", data.sums(), readers=readers, **settings)

    runs = bench.alternate(
        {
            ("mdsfs", "again"): lambda: ours(epochs=2),
            "plain files": lambda: files(folder=data.plain_files(), indexes=indexes),
            **({(LISTED,): lambda: ours("inside")} if readers == 1 else {}),
            STREAMING: streaming,
            "rclone mount": lambda: rclone(readers),
        }
    )
    again = {"mdsfs": runs.pop("again"), "plain files": runs["plain files"]}
    sheet.table(PLAN_FILES, "samples", runs, readers)
    sheet.table("Files in a plan's order, read again", "samples", again, readers)
    if readers == 1:
        sheet.figure("A plan's files, read again", speed_ratios(*again.values()), "×", "≥", 0.8)
        for name, one, other, *target in (
            ("rate against plain files", "mdsfs", "plain files", "≥", 0.5),
            ("listed first, against plain files", LISTED, "plain files", "≥", 0.25),
            ("against StreamingDataset's loop", "mdsfs", STREAMING, ">", 1),
            ("against rclone", "mdsfs", "rclone mount", ">", 1),
        ):
            sheet.figure(
                f"A plan's files, {name}", speed_ratios(runs[one], runs[other]), "×", *target
            )


def _numbered(folder, numbers, ending):
    return [f"{folder}/{number // 10_000:06d}/{number:010d}.{ending}" for number in numbers]


def _in_turns(bench, source, column, ending, plain_paths, truth, count, **settings):
    """Readers share one lane of a plan. The plain files are the same samples in the same order."""
    cache = bench.warm_cache(source)
    with bench.mount(source, cache) as mount:
        indexes = np.load(mount / plan() / "order.npy")[:count].tolist()

    def read(paths, **own):
        return bench.read("in_turns", truth[indexes], paths=paths, **settings, **own)

    def ours():
        with bench.mount(source, cache) as mount:
            folder = mount / plan() / "samples" / column
            return read(_numbered(folder, range(count), ending), daemon=mount.pid)

    return bench.alternate({"mdsfs": ours, "plain files": lambda: read(plain_paths(indexes))})


def _documents_in_turns(bench, sheet, readers):
    data = bench.data
    plain = partial(_numbered, data.plain_files(), ending="npy")
    for by, title, count in (
        ("read", "Documents, in turns of 256", len(data.corpus)),
        ("np.load", "Documents by np.load, in turns of 256", len(data.corpus) // 4),
    ):
        settings = {"readers": readers, "batch": 256, "by": by}
        runs = _in_turns(
            bench, bench.corpus_url(), "input_ids", "npy", plain, data.sums(), count, **settings
        )
        sheet.table(title, "samples", runs, readers)
        if by == "read" and readers > 1:
            name = f"{title}, rate against plain files, {readers} readers"
            sheet.figure(name, speed_ratios(*runs.values()), "×", "≥", 0.3)


def _images_in_turns(bench, sheet, readers):
    source, files = bench.in_store(bench.data.images_mds()), bench.data.image_truth()
    page_in(files)
    paths = sorted(files.glob("*.jpg"))
    hashes = np.array([xxhash.xxh3_64_intdigest(path.read_bytes()) for path in paths], np.uint64)

    def plain(indexes):
        return [paths[index] for index in indexes]

    for by, title, count in (
        ("image", "Images, in turns of 64", len(paths)),
        ("decode", "JPEGs decoded, in turns of 64", len(paths) // 2),
    ):
        settings = {"readers": readers, "batch": 64, "by": by}
        runs = _in_turns(bench, source, "image", "bin", plain, hashes, count, **settings)
        sheet.table(title, "samples", runs, readers)
