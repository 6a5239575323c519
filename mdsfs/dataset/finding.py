"""Finds the files that a file's name, a folder, a pattern or a ZIP stands for.

`convert` and `mount --files` both rest on it, so that they give the same samples.
"""

import fnmatch
import os
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

from mdsfs.errors import DeniedError, MissingError, UsageError
from mdsfs.mounting.table import FSTYPE, mount_table
from mdsfs.options import Options
from mdsfs.runtime.default_folders import FORMAT_FOLDER
from mdsfs.stores.base import BaseStore, Listing
from mdsfs.stores.file_names import refuse_mixed_splits
from mdsfs.stores.local import LocalStore
from mdsfs.stores.model import FileInfo, Precondition
from mdsfs.stores.sources import open_file, open_folder
from mdsfs.stores.urls import Location

T = TypeVar("T")

_WILDCARD = re.compile(r"[*?[]")
_NAMES_SHOWN = 3
_STATS_QUEUED = 1000
_is_hidden_side_file = re.compile(
    r"\.(git\w*|hg|svn|dvc\w*|cache|huggingface|ipynb_checkpoints|mdsfs-convert|DS_Store|keep"
    r"|_.*|.*\.(crc|sw[op]))",
    re.DOTALL,
).fullmatch
"""These are known to hold no data."""


class Found(NamedTuple):
    path: str
    """Relative to the folder that was named, or to where a pattern begins."""
    store: BaseStore
    name: str
    info: FileInfo


class Retry(Protocol):
    """Makes a request to a store, and repeats it if that may help. Any thread may call it."""

    def __call__(self, request: Callable[[], T], /) -> T: ...


class _Folder(NamedTuple):
    """A folder to list, and the part of the pattern that is left to match there."""

    store: BaseStore
    path: str
    pattern: Sequence[str]


class Finder:
    """Finds every file, for `--files`. A subclass can take fewer, and refuse more.

    `argument` is INPUT or SOURCE, for messages. `left_out` is the URL of a folder to pass over.
    """

    opens_zip = True

    def __init__(self, options: Options, retry: Retry, argument: str, left_out: str = "") -> None:
        self._options, self._retry = options, retry
        self._argument, self._left_out = argument, left_out
        self._hidden: list[str] = []
        """The hidden files and folders that were passed, and may hold data."""
        self._refusal: DeniedError | None = None

    def find(self, location: Location) -> tuple[Location, list[Found]]:
        """Returns the location, as `zip://` if it is a ZIP, and its files in order of path."""
        named = self._single_file(location)
        if named and self.opens_zip and named.name.lower().endswith(".zip"):
            location, named = Location("zip", "", (), archive=location), None
        return location, [named] if named else self._below(location)

    def takes(self, name: str) -> bool:
        """Whether to take a file or a folder that is not hidden, and that a wildcard matches."""
        return True

    def check_folder(self, store: BaseStore, listing: Listing) -> None:
        """Is called for each folder that is listed, and may raise."""

    def check_paths(
        self, url: str, paths: list[str], pattern: Sequence[str], hidden: list[str]
    ) -> None:
        """Refuses a folder or a pattern that has data which would be left out, or merged."""
        self.refuse_left_out(url, hidden, "'*'")
        # Only the top folders can be splits. Further down, test_tube.jpg is just a sample.
        tops = {path.partition("/")[0] + "/" for path in paths if "/" in path}
        refuse_mixed_splits(url, sorted(tops), self._argument)

    def refuse_left_out(self, url: str, paths: Sequence[str], example: str) -> None:
        if paths:
            names = ", ".join(map(repr, paths[:_NAMES_SHOWN]))
            raise UsageError(
                f"{url!r} may hold data that would be left out: "
                f"{names + ', ...' * (len(paths) > _NAMES_SHOWN)}. To read only the rest, give a "
                f"pattern, such as {example}. To read these too, name each as its own "
                f"{self._argument}"
            )

    def _single_file(self, location: Location) -> Found | None:
        try:
            store, name = open_file(location, self._options)
            info = self._retry(partial(store.stat, name, Precondition()))
            # Azure, and some tools for S3, mark a folder with an empty object of the same name.
            is_marker = info.size == 0 and self._walk(_Folder(store.below(name), "", ()))
            return None if is_marker else Found(name, store, name, info)
        except DeniedError as error:
            # S3 denies a missing key to some users, and a folder is a missing key.
            self._refusal = error
        except (MissingError, UsageError):
            pass
        return None

    def _below(self, location: Location) -> list[Found]:
        """The files in a folder or, if there is no folder of that name, those of a pattern."""
        parts = location.parts
        plain = next((n for n, part in enumerate(parts) if _WILDCARD.search(part)), len(parts))
        for start in dict.fromkeys([len(parts), plain]):
            store = open_folder(replace(location, parts=parts[:start]), self._options)
            self._hidden.clear()
            pattern = parts[start:]
            if found := self._walk(_Folder(store, "", pattern)):
                if pattern.count("**") > 1:
                    found = list({file.path: file for file in found}.values())
                found.sort(key=lambda file: file.path.encode(errors="surrogateescape"))
                # A pattern leaves out hidden files on purpose, as it does in a shell.
                hidden = [] if pattern else sorted(self._hidden)
                self.check_paths(store.url, [file.path for file in found], pattern, hidden)
                return found
        raise self._refusal or MissingError(f"there is no file at {location.url!r}")

    def _walk(self, top: _Folder) -> list[Found]:
        """A folder that matches the whole pattern gives every file below it that is not hidden."""
        found: list[Found] = []
        level, threads = [top], self._options.max_downloads
        with ThreadPoolExecutor(threads) as listings, ThreadPoolExecutor(threads) as stats:
            # On a local disk, threads would only contend for the GIL.
            visit: Any = map if top.store.location.scheme == "file" else listings.map
            while level:
                results = list(visit(partial(self._look, stats), level))
                level = [folder for folders, _ in results for folder in folders]
                found += chain.from_iterable(files for _, files in results)
        return found

    def _look(self, stats: Executor, folder: _Folder) -> tuple[list[_Folder], list[Found]]:
        """Returns the folders to look in next, and this one's files."""
        store, path, pattern = folder
        if store.url == self._left_out:
            return [], []
        _refuse_loop(store)
        listing = Listing([], {})
        with suppress(MissingError):
            listing = self._retry(store.listing)
        self.check_folder(store, listing)
        part, *rest = pattern or ["*"]
        following = []
        if part == "**" and rest:
            following, rest = [_Folder(store, path, rest)], list(pattern)
        for name in self._matching(listing.folders, part, path):
            below = store.below(name)
            if (rest and part != "**") or not self._is_our_own(below):
                following.append(_Folder(below, f"{path}{name}/", rest))
        names = [] if rest else self._matching(listing.files, part, path)
        infos = self._describe(stats, store, names, listing)
        pairs = zip(names, infos, strict=True)
        return following, [Found(path + name, store, name, info) for name, info in pairs]

    def _is_our_own(self, store: BaseStore) -> bool:
        """A mount or the cache may lie among the data. It must not become more samples."""
        return store.location.scheme == "file" and os.path.realpath(store.url) in self._own_folders

    @cached_property
    def _own_folders(self) -> set[str]:
        mounts = {str(mount.path) for mount in mount_table() if mount.fstype == FSTYPE}
        return mounts | {os.path.realpath(self._options.cache_dir / FORMAT_FOLDER)}

    def _matching(self, names: Collection[str], part: str, path: str) -> list[str]:
        matching = names if part == "*" else fnmatch.filter(names, part)
        if not part.startswith("."):
            self._hidden += [path + n for n in names if n[0] == "." and not _is_hidden_side_file(n)]
            matching = [name for name in matching if name[0] != "."]
        return [part] * (part in names) + [n for n in matching if n != part and self.takes(n)]

    def _describe(
        self, stats: Executor, store: BaseStore, names: list[str], listing: Listing
    ) -> list[FileInfo]:
        def describe(name: str) -> FileInfo:
            return listing.files[name] or self._retry(partial(store.stat, name, Precondition()))

        if names and isinstance(store, LocalStore):
            return self._retry(partial(store.stat_many, names))
        if all(listing.files.values()):
            return list(map(describe, names))
        batches = (names[n : n + _STATS_QUEUED] for n in range(0, len(names), _STATS_QUEUED))
        return [info for batch in batches for info in stats.map(describe, batch)]


def identities(files: Iterable[Found]) -> list[str]:
    """Names each file in a way that is the same however it was found.

    A link to a folder leads to the same files. A link to a file is a file of its own.
    """
    real = cache(lambda url: os.path.realpath(url) if url.startswith("/") else url)
    return [f"{real(file.store.url)}/{file.name}" for file in files]


def _refuse_loop(store: BaseStore) -> None:
    path = Path(store.url)
    is_link = store.location.scheme == "file" and os.path.islink(path)
    if is_link and os.path.realpath(path) in map(os.path.realpath, path.parents):
        raise UsageError(
            f"{store.url!r} is a link to a folder above it, so files would be read many "
            "times: remove the link, or give a pattern that leaves it out"
        )
