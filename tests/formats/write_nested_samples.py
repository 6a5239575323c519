"""Runs among the peers: `write_nested_samples.py FOLDER COUNT`.

Writes datasets of random nested samples with the real litdata into FOLDER, and pickles what its
reader gives for each sample beside them.
"""

import pickle
import random
import sys
from pathlib import Path

from litdata import StreamingDataset
from litdata.streaming import item_loader
from litdata.streaming.writer import BinaryWriter

root, rng = Path(sys.argv[1]), random.Random(0)

LEAVES = [
    lambda: rng.randbytes(rng.randrange(4)),
    lambda: rng.randbytes(rng.randrange(4)),
    lambda: rng.choice(["", "é", 'a"b']),
    lambda: rng.choice([0, -7, 2**40]),
    lambda: rng.choice([0.5, -1e300]),
    lambda: rng.random() < 0.5,
]


def maker(depth, kind=None):
    """Returns a function that makes values of one random type, some of them None."""
    kind = kind or rng.choice(
        ["leaf"] * 5 + ["dict", "dict", "list", "list", "list", "tuple"] * bool(depth)
    )
    parts = [maker(depth - 1) for _ in range(rng.randint(1, 3))] if kind != "leaf" else []
    leaf, nulls, gaps = rng.choice(LEAVES), rng.choice([0, 0, 0, 0.3]), rng.choice([0, 0, 0.3])
    lengths = rng.choice([[2], [0, 1, 2, 3]])

    def make(nulls=nulls):
        if rng.random() < nulls:
            return None
        if kind == "dict":
            return {key: part() for key, part in zip("abc", parts) if rng.random() >= gaps}  # noqa: B905
        if kind == "list":
            return [parts[0]() for _ in range(rng.choice(lengths))]
        return tuple(part() for part in parts) if kind == "tuple" else leaf()

    return make


def write(name, samples, has_arrow=True, **settings):
    item_loader._PYARROW_AVAILABLE = has_arrow
    writer = BinaryWriter(str(root / name), chunk_size=3, **settings)
    for row, sample in enumerate(samples):
        writer[row] = sample
    writer.done()
    writer.merge()
    item_loader._PYARROW_AVAILABLE = True
    dataset = StreamingDataset(str(root / name))
    read[name] = [dataset[row] for row in range(len(samples))]


read = {}
ragged = [[b"a", b"b"], [b"c"], [], [b"d", b"e", b"f"]]
write("frames", [{"name": "v", "frames": frames} for frames in ragged])
write("images", [{"id": 1, "images": [{"bytes": f, "path": None} for f in row]} for row in ragged])
write("no-arrow", [{"frames": [b"a", bytes([row])], "name": "v"} for row in range(4)], False)
write("ids", [{"ids": [row, 7][: row + 1]} for row in range(4)], False)
write("bare-ids", [[row, 7] for row in range(4)])
for number in range(int(sys.argv[2])):
    make = maker(3, rng.choice(["dict"] * 8 + ["list", "tuple"]))
    samples, has_arrow = [make(nulls=0) for _ in range(6)], rng.random() < 0.8
    try:
        write(f"random-{number}", samples, has_arrow, compression=rng.choice([None, "zstd"]))
    except Exception:
        continue  # litdata cannot write these samples, or cannot read them back.
(root / "read.pickle").write_bytes(pickle.dumps(read))
