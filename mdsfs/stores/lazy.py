"""A store that is opened by its first request.

A restarted daemon must serve cached shards at once. Importing boto3 would delay that, and the
store may never be needed.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager

from mdsfs.errors import DeniedError, UsageError
from mdsfs.stores.model import Download, FileInfo, Precondition, QuickGet, Store


class LazyStore:
    def __init__(self, pinned: Mapping[str, str], open_store: Callable[[], Store]) -> None:
        self.url = pinned["url"]
        self.endpoint = pinned["endpoint"]
        self._pinned = pinned
        self._open_store = open_store
        self._store: Store | None = None

    def local_path(self, name: str) -> None:
        return None

    def pinned(self) -> Mapping[str, str]:
        return self._pinned

    def stat(self, name: str, wanted: Precondition) -> FileInfo:
        return self._opened().stat(name, wanted)

    def get(
        self, name: str, wanted: Precondition, span: range | None = None
    ) -> AbstractContextManager[Download]:
        return self._opened().get(name, wanted, span)

    def quick_get(self) -> QuickGet | None:
        return self._opened().quick_get()

    def folders(self) -> list[str]:
        return self._opened().folders()

    def below(self, folder: str) -> Store:
        return self._opened().below(folder)

    def _opened(self) -> Store:
        if self._store is None:
            try:
                store = self._open_store()
            except UsageError as error:
                raise DeniedError(f"{self.url!r} cannot be opened again: {error}") from None
            if store.endpoint != self.endpoint:
                raise DeniedError(f"{self.url!r} now has another endpoint: mount it again")
            self._store = store
        return self._store
