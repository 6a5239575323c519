"""A corpus of 25 billion documents and 15 trillion tokens, from its mount to a shuffled batch.

Its shards are one real shard, which nginx serves under every name. Its scan is a sparse file of
the true size, which has records only for the shards that are looked at.
"""

import json
import time
import urllib.request
from pathlib import Path

import msgspec
import numpy as np
import safetensors.numpy

from mdsfs.formats.facts import Facts, ScanTotals, Tokens
from mdsfs.formats.index import parse_index
from mdsfs.scan import beside_index
from mdsfs.scan.file_format import (
    MAGIC,
    Header,
    Notes,
    Summary,
    encode_closing,
    encode_opening,
    frame,
    json_frame,
)
from scripts.benchmark import servers
from scripts.benchmark.bench import plan
from scripts.benchmark.runs import Run, WrongData, memory_mib
from tests.rig.corpus import COLUMNS, Corpus
from tests.rig.mds import write_shard

CORPUS = Corpus(shards=1, per_shard=27_778, mean_tokens=600)
LENGTH, EOS = 4096, 50_000
BESIDE = "index.0.mdsfs-scan"
DTYPES = {"id": None, "input_ids": "uint32"}
_RECORD_BYTES = 16 * len(CORPUS) + 1024
_RULES = "location ~ /shard { rewrite ^ /shard.mds.zstd break; } access_log log sizes;"


def _summary(shards: int, tag: str) -> Summary:
    tokens = {"input_ids": Tokens(0, 49_999, int(CORPUS.lengths.max()), None)}
    starts = list(range(1024, 1024 + shards * _RECORD_BYTES, _RECORD_BYTES))
    totals = {"input_ids": [4 * int(CORPUS.lengths.sum())] * shards}
    return Summary(starts, [tag] * shards, tokens, totals)


def _write_scan(path: Path, opening: bytes, summary: Summary, entry: str) -> None:
    """Only the last shard has a record."""
    last = len(summary.records) - 1
    names = np.array([len(CORPUS.name(i)) for i in range(len(CORPUS))])
    sizes = [names, names], [4 * CORPUS.lengths, 4 * CORPUS.lengths + 128]
    with path.open("wb") as file:
        file.write(opening)
        file.seek(summary.records[last])
        file.write(json_frame(Notes(last, summary.tags[last], [*DTYPES], {}, {}, entry)))
        file.writelines(frame(np.array(pair, "<u4").tobytes()) for pair in sizes)
        if opening.startswith(MAGIC):
            file.write(json_frame(summary) + encode_closing(file.tell()))


def _build(folder: Path, shards: int) -> None:
    """Writes what `mdsfs convert` would."""
    samples = ({"id": CORPUS.name(i), "input_ids": CORPUS.tokens(i)} for i in range(len(CORPUS)))
    model = write_shard(
        folder, "shard.mds", COLUMNS, samples, compression="zstd", hashes=[beside_index.HASH]
    )
    entry = model["raw_data"]["hashes"][beside_index.HASH]
    text = json.dumps(model, sort_keys=True)
    names = (f"shard.{n // 8:05d}.{n % 8:05d}.{entry}.mds" for n in range(shards))
    start = '{"version": 2, "shards": [' + ", ".join(text.replace("shard.mds", n) for n in names)
    content_hash = parse_index(f"{start}]}}".encode(), {}).content_hash
    found = _summary(shards, "")
    totals = ScanTotals(
        content_hash, DTYPES, [0] * shards, found.records, found.tokens, found.token_bytes
    )
    facts = json.dumps(msgspec.to_builtins(Facts(scans=(BESIDE,), totals=totals)))
    opening = encode_opening(Header("", 0, DTYPES), beside_index.MAGIC)
    _write_scan(folder / BESIDE, opening, found, entry)
    (folder / "index.json").write_text(f'{start}], "mdsfs": {facts}}}')


def _first_batch(bench, url: str, shards: int, **options) -> tuple[Run, str]:
    """Also returns the dataset's fingerprint."""
    start = time.monotonic()
    with bench.mount(url, **options) as mount:
        folder = mount / f"packed/length={LENGTH},eos={EOS}" / plan(lanes=64)
        content = (folder / "batches/8/000000/0000000000.safetensors").read_bytes()
        run = Run(time.monotonic() - start, daemon_memory=memory_mib(mount.pid))

        batch = safetensors.numpy.load(content)
        stream = np.concatenate([[*CORPUS.tokens(i), EOS] for i in range(len(CORPUS))])
        stream = np.pad(stream, (0, -len(stream) % LENGTH), constant_values=EOS)
        rows = stream.reshape(-1, LENGTH)
        if not np.array_equal(batch["input_ids"], rows[batch["__index__"] % len(rows)]):
            raise WrongData("the batch does not have its rows' tokens")
        last = shards * len(CORPUS) - 1
        if mount.value("input_ids", last).stat().st_size != CORPUS.tokens(len(CORPUS) - 1).nbytes:
            raise WrongData("the last sample has another size")
        return run, mount.describe()["fingerprint"]


def measure(bench, sheet):
    shards = 9 * bench.sizes.index_shards
    folder = bench.data.folder / f"frontier-{shards}"
    if not (folder / "index.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        _build(folder, shards)
    runs, shares = {}, []
    with bench.folder() as scratch, servers.nginx(folder, scratch, _RULES) as url:

        def run(name: str, scan: Path, **options) -> str:
            (scratch / "log").write_text("")
            (folder / "index.json").read_bytes()  # Into the page cache.
            found, fingerprint = _first_batch(bench, url, shards, **options)
            answers = map(str.split, (scratch / "log").read_text().splitlines())
            read = sum(int(size) for path, size in answers if path == f"/{scan.name}")
            runs.setdefault(name, []).append(found)
            shares.append(100 * read / scan.stat().st_size)
            return fingerprint

        with urllib.request.urlopen(f"{url}/shard") as answer:
            summary = _summary(shards, answer.headers["ETag"])
        for _ in range(bench.rounds):
            fingerprint = run("mdsfs, converted", folder / BESIDE)
            opening = encode_opening(Header(fingerprint, shards, DTYPES))
            _write_scan(folder / "scan", opening, summary, "")
            run("mdsfs, with --scan-file", folder / "scan", scan_file=f"{url}/scan")

    sheet.table(f"To the first batch of {shards * len(CORPUS):,} documents", "s", runs)
    for name, each in runs.items():
        sheet.figure(f"Time of {name}", [run.seconds for run in each], "s", "<", 30)
        sheet.figure("Its peak", [run.daemon_memory for run in each], "MiB", "<", 1536)
    sheet.figure("Share of the scan that is read, at most", [max(shares)], "%", "<", 1)
