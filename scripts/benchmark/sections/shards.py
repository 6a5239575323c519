"""Ten times the shards."""

from functools import partial

from scripts.benchmark.sheet import time_ratios

FEW, MANY = 4, 40


def measure(bench, sheet):
    sources = {shards: bench.corpus_url(shards) for shards in (FEW, MANY)}
    caches = {shards: bench.warm_cache(source) for shards, source in sources.items()}

    def epoch(shards):
        with bench.mount(sources[shards], caches[shards]) as mount:
            # The same window for both, or the small dataset would mix fewer shards at a time.
            return bench.batches(mount, shards=shards, window=FEW)

    runs = bench.alternate({f"mdsfs, {n} shards": partial(epoch, n) for n in sources})
    sheet.table("Shuffled epoch in batches, warm disk cache", "samples", runs, 1)
    few, many = runs.values()
    sheet.figure(
        f"Time a sample, {MANY} shards against {FEW}", time_ratios(many, few), "×", "≤", 1.1
    )
    peaks = [run.daemon_memory for run in many]
    sheet.figure(f"Relay's and daemon's peaks over {MANY} shards", peaks, "MiB", "<", 300)
    growth = [
        large.daemon_memory / small.daemon_memory for large, small in zip(many, few, strict=True)
    ]
    sheet.figure(f"The same, against {FEW} shards", growth, "×", "≤", 1.1)
