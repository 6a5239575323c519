"""Finds by its samples an input that release 0.3.0 has put into the dataset already.

That release recorded only one hash of all the inputs of a conversion.
"""

import logging
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from mdsfs.convert.inputs.model import Input
from mdsfs.convert.inputs.whole_files import WholeFiles
from mdsfs.convert.output_folder import OutputFolder
from mdsfs.convert.published import Addition, Entry, raw_shard, section_in_version_1
from mdsfs.convert.state import State
from mdsfs.formats.framing import header_size, parse_offsets

log = logging.getLogger(__name__)

_FIRST_SAMPLES = 100
"""Records may be equal by chance, so an input is a repeat only if this many first ones are."""


def find_repeat(
    inputs: Sequence[Input], added: Addition, state: State, folder: OutputFolder
) -> Input | None:
    """Reads the old shards whatever an input's time is, since a copy has a new one."""
    if not state.has_unrecorded:
        return None
    log.warning("release 0.3.0 did not record the dataset's inputs: comparing the samples")
    new = np.concatenate([np.zeros(0, np.uint64), *_hashes(added.shards, folder)])
    bounds = np.cumsum([0, *(origin.samples for origin in added.origins)])
    each = [
        new[start:stop][: None if isinstance(source, WholeFiles) else _FIRST_SAMPLES]
        for source, (start, stop) in zip(inputs, pairwise(bounds), strict=False)
    ]
    wanted, found = set(np.concatenate(each).tolist()), set[int]()
    old = (e for e in state.dataset.shards if section_in_version_1(e["raw_data"]["basename"]) >= 0)
    for hashes in _hashes(old, folder):
        found |= wanted.intersection(hashes.tolist())
    for source, hashes in zip(inputs, each, strict=False):
        # A whole file's sample has its path, so no two are equal by chance.
        rule = any if isinstance(source, WholeFiles) else all
        if len(hashes) and rule(map(found.__contains__, hashes.tolist())):
            return source
    return None


def _hashes(shards: Iterable[Entry], folder: OutputFolder) -> Iterator[NDArray[Any]]:
    """Yields, for each shard, a hash of each of its samples."""
    for entry in shards:
        raw, count = memoryview(raw_shard(entry, folder)), entry["samples"]
        offsets = parse_offsets(bytes(raw[: header_size(count)]), count).tolist()
        samples = (raw[start:stop] for start, stop in pairwise(offsets))
        yield np.fromiter(map(xxhash.xxh3_64_intdigest, samples), np.uint64)
