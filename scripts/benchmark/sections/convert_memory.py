"""The memory that `mdsfs convert` takes to tokenize one large file."""

import zstandard

from scripts.benchmark.sections.convert import ours, text
from tests.convert.datasets import GPT2


def measure(bench, sheet):
    count = 8 * bench.sizes.per_shard
    lines = b"".join(path.read_bytes() for path in text(bench.data, count).iterdir())
    frame, copies = zstandard.compress(lines, 1), 16
    with bench.folder() as folder:
        # Compressed, so that it cannot be cut into sections.
        with (source := folder / "large.jsonl.zst").open("wb") as file:
            file.writelines([frame] * copies)
        run = ours(bench, source, count * copies, tokenizer=GPT2)
    title = f"Converting one file of {len(lines) * copies / 1e9:.1f} GB, its largest process"
    sheet.figure(title, [run.memory], "MiB", "≤", 500)
