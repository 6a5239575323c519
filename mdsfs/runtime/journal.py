"""The state that a daemon leaves for the one that replaces it."""

import os
from collections.abc import Mapping
from typing import Protocol


class Journal(Protocol):
    """Writes are cheap, thread-safe and synchronous."""

    def items(self) -> Mapping[str, bytes]: ...

    def put(self, key: str, value: bytes) -> None: ...

    def delete(self, key: str) -> None: ...

    def files(self) -> Mapping[str, int]:
        """The descriptors that `put_file` kept. They stay the journal's to close."""

    def put_file(self, key: str, fd: int) -> None:
        """Keeps a duplicate of the descriptor, so that the file outlives its name."""


class MemoryJournal:
    """A journal that lasts only as long as the process."""

    def __init__(self) -> None:
        self._items: dict[str, bytes] = {}
        self._files: dict[str, int] = {}

    def items(self) -> Mapping[str, bytes]:
        return self._items

    def put(self, key: str, value: bytes) -> None:
        self._items[key] = value

    def delete(self, key: str) -> None:
        self._items.pop(key, None)

    def files(self) -> Mapping[str, int]:
        return self._files

    def put_file(self, key: str, fd: int) -> None:
        if key in self._files:
            os.dup2(fd, self._files[key], inheritable=False)
        else:
            self._files[key] = os.dup(fd)
