"""Explains a missing index, by looking for datasets in the folders below the source."""

import shlex
import time
from collections.abc import Sequence
from contextlib import suppress

from mdsfs.errors import MissingError, StoreError
from mdsfs.mounting.table import FSTYPE, mount_on
from mdsfs.stores.base import BaseStore
from mdsfs.stores.file_names import is_json_lines, splits_of
from mdsfs.stores.model import Precondition, Store

_FOLDERS_AT_EACH_DEPTH = 20
_MAX_DEPTH = 6
_NAMES_SHOWN = 5

_Folder = tuple[str, Store]
"""A path below the source, and its store."""


def explain_missing_index(
    store: Store, index_name: str, cause: MissingError, seconds: float
) -> MissingError:
    """Returns an error that names what was probably meant. The search ends after `seconds`."""
    parent, _, last = store.url.rpartition("/")
    if last.lower().endswith(".json"):
        return MissingError(f"{cause}. If that is an index, give {parent} and --index-name {last}.")
    if is_json_lines(last) or last.lower().endswith((".csv", ".tsv")):
        return MissingError(how_to_convert(store.url))
    index = store.local_path(index_name)
    if index and (mount := mount_on(index.parent.resolve())) and mount.fstype == FSTYPE:
        return MissingError(
            f"{store.url} is an mdsfs mount point. Give its sources, which `mdsfs status` shows."
        )
    deadline = time.monotonic() + seconds
    try:
        folders = _below("", store)[:_FOLDERS_AT_EACH_DEPTH]
    except MissingError:
        if index is None:
            return cause
        return MissingError(f"{cause}. Give a folder, or a URL such as s3://bucket/corpus.")
    except StoreError:
        return cause
    searched = [("", store)]
    for depth in range(1, _MAX_DEPTH + 1):
        if found := [path for path, below in folders if _has(below, index_name, deadline)]:
            names = ", ".join(map(repr, found[:_NAMES_SHOWN]))
            names += " and more" * (len(found) > _NAMES_SHOWN)
            every = "" if len(splits_of(found)) > 1 else f", or '{store.url}{'/*' * depth}' for all"
            return MissingError(
                f"There is no {index_name} in {store.url}, but there are datasets below it: "
                f"{names}. Give one of them{every}."
            )
        searched += folders
        folders = _one_deeper(folders, deadline)
    for _, folder in searched:
        files = _files(folder, deadline)
        # Folders of every kind have a JSON file or two, such as a configuration.
        if any(is_json_lines(name) and not name.lower().endswith(".json") for name in files):
            return MissingError(
                f"There is no {index_name} in {store.url}. {how_to_convert(store.url)}"
            )
    return MissingError(
        f"There is no {index_name} in {store.url}. Give the folder that holds it, "
        "or --index-name if it has another name. To make each file a sample, add --files."
    )


def how_to_convert(url: str) -> str:
    return (
        "JSON Lines and CSV cannot be mounted as they are: make a dataset of them with "
        f"`mdsfs convert {shlex.quote(url)} OUTPUT`, and mount that."
    )


def _files(store: Store, deadline: float) -> list[str]:
    if time.monotonic() < deadline and isinstance(store, BaseStore):
        with suppress(StoreError):
            return list(store.listing().files)
    return []


def _below(path: str, store: Store) -> list[_Folder]:
    """Hidden folders are left out, as a `*` does not match them."""
    names = [name for name in store.folders() if not name.startswith(".")]
    return [(path + name, store.below(name)) for name in names[:_FOLDERS_AT_EACH_DEPTH]]


def _one_deeper(folders: Sequence[_Folder], deadline: float) -> list[_Folder]:
    """Takes folders from each parent in turn, so that a large `logs/` cannot hide the others."""
    ranked: list[tuple[int, _Folder]] = []
    for path, store in folders:
        if time.monotonic() < deadline:
            with suppress(StoreError):
                ranked += enumerate(_below(path + "/", store))
    ranked.sort(key=lambda pair: pair[0])
    return sorted((folder for _, folder in ranked[:_FOLDERS_AT_EACH_DEPTH]), key=lambda f: f[0])


def _has(store: Store, index_name: str, deadline: float) -> bool:
    if time.monotonic() < deadline:
        with suppress(StoreError):
            store.stat(index_name, Precondition())
            return True
    return False
