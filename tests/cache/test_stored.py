"""Every release opens the caches that earlier ones wrote. Never write those folders again."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from mdsfs.errors import MissingError
from tests.rig.faulty import FaultyStore

STORED = Path(__file__).parent / "stored"
RELEASES = ["0.1.0"]
# These two went into the names of the cached files.
ADDRESS = "127.0.10.1", 19000
UPLOADED = 1_700_000_000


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


@pytest.mark.parametrize("marked", ["*-000001.shard", "*"])
def test_an_execute_bit_on_the_first_releases_file_is_its_mark(marked, client, tmp_path):
    cache = shutil.copytree(STORED / "0.1.0", tmp_path / "cache", copy_function=shutil.copyfile)
    for path in cache.rglob(marked):
        path.chmod(0o700)
    endpoint = "http://{}:{}".format(*ADDRESS)
    reader = client("s3://bucket/tiny", endpoint_url=endpoint, offline=True)
    with pytest.raises(MissingError, match="may be outdated"):
        reader.read(1)
