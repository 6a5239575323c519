"""Compares the first samples under --join-on, so that a plain mistake fails the command itself.

It is only an early warning. Every sample is compared when its shard enters the cache.
"""

import time
from contextlib import suppress

from mdsfs.dataset.joined import Dataset
from mdsfs.errors import MdsfsError, TryAgainError
from mdsfs.formats.conversion import to_raw_shard
from mdsfs.formats.join_key import JoinKey
from mdsfs.formats.joining import Part, Rows, stream_shard
from mdsfs.formats.model import Incoming
from mdsfs.stores.model import Precondition

SECONDS = 5.0
"""A slow store must not hold up a mount for longer."""


def check_start(dataset: Dataset, key: str) -> None:
    """Blocks, and raises `DatasetError`. It passes over what cannot be read in time."""
    deadline = time.monotonic() + SECONDS
    ours = _first_rows(dataset.first, deadline)
    for other in dataset.joins:
        if ours and key in other.columns and (theirs := _first_rows(other, deadline)):
            part = Part([theirs], [c for c in theirs.schema.columns if c.name in dataset.added])
            check = JoinKey(key, other.sources[0].url).check_for(part, range(len(theirs)))
            check(ours.first(len(theirs)), 0)


def _first_rows(dataset: Dataset, deadline: float) -> Rows | None:
    def check_time() -> None:
        if time.monotonic() > deadline:
            raise TryAgainError("it takes too long")

    def in_time(chunk: bytes) -> bytes:
        check_time()
        return chunk

    if not dataset.num_samples:
        return None
    shard = dataset.locate(0)[0]
    source, entry = dataset.source_of(shard), dataset.entry(shard)
    if (store := source.store) is None:
        return None
    for form in entry.forms:
        with suppress(MdsfsError), store.get(form.name, Precondition(source.not_after)) as download:
            incoming = Incoming(form, map(in_time, download.chunks), check_time)
            blocks = stream_shard(entry, *to_raw_shard(entry, incoming))
            return next(block for block in blocks if isinstance(block, Rows))
    return None
