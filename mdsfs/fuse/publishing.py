"""Decides which piece maps the relay has, and acts on its reports of what it served.

A request that reaches the daemon shows that a piece map is missing. A reader that goes through a
lane or a large file in order gets its next maps ahead of time, and loses those behind it.
"""

import json
import logging
import socket
import time
from array import array
from collections import Counter, OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from typing import Any

import trio

from mdsfs.errors import MdsfsError
from mdsfs.fuse.inodes import Inodes
from mdsfs.fuse.piece_maps import encode
from mdsfs.prefetch.readers import Readers
from mdsfs.relay import protocol
from mdsfs.relay.protocol import FILE_KIND, KIND_MASK, NUMBER_MASK, SLOT_SHIFT
from mdsfs.shards.provider import Shards
from mdsfs.views.pieces import FilePieces

log = logging.getLogger(__name__)

MAX_MAP_BYTES = 64 << 20
MAX_MAPS = 2048
MAX_LENT = 4096
_MADE_AT_ONCE = 4

# Forwarded requests and time earn credit, and making a map on demand costs much. So random readers,
# which need more maps than the relay can hold, do not make the daemon spend its time on maps.
_MAX_CREDIT = 4096
_PRICE, _PRICE_WHEN_FULL = 32, 512
_CREDIT_A_SECOND = 128

_RETRY_SECONDS = 0.2
_REMAKE_AFTER_SECONDS = 5.0
"""A map that the relay does not seem to use is sent again, but only once it is this old."""
_FULL_FOR_SECONDS = 5.0
"""After a map has had to make room, new maps have the higher price for this long."""
_NEAR_BYTES = 4 << 20
"""A reader that goes in order may move this far between two reports."""
_IN_ORDER_BYTES = 512 << 10
_BYTES_AHEAD = 32 << 20

_Key = tuple[int, int]
"""What a reader goes through: a folder's slot and a lane, or a large file's inode and _RANGES."""
_RANGES = -1


@dataclass(eq=False, slots=True)
class _Published:
    id: int
    key: _Key
    span: range
    """The files' numbers, or the offsets in a large file."""
    payload_bytes: int
    shards: list[int]
    made: float


class Publisher:
    def __init__(
        self,
        inodes: Inodes,
        shards: Shards,
        relay: socket.socket,
        nursery: trio.Nursery,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._clock = clock
        self._readers = Readers(clock)
        self._inodes = inodes
        self._shards = shards
        self._relay = relay
        self._nursery = nursery
        self._ids = count()
        self._maps = OrderedDict[int, _Published]()
        self._by_key: dict[_Key, list[_Published]] = {}
        self._lent = Counter[int]()
        self._bytes = 0
        self._credit, self._credited_at = float(_MAX_CREDIT), clock()
        self._full_until = 0.0
        self._being_made: set[_Key] = set()
        self._limiter = trio.CapacityLimiter(_MADE_AT_ONCE)
        self._retry_at = OrderedDict[tuple[_Key, bool], float]()
        """A map that cannot be made ahead must not hold back one that a reader has missed."""

    def missed_file(self, inode: int) -> None:
        if (key := self._lane_of(inode)) is not None:
            self._missed(key, inode & NUMBER_MASK)

    def missed_read(self, inode: int, offset: int, size: int) -> None:
        key = inode, _RANGES
        self._missed(key, min(self._first_gap(key, offset), offset + size - 1))

    def on_report(self, message: protocol.Message) -> None:
        """Tells the cache and the prefetchers what the relay has served, and keeps maps ahead."""
        head, _, pairs = message.payload().partition(b"\n")
        report, reached = json.loads(head), array("Q", pairs)
        for published in filter(None, map(self._maps.get, report["tables"])):
            self._maps.move_to_end(published.id)
            self._shards.mark_read(published.shards)
        now = time.monotonic()
        for inode, files in zip(reached[::2], reached[1::2], strict=True):
            if (slot := self._inodes.slots.get(inode >> SLOT_SHIFT)) and (series := slot.series):
                slot.used, number = now, inode & NUMBER_MASK
                series.reading(range(number, number + files * series.stride, series.stride))
        for last, foremost, wanted in report["streams"]:
            self._follow_stream(last, foremost, wanted)
        for inode, offset, size, total in report["reads"]:
            if file := self._inodes.file_now(inode):
                file.was_read(offset, size)
                self._follow_large_file(
                    (inode, _RANGES), offset + size, total, file.size_now() or 0
                )

    def _follow_stream(self, last: int, foremost: int, wanted: int) -> None:
        """Takes the inodes of two readers of a lane, and how many files they want ahead."""
        key, at = self._lane_of(foremost), foremost & NUMBER_MASK
        series = key and self._inodes.slots[key[0]].series
        if key and series and (published := self._holding(key, at)):
            self._withdraw_behind(key, last & NUMBER_MASK)
            # The next map must be there before the fills reach the end of this one.
            ahead = (wanted + len(published.span) // 2) * series.stride
            self._make_ahead(key, at, min(at + ahead, series.count))

    def _follow_large_file(self, key: _Key, stop: int, total: int, end: int) -> None:
        """The report's last read ended at `stop`, and its reads had `total` bytes together."""
        span, is_long = range(max(0, stop - total), stop), total >= _IN_ORDER_BYTES
        if key in self._by_key and (
            reader := self._readers.follow(key, span, proof=_IN_ORDER_BYTES, trust_first=is_long)
        ):
            self._readers.move(
                reader, range(span.start - _NEAR_BYTES, stop + _NEAR_BYTES), range(0)
            )
            self._withdraw_behind(key, stop - 1)
            self._make_ahead(key, stop - 1, min(stop + _BYTES_AHEAD, end))

    def _withdraw_behind(self, key: _Key, at: int) -> None:
        """Withdraws the map two behind the reader at `at`."""
        published = self._holding(key, at)
        for _ in range(2):
            published = published and self._holding(key, published.span.start - published.span.step)
        if published:
            self._withdraw(published)

    def _make_ahead(self, key: _Key, at: int, until: int) -> None:
        if at < (following := self._first_gap(key, at)) < until:
            self._start(key, following, until)

    def _missed(self, key: _Key, at: int) -> None:
        now = self._clock()
        earned = 1 + (now - self._credited_at) * _CREDIT_A_SECOND
        self._credit, self._credited_at = min(self._credit + earned, _MAX_CREDIT), now
        price = _PRICE_WHEN_FULL if now < self._full_until else _PRICE
        if (published := self._holding(key, at)) is not None:
            # Either the relay cannot serve this one file, or it has lost the whole map.
            if now < published.made + _REMAKE_AFTER_SECONDS or self._credit < price:
                return
            self._withdraw(published)
        if self._credit >= price and self._start(key, at):
            self._credit -= price

    def _lane_of(self, inode: int) -> _Key | None:
        slot = self._inodes.slots.get(inode >> SLOT_SHIFT)
        if slot is None or slot.series is None or inode & KIND_MASK != FILE_KIND:
            return None
        return slot.number, (inode & NUMBER_MASK) % slot.series.stride

    def _first_gap(self, key: _Key, at: int) -> int:
        while (published := self._holding(key, at)) is not None:
            at = published.span[-1] + published.span.step
        return at

    def _holding(self, key: _Key, at: int) -> _Published | None:
        return next((each for each in reversed(self._by_key.get(key, ())) if at in each.span), None)

    def _start(self, key: _Key, at: int, until: int = 0) -> bool:
        """Has the piece map for `at` made, and then those that begin before `until`."""
        if key in self._being_made or self._clock() < self._retry_at.get((key, until > 0), 0):
            return False
        self._being_made.add(key)
        self._nursery.start_soon(self._make, key, at, until)
        return True

    async def _make(self, key: _Key, at: int, until: int) -> None:
        was_made = False
        try:
            async with self._limiter:
                was_made = await (self._make_range if key[1] == _RANGES else self._make_run)(
                    key, at
                )
        except MdsfsError as error:
            log.debug("A piece map for the relay cannot be made: %s", error)
        except Exception:
            log.exception("Making a piece map for the relay failed unforeseen.")
        finally:
            self._being_made.discard(key)
        self._retry_at.pop((key, until > 0), None)
        if not was_made:
            self._retry_at[key, until > 0] = self._clock() + _RETRY_SECONDS
            if len(self._retry_at) > MAX_MAPS:
                self._retry_at.popitem(last=False)
        else:
            self._make_ahead(key, at, until)

    async def _make_run(self, key: _Key, number: int) -> bool:
        slot = self._inodes.slots.get(key[0])
        if slot is None or (series := slot.series) is None:
            return False
        if (run := await series.describe(number)) is None:
            return False
        naming = series.naming
        fields = {
            "inode": slot.number << SLOT_SHIFT | FILE_KIND | run.first,
            "stride": run.stride,
            "names": [naming.prefix, naming.digits, naming.suffix, series.in_subfolders],
            "path": slot.path,
        }
        span = range(run.first, run.first + run.count * run.stride, run.stride)
        return await self._publish(key, span, run.files, fields)

    async def _make_range(self, key: _Key, offset: int) -> bool:
        file = self._inodes.file_now(key[0])
        if file is None or (extent := await file.describe(offset)) is None:
            return False
        fields = {"inode": key[0], "offset": extent.start, "file_size": await file.size()}
        files = FilePieces.of_files([extent.pieces])
        return await self._publish(key, range(extent.start, extent.stop), files, fields)

    async def _publish(
        self, key: _Key, span: range, files: FilePieces, fields: dict[str, Any]
    ) -> bool:
        encoded = await trio.to_thread.run_sync(encode, files)
        shards, payload = encoded.shards, encoded.payload
        lent = [self._shards.lend(number, self._on_shard_dropped) for number in shards]
        if not span or None in lent:
            return False
        for other in list(self._by_key.get(key, ())):  # It would hide the rest of the new one.
            if other.span[0] in span and other.span[-1] in span:
                self._withdraw(other)
        self._make_room(len(payload), len(shards))
        for number, file in zip(shards, lent, strict=True):
            if file and number not in self._lent:
                # Open it again, since a duplicate would share the locks that pin the shard.
                with open(f"/proc/self/fd/{file.fd}", "rb", buffering=0) as own:
                    about = {"shard": number, "size": file.size, "mtime": file.mtime_ns}
                    protocol.send(self._relay, "lend", about, descriptors=[own.fileno()])
        published = _Published(next(self._ids), key, span, len(payload), shards, self._clock())
        common = {"id": published.id, "shards": shards, "arrays": encoded.arrays}
        plain = {"stride": 0, "offset": 0, "file_size": 0}
        with protocol.payload_file(payload) as arrays:
            table = plain | common | fields
            protocol.send(self._relay, "table", table, descriptors=[arrays.fileno()])
        self._maps[published.id] = published
        self._by_key.setdefault(key, []).append(published)
        self._lent.update(shards)
        self._bytes += published.payload_bytes
        return True

    def _make_room(self, cost: int, shards: int) -> None:
        while self._maps and (
            self._bytes + cost > MAX_MAP_BYTES
            or len(self._maps) >= MAX_MAPS
            or len(self._lent) + shards > MAX_LENT
        ):
            self._withdraw(next(iter(self._maps.values())))
            self._full_until = self._clock() + _FULL_FOR_SECONDS

    def _on_shard_dropped(self, number: int) -> None:
        if number in self._lent:
            for published in [
                published for published in self._maps.values() if number in published.shards
            ]:
                self._withdraw(published)

    def _withdraw(self, published: _Published) -> None:
        del self._maps[published.id]
        self._by_key[published.key].remove(published)
        if not self._by_key[published.key]:
            del self._by_key[published.key]
        self._bytes -= published.payload_bytes
        self._lent.subtract(published.shards)
        unused = [number for number in published.shards if not self._lent[number]]
        for number in unused:
            del self._lent[number]
        protocol.send(self._relay, "drop", {"table": published.id, "shards": unused})
