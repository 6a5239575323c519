"""What `mdsfs convert` is measured against. Each prints its seconds without imports, and a count.

Arguments: the contender's name, a folder of JSON Lines, an output folder, and a setting.
"""

import functools
import json
import os
import sys
import time
from pathlib import Path

import numpy as np

CORES = len(os.sched_getaffinity(0))
BATCH = 1000


def _records(path: Path):
    with path.open("rb") as file:
        yield from map(json.loads, file)


@functools.cache
def _encoder(path: str):
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_file(path)
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    return functools.partial(tokenizer.encode_batch, add_special_tokens=False)


def encode_batch(files, output, tokenizer):
    """On all cores, with the texts already in memory, and without ever looking at an id."""
    texts = [record["text"] for path in files for record in _records(path)]
    encode = _encoder(tokenizer)
    yield
    yield sum(len(encode(texts[start : start + BATCH])) for start in range(0, len(texts), BATCH))


def _tokenized(tokenizer: str, path: str):
    records = list(_records(Path(path)))
    for start in range(0, len(records), BATCH):
        batch = records[start : start + BATCH]
        encoded = _encoder(tokenizer)([record["text"] for record in batch])
        for record, one in zip(batch, encoded, strict=True):
            ids = np.from_dlpack(one.ids_dlpack) if hasattr(one, "ids_dlpack") else one.ids
            yield {"id": record["id"], "input_ids": np.array(ids, np.uint16)}


def optimize(files, output, tokenizer):
    import litdata

    os.environ["DATA_OPTIMIZER_CACHE_FOLDER"] = f"{output}-chunks"
    os.environ["DATA_OPTIMIZER_DATA_CACHE_FOLDER"] = f"{output}-inputs"
    yield
    litdata.optimize(
        functools.partial(_tokenized, tokenizer),
        list(map(str, files)),
        output,
        chunk_bytes="64MB",
        compression="zstd",
        num_workers=CORES,
        start_method="fork",
    )
    chunks = json.loads(Path(output, "index.json").read_text())["chunks"]
    yield sum(chunk["chunk_size"] for chunk in chunks)


def mds_writer(files, output, compression):
    from streaming import MDSWriter

    settings = {"compression": None if compression == "none" else compression}
    yield
    with MDSWriter(
        out=output, columns={"id": "int", "text": "str"}, hashes=["xxh3_64"], **settings
    ) as writer:
        for path in files:
            for record in _records(path):
                writer.write(record)
    yield sum(shard["samples"] for shard in writer.shards)


if __name__ == "__main__":
    name, folder, *rest = sys.argv[1:]
    steps = globals()[name](sorted(Path(folder).iterdir()), *rest)
    next(steps)
    start = time.monotonic()
    count = next(steps)
    print("\n", time.monotonic() - start, count)
