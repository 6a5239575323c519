"""A file a sample, in a plan's order."""

import contextlib
import os

import numpy as np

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


def _compare(bench, sheet, readers, rclone):
    data, source = bench.data, bench.corpus_url()
    page_in(data.plain_files(), data.mds_raw())
    cache = bench.warm_cache(source)
    # A listing pays off over its whole bucket, so the run with one reader reads a whole one.
    count = bench.sizes.files if readers == 1 else bench.sizes.files // 2
    with bench.mount(source, cache) as mount:
        indexes = np.load(mount / plan(readers) / "order.npy")[:count].tolist()

    def files(**settings):
        return bench.read("files", data.sums()[indexes], readers=readers, **settings)

    def ours(listing=None):
        with bench.mount(source, cache) as mount:
            folder = mount / plan(readers) / "samples/input_ids"
            return files(folder=folder, indexes=[*range(count)], listing=listing, daemon=mount.pid)

    def streaming():
        some = bench.sizes.files * 2 // 5
        settings = {"folder": data.mds_raw(), "samples": some, "count": some}
        return bench.read("streaming_epoch", data.sums(), readers=readers, **settings)

    runs = bench.alternate(
        {
            "mdsfs": ours,
            "plain files": lambda: files(folder=data.plain_files(), indexes=indexes),
            **({LISTED: lambda: ours("inside")} if readers == 1 else {}),
            STREAMING: streaming,
            "rclone mount": lambda: rclone(readers),
        }
    )
    sheet.table(PLAN_FILES, "samples", runs, readers)
    if readers == 1:
        for name, one, other, *target in (
            ("rate against plain files", "mdsfs", "plain files", "≥", 0.25),
            ("listed first, against plain files", LISTED, "plain files", "≥", 0.25),
            ("against StreamingDataset's loop", "mdsfs", STREAMING, ">", 1),
            ("against rclone", "mdsfs", "rclone mount", ">", 1),
        ):
            sheet.figure(
                f"A plan's files, {name}", speed_ratios(runs[one], runs[other]), "×", *target
            )
