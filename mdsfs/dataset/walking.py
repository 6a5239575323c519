"""Lists the folders below some folders, level by level."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from mdsfs.errors import DatasetError, DeniedError, MissingError
from mdsfs.stores.base import BaseStore, Listing

_MAX_DEPTH = 16
_MAX_FOLDERS = 100_000
_GLANCE_DEPTH = 6
_GLANCE_FOLDERS = 20


class Walker:
    """`reached` is told how many folders have been listed, to show progress."""

    def __init__(self, threads: int, reached: Callable[[int], None]) -> None:
        self._threads = threads
        self._reached = reached
        self._listings: dict[str, Listing] = {}

    def listing(self, store: BaseStore) -> Listing:
        """Each folder is listed once. One that is not there is empty."""
        if store.url not in self._listings:
            listing = Listing([], {})
            with suppress(MissingError):
                listing = store.listing()
            self._listings[store.url] = listing
            self._reached(len(self._listings))
        return self._listings[store.url]

    def level(self, stores: Sequence[BaseStore]) -> list[tuple[BaseStore, Listing]]:
        """Lists folders that hold parts of a dataset, so that none may be passed over."""
        with ThreadPoolExecutor(self._threads) as pool:
            try:
                return list(zip(stores, pool.map(self.listing, stores), strict=True))
            except DeniedError as error:
                raise DatasetError(
                    f"{error}. Without that folder, samples may be missing."
                ) from None

    def walk(self, stores: Sequence[BaseStore]) -> Iterator[tuple[BaseStore, Listing]]:
        """Yields these folders and all below them, each after its parent."""
        count = 0
        for _ in range(_MAX_DEPTH):
            if (count := count + len(stores)) > _MAX_FOLDERS:
                break
            yield from (level := self.level(stores))
            if not (stores := [below for found in level for below in _subfolders(*found)]):
                return
        raise DatasetError(
            f"{stores[0].url!r} lies past the limits of {_MAX_DEPTH} levels and {_MAX_FOLDERS:,} "
            "folders. Give a pattern for the files, such as 'data/*.parquet'."
        )

    def glance(self, store: BaseStore) -> Iterator[tuple[BaseStore, Listing]]:
        """Like `walk`, but with a few folders of each level: this one may be a whole bucket."""
        stores = [store]
        for _ in range(_GLANCE_DEPTH):
            below = []
            for each in stores[:_GLANCE_FOLDERS]:
                with suppress(DeniedError):
                    yield each, (listing := self.listing(each))
                    below += _subfolders(each, listing)[:_GLANCE_FOLDERS]
            stores = below[:: max(len(below) // _GLANCE_FOLDERS, 1)]


def _subfolders(store: BaseStore, listing: Listing) -> list[BaseStore]:
    """Spark and Hadoop begin the names of their own folders with an underscore."""
    if store.url.rpartition("/")[2].startswith("_"):
        return []
    return [store.below(name) for name in listing.folders if name[0] not in "._"]
