"""`parquet/`, held against what the writer was given and against `rows/`."""

import base64
import errno
import io
import json
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import trio

from mdsfs.errors import CacheError, MalformedError, MdsfsError
from tests.formats.specimens import chunk, pytree, write_litdata, write_specimens
from tests.rig import patches
from tests.rig.corpus import Corpus
from tests.rig.docs import code_blocks
from tests.rig.environment import wait_until
from tests.rig.mds import write_index, write_mds, write_shard
from tests.rig.usage import disk_use
from tests.views.flat import with_tree

CORPUS = Corpus(shards=6, per_shard=40)


def table_of(content):
    return pq.read_table(io.BytesIO(content), use_threads=False)


def with_parquet(work, sources, cache, **options):
    async def run(tree):
        try:
            return await work(tree)
        finally:
            tree.context.nursery.cancel_scope.cancel()

    results = []
    with_tree(lambda tree: keep(results, run(tree)), sources, cache, **options)
    return results[0]


async def keep(results, result):
    results.append(await result)


def assert_corpus(content, shard, corpus=CORPUS):
    samples = range(shard * corpus.per_shard, (shard + 1) * corpus.per_shard)
    assert table_of(content).to_pydict() == {
        "__index__": list(samples),
        "id": [corpus.name(i) for i in samples],
        "input_ids": [corpus.tokens(i).tolist() for i in samples],
    }


def workers(mount):
    commands = {pid: Path(f"/proc/{pid}/cmdline").read_bytes() for pid in mount.pids}
    return [pid for pid, command in commands.items() if b"parquet.worker" in command]


COLUMNS = {
    "__index__": "int8",
    "any": "ndarray",
    "big": "uint64",
    "blob": "bytes",
    "grid": "ndarray:int16:2,3",
    "half": "float16",
    "meta": "json",
    "text": "str",
    "tokens": "ndarray:uint16",
}


def sample(i):
    return {
        "__index__": -i,
        "any": np.arange(i, i + 4, dtype=("uint8", "float32", "int64")[i % 3]).reshape(2, 2),
        "big": 2**64 - 1 - i,
        "blob": b"\xff\0" * i,
        "grid": np.arange(6).reshape(2, 3) - i,
        "half": i / 4,
        "meta": {"i": [i, None]},
        "text": "é\0" * i,
        "tokens": np.arange(i),
    }


def expected_row(i):
    given = sample(i)
    lists = {name: given[name].ravel().tolist() for name in ("any", "tokens")}
    other = {"grid": given["grid"].tolist(), "meta": json.dumps(given["meta"]), "extra": None}
    return given | lists | other | {"__index__": i, "__index___": -i}


def test_the_four_readers_take_the_folder_as_it_is(tmp_path, faulty, mount, peers):
    data = tmp_path / "data"
    entries = [
        write_shard(data, "0.mds", COLUMNS, []),
        write_shard(data, "1.mds", COLUMNS, map(sample, range(4))),
        write_shard(data, "2.mds", COLUMNS, []),
        write_shard(data, "3.mds", COLUMNS, map(sample, range(4, 7))),
        write_shard(data, "4.mds", {"extra": "str"}, [{"extra": "only"}]),
    ]
    store = faulty(write_index(data, entries))
    m = mount(store)
    names = [f"{n:06d}.parquet" for n in (1, 3, 4)]
    assert sorted(os.listdir(m / "parquet")) == names and not store.gets() and not workers(m)

    truth = [expected_row(i) for i in range(7)]
    truth.append(dict.fromkeys(truth[0]) | {"__index__": 7, "extra": "only"})
    tables = [table_of((m / "parquet" / name).read_bytes()) for name in names]
    assert [row for table in tables for row in table.to_pylist()] == truth
    assert len({table.schema for table in tables}) == 1
    assert str(tables[0].schema.field("tokens").type.value_type) == "uint16"

    (manual,) = code_blocks("docs/inspecting.md", "python", "Parquet")
    report = """
import json, pyarrow
whole = datasets.load_dataset("parquet", data_dir="/mnt/corpus/parquet", split="train")
frame["big"] = pandas.read_parquet("/mnt/corpus/parquet", dtype_backend="pyarrow")["big"]
print(json.dumps([
    [dict(zip(relation.columns, row)) for row in relation.fetchall()],
    lazy_frame.collect().to_dicts(),
    pyarrow.Table.from_pandas(frame).to_pylist(),
    list(stream),
    whole.to_list(),
], default=bytes.hex))
"""
    found = peers.json((manual + report).replace("/mnt/corpus", os.fspath(m)))
    as_text = json.loads(json.dumps(truth, default=bytes.hex))
    parsed = [row | {"meta": json.loads(row["meta"] or "null")} for row in as_text]
    assert found == [as_text] * 3 + [parsed] * 2


def test_every_encoding_of_both_formats_agrees_with_rows(tmp_path):
    async def check(tree):
        rows = table_of(await tree.read("parquet/0")).to_pylist()
        assert [row.pop("__index__") for row in rows] == [*range(tree.context.dataset.num_samples)]
        for n, row in enumerate(rows):
            truth = json.loads(await tree.read(f"rows/{n}"))
            assert row.keys() == truth.keys()
            for name, value in row.items():
                kind = tree.context.dataset.columns[name].encoding
                if isinstance(value, list):
                    np.testing.assert_array_equal(np.ravel(value), np.ravel(truth[name]))
                elif isinstance(value, bytes):
                    assert value == await tree.read(f"values/{name}/{n}"), name
                    assert kind.extension == "tar" or value == base64.b64decode(truth[name])
                elif isinstance(value, str) and kind.extension == "json":
                    assert repr(json.loads(value)) == repr(truth[name]), name
                else:
                    assert type(truth[name])(value) == truth[name], name

    for folder in write_specimens(tmp_path):
        if folder.name in ("mds", "batch", "tokens", "arrow"):
            with_parquet(check, folder, tmp_path / "cache")


def test_complex_numbers_and_truth_values(tmp_path):
    values = np.array([1 + 2j, -3j], "<c8").tobytes(), b"\1\0\1", b"\1"
    formats = ["no_header_numpy:11", "no_header_numpy:13", "bool"]
    data = write_litdata(tmp_path / "data", [0, 0, 0], formats, chunk(pytree(*values)), 1)
    content = with_parquet(lambda tree: tree.read("parquet/0"), data, tmp_path / "cache")
    assert table_of(content).to_pylist() == [
        {"__index__": 0, "0": [[1, 2], [0, -3]], "1": [True, False, True], "2": True}
    ]


def test_sources_that_store_tokens_differently_share_one_type(tmp_path):
    stored = {"bytes": np.array([1, 70_000], "<u4").tobytes(), "ndarray:uint16": [2, 65_535]}
    sources = [write_mds(tmp_path / e[:5], {"t": e}, [{"t": value}]) for e, value in stored.items()]

    async def read(tree):
        return [table_of(await tree.read(f"parquet/{shard}"))["t"] for shard in (0, 1)]

    columns = with_parquet(read, sources, tmp_path / "cache", column_dtype={"t": "uint32"})
    assert [column.to_pylist() for column in columns] == [[[1, 70_000]], [[2, 65_535]]]
    assert {str(column.type.value_type) for column in columns} == {"uint32"}


def test_a_value_that_cannot_be_shown_fails_its_file_alone(tmp_path):
    columns = {"any": "ndarray", "ids": "ndarray:int32", "text": "str"}
    good = {"any": np.array([2**53, -1]), "ids": [1], "text": "fine"}
    bad = {"any": np.array([2**53 + 1]), "ids": b"\x04\x09", "text": b"\xff"}
    rows = [row for name in bad for row in (good, good | {name: bad[name]})] + [good]
    data = write_mds(tmp_path / "data", columns, rows, per_shard=2)

    async def check(tree):
        for n, name in enumerate(bad):
            with pytest.raises(MalformedError, match=f"{n}: .*'{name}' of sample {2 * n + 1}"):
                await tree.read(f"parquet/{n}")
        return table_of(await tree.read("parquet/3"))["any"].to_pylist()

    assert with_parquet(check, data, tmp_path / "cache") == [[2**53, -1]]
    assert not [*tmp_path.rglob("*.part")]


def test_a_large_shard_has_several_row_groups_and_a_small_cache_says_so(tmp_path):
    draw = np.random.default_rng(0)
    rows = [{"noise": draw.bytes(size)} for size in (3 << 20, 0, 9 << 20, 5, 1 << 20)]
    data = write_mds(tmp_path / "data", {"noise": "bytes"}, rows, compression="zstd")
    content = with_parquet(lambda tree: tree.read("parquet/0"), data, tmp_path / "cache")
    assert pq.ParquetFile(io.BytesIO(content)).num_row_groups == 3
    assert table_of(content)["noise"].to_pylist() == [row["noise"] for row in rows]

    async def check(tree):
        with trio.fail_after(60), pytest.raises(CacheError, match="do not fit in the cache"):
            await tree.read("parquet/0")

    with_parquet(check, data, tmp_path / "small", cache_size=16 << 20)


def test_files_keep_to_the_budget_and_are_made_again_alike(tmp_path, faulty, mount, mdsfs):
    store, cache = faulty(CORPUS.write(tmp_path / "data")), tmp_path / "cache"
    m, peak, done = mount(store, cache_dir=cache, cache_size="560K"), [0], threading.Event()

    def watch():
        while not done.wait(0.005):
            peak.append(disk_use(cache))

    def read(shard):
        with (m / f"parquet/{shard:06d}.parquet").open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            return file.read()

    with ThreadPoolExecutor(4) as pool, (m / "parquet/000000.parquet").open("rb") as kept:
        pool.submit(watch)
        try:
            contents = list(pool.map(read, range(6)))
            assert "(Parquet files)" in mdsfs("cache", "list", cache_dir=cache).stdout
            mdsfs("cache", "clear", cache_dir=cache)
            os.posix_fadvise(kept.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            assert kept.read() == contents[0]
        finally:
            done.set()
    for shard, content in enumerate(contents):
        assert_corpus(content, shard)
    assert 200 << 10 < max(peak) <= 560 << 10 and m.status()["evictions"]


def test_a_cached_file_serves_the_next_mount_unless_it_or_its_shard_changed(tmp_path):
    data, cache = CORPUS.write(tmp_path / "data", None), tmp_path / "cache"

    async def read(tree):
        return [await tree.read(f"parquet/{shard}") for shard in range(3)]

    with_parquet(read, data, cache)
    paths = sorted(cache.rglob("*.shard"))
    kept = paths[0].stat().st_mtime_ns
    with paths[1].open("r+b") as damaged:
        damaged.seek(100)
        damaged.write(b"damage")
    other = Corpus(shards=6, per_shard=40, seed=1)
    (other.write(tmp_path / "other", None) / "shard.00002.mds").replace(data / "shard.00002.mds")
    for shard, content in enumerate(with_parquet(read, data, cache)):
        assert_corpus(content, shard, other if shard == 2 else CORPUS)
    assert paths[0].stat().st_mtime_ns == kept


def test_a_file_that_comes_out_differently_is_eio_only_for_those_who_have_it_open(tmp_path, mount):
    m = mount(CORPUS.write(tmp_path / "data"), patch=[])
    path, closed = m / "parquet/000001.parquet", m / "parquet/000002.parquet"
    before = path.read_bytes()
    assert_corpus(closed.read_bytes(), 2)
    with path.open("rb", 0) as opened:
        m.kill_daemon()
        os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        assert opened.read() == before
        m.patch_daemons(patches.rename_parquet_columns)
        m.kill_daemon()
        os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        with pytest.raises(OSError) as raised:
            os.pread(opened.fileno(), 100, 0)
        assert raised.value.errno == errno.EIO
        for again in (path, closed):
            after = again.read_bytes()
            assert table_of(after).column_names == ["__index__", "id2", "input_ids2"]
            assert again.stat().st_size == len(after)
    assert "came out differently" in m.log and path.name in os.listdir(m / "parquet")


def test_a_stuck_or_killed_writer_holds_up_no_other_read(tmp_path, mount):
    m = mount(CORPUS.write(tmp_path / "data"))
    made = (m / "parquet/000000.parquet").read_bytes()
    (worker,) = workers(m)
    assert b"arrow" not in Path(f"/proc/{m.daemon_pid}/maps").read_bytes()
    os.kill(worker, signal.SIGSTOP)
    with ThreadPoolExecutor(1) as pool:
        stuck = pool.submit((m / "parquet/000001.parquet").read_bytes)
        try:
            wait_until(lambda: [*Path(m.status()["cache_dir"]).rglob("70617271*.part")])
            for i in (45, 200):
                assert m.value("input_ids", i).read_bytes() == CORPUS.tokens(i).tobytes()
            assert (m / "parquet/000000.parquet").read_bytes() == made and not stuck.done()
        finally:
            os.kill(worker, signal.SIGKILL)
        assert_corpus(stuck.result(), 1)
    (worker,) = workers(m)
    m.kill_daemon()
    wait_until(lambda: "Z" in state_of(worker), "the writer to follow its daemon")


def state_of(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except OSError:
        return "Z"


def test_without_pyarrow_the_message_names_the_extra(tmp_path, monkeypatch):
    (tmp_path / "hidden").mkdir()
    (tmp_path / "hidden/pyarrow.py").write_text("raise ModuleNotFoundError('no pyarrow')")
    monkeypatch.syspath_prepend(tmp_path / "hidden")

    async def check(tree):
        with pytest.raises(MdsfsError, match=r"mdsfs\[arrow\].*pip install pyarrow"):
            await tree.read("parquet/0")

    with_parquet(check, CORPUS.write(tmp_path / "data"), tmp_path / "cache")
