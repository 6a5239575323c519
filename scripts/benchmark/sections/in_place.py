"""Plain files with --files: a cold epoch of images, and mounting a million files again."""

import os
import time

import numpy as np

from scripts.benchmark import servers
from scripts.benchmark.runs import Run, WrongData, memory_mib
from scripts.benchmark.sheet import OUR_LOADER, fastest, speed_ratios

LISTING = "limit: scandir and stat"


def measure(bench, sheet):
    _cold_epoch(bench, sheet, 2 * bench.sizes.files)
    _mount_again(bench, sheet, 100 * bench.sizes.files)


def _cold_epoch(bench, sheet, count):
    folder = bench.data.image_files(count)
    source, checksums = bench.in_store(folder) + "/images", np.load(folder / "checksums.npy")

    with servers.limited(bench.endpoint) as endpoint:

        def ours():
            with bench.mount(source, endpoint_url=endpoint, files=True) as mount:
                settings = {"plan": mount / "shuffled/seed=7", "daemon": mount.pid, "epochs": 1}
                return bench.read(
                    "mdsfs_loader", checksums, work="Files", size=64, workers=0, **settings
                )

        def litdata(workers):
            def read():
                with bench.folder() as cache:
                    settings = {"source": source, "copy": folder / "images", "cache_dir": cache}
                    settings |= {"endpoint": endpoint, "size": 64, "workers": workers}
                    return bench.read("litdata_raw_loader", checksums, **settings)

            return read

        peers = {f"litdata raw, {count} workers": litdata(count) for count in (0, 4)}
        runs = bench.alternate({OUR_LOADER: ours} | peers)
    sheet.table(f"{count:,} images in place, {servers.LIMITED}", "samples", runs, 1)
    ratios = speed_ratios(runs[OUR_LOADER], runs[fastest({name: runs[name] for name in peers})])
    sheet.figure("Images in place, rate against StreamingRawDataset", ratios, "×", "≥", 1.5)


def _mount_again(bench, sheet, count):
    folder = bench.data.empty_files(count)

    def listing():
        start = time.monotonic()
        for below in os.scandir(folder):
            for file in os.scandir(below):
                file.stat()
        return Run(time.monotonic() - start)

    with bench.folder() as cache:

        def ours():
            start = time.monotonic()
            with bench.mount(folder, cache_dir=cache, files=True) as mount:
                if mount.describe()["num_samples"] != count:
                    raise WrongData("the mount has another number of samples")
                return Run(time.monotonic() - start, daemon_memory=memory_mib(mount.pid, "VmRSS"))

        ours()
        runs = bench.alternate({"mdsfs": ours, LISTING: listing})
    sheet.table(f"Mounting {count:,} local files again", "s", runs)
    extra = [a.seconds - b.seconds for a, b in zip(runs["mdsfs"], runs[LISTING], strict=True)]
    sheet.figure(f"Mounting {count:,} files again, beyond their listing", extra, "s", "<", 5)
