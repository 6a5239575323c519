import json
import os

import pytest

from tests.rig.corpus import Corpus
from tests.rig.environment import wait_until
from tests.rig.mds import read_index, write_mds
from tests.views.flat import with_tree


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_joined_sources_show_as_one_raw_dataset(tmp_path, compression):
    columns = {"n": "int", "text": "str", "x": "ndarray:uint8:2,2", "y": "mine"}
    rows = [{"n": i, "text": "é" * i, "x": [[i, 0], [0, i]], "y": b"y" * i} for i in range(90)]
    settings = {"compression": compression, "keep_raw": True, "hashes": ["sha1", "xxh64"]}
    sources = [
        write_mds(tmp_path / "a", columns, rows, per_shard=[50, 0, 40], **settings),
        write_mds(tmp_path / "b", {"text": "str"}, rows, per_shard=90, **settings),
    ]
    entries, raws = [], []
    for source in sources:
        for entry in read_index(source):
            path = source / entry["raw_data"]["basename"]
            raws.append(path.read_bytes())
            if compression:
                path.unlink()
            entry["raw_data"]["basename"] = f"shard.{len(entries):06d}.mds"
            entries.append(entry | {"compression": None, "zip_data": None, "size_limit": None})

    async def check(tree):
        assert tree["mds/index.json"].size_now() is None
        assert json.loads(await tree.read("mds/index.json")) == {"shards": entries, "version": 2}
        assert [tree[f"mds/{k}"].size_now() for k in range(4)] == [*map(len, raws)]
        for k, raw in enumerate(raws):
            await tree.check(f"mds/{k}", raw)

    with_tree(check, sources, tmp_path / "cache", column_dtype={"y": "uint8"})


def test_range_reads_fetch_only_the_stretch(tmp_path, faulty):
    store = faulty(Corpus(shards=2, per_shard=200).write(tmp_path / "data", compression=None))
    raw = (store.folder / "shard.00001.mds").read_bytes()

    async def check(tree):
        assert await tree["mds/1"].read(300_001, 100_000) == raw[300_001:400_001]

    with_tree(check, store, tmp_path / "cache", range_reads=True)
    assert sum(get.sent for get in store.gets()) < 110_000


def test_stat_fetches_nothing_and_reading_in_order_prefetches(tmp_path, faulty, mount):
    store = faulty(Corpus(shards=9, per_shard=20).write(tmp_path / "data", keep_raw=True))
    m = mount(store, prefetch_shards=2)
    names = [f"shard.{k:06d}.mds" for k in range(9)]
    raws = [(store.folder / f"shard.{k:05d}.mds").read_bytes() for k in range(9)]
    assert sorted(os.listdir(m / "mds")) == ["index.json", *names]
    assert [(m / "mds" / name).stat().st_size for name in names] == [*map(len, raws)]
    assert len(json.loads((m / "mds/index.json").read_bytes())["shards"]) == 9
    tars = sorted((m / "tar").iterdir())
    assert [tar.name for tar in tars] == [f"{k:06d}.tar" for k in range(9)]
    assert all(tar.stat().st_size > len(raw) for tar, raw in zip(tars, raws, strict=True))
    assert not store.gets()

    assert (m / "mds" / names[0]).read_bytes() == raws[0]
    wait_until(lambda: store.gets("shard.00002.*"), "a prefetch behind mds/")
    tars[1].read_bytes()
    wait_until(lambda: store.gets("shard.00003.*"), "a prefetch behind tar/")
    (m / "tokens/input_ids/shards/000002.bin").read_bytes()
    wait_until(lambda: store.gets("shard.00004.*"), "a prefetch behind tokens/")
    assert len(store.gets()) == 5
