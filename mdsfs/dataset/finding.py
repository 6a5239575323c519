"""Finds the files that a file's name, a folder, a pattern or a ZIP stands for.

`convert` and `mount --files` both rest on it, so that they give the same samples.
"""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from typing import NamedTuple, Protocol, TypeVar

from mdsfs.errors import DeniedError, MissingError, UsageError
from mdsfs.options import Options
from mdsfs.stores.base import BaseStore, Listing
from mdsfs.stores.file_names import refuse_mixed_splits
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


class _Listed(NamedTuple):
    path: str
    store: BaseStore
    name: str
    info: FileInfo | None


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
        return location, [named] if named else self._described(self._below(location))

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
            is_marker = info.size == 0 and any(self._matches(store.below(name), "", ()))
            return None if is_marker else Found(name, store, name, info)
        except DeniedError as error:
            # S3 denies a missing key to some users, and a folder is a missing key.
            self._refusal = error
        except (MissingError, UsageError):
            pass
        return None

    def _below(self, location: Location) -> list[_Listed]:
        """The files in a folder or, if there is no folder of that name, those of a pattern."""
        parts = location.parts
        plain = next((n for n, part in enumerate(parts) if _WILDCARD.search(part)), len(parts))
        for start in dict.fromkeys([len(parts), plain]):
            store = open_folder(replace(location, parts=parts[:start]), self._options)
            self._hidden.clear()
            pattern = parts[start:]
            if found := {one.path: one for one in self._matches(store, "", pattern)}:
                paths = sorted(found, key=os.fsencode)
                # A pattern leaves out hidden files on purpose, as it does in a shell.
                self.check_paths(store.url, paths, pattern, [] if pattern else self._hidden)
                return [found[path] for path in paths]
        raise self._refusal or MissingError(f"there is no file at {location.url!r}")

    def _described(self, found: Sequence[_Listed]) -> list[Found]:
        def describe(one: _Listed) -> Found:
            info = one.info or self._retry(partial(one.store.stat, one.name, Precondition()))
            return Found(one.path, one.store, one.name, info)

        if all(one.info or one.store.location.scheme == "file" for one in found):
            return list(map(describe, found))
        with ThreadPoolExecutor(self._options.max_downloads) as requests:
            batches = (found[n : n + _STATS_QUEUED] for n in range(0, len(found), _STATS_QUEUED))
            return [file for batch in batches for file in requests.map(describe, batch)]

    def _matches(self, store: BaseStore, path: str, pattern: Sequence[str]) -> Iterator[_Listed]:
        """A folder that matches the whole pattern gives every file below it that is not hidden."""
        if store.url == self._left_out:
            return
        listing = Listing([], {})
        with suppress(MissingError):
            listing = self._retry(store.listing)
        part, *rest = pattern or ["*"]
        if part == "**" and rest:
            yield from self._matches(store, path, rest)
            rest = list(pattern)

        def matches(name: str) -> bool:
            if name == part:
                return True
            if name.startswith(".") and not part.startswith("."):
                self._hidden += [path + name] * (not _is_hidden_side_file(name))
                return False
            return fnmatchcase(name, part) and self.takes(name)

        self.check_folder(store, listing)
        for name in filter(matches, listing.folders):
            yield from self._matches(store.below(name), f"{path}{name}/", rest)
        for name in () if rest else filter(matches, listing.files):
            yield _Listed(path + name, store, name, listing.files[name])
