"""Which shards were used when: the order of eviction, and what a prefetch must leave alone."""

import logging
import time
from functools import partial

import trio

from mdsfs.shards.retry import in_thread
from mdsfs.shards.target import Holdings

log = logging.getLogger(__name__)

_IN_USE_NS = 30 * 10**9
_AWAITED_NS = 600 * 10**9
_SAVE_SECONDS = 1.0


class Uses:
    """Uses are noted in memory, and saved to the folder in batches: a read costs no write."""

    def __init__(self, held: Holdings) -> None:
        self._held = held
        self._unsaved: dict[int, int] = {}
        self._busy_until: dict[int, int] = {}
        self._saving = trio.Lock()

    def used(self, number: int) -> None:
        now = self._unsaved[number] = time.time_ns()
        self._busy_until[number] = now + _IN_USE_NS

    def awaited(self, number: int) -> None:
        now = self._unsaved[number] = time.time_ns()
        self._busy_until[number] = now + _AWAITED_NS

    def released(self, number: int) -> None:
        self._busy_until.pop(number, None)

    def finished(self, number: int) -> None:
        self._unsaved[number] = 0

    def in_use(self) -> frozenset[str]:
        now = time.time_ns()
        self._busy_until = {n: until for n, until in self._busy_until.items() if until > now}
        return frozenset(self._held.stem(number) + ".shard" for number in self._busy_until)

    async def save(self) -> None:
        with trio.move_on_after(_SAVE_SECONDS):
            async with self._saving:
                unsaved, self._unsaved = self._unsaved, {}
                if unsaved:
                    await in_thread(partial(self._write, unsaved))

    def _write(self, uses: dict[int, int]) -> None:
        named = {self._held.stem(number) + ".shard": moment for number, moment in uses.items()}
        try:
            self._held.folder.note_uses(named)
        except OSError as error:
            log.warning("Cannot record the use of cached shards: %s", error)
