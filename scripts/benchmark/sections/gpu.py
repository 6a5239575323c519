"""Batches arriving in a GPU's memory, and a real training step. It is skipped without a GPU.

RIG_DEVICE=cpu runs it all the same, to see that it works.
"""

import os
import shutil
import subprocess
from functools import partial

import numpy as np

from scripts.benchmark.bench import page_in, plan
from scripts.benchmark.sections.derived import LENGTH, PACKED, packed_sums
from scripts.benchmark.sections.loader import at_its_best, image_checksums, lasting
from scripts.benchmark.sheet import OUR_LOADER, speed_ratios
from tests.rig.peers import PEERS_PYTHON

_WORKERS = {"no workers": {"workers": 0}, "2 workers": {"workers": 2}}
_TARGET_RANKS = 8
_STEPS = 100


def measure(bench, sheet):
    ask = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    device = os.environ.get("RIG_DEVICE", "cuda")
    if device == "cuda" and subprocess.run([PEERS_PYTHON, "-c", ask]).returncode:
        print("Skipped, since torch finds no GPU.")
        return
    _packed_rows(bench, sheet, device)
    _cold_images(bench, sheet, device)


def _read(bench, sums, epochs, **how):
    count = how["steps"] * how["size"] if "steps" in how else None
    return bench.read("on_device", np.tile(sums, epochs), epochs=epochs, count=count, **how)


def _compare(bench, sheet, title, ranks, contenders, seconds, target, settings=_WORKERS):
    best = {}
    for name, contender in zip((OUR_LOADER, "litdata"), contenders, strict=True):
        setting, chosen, _ = at_its_best(partial(contender, readers=ranks), settings, seconds / 4)
        best[f"{name}, {setting}"] = lasting(chosen, seconds)
    runs = bench.alternate(best)
    sheet.table(title, "samples", runs, ranks)
    if target and ranks == _TARGET_RANKS:
        name = f"{title}, {ranks} ranks, rate against litdata"
        sheet.figure(name, speed_ratios(*runs.values()), "×", "≥", target)


def _packed_rows(bench, sheet, device):
    source, blocks = bench.corpus_url(), bench.data.litdata_tokens()
    sums, block_sums = packed_sums(bench.data)
    cache, seconds = bench.warm_cache(source), bench.sizes.loader_seconds
    bench.mdsfs("scan", source, cache_dir=cache)
    page_in(blocks)

    def contenders(ranks, **how):
        read = partial(_read, bench, work="Untouched", device=device, **how)
        path = mount / PACKED / plan(ranks)
        return (
            partial(read, sums, contender="mdsfs", plan=path, daemon=mount.pid),
            partial(read, block_sums, contender="litdata", source=blocks, length=LENGTH),
        )

    with bench.mount(source, cache, timeout=3000) as mount:
        for ranks in bench.readers:
            for size in 8, 64:
                title = f"Packed rows into {device} memory, batches of {size}"
                _compare(bench, sheet, title, ranks, contenders(ranks, size=size), seconds, 1.5)
        title, trainers = f"Training a Llama on {device}", contenders(1, size=8, steps=_STEPS)
        _compare(bench, sheet, title, 1, trainers, 0, None, {"no workers": {"workers": 0}})
    shutil.rmtree(cache / "v1/scans")  # The other sections share this cache, and have no scan.


def _cold_images(bench, sheet, device):
    data, sums = bench.data, image_checksums(bench.data)
    shards, chunks = bench.in_store(data.images_mds()), bench.in_store(data.images_litdata())
    read = partial(_read, bench, sums, work="JoinedImages", size=64, device=device)

    def ours(readers, **how):
        with bench.mount(shards) as mount:
            path = mount / plan(readers, 8 // readers)
            return read(contender="mdsfs", plan=path, daemon=mount.pid, readers=readers, **how)

    def litdata(**how):
        how |= {"max_pre_download": 8, "storage_options": {"endpoint_url": bench.endpoint}}
        with bench.folder() as cache:
            return read(contender="litdata", source=chunks, cache_dir=cache, **how)

    for ranks in bench.readers:
        title = f"A cold epoch of raw images into {device} memory"
        _compare(bench, sheet, title, ranks, (ours, litdata), 0, 1.0)
