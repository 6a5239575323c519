"""A consumer that paces itself, on a distant store."""

import time
from functools import partial

import numpy as np
import safetensors.numpy

from scripts.benchmark import servers
from scripts.benchmark.bench import plan
from scripts.benchmark.runs import check_sums
from scripts.benchmark.sheet import time_ratios
from tests.rig.mds import read_index

SHARDS = 16
LATENCY = 0.3
PACE = 40_000
"""Samples a second that the consumer would take if reading and summing cost nothing."""
TURN_WINDOW = 2


def measure(bench, sheet):
    source, waits = bench.corpus_url(SHARDS), []
    with servers.delayed(bench.endpoint, LATENCY) as endpoint:

        def epoch(cache):
            with bench.mount(source, cache, endpoint_url=endpoint) as mount:
                run = bench.batches(mount, shards=SHARDS, pace=PACE)
                if cache is None:
                    waits.append(mount.status()["waited_seconds"])
                return run

        warm = partial(epoch, bench.warm_cache(source, endpoint_url=endpoint))
        runs = bench.alternate(
            {"mdsfs, cold store": partial(epoch, None), "mdsfs, warm disk cache": warm}
        )
    added = f"{LATENCY * 1000:.0f} ms a request"
    sheet.table(f"Paced epoch of {SHARDS} shards, {added}", "samples", runs, 1)
    ratios = time_ratios(*runs.values())
    sheet.figure(f"Paced epoch at {added}, cold time against warm", ratios, "×", "≤", 1.1)
    lost = [cold.seconds - warm.seconds for cold, warm in zip(*runs.values(), strict=True)]
    sheet.figure("Time that the cold epoch loses", lost, "s")
    sheet.figure("Time that it waits for shards", waits, "s")

    with servers.limited(bench.endpoint) as endpoint:
        turns = [_turn_of_an_epoch(bench, endpoint) for _ in range(min(bench.rounds, 3))]
    misses, longest = map(list, zip(*turns, strict=True))
    sheet.figure("Reads that wait for the store at the turn of an epoch", misses, "", "=", 0)
    sheet.figure("Longest wait for a batch there", longest, "s")


def _turn_of_an_epoch(bench, endpoint):
    """Reads an epoch, then watches the next one's first window. The cache holds three windows."""
    source, sums = bench.corpus_url(SHARDS), []
    largest = max(entry["raw_data"]["bytes"] for entry in read_index(bench.data.mds_zstd(SHARDS)))
    room = 3 * TURN_WINDOW * (largest + 8192) + (1 << 20)

    def read(paths):
        for path in paths:
            start = time.monotonic()
            batch = safetensors.numpy.load(path.read_bytes())
            yield time.monotonic() - start
            starts = batch["input_ids.offsets"][:-1]
            sums.extend(np.add.reduceat(batch["input_ids"], starts, dtype=np.uint64).tolist())
            time.sleep(256 / PACE)

    with bench.mount(source, endpoint_url=endpoint, cache_size=room) as mount:
        folders = [mount / f"{plan(window=TURN_WINDOW)},epoch={n}/batches/256" for n in (0, 1)]
        first, second = (sorted(folder.glob("*/*.safetensors")) for folder in folders)
        list(read(first))
        before = mount.status()["misses"]
        longest = max(read(second[: len(second) * TURN_WINDOW // SHARDS]))
        misses = mount.status()["misses"] - before
    check_sums(sums[: SHARDS * bench.sizes.per_shard], bench.data.sums(SHARDS))
    return misses, longest
