"""Follows each reader of a plan's lanes, and claims the shards that it needs now and next."""

import logging
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate

from mdsfs.plans.lanes import LanePlan
from mdsfs.prefetch.cache import ShardCache
from mdsfs.prefetch.needs import Needs, first_window, in_order_of_need, needs_of
from mdsfs.prefetch.readers import Reader
from mdsfs.shards.claims import Claims

log = logging.getLogger(__name__)

_ADVICE_KEY = "plan"


@dataclass(eq=False, slots=True)
class _Lane:
    """What is known of one reader of a lane. Two jobs on the same lane each have one."""

    plan: str
    needed: Sequence[int] = ()
    """The shards of its current windows. Its claim has these, and spare ones that had room."""
    deferred: Sequence[int] = ()
    """Claimed shards that are not fetched until the needed ones have arrived."""
    successor: tuple[str, int] | None = None
    """Near the end of an epoch, the same lane of the next epoch."""
    for_successor: Sequence[int] = ()
    """The claimed shards of that lane's first window."""


class LanePrefetcher:
    """A mount has one, because all its plans share one cache. It runs on the serving loop."""

    def __init__(self, cache: ShardCache, *, fetch: bool) -> None:
        self._cache = cache
        self._readers = cache.readers
        self._fetch = fetch
        self._lanes: dict[Reader, _Lane] = {}
        self._ending: set[Reader] = set()
        self._needed = Claims(cache.room)
        """Only a count of the room that current windows take. It keeps nothing in the cache."""
        self._advised: tuple[str, int] | None = None

    def reading(self, plan: LanePlan, positions: range) -> None:
        step, number = divmod(positions.start, plan.lanes)
        steps = range(step, step + len(positions))
        reader = self._readers.follow((plan.identity, number), steps, proof=1, trust_first=True)
        if reader is None:
            return
        lane = self._lanes.get(reader) or self._add(reader, plan.identity)
        if lane.deferred and all(map(self._cache.is_open, lane.needed)):
            self._cache.prefetch(lane.deferred)
            lane.deferred = ()
        if step not in reader.quiet:
            self._advance(plan, number, reader, steps)

    def abandoned(self, plan: LanePlan, position: int) -> None:
        step, number = divmod(position, plan.lanes)
        self._readers.abandon((plan.identity, number), step)

    def _add(self, reader: Reader, plan: str) -> _Lane:
        reader.on_forget = self._forget
        lane = self._lanes[reader] = _Lane(plan)
        return lane

    def _advance(self, plan: LanePlan, number: int, reader: Reader, steps: range) -> None:
        lane, needs = self._lanes[reader], needs_of(plan, number, steps)
        starting = not lane.needed
        fresh = starting and reader.is_first
        ending = needs.until >= plan.lane_length(number)
        if fresh or (starting and not ending):
            # An epoch's last samples may never be read, so a new reader is the sign of its end.
            while self._ending:
                self._end(self._ending.pop(), plan)
        if starting:
            needs.current = in_order_of_need(needs.current, plan, number, steps.start)
        lane.successor = None
        if needs.is_last and (following := plan.following()):
            lane.successor = following.identity, number
            needs.upcoming = first_window(following, number)

        claimed = self._claim(reader, needs, lanes_to_come=plan.lanes if fresh else 0)
        upcoming = _among(needs.upcoming + needs.early, claimed)
        lane.for_successor, lane.deferred = upcoming if lane.successor else (), ()
        if self._fetch and self._needed.bytes <= self._cache.budget:
            self._cache.prefetch(needs.current)
            if starting and not all(map(self._cache.is_open, needs.current)):
                # The reader is waiting for this window, so the next must not take its bandwidth.
                lane.deferred = upcoming
            else:
                self._cache.prefetch(upcoming)
        if self._needed.bytes > self._cache.budget or self._advised:
            self._advise(plan)

        quiet = range(steps.start - needs.reach, needs.until)
        self._readers.move(reader, range(quiet.start, needs.until + 2 * needs.reach), quiet)
        (self._ending.add if ending else self._ending.discard)(reader)

    def _claim(self, reader: Reader, needs: Needs, *, lanes_to_come: int) -> list[int]:
        """Claims the current windows, and spare shards within the reader's share of the rest."""
        cache, budget = self._cache, self._cache.budget
        cache.make_way(reader, needs.current + needs.upcoming + needs.early)
        self._lanes[reader].needed = needs.current
        self._needed.replace(reader, needs.current)
        own = sum(map(cache.room, needs.current))
        share = (budget - self._needed.bytes) * own // max(self._needed.bytes, 1)
        held = cache.claims.of(reader)
        spare = _among(needs.previous, held)
        # The node's other lanes may be about to start, and their first windows come first.
        if self._fetch and 2 * own * lanes_to_come <= budget:
            # Early shards take only room that no second window will want back.
            left = share - own + sum(map(cache.room, set(needs.previous).difference(held)))
            fitting = bisect_right([*accumulate(map(cache.room, needs.early))], left)
            spare += needs.upcoming + _among(needs.early + needs.paused, held)
            spare += needs.early[:fitting]
        claimed = cache.claims.fitting(reader, needs.current, spare, budget, share)
        wanted_later = needs.again.union(needs.upcoming, needs.early, needs.paused)
        for shard in cache.claim(reader, claimed):
            if shard not in wanted_later:
                cache.finished(shard)
        return claimed

    def _end(self, reader: Reader, starting: LanePlan) -> None:
        """Ends a claim at the end of an epoch. What was fetched for the next epoch is passed on."""
        cache, lane = self._cache, self._lanes[reader]
        is_next = lane.successor is not None and lane.successor[0] == starting.identity
        if is_next and (successor := self._readers.await_first(lane.successor)):
            self._add(successor, starting.identity)
            cache.claim(successor, lane.for_successor)
        # Another plan, such as one for validation, may run in between, and may need the room.
        for shard in cache.claim(reader, ()):
            if shard not in lane.for_successor:
                cache.finished(shard)
        if reader in self._lanes:
            self._readers.forget(reader)

    def _forget(self, reader: Reader) -> None:
        del self._lanes[reader]
        self._ending.discard(reader)
        self._needed.replace(reader, ())
        self._cache.claim(reader, ())

    def _advise(self, plan: LanePlan) -> None:
        budget, advice = self._cache.budget, self._cache.counters.advice
        lanes = self._being_read(plan.identity)
        rooms = [self._cache.room(k) for k in {k for lane in lanes for k in lane.needed}]
        if sum(rooms) <= budget:
            if self._advised and not self._being_read(self._advised[0]):
                self._advised = None
                del advice[_ADVICE_KEY]
            return
        fitting = budget // (max(rooms) * len(lanes) * plan.num_streams)
        if fitting:
            # Half leaves room for the next window.
            remedy = f"window={max(fitting // 2, 1)} would fit; or raise --cache-size"
        else:
            remedy = "not even window=1 would fit: use fewer lanes, or raise --cache-size"
        advice[_ADVICE_KEY] = (
            f"the plan with seed={plan.seed} and window={plan.window} works on "
            f"{len(rooms)} shards at a time here ({sum(rooms) / 2**20:.1f} MiB, lanes being read: "
            f"{len(lanes)}), and the cache holds {budget / 2**20:.1f} MiB, so shards are fetched "
            f"again and again: {remedy}"
        )
        if self._advised != (plan.identity, fitting // 2):
            self._advised = (plan.identity, fitting // 2)
            log.warning("%s", advice[_ADVICE_KEY])

    def _being_read(self, identity: str) -> list[_Lane]:
        return [lane for lane in self._lanes.values() if lane.plan == identity and lane.needed]


def _among(shards: Iterable[int], others: Iterable[int]) -> list[int]:
    return list(filter(set(others).__contains__, shards))
