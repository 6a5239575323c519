"""The part of a store that does not depend on its protocol: its place in a tree of folders."""

import copy
from abc import abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from mdsfs.errors import BadRangeError
from mdsfs.stores.chunks import clamp
from mdsfs.stores.model import Download, FileInfo, Precondition, Store
from mdsfs.stores.urls import Location

S = TypeVar("S", bound="BaseStore")

Listed = tuple[str, FileInfo | None]
"""A path, which ends in a slash for a folder, and what `stat` would say if the listing tells."""


@dataclass(frozen=True, slots=True)
class Listing:
    """The names directly in a folder, sorted. A file without a `FileInfo` needs a `stat`."""

    folders: list[str]
    files: dict[str, FileInfo | None]


class BaseStore(Store):
    """Other folders get shallow copies, so a subclass keeps shared state in mutable objects."""

    endpoint = ""

    def __init__(self, location: Location) -> None:
        self.location = location

    @property
    def url(self) -> str:
        return self.location.url

    def local_path(self, name: str) -> Path | None:
        return None

    def folders(self) -> list[str]:
        return self.listing().folders

    def listing(self) -> Listing:
        prefix = f"{self.location.path}/".lstrip("/")
        found = {path[len(prefix) :]: info for path, info in self._list(prefix)}
        folders = {name.rstrip("/") for name in found if name.endswith("/")} - {"", ".", ".."}
        # An object store may mark a folder with an empty object of the same name.
        markers = {name for name in folders if not ((info := found.get(name)) and info.size)}
        files = sorted(name for name in found.keys() - markers if name and "/" not in name)
        return Listing(sorted(folders), {name: found[name] for name in files})

    def below(self: S, folder: str) -> S:
        return self.at(self.location.below(folder).path)

    def at(self: S, path: str) -> S:
        """The store of another folder on the same server."""
        store = copy.copy(self)
        store.location = replace(self.location, parts=()).below(path)
        return store

    def pinned(self) -> Mapping[str, str]:
        return {"url": self.url, "endpoint": self.endpoint, "path": self.location.path}

    def restore(self, pinned: Mapping[str, str]) -> None:
        """Takes back whatever a subclass added to `pinned`.

        The store has worked before, so from now on a failure to log in is worth another try.
        """

    def _empty_download(self, name: str, wanted: Precondition, span: range | None) -> Download:
        """For a span that is empty, or that the server said is past the file's end."""
        info = self.stat(name, wanted)
        if clamp(span, info.size or 0):
            url = self.location.below(name).url
            raise BadRangeError(f"{url!r}: the server refused a range that lies within the file")
        return Download(info, iter(()))

    @abstractmethod
    def _list(self, prefix: str) -> Iterable[Listed]:
        """What lies directly in this folder. Each path starts with `prefix`."""
