"""Datasets to scan, and their tokens."""

from tests.rig.mds import write_index, write_shard

ALL_BIN = "tokens/input_ids/all.bin"


def write_specimen(folder):
    columns = {"ids": "ndarray:int32", "n": "int", "text": "str"}
    first = [{"ids": [5, -2, 70_000], "n": 0, "text": "één"}, {"ids": [], "n": 1, "text": ""}]
    entries = [
        write_shard(folder, "0.mds", columns, first),
        write_shard(folder, "1.mds", columns, []),
        write_shard(folder, "2.mds", {"text": "str"}, [{"text": "alone"}]),
        write_shard(folder, "3.mds", columns, [{"ids": b"\x04\x09", "n": 3, "text": "bad"}]),
    ]
    return write_index(folder, entries)


def flat(corpus, samples=None):
    return b"".join(corpus.tokens(i).tobytes() for i in samples or range(len(corpus)))


async def all_bin(tree):
    return await tree.read(ALL_BIN)
