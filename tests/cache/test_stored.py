"""Every release opens the caches that earlier ones wrote. Never write those folders again."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from mdsfs.errors import MissingError
from tests.formats.mounted import row_of
from tests.formats.releases.samples import PASSWORD, ROWS
from tests.rig.faulty import FaultyStore

STORED = Path(__file__).parent / "stored"
RELEASES = ["0.1.0", "0.2.0"]
# These two went into the names of the cached files.
ADDRESS = "127.0.10.1", 19000
UPLOADED = 1_700_000_000
WRITERS = Path(__file__).parents[1] / "formats/releases/stored"
CONVERTED = {
    "record-csv": WRITERS / "mosaicml-streaming-0.13.0",
    "table": WRITERS / "litdata-0.2.78",
    "secret-chunk-zstd": WRITERS / "litdata-0.2.78",
}


def stage_converted(folder):
    for name, parent in {**CONVERTED, "tiny": STORED / "source"}.items():
        for path in shutil.copytree(parent / name, folder / name).iterdir():
            os.utime(path, (UPLOADED, UPLOADED))
    return folder


def unlock(name):
    key = {"decryption_key_file": CONVERTED[name] / "key.json"}
    return {"env": {"MDSFS_DECRYPTION_PASSWORD": PASSWORD}, **key} if "secret" in name else {}


@pytest.mark.parametrize("index", ["offline", "unchanged", "rewritten"])
@pytest.mark.parametrize("release", RELEASES)
def test_an_earlier_releases_cache_is_used(release, index, mount, tmp_path):
    """It was written by `mdsfs warm s3://bucket/tiny --shards 0:2`."""
    source = shutil.copytree(STORED / "source", tmp_path / "source")
    for path in source.glob("tiny/*"):
        os.utime(path, (UPLOADED, UPLOADED))
    if index == "rewritten":
        os.utime(source / "tiny/index.json", (UPLOADED + 60, UPLOADED + 60))
    offline = index == "offline"
    # With plain modes, since the execute bit has a meaning and a checkout may have set it.
    cache = shutil.copytree(STORED / release, tmp_path / "cache", copy_function=shutil.copyfile)
    with FaultyStore(source, address=ADDRESS) as store:
        mounted = mount(store / "tiny", cache_dir=cache, offline=offline, prefetch_shards=0)
        assert mounted.describe()["num_samples"] == 9
        for number in range(6):
            assert mounted.sample("name", number, "txt").read_text() == f"sample {number}"
            assert np.load(mounted.sample("tokens", number)).tolist() == list(range(number + 1))
        assert store.gets() == []
        assert bool(store.requests) != offline


@pytest.mark.parametrize("name", CONVERTED)
def test_converted_shards_in_an_earlier_releases_cache_are_used(name, mount, mdsfs, tmp_path):
    """`mdsfs warm` wrote them, and `mdsfs scan` the scan of record-csv."""
    cache = shutil.copytree(STORED / "0.2.0", tmp_path / "cache", copy_function=shutil.copyfile)
    endpoint = "http://{}:{}".format(*ADDRESS)
    offline = {"cache_dir": cache, "endpoint_url": endpoint, "offline": True, **unlock(name)}
    stored = mount(f"s3://bucket/{name}", **offline)
    fresh = mount(CONVERTED[name] / name, **unlock(name))
    assert stored.describe()["num_samples"] == ROWS
    assert [row_of(stored, n) for n in range(ROWS)] == [row_of(fresh, n) for n in range(ROWS)]
    stats = mdsfs("stats", f"s3://bucket/{name}", json=True, **offline)
    assert json.loads(stats.stdout)["scanned"] == (name == "record-csv")


@pytest.mark.parametrize("marked", ["*-000001.shard", "*"])
def test_an_execute_bit_on_the_first_releases_file_is_its_mark(marked, client, tmp_path):
    cache = shutil.copytree(STORED / "0.1.0", tmp_path / "cache", copy_function=shutil.copyfile)
    for path in cache.rglob(marked):
        path.chmod(0o700)
    endpoint = "http://{}:{}".format(*ADDRESS)
    reader = client("s3://bucket/tiny", endpoint_url=endpoint, offline=True)
    with pytest.raises(MissingError, match="may be outdated"):
        reader.read(1)
