"""Files that no listing shows, from which `mdsfs explain` and `mdsfs show` learn of shards."""

import msgspec

from mdsfs.dataset.joined import Dataset
from mdsfs.dataset.origins import Origins
from mdsfs.formats.model import Ints
from mdsfs.views.computed import int64_npy
from mdsfs.views.nodes import Constant, File, Folder, Naming, Node, Series

FIRSTS = ".firsts.npy"
"""At the top, and in each selection and packing: the bounds of each shard's rows there."""
SIZES = ".sizes.npy"
"""At the top: each shard's raw size."""
ORIGINS = ".origins"
"""At the top: a `SampleOrigin` for each sample, named as in `rows/`."""


def hidden_at_top(dataset: Dataset) -> dict[str, Node]:
    return {
        FIRSTS: array_file(dataset.firsts),
        SIZES: array_file(dataset.raw_sizes),
        ORIGINS: Folder(series=_OriginFiles(dataset)),
    }


def array_file(numbers: Ints) -> File:
    return int64_npy(len(numbers), lambda start, stop: numbers[start:stop])


class _OriginFiles(Series):
    def __init__(self, dataset: Dataset) -> None:
        super().__init__(dataset.num_samples, Naming(10, ".json"), in_subfolders=True)
        self._origins = Origins(dataset)

    def file(self, number: int) -> File:
        return Constant(msgspec.json.encode(self._origins.of(number)))
