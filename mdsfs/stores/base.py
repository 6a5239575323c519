"""The part of a store that does not depend on its protocol: its place in a tree of folders."""

import copy
from abc import abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from mdsfs.stores.model import Store
from mdsfs.stores.urls import Location

S = TypeVar("S", bound="BaseStore")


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
        prefix = f"{self.location.path}/".lstrip("/")
        names = {key[len(prefix) :].rstrip("/") for key in self._list_folders(prefix)}
        return sorted(names - {"", ".", ".."})

    def below(self: S, folder: str) -> S:
        return self.at(self.location.below(folder).path)

    def at(self: S, path: str) -> S:
        """The store of another folder on the same server."""
        store = copy.copy(self)
        store.location = replace(self.location, parts=()).below(path)
        return store

    def pinned(self) -> Mapping[str, str]:
        return {"path": self.location.path}

    def restore(self, pinned: Mapping[str, str]) -> None:
        """Takes back whatever a subclass added to `pinned`."""

    @abstractmethod
    def _list_folders(self, prefix: str) -> Iterable[str]:
        """The paths of the folders directly below this one. Each starts with `prefix`."""
