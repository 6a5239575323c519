"""The relay's CPU time for each sample, against the last release's."""

import time
from dataclasses import replace
from functools import partial

from scripts.benchmark.bench import page_in, plan
from scripts.benchmark.runs import own_cpu_seconds
from scripts.benchmark.sections.files import random_order
from tests.rig.releases import LAST_RELEASE, unpack_release

UNMAPPING_SECONDS = 2.5
"""The relay unmaps shards up to two seconds after their last use, and that time counts too."""


def measure(bench, sheet):
    data, indexes = bench.data, random_order(bench)[: bench.sizes.files]

    def documents(mount):
        return bench.batches(mount)

    def images(mount):
        folder = mount / plan() / "batches/64"
        return bench.read("batches", data.image_sums(), folder=folder, column="image")

    def files(mount):
        folder = mount / "samples/input_ids"
        return bench.read("files", data.sums()[indexes], folder=folder, indexes=indexes)

    def run(source, read, env):
        page_in(source)
        with bench.mount(source, env=env) as mount:
            before = own_cpu_seconds(mount.pid)
            found = read(mount)
            time.sleep(UNMAPPING_SECONDS * (read is not files))
            return replace(found, daemon_cpu=own_cpu_seconds(mount.pid) - before, daemon_memory=0)

    with bench.folder() as folder:
        releases = {
            "mdsfs": {},
            f"mdsfs at {LAST_RELEASE}": {"PYTHONPATH": str(unpack_release(folder))},
        }
        for work, source, read, target in [
            ("batches of 256 documents", data.mds_raw(), documents, ("≤", 0.75)),
            ("batches of 64 images", data.images_mds(), images, ("≤", 0.75)),
            ("random files", data.mds_raw(), files, ()),
        ]:
            runs = bench.alternate(
                {name: partial(run, source, read, env) for name, env in releases.items()}
            )
            sheet.table(f"Local shards, {work}; the relay's CPU is in brackets", "samples", runs, 1)
            ratios = [
                new.daemon_cpu / old.daemon_cpu for new, old in zip(*runs.values(), strict=True)
            ]
            sheet.figure(f"Relay's CPU against {LAST_RELEASE}, {work}", ratios, "×", *target)
