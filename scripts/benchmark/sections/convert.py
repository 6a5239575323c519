"""`mdsfs convert`, as a whole command, against the tokenizer alone and the peers' writers."""

import importlib.util
import itertools
import json
from dataclasses import replace
from functools import partial
from pathlib import Path

from scripts.benchmark.bench import page_in
from scripts.benchmark.datasets import kept
from scripts.benchmark.runs import WrongData, time_command
from scripts.benchmark.sheet import speed_ratios
from tests.convert.datasets import GPT2
from tests.rig.command import MDSFS, arguments
from tests.rig.peers import PEERS_PYTHON

FILES = 8
DOCUMENT = 4000
PEERS_PACKAGES = PEERS_PYTHON.parents[1] / "lib"


@kept
def text(data, folder: Path, count: int) -> None:
    """Real text that every machine has: the peers' source code, cut into documents."""
    sources = (path.read_text(errors="replace") for path in sorted(PEERS_PACKAGES.rglob("*.py")))
    pieces = (s[start : start + DOCUMENT] for s in sources for start in range(0, len(s), DOCUMENT))
    lines = (json.dumps({"id": n, "text": t}) + "\n" for n, t in enumerate(itertools.cycle(pieces)))
    for number in range(FILES):
        with (folder / f"{number}.jsonl").open("w") as file:
            file.writelines(itertools.islice(lines, count // FILES))


def ours(bench, source: Path, count: int, env=None, **options):
    with bench.folder() as folder:
        words = arguments("convert", source, folder / "out", json=True, **options)
        run, printed = time_command([MDSFS, *words], count, env)
    if json.loads(printed)["num_samples"] != count:
        raise WrongData(printed)
    return run


def _peer(bench, source: Path, count: int, name: str, setting, env=None):
    with bench.folder() as folder:
        program = [PEERS_PYTHON, "-m", "scripts.benchmark.converters", name]
        run, printed = time_command([*program, source, folder / "out", setting], count, env)
    seconds, found = printed.split()[-2:]
    if int(found) != count:
        raise WrongData(printed)
    return replace(run, seconds=float(seconds))


def _tokenizing(bench, sheet, release: str, package: Path, count: int) -> None:
    """Every contender gets the same release of tokenizers, ahead of its environment's own."""
    page_in(source := text(bench.data, count))
    with bench.folder() as folder:
        (folder / "tokenizers").symlink_to(package)
        env, peer = {"PYTHONPATH": folder}, partial(_peer, bench, source, count)
        runs = bench.alternate(
            {
                "mdsfs convert": partial(ours, bench, source, count, env, tokenizer=GPT2),
                "limit: encode_batch alone": partial(peer, "encode_batch", GPT2, env),
                "litdata.optimize": partial(peer, "optimize", GPT2, env),
            }
        )
    title = f"Tokenizing with tokenizers {release}"
    sheet.table(title, "samples", runs)
    mdsfs, alone, litdata = runs.values()
    sheet.figure(f"{title}, against `encode_batch`", speed_ratios(mdsfs, alone), "×", "≥", 0.85)
    sheet.figure("The same against `litdata.optimize`", speed_ratios(mdsfs, litdata), "×", "≥", 1.2)


def measure(bench, sheet):
    count = 8 * bench.sizes.per_shard
    # Release 1 is many times as fast as the 0.22 that transformers 4 needs.
    newest = Path(importlib.util.find_spec("tokenizers").origin).parent
    _tokenizing(bench, sheet, "1", newest, count)
    (older,) = PEERS_PACKAGES.glob("*/site-packages/tokenizers")
    _tokenizing(bench, sheet, "0.22", older, count // 16)

    page_in(source := text(bench.data, count))
    runs = bench.alternate(
        {
            "mdsfs convert": partial(ours, bench, source, count),
            "MDSWriter": partial(_peer, bench, source, count, "mds_writer", "zstd"),
        }
    )
    sheet.table("Converting with no tokenizer", "samples", runs)
    sheet.figure("No tokenizer, against `MDSWriter`", speed_ratios(*runs.values()), "×", "≥", 1.5)
