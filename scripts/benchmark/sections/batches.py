"""A shuffled epoch in batches of 256."""

from scripts.benchmark.bench import page_in, page_out
from scripts.benchmark.sections.files import random_order
from scripts.benchmark.sheet import WARM_EPOCH, speed_ratios


def measure(bench, sheet):
    for readers in bench.readers:
        _from_memory(bench, sheet, readers)
    _from_disk(bench, sheet)


def _from_memory(bench, sheet, readers):
    data, source, some = bench.data, bench.corpus_url(), bench.sizes.files
    forms, tars, indexes = data.by_peers(), sorted(data.tars().iterdir()), random_order(bench)
    page_in(forms, data.tars(), data.truth())
    cache = bench.warm_cache(source)

    def epoch(reader, **arguments):
        return lambda: bench.read(reader, data.sums(), readers=readers, **arguments)

    def by_index(reader, **arguments):
        part = indexes[: 2 * some]
        return lambda: bench.read(
            reader, data.sums()[part], readers=readers, indexes=part, **arguments
        )

    def ours():
        with bench.mount(source, cache) as mount:
            # A batch stays in the page cache from its second opening.
            return [bench.batches(mount, readers) for _ in range(3 if readers == 1 else 1)][::2]

    names = ("mdsfs batches", "again") if readers == 1 else ("mdsfs batches",)
    contenders = {
        names: ours,
        "litdata raw": epoch("litdata_epoch", source=forms / "litdata-raw"),
        "PFIO FileCache": by_index("file_cache", folder=forms / "pfio", length=len(indexes)),
        "WebDataset, in order": epoch("tars", paths=tars, samples=some // 5, count=some // 5),
        "limit: arrays in memory": by_index("in_memory", truth=data.truth()),
    }
    if readers == 1:
        contenders["litdata zstd"] = epoch("litdata_epoch", source=forms / "litdata-zstd")
    runs = bench.alternate(contenders)
    again = runs.pop("again", None)
    sheet.table(WARM_EPOCH, "samples", runs, readers)
    if again:
        second = {"mdsfs batches": again, "litdata raw": runs["litdata raw"]}
        sheet.table("Batch files, warm page cache", "samples", second, readers)
    ratios = speed_ratios(runs["mdsfs batches"], runs["litdata raw"])
    if readers == 1:
        sheet.figure("Shuffled batches, rate against litdata raw", ratios, "×", "≥", 1.75)
    else:
        name = f"Shuffled batches, rate against litdata raw, {readers} readers"
        sheet.figure(name, ratios, "×", "≥", 1)


def _from_disk(bench, sheet):
    source, raw = bench.corpus_url(), bench.data.by_peers() / "litdata-raw"
    cache = bench.warm_cache(source)

    def ours():
        page_out(cache)
        with bench.mount(source, cache) as mount:
            return bench.batches(mount)

    def litdata():
        page_out(raw)
        return bench.read("litdata_epoch", bench.data.sums(), source=raw)

    runs = bench.alternate({"mdsfs batches": ours, "litdata raw": litdata})
    sheet.table("Batch files, from the disk", "samples", runs, 1)
