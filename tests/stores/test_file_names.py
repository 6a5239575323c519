"""Folders whose names alone show that they are not one dataset."""

import re
from fnmatch import fnmatchcase

import pytest

from mdsfs.errors import DatasetError
from mdsfs.stores.file_names import refuse_mixed_splits, refuse_tables


@pytest.mark.parametrize(
    ("training", "others"),
    [
        (["train.jsonl"], ["test.jsonl", "validation.jsonl"]),
        (["data/train-00000.parquet", "data/train-00001.parquet"], ["data/test-00000.parquet"]),
        (["en/c4-train.0.json.gz", "de/c4-train.1.json.gz"], ["en/c4-validation.0.json.gz"]),
        (["Train/a.jsonl", "Train/b.jsonl"], ["Val/a.jsonl"]),
        (["00_train.jsonl", "11_train.jsonl"], ["00_dev.jsonl"]),
        (["split=train/0.parquet"], ["split=test/0.parquet"]),
        (["train2017"], ["val2017"]),
    ],
)
def test_several_splits_are_refused_with_a_pattern_for_the_training_split(training, others):
    with pytest.raises(DatasetError, match="its own INPUT") as refused:
        refuse_mixed_splits("/d", others + training, "INPUT")
    pattern = re.search(r"For one split, give '/d/(.*?)'", str(refused.value))[1]
    assert [path for path in others + training if fnmatchcase(path, pattern)] == training


def test_one_split_and_words_that_only_contain_a_splits_name_pass():
    refuse_mixed_splits("/d", ["train-0.pq", "latest.pq", "devices.pq", "interval/0.pq"], "INPUT")
    refuse_mixed_splits("/test", ["val.pq", "validation.pq"], "INPUT")


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("_delta_log/", "'/d' is a table in the Delta format"),
        ("a/_delta_log/00000000000000000000.json", "'/d/a' is a table in the Delta format"),
        (".hoodie/hoodie.properties", "Hudi"),
        ("metadata/00001-9c12.metadata.json", "Iceberg"),
        ("metadata/v2.gz.metadata.json", "Iceberg"),
    ],
)
def test_a_table_is_refused_by_the_name_of_its_format(path, words):
    refuse_tables("/d", ["metadata/", "metadata/a.json", "not_delta_log/a.parquet"])
    with pytest.raises(DatasetError, match=words):
        refuse_tables("/d", ["data/0.parquet", path])
