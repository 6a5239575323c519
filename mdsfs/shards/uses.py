"""When each shard was last used. That sets the order of eviction, and what a prefetch must keep."""

import logging
import time
from functools import partial

import trio

from mdsfs.cache.folder import CacheFolder, shard_name
from mdsfs.dataset.joined import Dataset
from mdsfs.shards.retry import in_thread

log = logging.getLogger(__name__)

_KEEP_USED_NS = 30 * 10**9
_KEEP_EXPECTED_NS = 600 * 10**9
_SAVE_SECONDS = 1.0


class Uses:
    """Uses are noted in memory and saved to the cache in batches, so a read costs no write."""

    def __init__(self, dataset: Dataset, cache: CacheFolder) -> None:
        self._name = partial(shard_name, dataset)
        self._cache = cache
        self._unsaved: dict[int, int] = {}
        self._keep_until: dict[int, int] = {}
        self._saving = trio.Lock()

    def used(self, number: int) -> None:
        now = self._unsaved[number] = time.time_ns()
        self._keep_until[number] = now + _KEEP_USED_NS

    def expected(self, number: int) -> None:
        now = self._unsaved[number] = time.time_ns()
        self._keep_until[number] = now + _KEEP_EXPECTED_NS

    def released(self, number: int, *, finished: bool) -> None:
        self._keep_until.pop(number, None)
        if finished:
            self._unsaved[number] = 0

    def in_use(self) -> frozenset[str]:
        now = time.time_ns()
        self._keep_until = {n: until for n, until in self._keep_until.items() if until > now}
        return frozenset(map(self._name, self._keep_until))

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
