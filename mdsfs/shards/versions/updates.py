"""Asks the stores whether a dataset has been updated since it was mounted."""

import random
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import trio

from mdsfs.dataset.files_in_place import FilesStore
from mdsfs.dataset.joined import Dataset
from mdsfs.dataset.parquet_files import find_parquet_files
from mdsfs.dataset.source import Source
from mdsfs.errors import ChangedError, MdsfsError, MissingError
from mdsfs.options import INDEX_NAME, Options
from mdsfs.shards.retry import in_thread
from mdsfs.stores.model import Precondition, Store
from mdsfs.stores.sources import open_source
from mdsfs.stores.urls import earlier_index

_MAX_REQUESTS = 16


async def has_newer_version(sources: Sequence[str], dataset: Dataset, options: Options) -> bool:
    """Whether mounting again would give another fingerprint. False if the store does not say.

    It lists the folders of a `*`, and sends a HEAD for at most 16 indexes or files, chosen at
    random. With --files it does not notice a file that has been added.
    """
    if not options.offline:
        with suppress(MdsfsError), trio.move_on_after(options.fetch_timeout):
            return await in_thread(partial(_check, sources, dataset, options))
    return False


def _check(sources: Sequence[str], dataset: Dataset, options: Options) -> bool:
    for source, other in zip(options.join, dataset.joins, strict=False):
        if _check([source], other, replace(options, index_name=INDEX_NAME)):
            return True
    if isinstance(files := dataset.sources[0].store, FilesStore):
        return files.any_has_changed(_MAX_REQUESTS)
    # The stores are opened afresh, since some kinds stay with the version that they first saw.
    stores, mounted = list[tuple[Store, str]](), dict[str, Source]()
    for source, folders in zip(sources, dataset.given, strict=True):
        if folders[0].index.format != "parquet":
            index_name = earlier_index(source) or options.index_name
            stores += [(store, index_name) for store in open_source(source, options)]
            mounted |= {folder.url: folder for folder in folders}
        elif _parquet_differs(source, folders[0], options):
            return True
    if mounted.keys() - {store.url for store, _ in stores}:
        return True
    chosen = random.sample(stores, min(len(stores), _MAX_REQUESTS))
    return any(_differs(store, mounted.get(store.url), name) for store, name in chosen)


def _parquet_differs(source: str, mounted: Source, options: Options) -> bool:
    if (found := find_parquet_files(source, options)) is None:
        return False
    if (names := list(found.files)) != mounted.index.names():
        return True
    try:
        for name in random.sample(names, min(len(names), _MAX_REQUESTS)):
            found.store.stat(name, Precondition(mounted.not_after))
    except ChangedError:
        return True
    return False


def _differs(store: Store, mounted: Source | None, index_name: str) -> bool:
    try:
        info = store.stat(index_name, Precondition())
    except MissingError:
        return mounted is not None
    if mounted is None:
        return True
    if info.modified is None:
        return info.tag != mounted.index_tag
    return info.modified != mounted.modified
