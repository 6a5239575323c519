"""Follows each lane of a plan, and tells the cache which shards it will need and is done with."""

import logging
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from mdsfs.plans.blend import Pace
from mdsfs.plans.epoch import Epoch
from mdsfs.prefetch.cache import ShardCache

log = logging.getLogger(__name__)

MAX_FOLLOWED = 1024
IDLE_SECONDS = 30.0
"""How long a lane that nobody reads keeps its claim on the cache."""

_UPDATES_PER_WINDOW = 8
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


@dataclass(slots=True)
class _Needs:
    """What a lane needs at one step."""

    current: list[int] = field(default_factory=list)
    previous: list[int] = field(default_factory=list)
    """The shards of windows that have just ended, which a slower worker may still be reading."""
    upcoming: list[int] = field(default_factory=list)
    """The shards of the next windows, the soonest first."""
    again: set[int] = field(default_factory=set)
    """Shards that a later pass comes back to."""
    until: int = 0
    """The step at which these needs must be worked out again."""
    reach: int = 0
    """How many steps away a read may be without counting as a jump."""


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
            if len(self._lanes) > MAX_FOLLOWED:
                self._release(self._lanes.popitem(last=False)[1], self._cache.release)
        lane.read_at = now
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
        needs = _needs_of(epoch, number, steps)
        before, fresh = dict.fromkeys(lane.held), lane.near is None
        self._unclaim(lane)
        ending = needs.until >= epoch.lane_length(number)
        if fresh or not (before or ending):
            # An epoch's last samples may never be read, so a new lane is the sign that it is over.
            while self._ending:
                self._release(next(iter(self._ending)), self._cache.finished)
        lane.needed = needs.current
        self._needed.add(lane.needed)
        self._held.add(lane.needed)
        lane.held = list(lane.needed)

        own = sum(map(self._cache.room, lane.needed))
        # The node's other lanes may be about to start, and their first windows come first.
        hold_back = fresh and 2 * own * epoch.lanes > self._cache.budget
        spare = [shard for shard in needs.previous if shard in before]
        if self._fetch and not hold_back:
            spare += needs.upcoming
        self._hold_spare(lane, spare, own)

        wanted_later = needs.again.union(needs.upcoming)
        for shard in before:
            if shard not in self._held:
                (self._cache.release if shard in wanted_later else self._cache.finished)(shard)
        if self._fetch:
            self._cache.prefetch(self._to_fetch(lane, needs))
        if self._needed.bytes > self._cache.budget or self._advised:
            self._advise(epoch)

        lane.quiet = range(steps.start - needs.reach, needs.until)
        lane.near = range(lane.quiet.start, needs.until + 2 * needs.reach)
        if ending:
            self._ending.add(lane)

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

    def _to_fetch(self, lane: _Lane, needs: _Needs) -> list[int]:
        if self._needed.bytes > self._cache.budget:
            return []
        held = set(lane.held)
        return [k for k in dict.fromkeys(needs.current + needs.upcoming) if k in held]

    def _unclaim(self, lane: _Lane) -> None:
        self._needed.remove(lane.needed)
        self._held.remove(lane.held)
        self._ending.discard(lane)
        lane.needed = lane.held = ()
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


def _needs_of(epoch: Epoch, lane: int, steps: range) -> _Needs:
    length = epoch.lane_length(lane)
    needs = _Needs(until=length, reach=8 * len(steps))
    upcoming: list[tuple[int, Sequence[int]]] = []
    for which, paces in epoch.blend.paces(lane).items():
        pool, draw = epoch.pools[which], steps.start
        for pace in paces:
            draw = pace.taken_before(draw)
        window = epoch.window(pool, lane, draw)
        if window is None:
            continue
        start, stop = _step_of(paces, window.draws.start), _step_of(paces, window.draws[-1]) + 1
        needs.current += window.shards
        needs.reach = max(needs.reach, (stop - start) // 2)
        if (last := epoch.window(pool, lane, window.draws.start - 1)) is not None:
            if steps.start < (start + stop) // 2:
                needs.previous += last.shards
            if last.again:
                needs.again.update(last.shards)
        soon = steps.start + (stop - start) // _UPDATES_PER_WINDOW + 1
        if (following := epoch.window(pool, lane, window.draws.stop)) is not None:
            upcoming.append((stop, following.shards))
        needs.until = min(needs.until, min(soon, stop) if following else soon)
    needs.upcoming = [shard for _, shards in sorted(upcoming) for shard in shards]
    if steps.stop + len(steps) >= length and not upcoming:
        needs.until = length
    return needs


def _step_of(paces: Sequence[Pace], draw: int) -> int:
    for pace in reversed(paces):
        draw = pace.step_of(draw)
    return draw
