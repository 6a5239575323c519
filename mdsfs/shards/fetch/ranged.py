"""A raw shard that stays in its store and is read by ranges, for --range-reads."""

from contextlib import suppress

import trio

from mdsfs.errors import DeniedError, MissingError, TryAgainError
from mdsfs.shards.fetch.context import (
    RecentSamples,
)
from mdsfs.shards.fetch.slots import Ticket
from mdsfs.shards.fetch.wanted import WantedShard
from mdsfs.shards.retry import FetchDeadline, in_thread, retry
from mdsfs.shards.shard import OpenShard
from mdsfs.shards.versions.restart import ServedVersion
from mdsfs.stores.model import Precondition

_SMALL_SAMPLE = 64 << 10
"""Up to this size a sample is fetched whole, which is cheaper than a request for each header."""
_LONGEST_RUN = 8 << 20
_SCHEMA_GUESS = 1024


def open_ranged(wanted: WantedShard, recent: RecentSamples) -> "RangedShard | None":
    """Returns None if the store lacks the raw form, or the scan is of another form. It blocks."""
    form = len(wanted.entry.forms) - 1
    stored = wanted.entry.forms[form]
    if stored.compression is not None or wanted.source.in_place:
        return None
    with suppress(MissingError, DeniedError):
        info = wanted.store.stat(stored.name, wanted.version.precondition(form))
        if wanted.version.fits_scan(info.tag):
            wanted.check_info(form, info)
            if wanted.version.served is None:
                wanted.version.remember(ServedVersion(form, info.tag))
            return RangedShard(wanted, form, info.tag, recent)
    return None


class RangedShard(OpenShard):
    """Every method, and the constructor too, may wait for the store."""

    def __init__(self, wanted: WantedShard, form: int, tag: str, recent: RecentSamples) -> None:
        entry = wanted.entry
        super().__init__(wanted.number, entry, tag, wanted.tables)
        self._wanted, self._form = wanted, form
        self._recent = recent
        self.head = self._fetch(0, min(entry.raw_size, 4 * (entry.samples + 2) + _SCHEMA_GUESS))
        self._offsets = None
        self._offsets = entry.schema.offsets(self.read, entry)

    def read(self, offset: int, size: int) -> bytes:
        if offset + size <= len(self.head) or not size:
            return self.head[offset : offset + size]
        if self._offsets is not None and self._offsets[0] <= offset < self._offsets[-1]:
            row = int(self._offsets.searchsorted(offset, "right")) - 1
            start, stop = self._offsets[row : row + 2].tolist()
            if offset + size <= stop:
                sample = self._recent.get((self.number, row))
                if sample is None and stop - start <= _SMALL_SAMPLE:
                    sample = self._fetch(start, stop)
                    self._recent.put((self.number, row), sample)
                if sample is not None:
                    return sample[offset - start : offset - start + size]
        return self._fetch(offset, offset + size)

    def prepare(self, rows: range) -> None:
        assert self._offsets is not None
        missing = [row for row in rows if self._recent.get((self.number, row)) is None]
        if len(missing) < 2:
            return
        bounds = self._offsets[missing[0] : missing[-1] + 2].tolist()
        if 0 < bounds[-1] - bounds[0] <= _LONGEST_RUN:
            run = self._fetch(bounds[0], bounds[-1])
            for row in missing:
                start, stop = bounds[row - missing[0] : row - missing[0] + 2]
                self._recent.put((self.number, row), run[start - bounds[0] : stop - bounds[0]])

    def _fetch(self, start: int, stop: int) -> bytes:
        return trio.from_thread.run(self._fetch_with_retries, range(start, stop))

    async def _fetch_with_retries(self, span: range) -> bytes:
        wanted, deadline = self._wanted, FetchDeadline(self._wanted.deadline.seconds)
        precondition = Precondition(wanted.source.not_after, self.tag)

        def fetch() -> bytes:
            data = bytearray()
            with wanted.store.get(
                self.entry.forms[self._form].name, precondition, span
            ) as response:
                wanted.check_info(self._form, response.info)
                for chunk in response.chunks:
                    data += chunk
                    deadline.reached(len(data))
                    if len(data) > len(span):
                        break
            if len(data) != len(span):
                raise TryAgainError(f"the store sent {len(data):,} bytes for {len(span):,}")
            return bytes(data)

        async def attempt() -> bytes:
            async with wanted.slots.hold(Ticket(deadline, urgent=True)):
                data = await in_thread(fetch)
            wanted.counters.downloaded_bytes += len(data)
            return data

        return await retry(attempt, deadline, wanted.counters)
