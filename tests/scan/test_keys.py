"""`mdsfs scan --key` and `keys/`. fixture/version-1.scan.keys is of `write_specimen`, and stays."""

import errno
import hashlib
import json
import os
import random
import shutil
import struct
import subprocess
import tracemalloc
from collections import Counter
from pathlib import Path

import pytest
import trio
import xxhash

from mdsfs.errors import DamagedError
from mdsfs.scan import key_sort, keys
from mdsfs.scan.file_format import KEYS_MAGIC, ScanFile
from mdsfs.scan.key_sort import Duplicates, entries_of, sorted_frames
from tests.rig.corpus import Corpus
from tests.rig.environment import wait_until
from tests.rig.mds import write_index, write_mds, write_shard
from tests.scan.specimens import write_specimen
from tests.views.flat import scan, with_tree

FIXTURE = Path(__file__).parent / "fixture" / "version-1.scan.keys"
CORPUS = Corpus(shards=4, per_shard=100)


def hashed(value):
    return "%%" + hashlib.sha256(value.encode()).hexdigest()


NAMES = {
    "plain": "plain",
    "Plain": "Plain",
    "https://a.example/b?c=d e": "https:%2F%2Fa.example%2Fb?c=d e",
    "": "%",
    ".": "%2E",
    "..": "%2E.",
    "100%": "100%25",
    "a\0b\n\x1b\x9b": "a%00b%0A%1B%C2%9B",
    "één 文": "één 文",
    "x" * 255: "x" * 255,
    "x" * 256: hashed("x" * 256),
    "/" * 85: "%2F" * 85,
    "/" * 86: hashed("/" * 86),
    hashed("x" * 256): "%25%25" + hashed("x" * 256)[2:],
}


async def find(tree, column, *names):
    await tree["keys"].refresh()
    return [await tree[f"keys/{column}"].links.find(name) for name in names]


def test_every_kind_of_value_has_its_link(tmp_path, mdsfs, mount):
    data, cache = tmp_path / "data", tmp_path / "cache"
    columns = {"a/url": "str", "n": "int", "big": "uint64", "score": "float32"}
    rows = [
        {"a/url": url, "n": n - 3, "big": 2**64 - 1 - n % 10, "score": 0}
        for n, url in enumerate(NAMES)
    ]
    entries = [
        write_shard(data, "0.mds", {"other": "str"}, [{"other": "plain"}]),
        write_shard(data, "1.mds", columns, []),
        write_shard(data, "2.mds", columns, rows[:5]),
        write_shard(data, "3.mds", columns, rows[5:]),
    ]
    write_index(data, entries)
    for wrong, message in (("score", "it is 'float32'"), ("N", "no such column")):
        refused = mdsfs("scan", data, key=wrong, cache_dir=cache, check=False)
        assert refused.returncode == 2 and message in refused.stderr and "'n'" in refused.stderr
    said = mdsfs("scan", data, "--key=a/url", "--key=n", "--key=big", cache_dir=cache).stdout
    assert "indexed 'n': no duplicates" in said
    assert "'big': 4 duplicates (sample 11 repeats 1, sample 12 repeats 2, " in said

    m = mount(data, cache_dir=cache)
    assert sorted(os.listdir(m / "keys")) == ["a%2Furl", "big", "n"]
    for n, (url, name) in enumerate(NAMES.items()):
        assert json.loads((m / "keys/a%2Furl" / name).read_bytes())["a/url"] == url
        link = m / f"keys/n/{n - 3}"
        assert link.is_symlink() and link.samefile(m / f"rows/000000/{n + 1:010d}.json")
    assert os.readlink(m / f"keys/big/{2**64 - 1}") == "../../rows/000000/0000000001.json"
    assert os.listdir(m / "keys/n") == []
    absent = ["n/11", "n/01", "n/+1", "n/1.0", "a%2Furl/PLAIN", "a%2Furl/%70lain", "a%2Furl/%2e"]
    for name in [*absent, f"a%2Furl/{hashed('plain')}", "a%2Furl/\udcff", "score", "other/plain"]:
        with pytest.raises(OSError) as raised:
            os.lstat(m / "keys" / name)
        assert raised.value.errno == errno.ENOENT, name


def test_a_hash_collision_never_gives_another_sample(tmp_path, monkeypatch):
    monkeypatch.setattr(keys, "key_hash", lambda name: bytes([1 + name[-1] % 2]) * 11)
    data = Corpus(shards=3, per_shard=10).write(tmp_path / "data")
    scan(data, tmp_path / "cache", keys=["id"])

    async def check(tree):
        return await find(tree, "id", *map(CORPUS.name, (0, 7, 28, 29, 30, 31)))

    assert with_tree(check, data, tmp_path / "cache") == [0, 7, 28, 29, None, None]


def test_parts_share_the_index_and_a_lookup_fetches_one_shard(tmp_path, faulty, minio):
    store = faulty(CORPUS.write(tmp_path / "data"))
    shared = {"scan_file": str(tmp_path / "shared" / "scan")}
    for part in (1, 2):
        scan(store, tmp_path / f"{part}", (part, 2), **shared)
    # The scan is complete and its parts lie about, yet each machine reads only its share.
    first = scan(store, tmp_path / "1", (1, 2), ["id"], **shared)
    assert (first.shards_read, first.missing_parts) == (2, [2])
    last = scan(store, tmp_path / "2", (2, 2), ["id"], **shared)
    assert (last.shards_read, last.keys["id"].count) == (2, 0)
    before = (tmp_path / "shared/scan.keys").stat()
    assert scan(store, tmp_path / "3", keys=["id"], **shared).shards_read == 0
    assert os.path.samestat(before, (tmp_path / "shared/scan.keys").stat())
    store.requests.clear()

    async def check(tree):
        await tree["keys"].refresh()
        assert not [*(tmp_path / "node").rglob("*.keys")], "a listing must not copy the index"
        return await find(tree, "id", CORPUS.name(250), "absent")

    assert with_tree(check, store, tmp_path / "node", **shared) == [250, None]
    assert [get.name for get in store.gets()] == ["shard.00002.mds.zstd"]

    source = minio.upload(store.folder)
    in_s3 = {"scan_file": f"{source.url}.scan"}
    scan(source, tmp_path / "4", keys=["id"], **in_s3)
    for offline in (False, True):
        found = with_tree(
            lambda tree: find(tree, "id", CORPUS.name(399)),
            *(source, tmp_path / "5"),
            **in_s3 | {"offline": offline},
        )
        assert found == [399]


def test_a_live_mount_gains_a_second_column_and_keeps_the_first(tmp_path):
    rows = [{"a": f"a{n}", "b": n} for n in range(5)]
    data, cache = write_mds(tmp_path / "data", {"a": "str", "b": "int"}, rows), tmp_path / "cache"
    scan(data, cache, keys=["a"])

    async def check(tree):
        assert await find(tree, "a", "a1") == [1]
        await trio.to_thread.run_sync(lambda: scan(data, cache, keys=["b"]))
        return await find(tree, "b", "2") + await find(tree, "a", "a3")

    assert with_tree(check, data, cache) == [2, 3]


def test_damage_is_an_error_and_never_a_missing_key(tmp_path):
    data, cache = CORPUS.write(tmp_path / "data"), tmp_path / "cache"
    scan(data, cache, keys=["id"])
    (path,) = cache.rglob("*.scan.keys")
    content = bytearray(path.read_bytes())
    content[content.rindex(keys.key_hash(CORPUS.name(9).encode()))] ^= 1
    path.write_bytes(content)

    async def check(tree):
        with pytest.raises(DamagedError, match=r"key index is damaged.*--key id"):
            await find(tree, "id", CORPUS.name(9))
        assert (await trio.to_thread.run_sync(scan, data, cache)).shards_read == 0
        return await find(tree, "id", CORPUS.name(9))

    assert with_tree(check, data, cache) == [9]


def test_an_index_of_other_shards_is_not_used(tmp_path, caplog):
    data, cache = CORPUS.write(tmp_path / "data", None), tmp_path / "cache"
    scan(data, cache, keys=["id"])
    (path,) = cache.rglob("*.scan.keys")
    outdated = path.read_bytes()
    other = Corpus(shards=4, per_shard=100, seed=1)
    (other.write(tmp_path / "other", None) / "shard.00001.mds").replace(data / "shard.00001.mds")
    assert scan(data, cache).shards_read == 1
    names = CORPUS.name(150), other.name(150)
    assert with_tree(lambda tree: find(tree, "id", *names), data, cache) == [None, 150]
    path.write_bytes(outdated)  # As after a scan by a release that knows no keys.

    async def columns(tree):
        await tree["keys"].refresh()
        return [*tree["keys"].children]

    assert with_tree(columns, data, cache) == [] and "of other shards" in caplog.text


def sort(hashes, folder, per_shard):
    duplicates = Duplicates()
    starts = range(0, len(hashes), per_shard)
    shards = (entries_of(b"".join(hashes[n : n + per_shard]), n) for n in starts)
    return sorted_frames(shards, folder, duplicates), duplicates


def payloads(data, at=0):
    while at < len(data):
        size, checksum = struct.unpack_from("<QQ", data, at)
        payload = data[at + 16 : at + 16 + size]
        assert xxhash.xxh3_64_intdigest(payload) == checksum
        at += 16 + size
        yield payload


@pytest.mark.parametrize(("count", "distinct"), [(0, 1), (512, 512), (3000, 2), (3001, 2000)])
def test_sorting_in_many_passes_agrees_with_sorted(tmp_path, monkeypatch, count, distinct):
    monkeypatch.setattr(key_sort, "RUN_ENTRIES", 128)
    monkeypatch.setattr(key_sort, "RUNS_AT_ONCE", 3)
    draw = random.Random(count)
    # numpy strips zeros from the end of a byte string, so there are plenty.
    pool = [bytes(draw.choices((0, 0, 1, 255), k=10)) + b"\0" for _ in range(distinct)]
    hashes = [*draw.choices(pool, k=count), keys.NO_KEY]
    frames, duplicates = sort(hashes, tmp_path, 77)
    blocks = [*payloads(b"".join(frames))]
    kept = [(h, n) for n, h in enumerate(hashes) if h != keys.NO_KEY]
    assert b"".join(blocks) == b"".join(h + n.to_bytes(5, "big") for h, n in sorted(kept))
    assert {len(block) for block in blocks[:-1]} <= {4096}
    assert duplicates.count == sum(n - 1 for n in Counter(h for h, _ in kept).values())
    repeats = [n for h, n in kept if hashes.index(h) < n]
    assert [sample for sample, _ in duplicates.examples] == repeats[:3]
    assert all(a > b and hashes[a] == hashes[b] for a, b in duplicates.examples)


def test_sorting_takes_no_more_memory_for_more_keys(tmp_path, monkeypatch):
    monkeypatch.setattr(key_sort, "RUN_ENTRIES", 1 << 13)
    peaks = []
    for shards in (20, 320):
        draw = random.Random(0)
        entries = (entries_of(draw.randbytes(11_000), 1000 * n) for n in range(shards))
        tracemalloc.start()
        size = sum(map(len, sorted_frames(entries, tmp_path, Duplicates())))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert size > 16_000 * shards
    assert peaks[1] < 1.5 * peaks[0] < 2 << 20


def entries_as_the_manual_says(data):
    assert data.startswith(b"MDSFKEYS\1\0\0\0") and data.endswith(b"SCAN-END")
    summary, *blocks = payloads(data[:-16], int.from_bytes(data[-16:-8], "little"))
    return json.loads(summary)["entries"], blocks


def test_the_fixture_is_read_and_a_new_index_is_the_same(tmp_path):
    def block(*pairs):
        digests = ((xxhash.xxh3_128_digest(name.encode())[:11], n) for name, n in pairs)
        return b"".join(sorted(digest + n.to_bytes(5, "big") for digest, n in digests))

    texts = ("één", 0), ("%", 1), ("alone", 2), ("bad", 3)
    truth = {"n": 3, "text": 4}, [block(("0", 0), ("1", 1), ("3", 3)), block(*texts)]
    new = str(tmp_path / "new")
    scan(write_specimen(tmp_path / "data"), tmp_path / "cache", keys=["n", "text"], scan_file=new)
    assert entries_as_the_manual_says(Path(f"{new}.keys").read_bytes()) == truth
    assert entries_as_the_manual_says(FIXTURE.read_bytes()) == truth
    with FIXTURE.open("rb") as file:
        index = keys.KeyIndex(ScanFile.of(file, KEYS_MAGIC))
    assert [index.find("text", name.encode()) for name, _ in texts] == [0, 1, 2, 3]
    assert [index.find("n", name) for name in (b"3", b"2")] == [3, None]


def test_a_killed_readers_lookup_ends_its_download(tmp_path, mdsfs, faulty, mount):
    store, cache = faulty(CORPUS.write(tmp_path / "data")), tmp_path / "cache"
    mdsfs("scan", store, key="id", cache_dir=cache)
    shutil.rmtree(cache / "v1/shards")
    mounted = mount(store, cache_dir=cache)
    link = mounted / "keys/id" / CORPUS.name(250)
    with store.hold("shard.*", halfway=True):
        with subprocess.Popen(["readlink", link]) as reader:
            wait_until(lambda: mounted.status()["transfers"], "the download")
            reader.kill()
        wait_until(lambda: not mounted.status()["transfers"], "the download to end")
        assert mounted.status()["waiting_readers"] == 0
    assert link.readlink().name == "0000000250.json"
