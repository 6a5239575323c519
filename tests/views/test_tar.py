import io
import json
import random
import struct
import subprocess
import tarfile

import numpy as np
import pytest

from mdsfs.errors import MalformedError
from tests.rig.mds import write_index, write_mds, write_shard
from tests.views.flat import npy, plain_tar, scan, with_tree


def mtime_of(folder):
    return int((folder / "index.json").stat().st_mtime)


def zero_filled(archive, file):
    assert file.size_now() >= len(archive)
    return archive.ljust(file.size_now(), b"\0")


def test_any_stretch_equals_that_of_an_archive_that_tarfile_wrote(tmp_path):
    draw = random.Random(0)
    lengths = [0, 1, 96, 127, 128, 511, 512, 513, 3000, 70_000, 300_000]
    rows = [
        {
            "a": np.arange(draw.choice(lengths), dtype=np.uint32),
            "b": draw.randbytes(draw.choice(lengths)),
            "c": np.full((i % 3, 2), i, np.float16),
            "d": np.full((2, 3), i, np.int8),
            "e": "x" * draw.choice(lengths[:8]),
        }
        for i in range(45)
    ]
    columns = {"a": "ndarray:uint32", "b": "bytes", "c": "ndarray", "d": "ndarray:int8:2,3"}
    counts = [12, 0, 1, 32]
    data = write_mds(
        tmp_path / "data", columns | {"e": "str"}, rows, per_shard=counts, compression="zstd"
    )

    async def check(tree):
        for k, count in enumerate(counts):
            members = []
            for i in range(sum(counts[:k]), sum(counts[:k]) + count):
                members += [
                    (f"{i:010d}.a.npy", npy(rows[i]["a"])),
                    (f"{i:010d}.b.bin", rows[i]["b"]),
                    (f"{i:010d}.c.npy", npy(rows[i]["c"])),
                    (f"{i:010d}.d.npy", npy(rows[i]["d"])),
                    (f"{i:010d}.e.txt", rows[i]["e"].encode()),
                ]
            truth = plain_tar(members, mtime_of(data))
            with tarfile.open(fileobj=io.BytesIO(truth)) as archive:
                edges = [member.offset for member in archive]
            edges += [len(truth) - 1024, len(truth)]
            truth = zero_filled(truth, tree[f"tar/{k}"])
            await tree.check(f"tar/{k}", truth, edges=edges, reads=200)

    with_tree(check, data, tmp_path / "cache")


@pytest.mark.parametrize("size", [0, 1, 513])
def test_the_bound_holds_where_padding_is_worst(tmp_path, size):
    rows = [{"a": b"a" * size, "n": -i} for i in range(1100)]
    data = write_mds(tmp_path / "data", {"a": "bytes", "n": "int"}, rows, per_shard=1100)

    async def check(tree):
        with tarfile.open(fileobj=io.BytesIO(content := await tree.read("tar/0"))) as archive:
            values = [archive.extractfile(member).read() for member in archive]
        assert content.endswith(bytes(1024))
        assert values[::2] == [row["a"] for row in rows]
        assert [*map(json.loads, values[1::2])] == [row["n"] for row in rows]

    with_tree(check, data, tmp_path / "cache")


def test_odd_and_long_column_names_unpack_with_gnu_tar(tmp_path):
    spelled = {
        "../up": "%2E.%2Fup",
        "100%d": "100%25d",
        "a.b.c": "a.b.c",
        "line\nbreak": "line%0Abreak",
        "m" * 85: "m" * 85,
        "n" * 86: "n" * 86,
        "x" * 230: "x" * 230,
        "語" * 40: "語" * 40,
    }
    rows = [{name: f"{name} {i}" for name in spelled} for i in range(12)]
    data = write_mds(tmp_path / "data", dict.fromkeys(spelled, "str"), rows, per_shard=12)
    members = [
        (f"{i:010d}.{spelled[name]}.txt", row[name].encode())
        for i, row in enumerate(rows)
        for name in sorted(spelled)
    ]

    async def check(tree):
        await tree.check("tar/0", zero_filled(plain_tar(members, mtime_of(data)), tree["tar/0"]))
        return await tree.read("tar/0")

    archive = with_tree(check, data, tmp_path / "cache")
    (out := tmp_path / "out").mkdir()
    subprocess.run(["tar", "-x"], input=archive, cwd=out, check=True)
    assert {path.name: path.read_bytes() for path in out.iterdir()} == dict(members)


def test_a_shard_has_members_only_for_its_own_columns(tmp_path):
    data = tmp_path / "data"
    first = write_shard(data, "a.mds", {"a": "str"}, [{"a": "one"}])
    second = write_shard(data, "b.mds", {"b": "json"}, [{"b": [2]}])
    write_index(data, [first, second])

    async def check(tree):
        for k, member in enumerate([("0000000000.a.txt", b"one"), ("0000000001.b.json", b"[2]")]):
            truth = zero_filled(plain_tar([member], mtime_of(data)), tree[f"tar/{k}"])
            await tree.check(f"tar/{k}", truth)

    with_tree(check, data, tmp_path / "cache")


@pytest.mark.parametrize("scanned", [False, True])
def test_images_make_the_size_exact_and_a_scan_knows_it(tmp_path, scanned):
    draw = np.random.default_rng(0)
    images = [draw.integers(0, 256, (side, side + 1, 3), np.uint8) for side in (2, 300, 40, 200)]
    rows = [{"i": struct.pack("<III", *i.shape[1::-1], 3) + b"RGB" + i.tobytes()} for i in images]
    data = write_mds(tmp_path / "data", {"i": "pil"}, rows, compression="zstd")
    truth = plain_tar([(f"{n:010d}.i.npy", npy(i)) for n, i in enumerate(images)], mtime_of(data))
    if scanned:
        scan(data, tmp_path / "cache")

    async def check(tree):
        assert tree["tar/0"].size_now() == (len(truth) if scanned else None)
        await tree.check("tar/0", truth)

    with_tree(check, data, tmp_path / "cache")


def test_a_malformed_value_fails_its_own_archive_by_name(tmp_path):
    rows = [{"a": b"\x04\x09short" if i == 3 else [i]} for i in range(4)]
    data = write_mds(tmp_path / "data", {"a": "ndarray:int32"}, rows, per_shard=2)

    async def check(tree):
        assert npy(np.int32([1])) in await tree.read("tar/0")
        with pytest.raises(MalformedError, match="'a' of sample 3"):
            await tree.read("tar/1")

    with_tree(check, data, tmp_path / "cache")
