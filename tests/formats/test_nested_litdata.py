"""Nested samples go through the real writer, and mdsfs gives what the real reader gives."""

import base64
import json
import pickle
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from mdsfs.dataset.parsing import parse_source_index
from mdsfs.errors import DamagedError
from mdsfs.options import Options
from tests.formats.mounted import assert_npy, assert_views_agree, row_of
from tests.formats.oracle import inflate, open_index, read_folder

RANDOM_DATASETS = 300


@pytest.fixture(scope="module")
def written(peers, tmp_path_factory):
    """The folder of datasets, and what litdata's reader gave for each."""
    root = tmp_path_factory.mktemp("nested")
    script = Path(__file__).with_name("write_nested_samples.py").read_text()
    peers.run(script, root, RANDOM_DATASETS, cwd=root)
    return root, pickle.loads((root / "read.pickle").read_bytes())


def as_json(value):
    text = json.dumps(value, default=lambda raw: base64.b64encode(raw).decode())
    return json.loads(text)


def value_at(sample, column):
    """A field that a sample lacks is null."""
    for key in column.split(".") if column != "value" else ():
        if isinstance(sample, list | tuple):
            sample = sample[int(key)]
        else:
            sample = sample.get(key) if isinstance(sample, dict) else None
    return sample


def uncovered(sample, columns, path=()):
    """The paths of the values in a sample that no column holds."""
    if (".".join(path) or "value") in columns or sample is None:
        return []
    if not isinstance(sample, dict | list | tuple):
        return [path]
    items = sample.items() if isinstance(sample, dict) else enumerate(sample)
    return [found for key, item in items for found in uncovered(item, columns, (*path, str(key)))]


def test_random_samples_are_what_litdata_reads_or_are_refused(written):
    root, read = written
    outcomes = Counter()
    for name, samples in read.items():
        try:
            rows = read_folder(root / name)
        except DamagedError:
            outcomes["refused"] += 1
            continue
        for row, sample in zip(rows, samples, strict=True):
            assert not uncovered(sample, row), (name, sample)
            for column, served in row.items():
                if served.json is None:
                    outcomes["refused values"] += 1
                    continue
                is_pickle = served.file.startswith(b"\x80\x04")
                shown = as_json(pickle.loads(served.file)) if is_pickle else json.loads(served.json)
                expected = as_json(value_at(sample, column))
                assert repr(shown) == repr(expected), (name, column, sample)
                outcomes["values"] += 1
        outcomes["read"] += 1
    assert outcomes["read"] > RANDOM_DATASETS / 2
    assert outcomes["refused"] < outcomes["read"] / 50
    assert outcomes["refused values"] < outcomes["values"] / 50


def test_a_list_in_a_table_is_one_column_also_offline_and_after_a_restart(written, mount, faulty):
    root, read = written
    source = faulty(root) / "frames"
    served = mount(source)
    assert [row_of(served, n) for n in range(4)] == as_json(read["frames"])
    assert read["frames"][3]["frames"] == [b"d", b"e", b"f"]
    assert_views_agree(served)
    served.kill_daemon()
    offline = mount(source, offline=True, cache_dir=served.cache_dir)
    assert row_of(served, 3) == row_of(offline, 3) == as_json(read["frames"][3])


def test_a_list_in_pytrees_keeps_a_column_for_each_item_unless_it_is_named(written):
    root, read = written
    assert list(read_folder(root / "no-arrow")[0]) == ["frames.0", "frames.1", "name"]
    rows = read_folder(root / "no-arrow", {"frames": "json"})
    shown = [{name: json.loads(value.json) for name, value in row.items()} for row in rows]
    assert shown == as_json(read["no-arrow"])


@pytest.mark.parametrize(("name", "column"), [("ids", "ids"), ("bare-ids", "value")])
def test_a_python_list_of_tokens_becomes_an_array(written, name, column):
    root, read = written
    for row, sample in zip(read_folder(root / name, {column: "uint16"}), read[name], strict=True):
        assert_npy(row[column].file, np.array(value_at(sample, column), np.uint16))


def test_an_index_that_an_earlier_release_saved_opens_and_never_gives_null(written):
    """Such an index has no result of a probe, so it keeps the columns that it had."""
    folder = written[0] / "frames"
    options = Options(column_dtype={"frames.0": "json", "frames.1": "json"})
    index = parse_source_index("url", (folder / "index.json").read_bytes(), options)
    earlier = {"frames.0": "json", "frames.1": "json"}
    assert index.conversions != earlier, "a copy with nulls may be cached under that name"
    assert open_index(folder)[1].variant, "so may a copy with other columns, under the plain name"
    with pytest.raises(DamagedError, match="give --column-dtype 'frames'=json"):
        inflate(index.entry(0), (folder / "chunk-0-0.bin").read_bytes())


def test_a_dataset_whose_first_chunks_are_missing_still_opens(written, mdsfs, tmp_path):
    shutil.copy(written[0] / "frames/index.json", tmp_path)
    assert "frames.0" in mdsfs("info", tmp_path).stdout
