"""Finds the Parquet files that a SOURCE with no index stands for."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile

from mdsfs.errors import DatasetError, DeniedError, MissingError, UsageError
from mdsfs.options import Options
from mdsfs.stores.base import BaseStore
from mdsfs.stores.file_names import is_parquet
from mdsfs.stores.model import FileInfo, Precondition
from mdsfs.stores.sources import matching_folders, name_pattern
from mdsfs.stores.urls import locate_source


@dataclass(frozen=True, slots=True)
class ParquetFiles:
    store: BaseStore
    """The deepest folder that the SOURCE names before any `*`."""
    files: dict[str, FileInfo | None]
    """By path below that folder, in order of name. A file with no `FileInfo` needs a `stat`."""


def find_parquet_files(source: str, options: Options) -> ParquetFiles | None:
    """A SOURCE names folders, whose own files count, or else it names the files themselves.

    Folders below do not count, since they often hold other splits or other copies of the data.
    """
    location = locate_source(source)
    root = None
    found: dict[tuple[str, ...], FileInfo | None] = {}
    for folders, pattern in (location, "*"), *((location.parent, p) for p in location.parts[-1:]):
        # A store that has no listing raises one of these, and so does the Hub for the parent of a
        # dataset's top folder. The caller explains what is missing.
        with suppress(MissingError, DeniedError, UsageError):
            stores = matching_folders(folders, options)
            if more := _files_in(stores, pattern, options):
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
    return ParquetFiles(root, {name: files[name] for name in sorted(files, key=os.fsencode)})


def _files_in(
    stores: Sequence[BaseStore], pattern: str, options: Options
) -> dict[tuple[str, ...], FileInfo | None]:
    matches = name_pattern(pattern).fullmatch

    def files(store: BaseStore) -> dict[str, FileInfo | None]:
        try:
            if "*" in pattern:
                listed = store.listing().files
                # Spark and Hadoop begin the names of their own files with an underscore.
                return {
                    n: listed[n] for n in listed if is_parquet(n) and n[0] != "_" and matches(n)
                }
            return {pattern: store.stat(pattern, Precondition())} if is_parquet(pattern) else {}
        except MissingError:
            return {}
        except DeniedError as error:
            if len(stores) == 1:
                raise
            raise DatasetError(f"{error}. Without that folder, samples may be missing.") from error

    with ThreadPoolExecutor(options.max_downloads) as pool:
        return {
            (*store.location.parts, name): info
            for store, found in zip(stores, pool.map(files, stores), strict=True)
            for name, info in found.items()
        }


def version_of_file(store: BaseStore, info: FileInfo) -> str:
    """A local file's tag has its inode number, on which the nodes of a cluster can differ."""
    return f"{info.size}-{info.modified if store.location.scheme == 'file' else info.tag}"
