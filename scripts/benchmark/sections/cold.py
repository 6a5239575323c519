"""A cold shuffled epoch from S3, in batches, and the first sample of a large shard."""

import time
from dataclasses import replace

from scripts.benchmark import servers
from scripts.benchmark.runs import Run, WrongData, memory_mib
from scripts.benchmark.sections.fill import bare_loop
from scripts.benchmark.sheet import COLD_EPOCH, fastest, speed_ratios
from tests.rig.mds import read_index

LARGE_SHARD = 4.36
"""Times the usual size, which makes 256 MB."""
ONE_CONNECTION = "mdsfs, --max-downloads 1"
ALONE = "limit: download and decompression"
LITDATA_FORMS = {"litdata zstd": "litdata-zstd", "litdata zstd, whole chunks": "litdata-zstd-whole"}


def measure(bench, sheet):
    forms = LITDATA_FORMS
    with servers.limited(bench.endpoint) as limited:
        for endpoint, where in (bench.endpoint, ""), (limited, f", {servers.LIMITED}"):
            for readers in bench.readers:
                runs, best = _compare(bench, readers, endpoint, forms)
                forms = {best: forms[best]}
                sheet.table(COLD_EPOCH + where, "samples", runs, readers)
                ours, many = runs["mdsfs batches"], f", {readers} readers" * (readers > 1)
                name = f"Cold epoch, rate against litdata zstd{many}{where}"
                sheet.figure(name, speed_ratios(ours, runs[best]), "×", "≥", 1.1 if many else 1.5)
                if ALONE in runs:
                    ratios = speed_ratios(ours, runs[ALONE])
                    sheet.figure("Cold epoch, rate against download and decompression", ratios, "×")
        _first_sample(bench, sheet, limited)


def _first_sample(bench, sheet, endpoint):
    """One connection and mosaicml-streaming are measured once, since the proxy fixes their time."""
    folder = bench.data.raw_copies(LARGE_SHARD, 5)
    source, expected = bench.in_store(folder), bench.data.large_corpus(LARGE_SHARD).tokens(0)

    def ours(**options):
        with bench.mount(source, endpoint_url=endpoint, **options) as mount:
            start = time.monotonic()
            if mount.value("input_ids", 0).read_bytes() != expected.tobytes():
                raise WrongData("the first sample differs")
            return Run(time.monotonic() - start, daemon_memory=memory_mib(mount.pid))

    runs = bench.alternate({"mdsfs": ours})
    runs[ONE_CONNECTION] = [ours(max_downloads=1)]
    with bench.folder() as cache:
        settings = {"remote": source, "local": cache / "cache", "endpoint": endpoint}
        runs["mosaicml-streaming"] = [bench.read("streaming_first", [expected.sum()], **settings)]
    size = f"{read_index(folder)[0]['raw_data']['bytes'] / 1e6:.0f} MB"
    sheet.table(f"First sample of a raw shard of {size}, {servers.LIMITED}", "s", runs)
    ratios = [run.seconds / runs[ONE_CONNECTION][0].seconds for run in runs["mdsfs"]]
    sheet.figure(f"First sample of {size}, time against one connection", ratios, "×", "≤", 0.35)


def _compare(bench, readers, endpoint, forms):
    """Gives the runs, and the name of litdata's faster form."""
    data, source = bench.data, bench.corpus_url()

    def ours():
        with bench.mount(source, endpoint_url=endpoint) as mount:
            return bench.batches(mount, readers)

    def litdata(form):
        settings = {"source": bench.in_store(data.by_peers() / form), "max_pre_download": 8}
        settings["storage_options"] = {"endpoint_url": endpoint}

        def read():
            with bench.folder() as cache:
                return bench.read(
                    "litdata_epoch", data.sums(), readers=readers, cache_dir=cache, **settings
                )

        return read

    def alone():
        run = bare_loop(bench, source, data.mds_zstd(8), endpoint=endpoint, whole_command=False)
        return replace(run, amount=len(data.corpus))

    contenders = {"mdsfs batches": ours} | {name: litdata(form) for name, form in forms.items()}
    if readers == 1 and endpoint == bench.endpoint:
        contenders[ALONE] = alone
    runs = bench.alternate(contenders)
    return runs, fastest({name: runs[name] for name in forms})
