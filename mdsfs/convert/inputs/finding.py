"""Turns each INPUT of the command line into the inputs that it stands for, in order of name."""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import NamedTuple

from mdsfs.convert.inputs.json_lines import JsonLines
from mdsfs.convert.inputs.model import Input
from mdsfs.convert.inputs.mounted import DESCRIPTION, Mounted
from mdsfs.convert.inputs.stored_file import InputFile
from mdsfs.convert.inputs.whole_files import WholeFiles
from mdsfs.convert.retries import Retries
from mdsfs.errors import DeniedError, MissingError, UsageError
from mdsfs.options import INDEX_NAME, Options
from mdsfs.stores.base import BaseStore, Listing
from mdsfs.stores.file_names import is_json_lines, is_parquet
from mdsfs.stores.model import FileInfo, Precondition
from mdsfs.stores.sources import open_file, open_folder
from mdsfs.stores.urls import Location, locate
from mdsfs.watch.wording import counted

log = logging.getLogger(__name__)

_WILDCARD = re.compile(r"[*?[]")
_NAMES_SHOWN = 3
_STATS_QUEUED = 1000


class _Found(NamedTuple):
    path: str
    store: BaseStore
    name: str
    info: FileInfo | None


def find_inputs(text: str, output: str, options: Options, *, whole_files: bool) -> list[Input]:
    """`output` is the URL of a folder that is left out, in case it lies within the input."""
    location = locate(text)
    if location.url == output:
        raise UsageError(f"{output!r} is both an INPUT and the OUTPUT: give a new folder last")
    if location.scheme == "file" and not whole_files:
        folder = Path(location.url)
        if (folder / DESCRIPTION).is_file() and (folder / "rows").is_dir():
            return [Mounted(folder)]
    finder = _Finder(output, options)
    named = finder.single_file(location)
    if named and whole_files and named.name.lower().endswith(".zip"):
        location, named = Location("zip", "", (), archive=location), None
    found = [named] if named else finder.below(location)
    if not (named or whole_files):
        found = _with_records(found, location.url)
    files = finder.described(found)
    if whole_files:
        return [WholeFiles(location.url, files, options.max_downloads)]
    return [_parquet(f) if is_parquet(f.name) else JsonLines(f) for f in files]


class _Finder:
    def __init__(self, output: str, options: Options) -> None:
        self._output, self._options = output, options
        self._retries = Retries(options.fetch_timeout)
        self._refusal: DeniedError | None = None

    def single_file(self, location: Location) -> _Found | None:
        try:
            store, name = open_file(location, self._options)
            info = self._retries(partial(store.stat, name, Precondition()))
            # Azure, and some tools for S3, mark a folder with an empty object of the same name.
            is_marker = info.size == 0 and any(self._matches(store.below(name), "", ()))
            return None if is_marker else _Found(name, store, name, info)
        except DeniedError as error:
            # S3 denies a missing key to some users, and a folder is a missing key.
            self._refusal = error
        except (MissingError, UsageError):
            pass
        return None

    def below(self, location: Location) -> list[_Found]:
        """The files in a folder or, if there is no folder of that name, those of a pattern."""
        parts = location.parts
        plain = next((n for n, part in enumerate(parts) if _WILDCARD.search(part)), len(parts))
        for start in dict.fromkeys([len(parts), plain]):
            store = open_folder(replace(location, parts=parts[:start]), self._options)
            if found := {one.path: one for one in self._matches(store, "", parts[start:])}:
                return [found[path] for path in sorted(found, key=os.fsencode)]
        raise self._refusal or MissingError(f"there is no file at {location.url!r}")

    def described(self, found: Sequence[_Found]) -> list[InputFile]:
        def describe(one: _Found) -> InputFile:
            info = one.info or self._retries(partial(one.store.stat, one.name, Precondition()))
            return InputFile(one.store, one.name, one.path, info, self._retries)

        if all(one.info or one.store.location.scheme == "file" for one in found):
            return list(map(describe, found))
        with ThreadPoolExecutor(self._options.max_downloads) as requests:
            batches = (found[n : n + _STATS_QUEUED] for n in range(0, len(found), _STATS_QUEUED))
            return [file for batch in batches for file in requests.map(describe, batch)]

    def _matches(self, store: BaseStore, path: str, pattern: Sequence[str]) -> Iterator[_Found]:
        """A folder that matches the whole pattern gives every file below it that is not hidden."""
        if store.url == self._output:
            return
        listing = Listing([], {})
        with suppress(MissingError):
            listing = self._retries(store.listing)
        part, *rest = pattern or ["*"]
        if part == "**" and rest:
            yield from self._matches(store, path, rest)
            rest = list(pattern)

        def matches(name: str) -> bool:
            is_hidden = name.startswith(".") and not part.startswith(".")
            return name == part or (fnmatchcase(name, part) and not is_hidden)

        for name in filter(matches, listing.folders):
            yield from self._matches(store.below(name), f"{path}{name}/", rest)
        for name in () if rest else filter(matches, listing.files):
            yield _Found(path + name, store, name, listing.files[name])


def _with_records(found: Sequence[_Found], url: str) -> list[_Found]:
    """Spark and Hadoop begin the names of their own files and folders with an underscore."""
    kept, others = [], []
    for one in found:
        known = is_parquet(one.name) or is_json_lines(one.name)
        if known and "/_" not in f"/{one.path}" and one.name != INDEX_NAME:
            kept.append(one)
        else:
            others.append(one.path)
    if not kept:
        remedy = "add --files to make a sample of each file"
        if INDEX_NAME in others:
            remedy = "it is a dataset already, so mount it and convert the mount"
        raise UsageError(f"{url!r} has no file that ends in .jsonl or .parquet: {remedy}")
    if others:
        names = ", ".join(map(repr, others[:_NAMES_SHOWN])) + ", ..." * (len(others) > _NAMES_SHOWN)
        log.warning("leaving out %s in %s: %s", counted(len(others), "other file"), url, names)
    return kept


def _parquet(file: InputFile) -> Input:
    try:
        from mdsfs.convert.inputs.parquet import Parquet
    except ImportError:
        raise UsageError(
            "Parquet needs the extra mdsfs[arrow]: run `pip install pyarrow`"
        ) from None
    return Parquet(file)
