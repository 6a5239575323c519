"""An epoch with a small column from --join, against the same dataset without it."""

from functools import partial

from scripts.benchmark import servers
from scripts.benchmark.sheet import speed_ratios

PLAIN, JOINED = "mdsfs", "mdsfs, --join"


def measure(bench, sheet):
    source = bench.corpus_url()
    join = {"join": bench.in_store(bench.data.scores()), "join_on": "id"}

    def epoch(warm, **options):
        cache = bench.warm_cache(source, **options) if warm else None
        with bench.mount(source, cache, **options) as mount:
            return bench.batches(mount)

    with servers.limited(bench.endpoint) as limited:
        for where, warm, endpoint in [
            (servers.LIMITED, False, limited),
            ("cold store", False, bench.endpoint),
            ("warm disk cache", True, bench.endpoint),
        ]:
            plain = partial(epoch, warm, endpoint_url=endpoint)
            runs = bench.alternate({PLAIN: plain, JOINED: partial(plain, **join)})
            sheet.table(f"Batch files with a joined column, {where}", "samples", runs, 1)
            ratios = speed_ratios(runs[JOINED], runs[PLAIN])
            sheet.figure(f"A join, rate against the plain dataset, {where}", ratios, "×", "≥", 0.8)
