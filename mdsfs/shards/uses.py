"""When each shard was last used. That sets the order of eviction."""

import logging
import time
from functools import partial

import trio

from mdsfs.cache.folder import CacheFolder, shard_name
from mdsfs.dataset.joined import Dataset
from mdsfs.shards.retry import in_thread

log = logging.getLogger(__name__)

_SAVE_SECONDS = 1.0


class Uses:
    """Uses are noted in memory and saved to the cache in batches, so a read costs no write."""

    def __init__(self, dataset: Dataset, cache: CacheFolder) -> None:
        self._name = partial(shard_name, dataset)
        self._cache = cache
        self._unsaved: dict[int, int] = {}
        self._finished: set[int] = set()
        self._saving = trio.Lock()

    def used(self, number: int) -> None:
        self._unsaved[number] = time.time_ns()
        self._finished.discard(number)

    def reported(self, number: int) -> None:
        """Like `used`, but a finished shard stays finished.

        A report comes late, and names all the shards of a run of files, whether read or not.
        """
        if number not in self._finished:
            self.used(number)

    def finished(self, number: int) -> None:
        """Makes the shard the first to be evicted, until it is used again."""
        self._unsaved[number] = 0
        self._finished.add(number)

    async def save(self) -> None:
        with trio.move_on_after(_SAVE_SECONDS):
            async with self._saving:
                unsaved, self._unsaved = self._unsaved, {}
                if unsaved:
                    await in_thread(partial(self._write, unsaved))

    def _write(self, uses: dict[int, int]) -> None:
        try:
            self._cache.note_uses({self._name(number): at for number, at in uses.items()})
        except OSError as error:
            log.warning("Cannot record the use of cached shards: %s", error)
