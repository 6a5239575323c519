"""Compares the first epoch of mdsfs, mosaicml-streaming and litdata on one dataset.

An order depends on the shards' sample counts alone, so a sample here is just its own number.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

from tests.rig.environment import enter_safe_environment
from tests.rig.mds import write_mds
from tests.rig.mounts import Mount
from tests.rig.peers import Peers

BATCH = 256
PLANS = ["window=1", "window=8", "window=32"]

PEERS = """
    import sys

    import numpy as np
    import litdata
    import streaming
    from litdata.streaming import Cache

    folder, total, per_shard, batch = sys.argv[1], *map(int, sys.argv[2:])

    class Numbers(streaming.StreamingDataset):
        # Its own loop and threads would spend minutes on reading; only the order is wanted.
        _prepare_thread = _ready_thread = lambda self, iterator: iterator.on_exit()

        def _each_sample_id(self, iterator):
            iterator.on_exit()
            return iterator.sample_ids[iterator.sample_ids >= 0]

        def __getitem__(self, number):
            return number

    mosaic = Numbers(local=f"{folder}/mds", shuffle=True, batch_size=batch)
    np.save(f"{folder}/mosaicml-streaming.npy", np.fromiter(mosaic, np.int64))

    cache = Cache(f"{folder}/chunks", chunk_size=per_shard)
    for number in range(total):
        cache[number] = number
    cache.done()
    cache.merge()
    lit = litdata.StreamingDataset(f"{folder}/chunks", shuffle=True)
    np.save(f"{folder}/litdata.npy", np.fromiter(lit, np.int64))
    print(streaming.__version__, litdata.__version__)
"""


def measure(order: np.ndarray, per_shard: int) -> tuple[float, float, float, int]:
    """Shards a batch, neighbours still adjacent, neighbours in one batch, and shards in use."""
    assert np.array_equal(np.sort(order), np.arange(len(order)))
    batches = (order // per_shard)[: len(order) // BATCH * BATCH].reshape(-1, BATCH)
    positions = order.argsort()
    by_shard = positions.reshape(-1, per_shard)
    begun, ended = by_shard.min(axis=1), by_shard.max(axis=1)
    return (
        np.mean([len(set(batch)) for batch in batches.tolist()]),
        np.mean(np.abs(np.diff(positions)) == 1),
        np.mean(np.diff(positions // BATCH) == 0),
        max(np.count_nonzero((begun <= moment) & (moment <= ended)) for moment in begun),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shards", type=int, default=89)
    parser.add_argument("--per-shard", type=int, default=12_000)
    shards, per_shard = vars(parser.parse_args()).values()
    total = shards * per_shard
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        enter_safe_environment(folder)
        samples = ({"number": number} for number in range(total))
        source = write_mds(folder / "mds", {"number": "int"}, samples, per_shard=per_shard)
        with Mount(folder / "mount", source) as mount:
            orders = {
                f"mdsfs, `{plan}`": np.load(mount / f"shuffled/seed=0,{plan}/order.npy")
                for plan in PLANS
            }
        printed = Peers().run(PEERS, folder, total, per_shard, BATCH, timeout=1800)
        for peer, version in zip(
            ("mosaicml-streaming", "litdata"), printed.split()[-2:], strict=True
        ):
            orders[f"{peer} {version}"] = np.load(folder / f"{peer}.npy")
    orders["a uniform shuffle"] = np.random.default_rng(0).permutation(total)

    print("| Order | Shards in a batch | Neighbours adjacent | Neighbours in one batch ", end="")
    print("| Shards in use |\n|---|--:|--:|--:|--:|")
    for name, order in orders.items():
        drawn, adjacent, together, in_use = measure(order, per_shard)
        print(f"| {name} | {drawn:.1f} | {adjacent:.4%} | {together:.3%} | {in_use} |")


if __name__ == "__main__":
    main()
