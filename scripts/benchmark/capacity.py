"""Sums on paper, from the measured cost of a sample: what a mount can feed, and what nodes ask."""

from scripts.benchmark.sheet import (
    COLD_EPOCH,
    LOADED_DOCUMENTS,
    PLAN_FILES,
    WARM_EPOCH,
    Sheet,
    find_rows,
)
from scripts.benchmark.tables import markdown, number

GPUS = 8
NODES = 1_000
FLOPS = 400e12
MODELS = {"125 million": 125e6, "1 billion": 1e9, "7 billion": 7e9}
WINDOW = 8
_WAYS = (
    ("The loader, warm disk cache", "loader", LOADED_DOCUMENTS),
    ("Batches, warm disk cache", "batches", WARM_EPOCH),
    ("Batches, cold store", "cold", COLD_EPOCH),
    ("A file a sample, warm disk cache", "order", PLAN_FILES),
)


def _demand(parameters: float, corpus: dict) -> float:
    """Samples a second for one node, at six operations a parameter and token."""
    return GPUS * FLOPS / (6 * parameters) / corpus["tokens_per_sample"]


def node(sheets: list[Sheet]) -> str:
    corpus, lines = sheets[0].conditions["corpus"], []
    for way, section, table in _WAYS:
        for row in [row for row in find_rows(sheets, section, table) if row.is_ours][:1]:
            cost = row.microseconds("daemon_cpu")
            loads = [f"{number(_demand(size, corpus) * cost / 1e4)}%" for size in MODELS.values()]
            tokens = corpus["tokens_per_sample"] / cost
            lines.append([way, number(cost), number(1e6 / cost), number(tokens), *loads])
    head = ["Way of reading", "Daemon, µs a sample", "Samples/s a core", "Million tokens/s"]
    return (
        "## One node, on paper\n\n"
        "A mount's CPU time a sample bounds its rate, whatever cores the readers have. The load "
        f"is the share of a core that it needs to feed {GPUS} GPUs at {FLOPS / 1e12:.0f} TFLOP/s "
        "each, for a model of so many parameters.\n\n"
    ) + markdown([*head, *(f"Load, {name}" for name in MODELS)], lines)


def cluster(sheets: list[Sheet]) -> str:
    corpus, lines = sheets[0].conditions["corpus"], []
    for name, size in MODELS.items():
        rate = _demand(size, corpus)
        stored, shards = rate * corpus["stored_per_sample"], rate / corpus["samples_per_shard"]
        totals = (rate, stored / 1e6, NODES * stored / 1e9, NODES * shards)
        lines.append([name, *map(number, totals)])
    head = ["Parameters", "A node, samples/s", "A node, MB/s", "Store, GB/s", "Store, GETs/s"]
    shards = WINDOW * GPUS
    raw, stored = (
        shards * corpus["samples_per_shard"] * corpus[f"{form}_per_sample"] / 1e9
        for form in ("raw", "stored")
    )
    return (
        f"## {NODES:,} nodes, on paper\n\n{markdown(head, lines)}\n\n"
        f"The start is the peak. With a lane a GPU and `window={WINDOW}`, each node asks for "
        f"{shards} shards at once: {number(stored)} GB to download and {number(raw)} GB of cache. "
        f"That is {NODES * shards:,} GETs and {number(NODES * stored)} GB in all."
    )
