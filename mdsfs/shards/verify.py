"""Checks every stored form of a shard and every value in it, for `mdsfs verify`."""

from collections.abc import Awaitable, Callable
from functools import partial

import numpy as np

from mdsfs.cache.partial import PartialFile
from mdsfs.dataset.source import is_in_place
from mdsfs.errors import DamagedError, DeniedError, MalformedError, MdsfsError, MissingError
from mdsfs.formats.model import MALFORMED, ShardTable
from mdsfs.shards.fetch.download import Blocked, Download
from mdsfs.shards.fetch.load import keep_trying, run_download
from mdsfs.shards.fetch.wanted import LoadContext, OpenDataset, WantedShard, naming_shard
from mdsfs.shards.provider import Shards


class BadValuesError(MalformedError):
    """The shard is sound, apart from the values of these samples."""

    def __init__(self, message: str, samples: list[int]) -> None:
        super().__init__(message)
        self.samples = samples


def verifier(opened: OpenDataset, shards: Shards) -> Callable[[int], Awaitable[None]]:
    """Returns a function that checks one shard, and caches nothing that it downloads.

    Under --offline, that function checks the cached copy.
    """
    return partial(_verify, LoadContext(opened, None), shards)


async def _verify(context: LoadContext, shards: Shards, number: int) -> None:
    dataset, wanted = context.opened.dataset, WantedShard(context, number, urgent=True)
    if wanted.source.store is None or is_in_place(wanted.source, wanted.entry):
        table = await shards.table(number)
        shards.release(number)
    else:
        try:
            table = await keep_trying(wanted, partial(run_download, wanted, _check_every_form))
        except MdsfsError as error:
            raise naming_shard(dataset, number, error) from error
    rows = {name: np.flatnonzero(c.file_sizes == MALFORMED) for name, c in table.columns.items()}
    for name, bad in rows.items():
        if bad.size:
            raise BadValuesError(
                f"{bad.size:,} of its values in column {name!r} do not follow their encoding, "
                f"the first in sample {dataset.firsts[number] + bad[0]}",
                (dataset.firsts[number] + np.unique(np.concatenate([*rows.values()]))).tolist(),
            )


def _check_every_form(download: Download) -> ShardTable | Blocked:
    def check(file: PartialFile) -> ShardTable:
        found, absent = [], []
        for form in range(len(download.wanted.entry.forms)):
            try:
                found.append(download.fetch(file, form))
            except (MissingError, DeniedError) as error:
                absent.append(error)
        if not found:
            raise absent[0]
        if found[0].xxh3 != found[-1].xxh3:
            raise DamagedError("its raw and its compressed form hold different bytes")
        return found[0].table

    return download.with_partial_file(check, unless_published=False)
