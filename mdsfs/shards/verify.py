"""Checks every stored form of a shard and every value in it, for `mdsfs verify`."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

import numpy as np

from mdsfs.cache.files import remove_with_derived
from mdsfs.cache.partial import PartialFile
from mdsfs.dataset.source import is_in_place
from mdsfs.errors import DamagedError, DeniedError, MalformedError, MdsfsError, MissingError
from mdsfs.formats.model import MALFORMED, ShardTable
from mdsfs.shards.fetch.context import LoadContext, OpenDataset, naming_shard
from mdsfs.shards.fetch.download import Blocked, Download, Fetched
from mdsfs.shards.fetch.load import keep_trying, run_download
from mdsfs.shards.fetch.wanted import WantedShard
from mdsfs.shards.provider import Shards
from mdsfs.shards.shard import StaleError


class BadValuesError(MalformedError):
    """The shard is sound, apart from the values of these samples."""

    def __init__(self, message: str, samples: list[int]) -> None:
        super().__init__(message)
        self.samples = samples


def verifier(opened: OpenDataset, shards: Shards) -> Callable[[int], Awaitable[bool]]:
    """Returns a function that checks one shard, and tells whether it mended the cached copy.

    It caches nothing else that it downloads. Under --offline, it checks only the cached copy.
    """
    return partial(_verify, LoadContext(opened, None), shards)


async def _verify(context: LoadContext, shards: Shards, number: int) -> bool:
    dataset, wanted = context.opened.dataset, WantedShard.start(context, number, urgent=True)
    if wanted.source.store is None or is_in_place(wanted.source, wanted.entry):
        table, mended = await shards.table(number), False
        shards.release(number)
    else:
        try:
            attempt = partial(run_download, context, wanted, _check_every_form)
            table, mended = await keep_trying(wanted, attempt)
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
    return mended


def _check_every_form(download: Download) -> tuple[ShardTable, bool] | Blocked:
    def check(file: PartialFile) -> tuple[ShardTable, bool]:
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
        return found[0].table, _mend_cached_copy(download, file, found)

    return download.with_partial_file(check, unless_published=False)


def _mend_cached_copy(download: Download, file: PartialFile, found: list[Fetched]) -> bool:
    """Replaces a cached copy of the same version that holds other bytes than the store's."""
    wanted = download.wanted
    cached, trailer = wanted.open_cached(wanted.name)
    if cached is None and (earlier := wanted.earlier_name):
        cached, trailer = wanted.open_cached(earlier)
    if cached is None or trailer is None:
        return False
    first = next((f for f in found if (f.form, f.tag) == (trailer.form, trailer.tag)), None)
    if first is None:
        return False
    with suppress(DamagedError, StaleError):
        if wanted.checker.check_file(cached)[1] == first.xxh3:
            return False
    # The store may state no checksum, and then our own download may be the damaged one.
    wanted.deadline.start_over()
    if (second := download.fetch(file, first.form)).xxh3 != first.xxh3:
        raise DamagedError("two downloads of it hold different bytes")
    with wanted.cache.ledger() as ledger:
        wanted.cache.remove(ledger, cached.file, trailer.name)
    download.keep(file, second)
    remove_with_derived(wanted.cache.path, ())  # One of them may have been made from that copy.
    return True
