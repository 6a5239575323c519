"""Follows each lane of a plan, and tells the cache which shards it will need and is done with."""

import logging
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass

from mdsfs.plans.epoch import Epoch
from mdsfs.prefetch.cache import ShardCache
from mdsfs.prefetch.needs import Needs, first_window, in_order_of_need, needs_of

log = logging.getLogger(__name__)

MAX_FOLLOWED = 1024
IDLE_SECONDS = 30.0
"""How long a lane that nobody reads keeps its claim on the cache."""

_ADVICE_KEY = "plan"


class _Claims:
    """Shards, and the room that they take, each counted once however many lanes claim it."""

    def __init__(self, room: Callable[[int], int]) -> None:
        self.bytes = 0
        self._room = room
        self._counts: Counter[int] = Counter()
        self._rooms: dict[int, int] = {}

    def __contains__(self, shard: int) -> bool:
        return shard in self._counts

    def add(self, shards: Iterable[int]) -> None:
        for shard in shards:
            if shard not in self._counts:
                # Remembered, since a shard's size may be a guess until it arrives.
                self._rooms[shard] = self._room(shard)
                self.bytes += self._rooms[shard]
            self._counts[shard] += 1

    def remove(self, shards: Iterable[int]) -> None:
        for shard in shards:
            self._counts[shard] -= 1
            if not self._counts[shard]:
                del self._counts[shard]
                self.bytes -= self._rooms.pop(shard)


@dataclass(eq=False, slots=True)
class _Lane:
    read_at: float
    quiet: range = range(0)
    """Reading these steps changes nothing."""
    near: range | None = None
    """Reading outside these steps is a jump."""
    needed: Sequence[int] = ()
    held: Sequence[int] = ()
    """The needed shards, and the spare ones for which there was room."""
    deferred: Sequence[int] = ()
    """Held shards whose fetching waits until the needed ones have arrived."""
    successor: tuple[str, int] | None = None
    """Near the end, the key of this lane in the next epoch."""
    for_successor: Sequence[int] = ()
    """The held shards of that lane's first window."""


class LanePrefetcher:
    """A mount has one, because all its plans share one cache. It runs on the serving loop."""

    def __init__(
        self, cache: ShardCache, *, fetch: bool, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._cache = cache
        self._fetch = fetch
        self._clock = clock
        self._lanes: OrderedDict[tuple[str, int], _Lane] = OrderedDict()
        self._ending: set[_Lane] = set()
        self._needed = _Claims(cache.room)
        self._held = _Claims(cache.room)
        self._idle_checked_at = clock()
        self._advised: tuple[str, int] | None = None

    def reading(self, epoch: Epoch, positions: range) -> None:
        step, number = divmod(positions.start, epoch.lanes)
        key = (epoch.identity, number)
        now = self._clock()
        lane = self._lanes.get(key)
        if lane is None:
            lane = self._lanes[key] = _Lane(now)
            while len(self._lanes) > MAX_FOLLOWED:
                self._release(self._lanes.popitem(last=False)[1], self._cache.release)
        lane.read_at = now
        if lane.deferred and all(map(self._cache.is_open, lane.needed)):
            self._cache.prefetch(lane.deferred)
            lane.deferred = ()
        if step in lane.quiet:
            return
        self._lanes.move_to_end(key)
        self._release_idle(now)
        if lane.near is not None and step not in lane.near:
            # The job has resumed elsewhere, or it reads at random. Only the next read can tell, and
            # fetching two windows for each random read would thrash the cache.
            self._release(lane, self._cache.release)
            reach = len(lane.near) // 2
            lane.near = range(step - reach, step + reach)
            return
        self._advance(epoch, number, lane, range(step, step + len(positions)))

    def _advance(self, epoch: Epoch, number: int, lane: _Lane, steps: range) -> None:
        needs = needs_of(epoch, number, steps)
        fresh, starting = lane.near is None, not lane.needed
        ending = needs.until >= epoch.lane_length(number)
        if fresh or (starting and not ending):
            # An epoch's last samples may never be read, so a new lane is the sign that it is over.
            while self._ending:
                self._end(self._ending.pop(), epoch)
        before = dict.fromkeys(lane.held)
        self._unclaim(lane)
        if starting:
            needs.current = in_order_of_need(needs.current, epoch, number, steps.start)
        if needs.is_last and epoch.plan.counts_epochs:
            following = epoch.following()
            lane.successor = following.identity, number
            needs.upcoming = first_window(following, number)
        self._claim(lane, needs, before, fresh=fresh, lanes=epoch.lanes)
        if lane.successor:
            lane.for_successor = _among(needs.upcoming, lane.held)

        wanted_later = needs.again.union(needs.upcoming)
        for shard in before:
            if shard not in self._held:
                (self._cache.release if shard in wanted_later else self._cache.finished)(shard)
        if self._fetch and self._needed.bytes <= self._cache.budget:
            self._start_fetching(lane, needs, starting=starting)
        if self._needed.bytes > self._cache.budget or self._advised:
            self._advise(epoch)

        lane.quiet = range(steps.start - needs.reach, needs.until)
        lane.near = range(lane.quiet.start, needs.until + 2 * needs.reach)
        if ending:
            self._ending.add(lane)

    def _claim(
        self, lane: _Lane, needs: Needs, before: Container[int], *, fresh: bool, lanes: int
    ) -> None:
        lane.needed = needs.current
        self._needed.add(lane.needed)
        self._held.add(lane.needed)
        lane.held = list(lane.needed)
        own = sum(map(self._cache.room, lane.needed))
        # The node's other lanes may be about to start, and their first windows come first.
        hold_back = fresh and 2 * own * lanes > self._cache.budget
        spare = [shard for shard in needs.previous if shard in before]
        if self._fetch and not hold_back:
            spare += needs.upcoming
        self._hold_spare(lane, spare, own)

    def _hold_spare(self, lane: _Lane, shards: Sequence[int], own: int) -> None:
        """Claims as many as fit in this lane's share of the room that no current window needs."""
        budget, held = self._cache.budget, list(lane.held)
        share = (budget - self._needed.bytes) * own // max(self._needed.bytes, 1)
        for shard in shards:
            room = 0 if shard in self._held else self._cache.room(shard)
            if room and (share <= 0 or self._held.bytes + room > budget):
                break
            share -= room
            self._held.add([shard])
            held.append(shard)
        lane.held = held

    def _start_fetching(self, lane: _Lane, needs: Needs, *, starting: bool) -> None:
        self._cache.prefetch(needs.current)
        upcoming = _among(needs.upcoming, lane.held)
        if starting and not all(map(self._cache.is_open, needs.current)):
            # The reader is waiting for this window, so the next must not take its bandwidth.
            lane.deferred = upcoming
        else:
            self._cache.prefetch(upcoming)

    def _end(self, lane: _Lane, starting: Epoch) -> None:
        """Gives up an ended lane's shards, but for those that it fetched for the next epoch."""
        kept, key = lane.for_successor, lane.successor
        if key and key[0] == starting.identity:
            successor = self._lanes.setdefault(key, _Lane(self._clock()))
            if not successor.held:
                successor.held = kept
                self._held.add(kept)
        # Another plan, such as one for validation, may run in between, and may need the room.
        cache = self._cache
        self._release(
            lane, lambda shard: (cache.release if shard in kept else cache.finished)(shard)
        )

    def _unclaim(self, lane: _Lane) -> None:
        self._needed.remove(lane.needed)
        self._held.remove(lane.held)
        self._ending.discard(lane)
        lane.needed = lane.held = lane.deferred = lane.for_successor = ()
        lane.successor = None
        lane.quiet = range(0)

    def _release(self, lane: _Lane, tell: Callable[[int], None]) -> None:
        held = lane.held
        self._unclaim(lane)
        for shard in held:
            if shard not in self._held:
                tell(shard)

    def _release_idle(self, now: float) -> None:
        if now - self._idle_checked_at < 1:
            return
        self._idle_checked_at = now
        for lane in self._lanes.values():
            if now - lane.read_at > IDLE_SECONDS:
                self._release(lane, self._cache.release)

    def _advise(self, epoch: Epoch) -> None:
        budget, advice = self._cache.budget, self._cache.counters.advice
        lanes = [
            lane
            for (identity, _), lane in self._lanes.items()
            if identity == epoch.identity and lane.needed
        ]
        rooms = [self._cache.room(k) for k in {k for lane in lanes for k in lane.needed}]
        if sum(rooms) <= budget:
            if self._advised and not self._is_read(self._advised[0]):
                self._advised = None
                del advice[_ADVICE_KEY]
            return
        fitting = budget // (max(rooms) * len(lanes) * len(epoch.pools))
        if fitting:
            # Half leaves room for the next window.
            remedy = f"window={max(fitting // 2, 1)} would fit; or raise --cache-size"
        else:
            remedy = "not even window=1 would fit: use fewer lanes, or raise --cache-size"
        advice[_ADVICE_KEY] = (
            f"the plan with seed={epoch.plan.seed} and window={epoch.plan.window} works on "
            f"{len(rooms)} shards at a time here ({sum(rooms) / 2**20:.1f} MiB, lanes being read: "
            f"{len(lanes)}), and the cache holds {budget / 2**20:.1f} MiB, so shards are fetched "
            f"again and again: {remedy}"
        )
        if self._advised != (epoch.identity, fitting // 2):
            self._advised = (epoch.identity, fitting // 2)
            log.warning("%s", advice[_ADVICE_KEY])

    def _is_read(self, identity: str) -> bool:
        return any(key[0] == identity and lane.needed for key, lane in self._lanes.items())


def _among(shards: Iterable[int], others: Iterable[int]) -> list[int]:
    return list(filter(set(others).__contains__, shards))
