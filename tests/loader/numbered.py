"""A small dataset whose samples say their own numbers."""

from tests.rig.mds import write_mds

SAMPLES = 101


def numbered(folder, first=0, count=SAMPLES, **options):
    samples = ({"n": first + i, "text": "x" * (i % 5)} for i in range(count))
    return write_mds(folder, {"n": "int", "text": "str"}, samples, per_shard=10, **options)


def indexes(batches):
    return [i for batch in batches for i in batch["__index__"].tolist()]
