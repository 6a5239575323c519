"""Selections and packings: opening them on 1.2 billion samples, and reading their batches."""

import contextlib
import json
import shutil
import threading
import time
from functools import partial
from pathlib import Path

import numpy as np

from scripts.benchmark.bench import page_in, plan
from scripts.benchmark.runs import Run, WrongData, cpu_seconds, memory_mib
from scripts.benchmark.sheet import speed_ratios

LENGTH = 4096
PACKED = f"packed/length={LENGTH},eos=2"


def measure(bench, sheet):
    _opening(bench, sheet)
    _best_fit(bench, sheet)
    _packed_batches(bench, sheet)
    _one_column(bench, sheet)


@contextlib.contextmanager
def _other_reader(mount, waits: list[float]):
    """It reads status.json, which always goes to the daemon, and notes how long each read took."""
    done = threading.Event()

    def read():
        while not done.wait(0.01):
            start = time.monotonic()
            mount.status()
            waits.append(time.monotonic() - start)

    (thread := threading.Thread(target=read)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _open(mount, path: str, expected: float) -> Run:
    """To the folder's dataset.json, and the first number of a plan in it."""
    for pid in mount.pids:
        Path(f"/proc/{pid}/clear_refs").write_text("5")  # Forgets the peak so far.
    memory, cpu, start = memory_mib(mount.pid), cpu_seconds(mount.pid), time.monotonic()
    count = json.loads((mount / path / "dataset.json").read_bytes())["num_samples"]
    with open(mount / path / plan() / "order.npy", "rb", buffering=0) as file:
        file.read(256)
    seconds, cpu = time.monotonic() - start, cpu_seconds(mount.pid) - cpu
    if abs(count / expected - 1) > 0.02:
        raise WrongData(f"{path} has {count} samples, and should have about {expected:.0f}")
    return Run(seconds, daemon_cpu=cpu, daemon_memory=memory_mib(mount.pid) - memory)


def _opening(bench, sheet):
    data, many = bench.data, bench.sizes.index_shards
    few, listed = many // 50, many * 100
    sources, scan = [data.index_only(few), data.index_only(many)], data.made_up_scan(few, many)
    samples, counted = (few + many) * 12_000, few * 12_000
    lists, waits = data.lists(listed, samples), []
    rows = (data.MADE_UP_TOKENS + 1) / LENGTH
    half = f"select/sources=0,slice=0:0.5/{PACKED}"
    paths = {
        "a slice": ("select/slice=0:0.99", 0.99 * samples),
        f"a .npy list of {listed:,}": ("select/list=binary", listed),
        f"a .txt list of {listed:,}, within a slice": ("select/slice=0:0.5,list=text", listed / 2),
        "a packing of whole shards": (PACKED, samples * rows),
        f"a packing of half of {counted:,} samples": (half, counted * rows / 2),
    }

    def open_all():
        page_in(*sources, scan, lists)
        with bench.folder() as cache:
            settings = {"cache_dir": cache, "scan_file": scan / "scan", "lists_dir": lists}
            with bench.mount(sources, **settings) as mount, _other_reader(mount, seen := []):
                runs = [_open(mount, *each) for each in paths.values()]
            waits.append(seen)
            with bench.mount(sources, **settings) as mount:
                runs.append(_open(mount, half, counted * rows / 2))
        return runs

    names = [f"mdsfs, {name}" for name in (*paths, "the same in the next mount")]
    runs = bench.alternate({tuple(names): open_all})
    sheet.table(f"Opening a folder on {few + many:,} shards", "s", runs)
    sliced, binary, text, whole, first, again = ([r.seconds for r in runs[n]] for n in names)
    added = [run.daemon_memory for run in runs[names[0]]]
    sheet.figure("Opening a slice", sliced, "s", "<", 2)
    sheet.figure("Memory that the slice adds", added, "MiB", "<", 100)
    sheet.figure(f"Opening a .npy list of {listed:,}", binary, "s", "<", 5)
    sheet.figure("The same as text, within a slice", text, "s", "<", 5)
    sheet.figure("Opening a packing of whole shards", whole, "s", "<", 2)
    rates = [counted / seconds / 1e6 for seconds in first]
    sheet.figure("Counting a slice's rows, million samples a second", rates, "", "≥", 10)
    sheet.figure("Opening that packing in the next mount", again, "s", "<", 2)
    sheet.figure("Another reader's longest wait meanwhile", [1e3 * max(w) for w in waits], "ms")


def _best_fit(bench, sheet):
    data, many = bench.data, bench.sizes.index_shards
    few = many // 50
    sources, scan = [data.index_only(few), data.index_only(many)], data.made_up_scan(few, many)
    path, documents = f"select/sources=0,slice=0:0.25,by=shard/{PACKED},fit=best", few * 3000
    rows, waits = documents * (data.MADE_UP_TOKENS + 1) / LENGTH, []

    def open_twice():
        page_in(*sources, scan)
        with bench.folder() as cache:
            settings = {"cache_dir": cache, "scan_file": scan / "scan"}
            with bench.mount(sources, **settings) as mount, _other_reader(mount, seen := []):
                first = _open(mount, path, rows)
            waits.append(1e3 * max(seen))
            with bench.mount(sources, **settings) as mount:
                return [first, _open(mount, f"{path},seed=1", rows)]

    names = "mdsfs, counting the rows", "mdsfs, another seed in the next mount"
    runs = bench.alternate({names: open_twice})
    sheet.table(f"Opening fit=best on {documents:,} documents", "s", runs)
    first, again = ([run.seconds for run in runs[name]] for name in names)
    rates = [documents / seconds / 1e6 for seconds in first]
    sheet.figure("Counting rows for fit=best, million documents a second", rates, "", "≥", 0.5)
    sheet.figure("Another reader's longest wait during that count", waits, "ms")
    sheet.figure("Opening fit=best in the next mount", again, "s", "<", 2)


def _row_sums(runs_of_tokens, pad: int | None) -> np.ndarray:
    """Each run is cut into rows. With no `pad`, its last tokens are dropped, as litdata does."""
    sums = []
    for tokens in runs_of_tokens:
        sums += tokens[: len(tokens) // LENGTH * LENGTH].reshape(-1, LENGTH).sum(axis=1).tolist()
        if pad is not None and (rest := len(tokens) % LENGTH):
            sums.append(int(tokens[-rest:].sum()) + pad * (LENGTH - rest))
    return np.array(sums, np.uint64)


def packed_sums(data) -> tuple[np.ndarray, np.ndarray]:
    """The sum of each row of our packing, and of each of litdata's blocks."""
    tokens = np.memmap(data.truth() / "tokens.bin", np.uint32, "r")
    offsets, per_shard = np.load(data.truth() / "offsets.npy"), data.corpus.per_shard
    shards = (offsets[start:][: per_shard + 1] for start in range(0, len(data.corpus), per_shard))
    our_sums = _row_sums((np.insert(tokens[s[0] : s[-1]], s[1:] - s[0], 2) for s in shards), 2)
    chunks = json.loads((data.litdata_tokens() / "index.json").read_bytes())["chunks"]
    return our_sums, _row_sums(np.split(tokens, np.cumsum([c["dim"] for c in chunks])), None)


def _packed_batches(bench, sheet):
    source, blocks = bench.corpus_url(), bench.data.litdata_tokens()
    our_sums, their_sums = packed_sums(bench.data)
    cache = bench.warm_cache(source)
    bench.mdsfs("scan", source, cache_dir=cache)
    page_in(blocks)

    def ours(size):
        with bench.mount(source, cache) as mount:
            folder = mount / PACKED / plan() / f"batches/{size}"
            return bench.read("packed_batches", our_sums, folder=folder, daemon=mount.pid)

    contenders = {f"mdsfs, batches of {size}": partial(ours, size) for size in (8, 64)}
    theirs = partial(bench.read, "litdata_blocks", their_sums, source=blocks, length=LENGTH)
    runs = bench.alternate(contenders | {"litdata TokensLoader": theirs})
    shutil.rmtree(cache / "v1/scans")  # The other sections share this cache, and have no scan.
    sheet.table("Packed rows in batch files, warm disk cache", "samples", runs, 1)
    for name in contenders:
        ratios = speed_ratios(runs[name], runs["litdata TokensLoader"])
        title = f"Packed {name.removeprefix('mdsfs, ')}, rate against TokensLoader"
        sheet.figure(title, ratios, "×", "≥", 1.5)


def _one_column(bench, sheet):
    corpus = bench.data.corpus
    sums = np.array([sum(corpus.name(i).encode()) for i in range(len(corpus))], np.uint64)
    selected, alone = "mdsfs, columns=id", "mdsfs, a dataset of that column alone"
    folders = {
        selected: (bench.corpus_url(), "select/columns=id"),
        alone: (bench.in_store(bench.data.only_ids()), "."),
    }

    def epoch(source, above):
        with bench.mount(source, bench.warm_cache(source)) as mount:
            folder = mount / above / plan() / "batches/256"
            return bench.read("batches", sums, folder=folder, column="id", daemon=mount.pid)

    runs = bench.alternate({name: partial(epoch, *each) for name, each in folders.items()})
    sheet.table("Shuffled batches of one 23-byte column, warm disk cache", "samples", runs, 1)
    ratios = speed_ratios(runs[selected], runs[alone])
    sheet.figure("One small column, rate against a dataset of it alone", ratios, "×")
