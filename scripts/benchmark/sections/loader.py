"""Batches arriving in the training process, from our loader and from the peers'."""

import math
import os
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import xxhash

from scripts.benchmark import servers
from scripts.benchmark.bench import page_in, page_out, plan
from scripts.benchmark.runs import ReaderFailed, Run
from scripts.benchmark.sections.derived import LENGTH, PACKED, packed_sums
from scripts.benchmark.sheet import (
    LOADED_DOCUMENTS,
    LOADED_IMAGES,
    LOADED_ROWS,
    OUR_LOADER,
    speed_ratios,
)
from tests.rig.corpus import Corpus
from tests.rig.environment import free_port

COLD_SHARDS = 40
SOURCES = 40

_WORKERS = {"no workers": {"workers": 0}, "2 workers": {"workers": 2}}
_LITDATA = _WORKERS | {
    "2 threads": {"workers": 2, "options": {"backend": "thread"}},
    "2 workers, pickled": {"workers": 2, "options": {"ipc_backend": "pickle"}},
}

Contender = Callable[..., Run]
"""It takes the number of `epochs`, and one of its settings."""


@dataclass(frozen=True)
class Work:
    title: str
    name: str
    """Its class in loaders.py."""
    size: int
    targets: dict[int, float]
    """For each number of ranks, our rate against litdata's."""
    has_cpu_target: bool = False
    needs_workers: bool = False


DOCUMENTS = Work(LOADED_DOCUMENTS, "Documents", 256, {1: 2.25, 2: 2}, True)
ROWS = [Work(LOADED_ROWS.format(n), "PackedRows", n, {1: 1.4, 2: 1.25}) for n in (8, 64)]
IMAGES = Work(LOADED_IMAGES, "Images", 64, {1: 1.5, 2: 1.1}, True)
JPEGS = Work("JPEGs decoded in two workers", "Jpegs", 64, {1: 1.0}, needs_workers=True)
COLD = Work(f"A cold epoch, {servers.LIMITED}", "Documents", 256, {1: 1.5, 2: 1.1})
CAUSAL = Work("Packed rows through causal_lm, batches of 8", "CausalRows", 8, {})


def measure(bench, sheet):
    for part in _documents, _packed_rows, _images, _mixture, _cold, _memory:
        part(bench, sheet)


def _read(bench, reader, sums, work, ranks, epochs, **arguments) -> Run:
    how = {"work": work.name, "size": work.size, "epochs": epochs, "readers": ranks}
    return bench.read(reader, np.tile(sums, epochs), **how, **arguments)


def _ours(bench, mount, above, sums, work, ranks, window=8, **how) -> Run:
    folder = mount / above / plan(ranks, window)
    return _read(bench, "mdsfs_loader", sums, work, ranks, plan=folder, daemon=mount.pid, **how)


def _streaming(bench, sums, work, ranks, **how) -> Run:
    return _read(bench, "streaming_loader", sums, work, ranks, port=free_port(), **how)


def lasting(contender: Contender, seconds: float) -> Callable[[], Run]:
    """Reads whole epochs. A run that was too short is made again with more of them."""
    epochs = 1

    def run() -> Run:
        nonlocal epochs
        while (result := contender(epochs=epochs)).seconds < seconds:
            epochs = math.ceil(epochs * 1.25 * seconds / result.seconds)
        return result

    return run


def at_its_best(contender: Contender, settings: dict, seconds: float):
    """Tries each setting for so long. Gives the fastest's name, that contender, and its trial.

    A setting in which litdata times out is left out. It sometimes does with workers, when cold.
    """
    trials = {}
    for name, setting in settings.items():
        try:
            trials[name] = lasting(partial(contender, **setting), seconds)()
        except ReaderFailed as error:
            if "litdata.exceptions.ChunkWaitTimeoutError" not in str(error):
                raise
            print(f"  litdata timed out with {name}", file=sys.stderr)
    best = max(trials, key=lambda name: trials[name].rate)
    return best, partial(contender, **settings[best]), trials[best]


def _compare(bench, sheet, work, ranks, ours, litdata, streaming, forms=None):
    """mosaicml-streaming, and our loader through files, are far behind and are measured once."""
    seconds = 0 if work is COLD else bench.sizes.loader_seconds

    def allowed(settings):
        return {k: v for k, v in settings.items() if v["workers"] or not work.needs_workers}

    our_setting, ours, _ = at_its_best(ours, allowed(_WORKERS), seconds / 4)
    their_setting, litdata, _ = at_its_best(litdata, allowed(forms or _LITDATA), seconds / 4)
    names = f"{OUR_LOADER}, {our_setting}", f"litdata, {their_setting}"
    runs = bench.alternate(
        dict(zip(names, (lasting(each, seconds) for each in (ours, litdata)), strict=True))
    )
    runs["mdsfs loader through files"] = [lasting(partial(ours, direct=False), seconds)()]
    # Without workers, its cold epoch takes minutes.
    settings = {"2 workers": _WORKERS["2 workers"]} if work is COLD else allowed(_WORKERS)
    setting, _, run = at_its_best(streaming, settings, seconds)
    runs[f"mosaicml-streaming, {setting}"] = [run]
    sheet.table(work.title, "samples", runs, ranks)

    title = work.title + f", {ranks} ranks" * (ranks > 1)
    ratios = speed_ratios(*map(runs.get, names))
    sheet.figure(f"{title}, rate against litdata", ratios, "×", "≥", work.targets[ranks])
    if work.has_cpu_target and ranks == 1:
        shares = [run.daemon_cpu / run.cpu for run in runs[names[0]]]
        sheet.figure(f"{title}, the mount's CPU against the reader's", shares, "×", "≤", 1 / 3)
    if work in ROWS and ranks == 1:
        costs = [run.daemon_cpu / run.amount * 1e6 for run in runs[names[0]]]
        sheet.figure(f"{title}, the mount's CPU for a row", costs, "µs", "≤", 0.5)


def _from_memory(folder, contender: Contender, **how) -> Run:
    """A virtual machine may drop a contender's pages while the others run."""
    page_in(folder)
    return contender(**how)


def _warm(bench, sheet, works, mount, above, sums, litdata, streaming):
    """`litdata` and `streaming` each have the expected sums, and their dataset's arguments."""
    folders = mount.cache_dir, litdata[1]["source"], streaming[1]
    for work in works:
        for ranks in sorted(set(work.targets) & set(bench.readers)):
            contenders = (
                partial(_ours, bench, mount, above, sums, work, ranks),
                partial(_read, bench, "litdata_loader", litdata[0], work, ranks, **litdata[1]),
                partial(_streaming, bench, streaming[0], work, ranks, local=streaming[1]),
            )
            pairs = zip(folders, contenders, strict=True)
            _compare(bench, sheet, work, ranks, *(partial(_from_memory, *each) for each in pairs))


def _documents(bench, sheet):
    data, source = bench.data, bench.corpus_url()
    chunks, shards, sums = data.by_peers() / "litdata-raw", data.mds_raw(), data.sums()
    with bench.mount(source, bench.warm_cache(source), timeout=3000) as mount:
        _warm(
            bench, sheet, [DOCUMENTS], mount, ".", sums, (sums, {"source": chunks}), (sums, shards)
        )


def _packed_rows(bench, sheet):
    data, source = bench.data, bench.corpus_url()
    blocks, shards = data.litdata_tokens(), data.mds_rows(LENGTH)
    sums, block_sums = packed_sums(data)
    theirs = block_sums, {"source": blocks, "length": LENGTH}
    cache = bench.warm_cache(source)
    bench.mdsfs("scan", source, cache_dir=cache)
    with bench.mount(source, cache, timeout=3000) as mount:
        _warm(
            bench, sheet, ROWS, mount, PACKED, sums, theirs, (np.load(shards / "sums.npy"), shards)
        )
        ours = partial(_ours, bench, mount, PACKED, sums, ranks=1, workers=0)
        causal = lasting(partial(ours, work=CAUSAL), bench.sizes.loader_seconds)
        sheet.table(CAUSAL.title, "samples", bench.alternate({OUR_LOADER: causal}))

        def ours_from_disk():
            page_out(cache)
            return ours(work=ROWS[0], epochs=1)

        def litdata_from_disk():
            page_out(blocks)
            return _read(bench, "litdata_loader", block_sums, ROWS[0], 1, 1, workers=0, **theirs[1])

        os.sync()
        runs = bench.alternate({OUR_LOADER: ours_from_disk, "litdata": litdata_from_disk})
        sheet.table(f"{ROWS[0].title}, from the disk", "samples", runs)
    shutil.rmtree(cache / "v1/scans")  # The other sections share this cache, and have no scan.


def image_checksums(data) -> np.ndarray:
    paths = enumerate(sorted(data.image_truth().glob("*.jpg")))
    return np.array([(xxhash.xxh3_64_intdigest(p.read_bytes()) + n) % 2**32 for n, p in paths])


def _images(bench, sheet):
    data, sums = bench.data, image_checksums(bench.data)
    chunks, shards = data.images_litdata(), data.images_mds()
    source = bench.in_store(shards)
    with bench.mount(source, bench.warm_cache(source), timeout=3000) as mount:
        works = [IMAGES, JPEGS]
        _warm(bench, sheet, works, mount, ".", sums, (sums, {"source": chunks}), (sums, shards))


def _mixture(bench, sheet):
    """Each source has a window of its own, so a lane reads 320 small shards at a time."""
    corpus = Corpus(shards=8, per_shard=bench.sizes.per_shard // 20)
    sums = np.tile([corpus.tokens(i).sum() for i in range(len(corpus))], SOURCES)
    with bench.folder() as folder:
        sources = [corpus.write(folder / "0", compression=None)]
        for number in range(1, SOURCES):
            sources.append(shutil.copytree(sources[0], folder / str(number), copy_function=os.link))
        with bench.mount(sources) as mount:
            path = mount / f"{plan()},share={'+'.join('1' * SOURCES)}"
            how = {"plan": path, "daemon": mount.pid, "workers": 0}
            ours = partial(_read, bench, "mdsfs_loader", sums, DOCUMENTS, 1, **how)
            runs = bench.alternate({OUR_LOADER: lasting(ours, bench.sizes.loader_seconds)})
    sheet.table(f"{DOCUMENTS.title}, mixed from {SOURCES} sources", "samples", runs)


def _cold(bench, sheet):
    """Each run has an empty cache. A node works on eight shards at a time, so five windows."""
    data, source = bench.data, bench.corpus_url(COLD_SHARDS)
    sums = data.sums(COLD_SHARDS)
    forms = {
        f"{form}, {name}": setting | {"source": bench.in_store(data.repeated(form, COLD_SHARDS))}
        for form in ("litdata-zstd", "litdata-zstd-whole")
        for name, setting in _WORKERS.items()
    }

    def ours(ranks, epochs, **how):
        with bench.mount(source, endpoint_url=endpoint) as mount:
            return _ours(bench, mount, ".", sums, COLD, ranks, 8 // ranks, epochs=1, **how)

    def litdata(ranks, epochs, **how):
        how |= {"max_pre_download": 8, "storage_options": {"endpoint_url": endpoint}}
        with bench.folder() as cache:
            return _read(bench, "litdata_loader", sums, COLD, ranks, 1, cache_dir=cache, **how)

    def streaming(ranks, epochs, **how):
        with bench.folder() as cache:
            where = {"remote": source, "local": cache / "cache", "endpoint": endpoint}
            return _streaming(bench, sums, COLD, ranks, epochs=1, **where, **how)

    with servers.limited(bench.endpoint) as endpoint:
        for ranks in sorted(set(COLD.targets) & set(bench.readers)):
            contenders = (partial(each, ranks) for each in (ours, litdata, streaming))
            _compare(bench, sheet, COLD, ranks, *contenders, forms)


def _memory(bench, sheet):
    """The peak includes the batches, and the checksums that the benchmark keeps."""
    peaks = []
    bench.renew_forker()
    for shards in COLD_SHARDS // 5, COLD_SHARDS:
        source, sums = bench.corpus_url(shards), bench.data.sums(shards)
        with bench.mount(source, bench.warm_cache(source)) as mount:
            run = _ours(bench, mount, ".", sums, DOCUMENTS, 1, epochs=1, workers=0, peak=True)
        peaks.append(run.memory)
    sheet.figure("The loader's peak memory beyond torch", peaks[1:], "MiB", "<", 100)
    sheet.figure("What it gains over five times the shards", [peaks[1] - peaks[0]], "MiB", "<", 8)
