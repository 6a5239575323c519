"""Datasets as they turn up in the field: half uploaded, merged, damaged or oddly named."""

import json
import pickle
import struct
import tarfile

import numpy as np
import pytest
import zstandard

from tests.formats.indexes import repeated, shard, text_of
from tests.formats.mounted import assert_eio, assert_npy, content, row_of
from tests.rig.environment import ROOT
from tests.rig.mds import write_index, write_mds, write_shard


def two_texts(folder, name, **settings):
    """One shard, whose two samples name it."""
    samples = [{"text": f"{name} {row}"} for row in range(2)]
    return write_shard(folder, f"{name}.mds", {"text": "str"}, samples, **settings)


def texts(mount, indexes):
    return [content(mount.sample("text", index, "txt")).decode() for index in indexes]


@pytest.mark.parametrize("absent_status", [404, 403, None], ids=["404", "403", "local"])
def test_any_one_form_is_enough_under_any_name(tmp_path, faulty, mount, absent_status):
    folder, names = tmp_path / "my data é", ["a b+c/raw", "100%25 #1/zipped", "é?/both"]
    entries = [two_texts(folder, name, compression="zstd", keep_raw=True) for name in names]
    (folder / f"{names[0]}.mds.zstd").unlink()
    (folder / f"{names[1]}.mds").unlink()
    write_index(folder, entries)
    store = faulty(tmp_path)
    store.absent_status = absent_status
    served = mount(store / folder.name if absent_status else folder)
    assert texts(served, range(6)) == [f"{name} {row}" for name in names for row in range(2)]
    # Of local shards, only the one with no raw form is copied.
    assert len(list(served.cache_dir.rglob("*.shard"))) == (3 if absent_status else 1)


@pytest.mark.parametrize("remote", [False, True], ids=["local", "remote"])
def test_a_bad_shard_fails_only_its_own_samples(tmp_path, faulty, mount, remote):
    names = ["missing", "miscounted", "wrapped", "cut"]
    entries = [two_texts(tmp_path, name) for name in names]
    entries += [two_texts(tmp_path, "bomb", compression="zstd"), two_texts(tmp_path, "sound")]
    (tmp_path / "missing.mds").unlink()
    for name, word, number in [("miscounted", 0, 1), ("wrapped", 2, 20)]:
        with open(tmp_path / f"{name}.mds", "r+b") as file:
            file.seek(4 * word)
            file.write(struct.pack("<I", number))
    (tmp_path / "cut.mds").write_bytes((tmp_path / "cut.mds").read_bytes()[:-1])
    bomb = zstandard.compress(bytes(64 << 20))
    entries[4]["zip_data"]["bytes"] = (tmp_path / "bomb.mds.zstd").write_bytes(bomb)
    write_index(tmp_path, entries)

    served = mount(faulty(tmp_path) if remote else tmp_path, cache_size="1M", prefetch_shards=0)
    causes = ["", "it has 1 samples", "run backwards", "the index says", "more than"]
    for number, (name, cause) in enumerate(zip([*names, "bomb"], causes, strict=True)):
        assert_eio(served.sample("text", 2 * number + 1, "txt"))
        assert any(f"/{name}.mds" in line and cause in line for line in served.log.splitlines())
    assert texts(served, [10, 11]) == ["sound 0", "sound 1"]


def test_a_malformed_value_fails_its_own_files_alone(tmp_path, faulty, mount):
    arrays = [np.arange(3), np.arange(3), b"\4\11 not an array", np.arange(4)]
    samples = [{"id": row, "x": array} for row, array in enumerate(arrays)]
    write_mds(tmp_path, {"id": "int", "x": "ndarray:int64"}, samples, per_shard=2)
    served = mount(faulty(tmp_path))
    assert_eio(served.sample("x", 2))
    assert "shard 1" in served.log and "sample 2" in served.log
    assert_eio(served.value("x", 2))
    assert json.loads(content(served.sample("id", 2, "json"))) == 2
    assert_npy(content(served.sample("x", 3)), np.arange(4))


class Touches:
    """Loading its pickle makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_tokens_are_bytes_until_declared_and_a_pickle_is_never_loaded(tmp_path, mount):
    tokens, trap = np.array([5, 50_000], np.int64), pickle.dumps(Touches(tmp_path / "loaded"))
    columns = {"tokens": "bytes", "object": "pkl"}
    folder = write_mds(tmp_path / "data", columns, [{"tokens": tokens.tobytes(), "object": trap}])
    plain, declared = mount(folder), mount(folder, column_dtype="tokens=int64")
    assert content(plain.sample("tokens", 0, "bin")) == tokens.tobytes()
    assert_npy(content(declared.sample("tokens", 0)), tokens)
    assert row_of(declared, 0)["tokens"] == tokens.tolist()
    assert content(declared.sample("object", 0, "pkl")) == trap
    assert not (tmp_path / "loaded").exists()


def test_an_empty_dataset_mounts_and_empty_shards_are_passed_over(tmp_path, mount):
    empty = mount(write_index(tmp_path / "empty", []))
    assert empty.describe()["num_samples"] == 0 and not list((empty / "rows").iterdir())
    samples = [{"text": "a"}, {"text": "b"}]
    folder = write_mds(tmp_path / "gaps", {"text": "str"}, samples, per_shard=[0, 1, 0, 0, 1, 0])
    (folder / "shard.00002.mds").unlink()
    assert texts(mount(folder), range(2)) == ["a", "b"]


def test_a_billion_samples_mount_with_no_memory_for_each(tmp_path, mount):
    (tmp_path / "index.json").write_bytes(
        repeated(shard("#", samples=12_000, size=1 << 20), 100_000)
    )
    served = mount(tmp_path)
    assert served.describe()["num_samples"] == 1_200_000_000
    names = sorted(path.name for path in (served / "samples/id/119999").iterdir())
    assert names == [f"{index:010d}.json" for index in range(1_199_990_000, 1_200_000_000)]
    with open(f"/proc/{served.daemon_pid}/status") as status:
        peak = next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))
    assert peak < 300 << 10


def test_the_last_of_100_billion_samples_have_longer_names(tmp_path, mount, monkeypatch):
    first, texts = 10**11 - 3000, [f"text {n}" for n in range(3000)]
    real = write_shard(tmp_path, "real.mds", {"text": "str"}, [{"text": text} for text in texts])
    absent = [
        real | {"samples": count, "raw_data": {"basename": f"{n}.mds", "bytes": 2**32 - 2}}
        for n, count in enumerate([10**9] * 99 + [10**9 - 3000])
    ]
    served = mount(write_index(tmp_path, [*absent, real]))
    bucket = served / "samples/text/9999999"
    assert [(bucket / f"{first + n}.txt").read_text() for n in range(3000)] == texts
    assert not (bucket / f"0{first}.txt").exists() and not bucket.with_name("09999999").exists()
    with tarfile.open(served / "tar/000100.tar") as archive:
        assert archive.getnames() == [f"{first + n}.text.txt" for n in range(3000)]

    monkeypatch.syspath_prepend(ROOT / "loader")
    from mdsfs_loader import Loader

    loader = Loader(served / "", 1000, framework="numpy")
    loader.skip(10**8 - 1)
    (batch,) = loader
    assert batch["text"] == texts[2000:] and batch["__index__"][-1] == 10**11 - 1
    with (served / f"shuffled/seed=1,range={first}:/order.npy").open("rb") as file:
        assert sorted(np.load(file)) == [*range(first, 10**11)]


@pytest.mark.parametrize(
    ("index", "cause"),
    [
        (b"<html>", "HTML"),
        (text_of(shard("part/s.mds"), shard("part/s.mds")), "shards 0 and 1"),
        (text_of(shard("../outside.mds")), "outside the source"),
        (text_of(shard(size=5 << 30)), "4 GiB"),
    ],
    ids=["html", "repeat", "escape", "oversize"],
)
def test_a_refusal_reaches_the_user_as_one_line(tmp_path, mdsfs, index, cause):
    (tmp_path / "index.json").write_bytes(index)
    done = mdsfs("info", tmp_path, check=False)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and cause in line and str(tmp_path) in line
