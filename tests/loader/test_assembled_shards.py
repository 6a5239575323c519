"""Files in place and joins, below each kind of step, on a small cache whose daemon is killed."""

import json

import numpy as np
import pytest

from mdsfs.formats import file_listing
from tests.rig.mds import write_mds

PLAN = "shuffled/seed=7,window=2"
SHARDS = 7


def tokens(n, length):
    """A sample's first token is its name."""
    return np.arange(n + 1, n + 1 + length + n % 5, dtype=np.uint16)


def read_through_kills(path, size):
    import json
    import os
    import signal
    from pathlib import Path

    top = Path(path).parents[3]
    batches = []
    for step, batch in enumerate(Loader(path, size)):  # noqa: F821
        batches.append(plain(batch))  # noqa: F821
        if step == 3:
            os.kill(json.loads((top / "status.json").read_text())["daemon_pid"], signal.SIGKILL)
    return batches


@pytest.mark.parametrize("kind", ["files", "join"])
def test_every_sample_keeps_its_own_values(kind, tmp_path, faulty, mount, mdsfs, with_torch):
    data, options = tmp_path / "data", {"cache_dir": tmp_path / "cache"}
    if kind == "files":
        count, length, column = SHARDS * file_listing.SHARD_FILES, 8, "data"
        data.mkdir()
        for n in range(count):
            (data / f"{n}").write_bytes(tokens(n, length).tobytes())
        source, name_of = data, lambda row: int(row["path"])
        options |= {"files": True, "column_dtype": "data=uint16"}
    else:
        count, length, column = SHARDS * 50, 200, "input_ids"
        rows = [{"id": n, column: tokens(n, length), "note": f"{n}:" * 9} for n in range(count)]
        first = {"id": "int", column: "ndarray:uint16"}
        write_mds(data / "first", first, rows, per_shard=50, compression="zstd")
        write_mds(data / "notes", {"id": "int", "note": "str"}, rows, per_shard=[120, 7, 223])
        store = faulty(data)
        source, name_of = store / "first", lambda row: int(row["note"].partition(":")[0])
        options |= {"join": (store / "notes").url, "join_on": "id"}
    mdsfs("scan", source, **options)
    largest = max(path.stat().st_size for path in options["cache_dir"].rglob("*.shard"))
    mdsfs("cache", "clear", cache_dir=options["cache_dir"])
    two_windows = 4 * (largest + 4096)
    served = mount(source, cache_size=two_windows, **options)

    selected = served / "select/slice=0:0.9,seed=1" / PLAN
    seen = []
    for batch in with_torch(read_through_kills, str(selected), count // 40):
        for values in zip(*batch.values(), strict=True):
            row = dict(zip(batch, values, strict=True))
            assert row[column].tolist() == tokens(name_of(row), length).tolist()
            seen.append(row["__index__"])
    order = np.load(selected / "order.npy")
    assert sorted(seen) == sorted(order) and len(set(seen)) > 0.8 * count

    served.kill_daemon()
    for place in range(0, len(order), count // 50):
        path = f"samples/{column}/{place // 10_000:06d}/{place:010d}.npy"
        row = json.loads((selected / f"rows/{place // 10_000:06d}/{place:010d}.json").read_bytes())
        assert np.load(selected / path).tolist() == tokens(name_of(row), length).tolist()

    packed = served / "packed/length=64,eos=0" / PLAN
    batches = with_torch(read_through_kills, str(packed), 32)
    found = np.concatenate([batch[column].ravel() for batch in batches])
    truth = np.concatenate([tokens(n, length) for n in range(count)])
    assert np.array_equal(np.sort(found[found > 0]), np.sort(truth))
    status = served.status()
    assert status["restarts"] == 3 and status["evictions"] > 0
