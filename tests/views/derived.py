"""Reads selections and packings from a mount."""

import errno
import json
import os
from itertools import pairwise

import pytest
from safetensors.numpy import load

from tests.rig.mds import read_index


def at(folder, tree, index, extension):
    return folder / f"{tree}/{index // 10_000:06d}/{index:010d}.{extension}"


def facts_of(folder):
    return json.loads((folder / "dataset.json").read_bytes())


def batches_of(folder, size):
    files = sorted((folder / f"batches/{size}").glob("*/*"))
    return [load(file.read_bytes()) for file in files]


def split(batch, name):
    return [batch[name][a:b].tolist() for a, b in pairwise(batch[f"{name}.offsets"])]


def packed_rows(batch, column):
    return [
        *zip(
            batch[column].tolist(), split(batch, "lengths"), split(batch, "documents"), strict=True
        )
    ]


def refusal(mounted, path):
    with pytest.raises(OSError) as caught:
        os.stat(mounted / path)
    assert caught.value.errno == errno.ENOENT
    wrong = mounted / path
    while not wrong.parent.exists():
        wrong = wrong.parent
    return json.loads(wrong.with_name(".why").read_bytes())[wrong.name]


def entries_of(folder):
    return [
        (place, entry["samples"], entry["raw_data"]["bytes"], entry["raw_data"]["basename"])
        for place, entry in enumerate(read_index(folder))
    ]
