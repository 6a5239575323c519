"""A file a sample, in random order."""

import numpy as np

from scripts.benchmark.bench import page_in
from scripts.benchmark.runs import memory_mib
from scripts.benchmark.sheet import speed_ratios


def read_samples(bench, mount, indexes: list[int], **settings):
    folder, sums = mount / "samples/input_ids", bench.data.sums()[indexes]
    return bench.read("files", sums, folder=folder, indexes=indexes, daemon=mount.pid, **settings)


def random_order(bench) -> list[int]:
    return np.random.default_rng(7).permutation(len(bench.data.corpus)).tolist()


def _against_streaming(bench, sheet, readers: int, indexes: list[int]):
    data, source = bench.data, bench.corpus_url()

    def ours():
        with bench.mount(source, bench.warm_cache(source)) as mount:
            return read_samples(bench, mount, indexes, readers=readers)

    def streaming():
        settings = {"folder": data.mds_raw(), "samples": len(indexes), "count": len(indexes)}
        return bench.read("streaming_epoch", data.sums(), readers=readers, **settings)

    runs = bench.alternate({"mdsfs": ours, "mosaicml StreamingDataset": streaming})
    sheet.table("Random files, warm disk cache", "samples", runs, readers)
    name = f"Random files, rate against StreamingDataset, {readers} readers"
    sheet.figure(name, speed_ratios(*runs.values()), "×", "≥", 1.5)


def measure(bench, sheet):
    data, source, order = bench.data, bench.corpus_url(), random_order(bench)
    indexes = order[: bench.sizes.files // 2]
    plain, raw, pfio = data.plain_files(), data.mds_raw(), data.by_peers() / "pfio"
    page_in(plain, raw, pfio, data.truth())
    cache = bench.warm_cache(source)

    def peer(reader, **arguments):
        return lambda: bench.read(reader, data.sums()[indexes], indexes=indexes, **arguments)

    def first_and_second():
        with bench.mount(source, cache) as mount:
            return read_samples(bench, mount, indexes), read_samples(bench, mount, indexes)

    def listed():
        with bench.mount(source, cache) as mount:
            return read_samples(bench, mount, indexes, listing="before")

    runs = bench.alternate(
        {
            ("mdsfs", "again"): first_and_second,
            "plain files": peer("files", folder=plain),
            "mdsfs, folders listed beforehand": listed,
            "PFIO FileCache": peer("file_cache", folder=pfio, length=len(order)),
            "mosaicml LocalDataset": peer("local_dataset", folder=raw),
            "limit: arrays in memory": peer("in_memory", truth=data.truth()),
        }
    )
    again = {"mdsfs": runs.pop("again"), "plain files": runs["plain files"]}
    sheet.table("Random files, warm disk cache", "samples", runs, 1)
    sheet.table("Random files, warm page cache", "samples", again, 1)
    for name, ours, bound in (
        ("Random files, rate against plain files", "mdsfs", 0.2),
        ("The same, folders listed beforehand", "mdsfs, folders listed beforehand", 0.2),
    ):
        sheet.figure(name, speed_ratios(runs[ours], runs["plain files"]), "×", "≥", bound)
    sheet.figure("The same, read again", speed_ratios(*again.values()), "×", "≥", 0.8)
    for readers in (count for count in bench.readers if count > 1):
        _against_streaming(bench, sheet, readers, order[: bench.sizes.files])

    with bench.mount(source, cache) as mount:
        tenth = len(indexes)
        read_samples(bench, mount, order[:tenth], readers=2)
        early = memory_mib(mount.pid, "RssAnon")
        peak = read_samples(bench, mount, order[tenth : 10 * tenth], readers=2).daemon_memory
        growth = memory_mib(mount.pid, "RssAnon") / early
    sheet.figure(f"Mount's peak over {10 * tenth:,} files", [peak], "MiB", "<", 200)
    sheet.figure("Its memory after all, against after a tenth", [growth], "×", "≤", 1.05)
