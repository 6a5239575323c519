"""`mount --files` shows what `convert --files` would make, and never other bytes than it listed."""

import json
import os
import random
import shutil
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import trio

from mdsfs.errors import MdsfsError
from mdsfs.formats import file_listing
from mdsfs.options import Options
from mdsfs.shards.versions.choice import read_dataset
from mdsfs.shards.versions.updates import has_newer_version
from mdsfs.stores.model import Precondition
from mdsfs.stores.s3.small_files import SmallFiles
from tests.formats.mounted import assert_eio
from tests.plans.reference import key, splitmix

STORED = Path(__file__).parents[1] / "cache/stored/file-listing-1"


def write_files(folder, count, size=300):
    files = {}
    for n in range(count):
        path = folder / f"class {n % 7}" / f"é{n}.bin"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(random.Random(n).randbytes(n * 37 % size))
        files[str(path.relative_to(folder))] = path.read_bytes()
    return files


def samples_of(served, numbers=None):
    return [
        (served.sample("path", n, "txt").read_text(), served.sample("data", n, "bin").read_bytes())
        for n in numbers or range(served.describe()["num_samples"])
    ]


def opened(*sources, **options):
    return trio.run(read_dataset, list(map(str, sources)), Options(files=True, **options))


@pytest.mark.parametrize("order", [{}, {"order": "name"}])
def test_it_has_the_samples_and_the_order_of_convert(order, tmp_path, mount, mdsfs, minio):
    files = write_files(tmp_path / "a", 40)
    (tmp_path / "a/.DS_Store").write_bytes(b"")
    (tmp_path / "a/index.json").write_bytes(b"{}")
    (tmp_path / "a/large").write_bytes(random.randbytes(file_listing.SHARD_BYTES + 1))
    with zipfile.ZipFile(tmp_path / "b.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for path, data in files.items():
            archive.writestr(f"zipped/{path}", data)
    remote = minio.upload(tmp_path / "a/class 3")
    sources = tmp_path / "a", tmp_path / "b.zip", remote / "*1*", tmp_path / "a/class 1/é1.bin"
    mdsfs("convert", *sources, tmp_path / "out", files=True, workers=1, **order)
    converted, served = mount(tmp_path / "out"), mount(*sources, files=True, **order)
    assert served.describe()["columns"] == converted.describe()["columns"]
    served.kill_daemon()
    assert samples_of(served) == samples_of(converted)
    assert len(samples_of(served)) == 42 + 40 + 3
    assert sorted(os.listdir(tmp_path / "a/class 3")) == sorted(
        key["Key"].removeprefix("data/")
        for key in minio.client.list_objects_v2(Bucket=remote.url.split("/")[2])["Contents"]
    )


def test_a_file_stays_in_its_slice_when_others_come_and_go(tmp_path, mount):
    def paths_in(served, keys):
        return {file.read_text() for file in served.path.glob(f"select/{keys}/samples/path/*/*")}

    files = write_files(tmp_path / "data", 600)
    (tmp_path / "lists").mkdir()
    (tmp_path / "lists/first.txt").write_text("\n".join(map(str, range(300))))
    before = mount(tmp_path / "data", files=True)
    held_out = paths_in(before, "slice=0.9:1")
    assert held_out == {
        path for path in files if (splitmix(key("path", 0), key(path)) >> 32) * 10 >= 9 << 32
    }
    assert 40 < len(held_out) < 80
    assert paths_in(before, "slice=0.9:1,seed=1") != held_out

    (tmp_path / "data" / (gone := min(held_out))).unlink()
    for name in "ab":
        (tmp_path / "data" / name).write_text(name)
    after = mount(tmp_path / "data", files=True, order="name", lists_dir=tmp_path / "lists")
    assert paths_in(after, "slice=0.9:1") - {"a", "b"} == held_out - {gone}
    assert paths_in(after, "slice=0:0.9") - {"a", "b"} == files.keys() - held_out
    first = paths_in(after, "list=first")
    assert paths_in(after, "slice=0.9:1,list=first") == paths_in(after, "slice=0.9:1") & first
    assert paths_in(after, "slice=0.9:1,except=first") == paths_in(after, "slice=0.9:1") - first


def test_each_order_is_a_version_of_its_own(tmp_path, mount, mdsfs, faulty):
    files = write_files(tmp_path / "data", 20)
    store, options = faulty(tmp_path / "data"), {"files": True, "cache_dir": tmp_path / "cache"}
    mdsfs("warm", store, order="name", **options)
    shuffled = mount(store, **options)
    by_name = mount(store, order="name", offline=True, **options)
    assert samples_of(by_name) == sorted(files.items()) != samples_of(shuffled)
    assert by_name.describe()["fingerprint"] != shuffled.describe()["fingerprint"]
    again = mdsfs("mount", store, shuffled, order="name", check=False, **options)
    assert "--order is not given there, and name here" in again.stderr
    with pytest.raises(MdsfsError, match="--order is for --files"):
        trio.run(read_dataset, [str(tmp_path / "data")], Options(order="shuffled"))


def test_a_zip_of_many_folders_is_listed_with_a_few_requests(tmp_path, mount, faulty):
    paths = sorted(f"{n % 3}/deep/{n}/{name}" for n in range(3000) for name in "ab")
    (tmp_path / "data").mkdir()
    with zipfile.ZipFile(tmp_path / "data/a.zip", "w") as archive:
        for path in paths:
            archive.writestr(path, path)
    store = faulty(tmp_path / "data")
    served = mount(store / "a.zip", files=True, order="name", prefetch_shards=0)
    assert served.describe()["num_samples"] == len(paths) and len(store.requests) < 20
    assert samples_of(served, [5999]) == [(paths[-1], paths[-1].encode())]


def test_it_outlasts_a_failing_store_and_then_serves_offline(tmp_path, mount, mdsfs, faulty):
    files = write_files(tmp_path / "data", 120)
    store = faulty(tmp_path / "data")
    for fault in "500", "cut", "reset":
        store.inject(fault, "*.bin", times=12, chance=0.3)
    store.inject("500", "*/é5.bin", times=5)
    options = {"files": True, "cache_dir": tmp_path / "cache"}
    mdsfs("warm", store, **options)
    store.requests.clear()
    assert dict(samples_of(mount(store, offline=True, **options))) == files
    assert not store.requests
    assert dict(samples_of(mount(store, **options))) == files
    assert not store.gets("*.bin")
    assert (
        "has no index"
        in mdsfs("info", store, offline=True, check=False, cache_dir=tmp_path / "cache").stderr
    )


def test_range_reads_fetch_only_the_file_that_is_read(tmp_path, mount, faulty):
    files = write_files(tmp_path / "data", 30, size=5000)
    store = faulty(tmp_path / "data")
    ((path, data),) = samples_of(mount(store, files=True, range_reads=True), [20])
    assert data == files[path] and len(store.gets("*.bin")) < 6


@pytest.mark.parametrize("change", ["same size", "removed"])
def test_a_changed_file_is_an_error_and_then_another_version(change, tmp_path, mount, minio):
    files = write_files(tmp_path / "data", 20)
    remote, name = minio.upload(tmp_path / "data"), "class 5/é5.bin"
    mounts = {source: mount(source, files=True) for source in (remote, tmp_path / "data")}
    bucket = remote.url.split("/")[2]
    if change == "removed":
        minio.client.delete_object(Bucket=bucket, Key=f"data/{name}")
        (tmp_path / "data" / name).unlink()
    else:
        minio.client.put_object(Bucket=bucket, Key=f"data/{name}", Body=files[name][::-1])
        (tmp_path / "data" / name).write_bytes(files[name][::-1])
    for source, served in mounts.items():
        served.kill_daemon()
        assert_eio(served.sample("data", 0, "bin"))
        assert (
            f"{name}' " + ("does not exist" if change == "removed" else "has changed") in served.log
        )
        url, endpoint = (source.url, source.endpoint) if source is remote else (source, None)
        assert opened(url, endpoint_url=endpoint).fingerprint != served.describe()["fingerprint"]


@pytest.mark.skipif(sys.version_info < (3, 11), reason="obstore needs Python 3.11")
def test_s3_gives_small_files_without_boto3_but_checked_as_with_it(tmp_path, minio, monkeypatch):
    files = write_files(tmp_path / "data", 60)
    remote, bodies = minio.upload(tmp_path / "data"), []
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", f"{minio.endpoint}/elsewhere")
    store = opened(remote.url, endpoint_url=minio.endpoint).sources[0].store

    def shard():
        with store.get("files.000000.mds", Precondition()) as download:
            return b"".join(download.chunks)

    quick = SmallFiles.get

    async def damaged(*arguments):
        bodies.append(body := await quick(*arguments))
        return body[::-1] if len(body) % 2 else body

    monkeypatch.setattr(SmallFiles, "get", damaged)
    content = shard()
    assert all(data in content for data in files.values())
    assert sorted(bodies) == sorted(filter(None, files.values()))


def test_the_version_depends_on_the_listing_alone(tmp_path):
    write_files(tmp_path / "data", 1)
    first, options = opened(tmp_path / "data"), Options(files=True)
    # Another node of a cluster may see other inode numbers.
    shutil.copytree((tmp_path / "data").rename(tmp_path / "old"), tmp_path / "data")
    second = opened(tmp_path / "data")
    assert second.fingerprint == first.fingerprint
    assert not trio.run(has_newer_version, [str(tmp_path / "data")], second, options)
    (tmp_path / "data/class 0/é0.bin").rename(tmp_path / "data/class 0/renamed.bin")
    assert opened(tmp_path / "data").fingerprint != first.fingerprint
    assert trio.run(has_newer_version, [str(tmp_path / "data")], second, options)


def test_a_mount_and_a_cache_among_the_files_are_no_samples(tmp_path, mount):
    files, cache = write_files(tmp_path / "data", 3), tmp_path / "data/cache"
    served = mount(tmp_path / "data", files=True, cache_dir=cache)
    assert dict(samples_of(served)) == files
    (tmp_path / "data/mounted").symlink_to(served.path)
    again = opened(tmp_path / "data", cache_dir=cache)
    assert again.fingerprint == served.describe()["fingerprint"]
    assert opened(tmp_path / "data/**/*.bin", cache_dir=cache).num_samples == 3
    assert opened(served / "samples/data").num_samples == 3


def test_any_span_of_a_shard_is_that_span_of_the_whole(tmp_path):
    write_files(tmp_path / "data", 9)
    (tmp_path / "data" / os.fsdecode(b"\xff\xfe.bin")).write_bytes(b"latin")
    store = opened(tmp_path / "data").sources[0].store

    def get(span):
        with store.get("files.000000.mds", Precondition(), span) as download:
            return b"".join(download.chunks)

    whole, rng = get(None), random.Random(0)
    assert "latin\ufffd\ufffd.bin".encode() in whole
    for _ in range(100):
        start, stop = sorted(rng.choices(range(len(whole) + 9), k=2))
        assert get(range(start, stop)) == whole[start:stop]


@pytest.mark.parametrize(
    ("paths", "cause"),
    [
        (["train/a.jpg", "test/a.jpg"], "several splits .* its own SOURCE"),
        (["cat/.2.jpg", "cat/1.jpg"], r"left out: 'cat/\.2\.jpg'"),
        (["cat/1.jpg", "cat/loop"], "a link to a folder above it"),
        (["huge"], "over the limit of 1 GiB"),
        ([], "there is no file at"),
    ],
)
def test_refusals(paths, cause, tmp_path):
    for path in map(tmp_path.joinpath, paths):
        path.parent.mkdir(exist_ok=True)
        if path.name == "loop":
            path.symlink_to(tmp_path)
        else:
            path.touch()
            os.truncate(path, (path.name == "huge") * ((1 << 30) + 1))
    with pytest.raises(MdsfsError, match=cause):
        opened(tmp_path)


def test_two_sources_may_not_give_two_files_one_path(tmp_path):
    for name in "cat", "dog":
        write_files(tmp_path / name, 1)
    with pytest.raises(MdsfsError, match="2 files would have the path"):
        opened(tmp_path / "cat", tmp_path / "dog")


def test_shards_end_where_they_always_have():
    sizes = [1] * 600 + [10 << 20, 6 << 20, 20 << 20, 0]
    ends = [span.stop for span in file_listing.shard_spans(np.array(sizes))]
    assert ends == [512, 601, 602, 603, 604]


def test_a_stored_listing_of_version_1_still_mounts(tmp_path, mount):
    cache = shutil.copytree(STORED, tmp_path / "cache")
    endpoint = json.loads((cache / "endpoint.json").read_text())
    served = mount("s3://bucket", files=True, offline=True, cache_dir=cache, endpoint_url=endpoint)
    assert dict(samples_of(served)) == write_files(tmp_path / "truth", 5)
