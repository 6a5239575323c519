"""Applies a plan to a dataset, to find each position's sample. docs/orders.md specifies it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mdsfs.formats.model import Ints
from mdsfs.plans.blend import Blend, Pace
from mdsfs.plans.hashing import derive_key
from mdsfs.plans.lanes import LanePlan, Nearby, OrderCache, Window
from mdsfs.plans.names import SEEDS
from mdsfs.plans.passes import Pass, PassKeys, dealt_before, make_pass, segments_of
from mdsfs.plans.plan import Plan
from mdsfs.plans.pools import Pool, make_pools, partial_pass


class Epoch(LanePlan):
    def __init__(
        self, plan: Plan, firsts: Ints, sources: Sequence[range], cache: OrderCache, scope: str = ""
    ) -> None:
        """`firsts` bounds each shard's samples, and `sources` has each source's shards.

        `scope` tells this dataset from the others that use the cache. Raises `BadNameError`.
        """
        super().__init__(f"{scope}/{plan}", plan.seed, plan.lanes, plan.window, firsts, cache)
        self.plan = plan
        self.pools = make_pools(plan, firsts, sources)
        self.count = sum(pool.count for pool in self.pools)
        self.num_streams = len(self.pools)
        counts = [pool.count for pool in self.pools]
        self.blend = Blend(counts, plan.lanes, derive_key("blend", plan.seed, plan.epoch))
        self._sources = sources
        self._scope = scope

    def following(self) -> "Epoch | None":
        """The next epoch, if the name counts epochs. After the last one comes epoch 0."""
        if not self.plan.counts_epochs:
            return None
        plan = replace(self.plan, epoch=(self.plan.epoch + 1) % SEEDS.stop)
        return Epoch(plan, self._firsts, self._sources, self._cache, self._scope)

    def windows_at(self, lane: int, step: int) -> list[Nearby]:
        found, by_pool = [], self.blend.paces(lane)
        for which in sorted(by_pool, key=lambda which: -self.pools[which].count):
            pool, paces, draw = self.pools[which], by_pool[which], step
            for pace in paces:
                draw = pace.taken_before(draw)
            if now := self._window(pool, lane, paces, draw):
                current, draws = now
                before = self._window(pool, lane, paces, draws.start - 1)
                after = self._window(pool, lane, paces, draws.stop)
                found.append(Nearby(before and before[0], current, after[:1] if after else ()))
        return found

    def _window(
        self, pool: Pool, lane: int, paces: Sequence[Pace], draw: int
    ) -> tuple[Window, range] | None:
        """The window of a lane's draw on a pool, and its draws. None if there is no such draw."""
        if not 0 <= draw < len(range((lane - pool.offset) % self.lanes, pool.count, self.lanes)):
            return None
        numbers, places = self._place(pool, np.array([lane]), np.array([draw]))
        number, shift = numbers.item(), draw - places.item()
        ((span, starts),) = self._pass(pool, number).windows_at(places)
        shards = (self._firsts.searchsorted(starts, "right") - 1).tolist()
        draws = range(span.start + shift, span.stop + shift)
        first, last = draws[0], draws[-1]
        for pace in reversed(paces):
            first, last = pace.step_of(first), pace.step_of(last)
        return Window(range(first, last + 1), shards, again=number < pool.copies - 1), draws

    def _compute(self, positions: Ints) -> Ints:
        steps, lanes = np.divmod(positions, self.lanes)
        samples = np.empty_like(positions)
        for which, chosen, draws in self.blend.split(lanes, steps):
            pool = self.pools[which]
            numbers, places = self._place(pool, lanes[chosen], draws)
            for number in np.flatnonzero(np.bincount(numbers)).tolist():
                within = numbers == number
                samples[chosen[within]] = self._pass(pool, number).samples(places[within])
        return samples

    def _place(self, pool: Pool, lanes: Ints, draws: Ints) -> tuple[Ints, Ints]:
        """The pass that each draw belongs to, and its place there."""
        numbers, places = np.zeros_like(draws), draws
        length = np.zeros_like(draws)
        if copies := pool.copies:
            start = self._whole_cuts(pool, lanes)
            length = self._whole_cuts(pool, lanes + 1) - start
            for bit in reversed(range((copies - 1).bit_length())):
                later = np.minimum(numbers + (1 << bit), copies - 1)
                reached = dealt_before(later, copies, start, length) <= draws
                numbers = np.where(reached, later, numbers)
            before = dealt_before(numbers, copies, start, length)
            places = _copy_cuts(start, copies, numbers) + draws - before
        if pool.extra:
            in_extra = draws >= length
            numbers = np.where(in_extra, copies, numbers)
            places = np.where(in_extra, self._extra_cuts(pool, lanes) + draws - length, places)
        return numbers, places

    def _whole_cuts(self, pool: Pool, lanes: Ints) -> Ints:
        """Where lanes begin, in a line that has each dealt sample `copies` times in a row.

        Cutting each copy on its own would move the cuts from pass to pass, and so let a lane touch
        more than two shards of its neighbours.
        """
        return dealt_before(lanes, self.lanes, pool.offset, pool.count - pool.extra)

    def _extra_cuts(self, pool: Pool, lanes: Ints) -> Ints:
        return dealt_before(lanes, self.lanes, pool.offset + pool.count - pool.extra, pool.extra)

    def _pass(self, pool: Pool, number: int) -> Pass:
        key, plan = (self.identity, pool.source, number), self.plan
        if (cached := self._cache.passes.get(key)) is not None:
            return cached
        lanes = np.arange(self.lanes + 1)
        if number < pool.copies:
            segments = segments_of(self._firsts, [pool.samples])
            cuts = _copy_cuts(self._whole_cuts(pool, lanes), pool.copies, number)
        else:
            segments = partial_pass(plan, pool, self._firsts)
            cuts = self._extra_cuts(pool, lanes)
        keys = PassKeys(
            deal=derive_key("deal", plan.seed),
            order=derive_key("order", plan.seed, plan.epoch, pool.source, number),
            mix=derive_key("mix", plan.seed, plan.epoch, pool.source, number),
        )
        made = make_pass(segments, cuts, plan.window, keys)
        self._cache.passes.put(key, made)
        return made


def _copy_cuts(cuts: Ints, copies: int, copy: int | Ints) -> Ints:
    """For each cut, count the samples whose copy number `copy` comes before it."""
    samples: Ints = (cuts - copy + copies - 1) // copies
    return samples
