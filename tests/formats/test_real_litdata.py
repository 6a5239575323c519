"""What the real litdata writer was given is what a mount shows, in every view."""

import base64
import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from tests.formats.mounted import assert_npy, content, members, row_of, sample_path
from tests.rig.environment import TOOLS
from tests.rig.needs import need

OLD, NEW = "0.2.71", "0.2.78"


@pytest.fixture(scope="module", params=[OLD, NEW])
def written(request, peers, tmp_path_factory):
    """The folder of datasets, and the samples of each."""
    root, old = tmp_path_factory.mktemp("litdata"), TOOLS / f"litdata-{OLD}"
    need(old.is_dir(), f"litdata {OLD}: run scripts/setup --all")
    script = Path(__file__).with_name("write_with_litdata.py").read_text()
    peers.run(script, root, cwd=root, env={"PYTHONPATH": old if request.param == OLD else None})
    version, samples = pickle.loads((root / "samples.pickle").read_bytes())
    assert version == request.param
    return root, samples


def joined(samples, kind):
    """The samples of `kind/*`."""
    return [one for name in sorted(samples) if name.startswith(kind + "/") for one in samples[name]]


def leaves(sample, columns, path=()):
    """A sample by column, going down as far as the mount's columns do."""
    if (name := ".".join(path)) in columns:
        yield name, sample
    else:
        for key, item in sample.items() if isinstance(sample, dict) else enumerate(sample):
            yield from leaves(item, columns, (*path, str(key)))


def assert_value(given, suffix: str, file: bytes, value: bytes, in_row) -> None:
    if isinstance(given, np.ndarray):
        assert suffix == ".npy" and value.endswith(given.tobytes())
        assert_npy(file, given)
        if isinstance(in_row, str):
            assert base64.b64decode(in_row) == value and b"RGB" in value
        else:
            parts = np.stack([given.real, given.imag], -1) if given.dtype.kind == "c" else given
            assert (value, in_row) == (given.tobytes(), parts.tolist())
    elif isinstance(given, Path):
        assert (suffix, file) == (given.suffix, given.read_bytes())
        assert base64.b64decode(in_row) == value == file
    elif suffix == ".tar":
        files = [path.read_bytes() for path in given]
        assert list(members(file).values()) == [*map(base64.b64decode, in_row)] == files
    elif isinstance(given, set):
        assert (suffix, pickle.loads(file), base64.b64decode(in_row)) == (".pkl", given, value)
    elif isinstance(given, bytes):
        assert (suffix, file, value, base64.b64decode(in_row)) == (".bin", given, given, given)
    elif suffix == ".txt":
        assert (file.decode(), value.decode(), in_row) == (given, given, given)
    else:
        assert suffix == ".json" and repr(json.loads(file)) == repr(in_row) == repr(given)


def assert_shows(mount, samples) -> None:
    described = mount.describe()
    assert (described["format"], described["num_samples"]) == ("litdata", len(samples))
    for index, sample in enumerate(samples):
        row, expected = row_of(mount, index), dict(leaves(sample, described["columns"]))
        assert row.keys() == expected.keys()
        for column, given in expected.items():
            path, value = sample_path(mount, described, column, index), mount.value(column, index)
            assert_value(given, path.suffix, content(path), content(value), row[column])


def test_nested_structures_with_every_dtype_and_media_in_every_packing(written, mount, faulty):
    root, samples = written
    served = mount(faulty(root) / "rich/*")
    assert_shows(served, joined(samples, "rich"))
    assert {"meta.pair.1.deep", "ordered.1.k", "flat.bool"} < served.describe()["columns"].keys()
    assert "WARNING" not in served.log.upper()


def test_plain_records_in_every_packing(written, mount):
    root, samples = written
    assert_shows(mount(root / "records/*"), joined(samples, "records"))


@pytest.mark.parametrize("written", [NEW], indirect=True)
def test_nulls_late_fields_and_lists_of_any_kind(written, mount):
    root, samples = written
    assert (root / "gappy/zstd/chunk-0-0.bin").read_bytes().endswith(b"LDARW01\0")
    assert_shows(mount(root / "gappy/zstd"), [{"late": None} | s for s in samples["gappy/zstd"]])
    assert_shows(mount(root / "nested/raw"), samples["nested/raw"])


def test_several_writers(written, mount):
    folder = written[0] / "workers/zstd"
    served = mount(folder)
    assert {path.name.split("-")[1] for path in folder.glob("chunk-*")} == {"0", "1"}
    ids = [row_of(served, index)["id"] for index in range(24)]
    assert sorted(ids) == list(range(24))
    assert_shows(served, [{"id": row, "x": np.arange(row + 1)} for row in ids])


@pytest.mark.parametrize(("kind", "column"), [("tokens", "tokens"), ("bare", "value")])
def test_every_view_and_command(written, mount, mdsfs, faulty, tmp_path, kind, column):
    root, samples = written
    documents, store, cache = joined(samples, kind), faulty(root), tmp_path / "cache"
    source, count, everything = store / f"{kind}/*", len(documents), np.concatenate(documents)
    for command in ("verify", "warm", "scan"):
        mdsfs(command, source, cache_dir=cache)
    store.requests.clear()
    served = mount(source, cache_dir=cache)
    assert_shows(served, [{column: document} for document in documents])
    assert not (served / "mds").exists()

    batch = safetensors.numpy.load(content(served / f"batches/{count}/000000/{0:010d}.safetensors"))
    np.testing.assert_array_equal(batch[column], everything, strict=True)
    assert np.diff(batch[f"{column}.offsets"]).tolist() == [*map(len, documents)]

    plan = served / "shuffled/seed=1"
    order = np.load(plan / "order.npy").tolist()
    assert sorted(order) == list(range(count)) != order
    for position, index in enumerate(order):
        assert_npy(content(plan / f"samples/{column}/000000/{position:010d}.npy"), documents[index])

    archives = [members(content(path)) for path in sorted((served / "tar").iterdir())]
    in_tars = [file for archive in archives for file in archive.values()]
    for file, document in zip(in_tars, documents, strict=True):
        assert_npy(file, document)
    assert content(served / f"tokens/{column}/all.bin") == everything.tobytes()
    assert not [r for r in store.requests if r.method == "GET" and r.name.endswith(".bin")]


@pytest.mark.parametrize("written", [NEW], indirect=True)
def test_chunks_that_unpack_to_more_than_their_index_says_stay_within_the_cache(
    written, mount, mdsfs, tmp_path
):
    root, samples = written
    folder = root / "sparse/zstd"
    served = mount(folder, cache_size="1M")
    for _ in range(2):
        for index, array in enumerate(samples["sparse/zstd"]):
            assert_npy(content(served.sample("value", index)), array)
            assert sum(p.stat().st_size for p in served.cache_dir.rglob("*.shard")) <= 1 << 20
    assert members(content(served / "tar/000000.tar")).keys() == {
        f"{n:010d}.value.npy" for n in range(3)
    }

    too_small = mdsfs("warm", folder, cache_dir=tmp_path / "small", cache_size="200K", check=False)
    assert too_small.returncode == 1 and "--cache-size" in too_small.stderr

    damaged = shutil.copytree(folder, tmp_path / "damaged")
    stored = (damaged / "chunk-0-1.bin").read_bytes()
    (damaged / "chunk-0-1.bin").write_bytes(stored[:-9] + bytes(9))
    verdict = mdsfs("verify", damaged, cache_dir=tmp_path / "cache", check=False)
    assert verdict.returncode == 1 and "chunk-0-1.bin" in verdict.stdout + verdict.stderr
