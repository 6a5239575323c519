"""A mount shows what went into the real writers of each layout, from their first releases on.

scripts/releases runs this on every release that it knows, through RIG_RELEASES.
"""

import base64
import io
import json
import os
import pickle
import re
from decimal import Decimal
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.formats.mounted import (
    assert_derived_views_agree,
    assert_npy,
    assert_views_agree,
    content,
    row_of,
    sample_path,
)
from tests.formats.releases import samples
from tests.formats.stored_datasets import PASSWORD, STORED

ROOT = Path(os.environ.get("RIG_RELEASES") or STORED)


def groups():
    """The datasets of one release that have the same samples share a mount.

    A group is left out if an earlier release wrote the same bytes.
    """
    found = {path.parent for path in ROOT.glob("*/*/columns.json")}
    distinct = {}
    for group in sorted({f"{f.parent.name}/{f.name.partition('-')[0]}" for f in found}):
        files = (path.read_bytes() for path in sorted(ROOT.glob(f"{group}*/*")))
        distinct.setdefault(re.sub(rb'"updated_at": "[\d.]+"', b"", b"".join(files)), group)
    return list(distinct.values())


def assert_value(given, path: Path, in_row, uncertain_dtype: bool, is_mds: bool) -> None:
    file, suffix = content(path), path.suffix
    if suffix == ".pkl":
        assert repr(pickle.loads(file)) == repr(str(given) if isinstance(given, Path) else given)
    elif isinstance(given, samples.Jpeg) and is_mds:  # Its first releases encode the image again.
        assert Image.open(io.BytesIO(file)).tobytes() == Image.open(samples.JPEG).tobytes()
    elif isinstance(given, samples.Jpeg | Path) and suffix != ".txt":
        assert (suffix, file) == (".jpg", samples.JPEG.read_bytes())
    elif suffix == ".png":
        np.testing.assert_array_equal(Image.open(io.BytesIO(file)), np.array(given), strict=True)
    elif uncertain_dtype:
        assert (suffix, file) == (".bin", given.tobytes())
    elif isinstance(given, np.ndarray):
        assert_npy(file, np.array(given))
        if not isinstance(given, samples.Pixels):
            parts = np.stack([given.real, given.imag], -1) if given.dtype.kind == "c" else given
            assert in_row == parts.tolist()
    elif isinstance(given, bytes):
        assert (suffix, file, base64.b64decode(in_row)) == (".bin", given, given)
    elif isinstance(given, Path):
        assert file.decode().endswith(given.name)  # Recent releases store a path as text.
    elif suffix == ".txt":
        assert file.decode() == str(given)
        assert in_row == (str(given) if isinstance(given, Decimal) else given)
    else:
        # Before 0.2.40, litdata stored a bool as an int.
        assert suffix == ".json" and json.loads(file) == in_row == given
        assert isinstance(in_row, float) == isinstance(given, float | np.floating)


def assert_shows(mount, folders, make) -> None:
    described, written = mount.describe(), json.loads((folders[0] / "columns.json").read_text())
    config = json.loads((folders[0] / "index.json").read_text()).get("config")
    is_old = config is not None and "encryption" not in config
    assert sorted(described["columns"]) == written
    assert described["num_samples"] == samples.ROWS * len(folders)
    for index in range(described["num_samples"]):
        row, given = row_of(mount, index), make(index % samples.ROWS)
        for column in written:
            path = sample_path(mount, described, column, index)
            uncertain = is_old and column.startswith("flat_complex")
            assert_value(given[column], path, row[column], uncertain, is_mds=config is None)


@pytest.mark.parametrize("group", groups())
def test_every_value_in_every_view(group, mount, faulty):
    release, name = ROOT / group.partition("/")[0], group.partition("/")[2]
    folders = [f for f in sorted(release.glob(f"{name}*")) if not f.name.endswith("rsa")]
    options = {"env": PASSWORD}
    if (release / "key.json").exists():
        options["decryption_key_file"] = release / "key.json"
    if name == "none_first":
        options["column_dtype"] = "text=json"
    # MDS has no `float`, so its records cannot share a mount with those of the text formats.
    in_mds = [folder for folder in folders if "-mds" in folder.name]
    for alike in (in_mds, [folder for folder in folders if folder not in in_mds]):
        if alike:
            # Local sources are read in place where they can be, and the others are downloaded.
            # The widest samples take long to compare, so they only go the second way.
            store, local = faulty(release), [] if name == "pytree" else alike
            served = mount(*local, *(store / folder.name for folder in alike), **options)
            assert_shows(served, local + alike, getattr(samples, name))
            assert_views_agree(served)


@pytest.mark.parametrize(
    "name",
    [
        "lightning-2.1.0/labelled",
        "litdata-0.2.17/secret-sample",
        "litdata-0.2.78/secret-chunk-zstd",
        "litdata-0.2.78/table",
        "mosaicml-streaming-0.13.0/record-csv",
        "mosaicml-streaming-0.13.0/record-json",
    ],
)
def test_selections_parquet_stats_and_show_take_each_kind_of_shard(name, mount, mdsfs):
    source, options = STORED / name, {"env": PASSWORD}
    if "secret" in name:
        options["decryption_key_file"] = source.with_name("key.json")
    served = mount(source, **options)
    assert_derived_views_agree(served)
    mdsfs("scan", source, **options)
    (stats,) = json.loads(mdsfs("stats", source, json=True, **options).stdout)["sources"]
    assert {column: figures["bytes"] for column, figures in stats["columns"].items()} == {
        column: sum(served.value(column, index).stat().st_size for index in range(samples.ROWS))
        for column in served.describe()["columns"]
    }
    shown = json.loads(mdsfs("show", source, sample=1, json=True, **options).stdout)
    assert shown["values"] == row_of(served, 1)
