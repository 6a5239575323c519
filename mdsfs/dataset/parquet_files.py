"""Finds the Parquet files that a SOURCE with no index stands for."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile

from mdsfs.dataset.walking import Walker
from mdsfs.errors import DatasetError, DeniedError, MissingError, UsageError
from mdsfs.options import INDEX_NAME, Options
from mdsfs.stores.base import BaseStore, Listing
from mdsfs.stores.file_names import is_parquet, refuse_held_out_among_others, refuse_tables
from mdsfs.stores.model import FileInfo, Precondition
from mdsfs.stores.sources import matching_folders, name_pattern
from mdsfs.stores.urls import locate_source

_Parts = tuple[str, ...]
_Files = dict[_Parts, FileInfo | None]

# A store that has no listing raises one of these, and so does the Hub for the parent of a
# dataset's top folder.
_NO_LISTING = MissingError, DeniedError, UsageError


@dataclass(frozen=True, slots=True)
class ParquetFiles:
    store: BaseStore
    """The deepest folder that the SOURCE names before any `*`."""
    files: dict[str, FileInfo | None]
    """By path below that folder, in order of name. A file with no `FileInfo` needs a `stat`."""


def find_parquet_files(
    source: str, options: Options, reached: Callable[[int], None] = lambda count: None
) -> ParquetFiles | None:
    """A SOURCE names folders, or else the files themselves. The caller explains a None."""
    location, walker = locate_source(source), Walker(options.max_downloads, reached)
    root = None
    found: _Files = {}
    for folders, name in (location, None), *((location.parent, p) for p in location.parts[-1:]):
        with suppress(*_NO_LISTING):
            stores = matching_folders(folders, options)
            if len(stores) == 1 and (name is None or "*" in name):
                walker.listing(stores[0])  # Of a lone folder, a refusal is the caller's to explain.
            if name is None:
                more = _in_folders(walker, stores)
            elif "*" in name:
                more = _matching(walker.level(stores), name)
            else:
                more = _named(stores, name, options.max_downloads)
            if more:
                plain = takewhile(lambda part: "*" not in part, folders.parts)
                root, found = stores[0].at("/".join(plain)), found | more
    if root is None:
        return None
    if "**" in location.parts:
        raise UsageError(
            f"{location.url!r}: ** would leave out the files at other depths. "
            "Write one * for each level of folders, and one SOURCE for each depth"
        )
    files = {"/".join(parts[len(root.location.parts) :]): info for parts, info in found.items()}
    if list(found) != [location.parts]:
        _check_no_table(walker, root, {parts[:-1] for parts in found})
    refuse_held_out_among_others(root.url, files, "SOURCE")
    return ParquetFiles(root, {name: files[name] for name in sorted(files, key=os.fsencode)})


def _in_folders(walker: Walker, stores: Sequence[BaseStore]) -> _Files:
    """Returns the files in these folders and below them.

    Files below a folder that has its own are often other splits, or other copies of the data.
    """
    found: _Files = {}
    holders: dict[_Parts, BaseStore] = {}
    if not any(_has_parquet(walker, store) for store in stores):
        return found
    for store, listing in walker.walk(stores):
        if files := _matching([(store, listing)], "*"):
            parts = store.location.parts
            for depth in range(len(parts)):
                if above := holders.get(parts[:depth]):
                    raise DatasetError(
                        f"There are Parquet files both in {above.url!r} and below it, such as in "
                        f"{store.url!r}. Give '{above.url}/*.parquet' for the former, "
                        f"'{above.url}{'/*' * (len(parts) - depth)}/*.parquet' for the latter, "
                        "or both."
                    )
            holders[parts] = store
            found |= files
    return found


def _has_parquet(walker: Walker, top: BaseStore) -> bool:
    """False for a folder of datasets with indexes, even if it has Parquet files among them."""
    has_files = False
    for store, listing in walker.glance(top):
        if INDEX_NAME in listing.files:
            return False
        has_files = has_files or bool(_matching([(store, listing)], "*"))
        if has_files and store is top:
            break
    return has_files


def _matching(folders: Sequence[tuple[BaseStore, Listing]], pattern: str) -> _Files:
    matches = name_pattern(pattern).fullmatch
    return {
        (*store.location.parts, name): info
        for store, listing in folders
        for name, info in listing.files.items()
        # Spark and Hadoop begin the names of their own files with an underscore.
        if is_parquet(name) and name[0] != "_" and matches(name)
    }


def _named(stores: Sequence[BaseStore], name: str, threads: int) -> _Files:
    def file(store: BaseStore) -> _Files:
        try:
            return {(*store.location.parts, name): store.stat(name, Precondition())}
        except MissingError:
            return {}
        except DeniedError as error:
            if len(stores) == 1:
                raise
            raise DatasetError(f"{error}. Without that folder, samples may be missing.") from error

    with ThreadPoolExecutor(threads) as pool:
        found = pool.map(file, stores if is_parquet(name) else ())
        return {parts: info for each in found for parts, info in each.items()}


def _check_no_table(walker: Walker, root: BaseStore, folders: set[_Parts]) -> None:
    """A table's log lies beside its files, or above its partitions and Iceberg's `data/`."""
    top = root.location.parts
    while top and (top[-1] == "data" or "=" in top[-1]):
        top = top[:-1]
    above = {parts[:depth] for parts in folders for depth in range(len(top), len(parts) + 1)}
    for parts in sorted(above):
        if not parts or "=" not in parts[-1]:
            store = root.at("/".join(parts))
            with suppress(*_NO_LISTING):
                refuse_tables(store.url, _log_paths(walker, store))


def _log_paths(walker: Walker, store: BaseStore) -> Iterator[str]:
    for name in walker.listing(store).folders:
        yield f"{name}/"
        if name == "metadata":
            yield from (f"{name}/{file}" for file in walker.listing(store.below(name)).files)


def version_of_file(store: BaseStore, info: FileInfo) -> str:
    """A local file's tag has its inode number, on which the nodes of a cluster can differ."""
    return f"{info.size}-{info.modified if store.location.scheme == 'file' else info.tag}"
