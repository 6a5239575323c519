"""Several sources become one dataset."""

import json
import os
import re

import pytest
import trio

from mdsfs.errors import DatasetError, MissingError, UsageError
from mdsfs.options import Options
from mdsfs.shards.versions.choice import read_dataset
from mdsfs.views.summary import describe
from tests.rig.mds import read_index, write_index, write_mds


def read(*sources, **options):
    return trio.run(read_dataset, [str(source) for source in sources], Options(**options))


def numbers(folder, values, encoding="int", column="n", **settings):
    return write_mds(folder, {column: encoding}, [{column: value} for value in values], **settings)


def test_a_star_matches_in_sorted_order_and_counts_as_one_source(tmp_path, caplog):
    numbers(tmp_path / "parts/b", range(5), per_shard=[2, 0, 3])
    numbers(tmp_path / "parts/a", range(4))
    (tmp_path / "parts/logs").mkdir()
    dataset = read(numbers(tmp_path / "z", range(1)), tmp_path / "parts/*")
    assert describe(dataset)["sources"] == [
        {"url": str(tmp_path / name), "first": first, "count": count}
        for name, first, count in [("z", 0, 1), ("parts/a", 1, 4), ("parts/b", 5, 5)]
    ]
    assert dataset.groups == [range(1), range(1, 5)]
    assert [dataset.locate(i) for i in (0, 4, 6, 7)] == [(0, 0), (1, 3), (2, 1), (4, 0)]
    assert "logs" in caplog.text


@pytest.mark.parametrize("unfinished", ["new", "new/deeper"])
def test_a_star_never_leaves_out_shards_that_have_no_index(tmp_path, unfinished):
    for name in "part-a", "part-b", unfinished:
        numbers(tmp_path / name, range(2))
    (tmp_path / unfinished / "index.json").unlink()
    with pytest.raises(DatasetError, match=f"{unfinished}' would be left out") as caught:
        read(tmp_path / "*")
    assert read(re.search(r"give '(.*)'", str(caught.value))[1]).num_samples == 4


def test_a_star_never_merges_splits(tmp_path):
    for name in "a/train", "a/val", "b/train", "b/val":
        numbers(tmp_path / name, range(2 if "train" in name else 1))
    with pytest.raises(MissingError, match=r"Give one of them\.$"):
        read(tmp_path)
    with pytest.raises(DatasetError, match=re.escape(f"For one split, give '{tmp_path}/*/train'")):
        read(tmp_path / "*/*")
    assert read(tmp_path / "*/train", tmp_path / "*/val").num_samples == 6


def test_a_missing_index_names_the_datasets_below(tmp_path):
    numbers(tmp_path / "train", range(1))
    (tmp_path / "logs").mkdir()
    with pytest.raises(MissingError, match=r"no index\.json.*below it: 'train'\."):
        read(tmp_path)


@pytest.mark.parametrize("below", ["a/b", "a/b/c/d"])
def test_a_missing_index_gives_the_pattern_that_finds_nested_datasets(tmp_path, below):
    for part in "xy":
        numbers(tmp_path / f"data-{part}" / below, range(2))
    for number in range(30):
        (tmp_path / f"checkpoints/{number}/optimizer").mkdir(parents=True)
    with pytest.raises(MissingError, match=f"'data-x/{below}', 'data-y/{below}'") as caught:
        read(tmp_path)
    assert read(re.search(r"or '(.*)' for all", str(caught.value))[1]).num_samples == 4


def test_an_index_under_another_name(tmp_path, mount, mdsfs, faulty):
    folder, cache = tmp_path / "data", {"cache_dir": tmp_path / "cache"}
    entries = read_index(numbers(folder, [7, 8], per_shard=1))
    (write_index(folder, entries[1:]) / "index.json").rename(folder / "val.json")
    with pytest.raises(MissingError, match="--index-name if it has another name"):
        read(folder)
    with pytest.raises(MissingError, match=f"give {folder} and --index-name val.json"):
        read(folder / "val.json")
    store = faulty(write_index(folder, entries))
    mdsfs("warm", store, index_name="./val.json", **cache)
    mdsfs("warm", store, **cache)
    assert (
        '"num_samples": 1,'
        in mdsfs("info", store, "--json", index_name="val.json", offline=True, **cache).stdout
    )
    served = mount(store, index_name="val.json", **cache)
    assert (served.describe()["num_samples"], int(served.sample("n", 0, "json").read_text())) == (
        1,
        8,
    )
    again = mdsfs("mount", store, served, check=False, **cache)
    assert again.returncode == 1 and "--index-name is val.json there" in again.stderr
    assert mdsfs("info", store, index_name="../val.json", check=False).returncode == 2


def test_one_name_with_two_encodings_is_refused(tmp_path):
    with pytest.raises(DatasetError, match=r"'n' is 'int' in .*/a but 'str' in .*/b"):
        read(numbers(tmp_path / "a", [1]), numbers(tmp_path / "b", [1], "str"))


def test_a_dtype_for_no_column_is_refused(tmp_path):
    with pytest.raises(UsageError, match="'tokens', but the columns are: 'n'"):
        read(numbers(tmp_path, [1]), column_dtype={"tokens": "int64"})


def test_the_fingerprint_follows_the_url_and_the_time_but_not_the_spelling(tmp_path):
    a, b = numbers(tmp_path / "a", [1]), numbers(tmp_path / "b", [2])
    for folder in (a, b):
        os.utime(folder / "index.json", (1, 1))
    assert (a / "index.json").read_bytes() == (b / "index.json").read_bytes()
    first = read(a).fingerprint
    assert first == read(f"file://{a}/index.json").fingerprint != read(b).fingerprint
    os.utime(a / "index.json", (2, 2))
    with pytest.raises(DatasetError, match=f"{first} is expected"):
        read(a, expect_fingerprint=first)


def test_a_sample_has_no_file_in_a_column_that_it_lacks(mount, tmp_path):
    odd = ".a/b%{c}\n é"
    m = mount(numbers(tmp_path / "a", [7, 8]), numbers(tmp_path / "b", ["x"], "str", odd))
    assert sorted(os.listdir(m / "samples")) == ["%2Ea%2Fb%25{c}%0A é", "n"]
    assert os.listdir(m / "values/n/000000") == ["0000000000.bin", "0000000001.bin"]
    path = m.describe()["columns"][odd]["path"]
    assert (m / path.format(bucket=0, index=2)).read_text() == "x"
    assert not (m / path.format(bucket=0, index=1)).exists()
    assert json.loads((m / "rows/000000/0000000002.json").read_text()) == {odd: "x"}
