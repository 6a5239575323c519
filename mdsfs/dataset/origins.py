"""Says where a sample lies, and which input `mdsfs convert` made it from."""

from bisect import bisect_right
from itertools import accumulate

import msgspec

from mdsfs.dataset.joined import Dataset
from mdsfs.dataset.source import Source


class SampleOrigin(msgspec.Struct, frozen=True):
    sample: int
    source: str
    sample_in_source: int
    shard: int
    shard_file: str
    row: int
    input: str | None
    """None if the index does not record it."""
    sample_in_input: int | None


class Origins:
    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        self._input_bounds: dict[int, list[int]] = {}

    def of(self, sample: int) -> SampleOrigin:
        dataset = self._dataset
        shard, row = dataset.locate(sample)
        source, shards_before = dataset.within_source(shard)
        in_source = sample - int(dataset.firsts[shard - shards_before])
        file, made_from = dataset.entry(shard).forms[0].name, self._input(source, in_source)
        return SampleOrigin(sample, source.url, in_source, shard, file, row, *made_from)

    def _input(self, source: Source, sample: int) -> tuple[str | None, int | None]:
        inputs = source.index.facts.inputs
        if (bounds := self._input_bounds.get(id(source))) is None:
            bounds = [0, *accumulate(each.samples for each in inputs)]
            self._input_bounds[id(source)] = bounds
        # Another program may have added or removed shards, and kept the rest of the index.
        if bounds[-1] != source.index.samples.sum():
            return None, None
        number = bisect_right(bounds, sample) - 1
        url = inputs[number].url
        return url, None if url is None else sample - bounds[number]
