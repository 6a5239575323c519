"""Applies a plan to a dataset, to find the sample at each position. docs/plans.md specifies it.

A pool is a set of samples that are shuffled together: all of them or, with `repeat`, one source's.
With a factor of 2.5, a lane makes two whole passes over its part of the pool, then one over half.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from mdsfs.errors import BadNameError
from mdsfs.formats.model import Ints
from mdsfs.memory import MemoryCache
from mdsfs.plans.blend import Blend
from mdsfs.plans.hashing import derive_key
from mdsfs.plans.passes import Pass, PassKeys, make_pass
from mdsfs.plans.plan import MAX_POSITIONS, Plan

PASS_BYTES = 48 << 20
BLOCK_BYTES = 16 << 20
_ENTRY_BYTES = 16 << 10
"""Added to each cache entry's cost, so that a cache holds at most a few thousand tiny ones."""

_BLOCK = 4096
"""Positions that are computed together, since numpy takes half as long for one as for 1,000."""
_BLOCK_LANES = 16


class OrderCache:
    """Recently computed passes and blocks of positions, shared by all plans of a mount."""

    def __init__(self) -> None:
        self.passes = MemoryCache[Hashable, Pass](PASS_BYTES, _cost)
        self.blocks = MemoryCache[Hashable, Ints](BLOCK_BYTES, _cost)


def _cost(entry: Pass | Ints) -> int:
    return entry.nbytes + _ENTRY_BYTES


@dataclass(frozen=True, slots=True)
class Pool:
    source: int
    samples: range
    copies: int
    extra: int
    """How many samples follow the whole copies, for the fractional part of the factor."""
    offset: int
    """How many positions the pools before this one have."""

    @property
    def count(self) -> int:
        return self.copies * len(self.samples) + self.extra


@dataclass(frozen=True, slots=True)
class Window:
    draws: range
    """The window's place among the samples that one lane draws from one pool."""
    shards: Sequence[int]
    again: bool
    """Whether the lane has another whole pass to make over these shards."""


class Epoch:
    """Cheap to create and to keep. Its methods may be called from any thread."""

    def __init__(
        self, plan: Plan, firsts: Ints, sources: Sequence[range], cache: OrderCache
    ) -> None:
        """`firsts` bounds each shard's samples, and `sources` has each source's shards."""
        self.plan = plan
        self.lanes = plan.lanes
        self.identity = repr(plan)
        """The same for each spelling of the plan, and quick to hash."""
        self.pools = _pools(plan, firsts, sources)
        self.count = sum(pool.count for pool in self.pools)
        if self.count > MAX_POSITIONS:
            raise BadNameError(f"an epoch has at most {MAX_POSITIONS} positions, not {self.count}")
        counts = [pool.count for pool in self.pools]
        self.blend = Blend(counts, plan.lanes, derive_key("blend", plan.seed, plan.epoch))
        self._firsts = firsts
        self._cache = cache

    def lane_length(self, lane: int) -> int:
        return len(range(lane, self.count, self.lanes))

    def sample(self, position: int) -> int:
        step, lane = divmod(position, self.lanes)
        # A node's ranks read neighbouring lanes, and a listing goes across them.
        column = lane % _BLOCK_LANES
        width = min(_BLOCK_LANES, self.lanes - lane + column)
        block, row = divmod(step, _BLOCK // width)
        sample: int = self._block(lane - column, width, block).item(row * width + column)
        return sample

    def samples(self, positions: range) -> Ints:
        if positions.step == self.lanes:
            step, lane = divmod(positions.start, self.lanes)
            block, row = divmod(step, _BLOCK)
            if 0 < len(positions) <= _BLOCK - row:
                return self._block(lane, 1, block)[row : row + len(positions)].copy()
        return self._compute(np.arange(positions.start, positions.stop, positions.step))

    def window(self, pool: Pool, lane: int, draw: int) -> Window | None:
        """The window of a lane's draw on a pool, or None if it makes no such draw."""
        if not 0 <= draw < self.lane_draws(pool, lane):
            return None
        numbers, places = self._place(pool, np.array([lane]), np.array([draw]))
        number, place = numbers.item(), places.item()
        span, shards = self._pass(pool, number).window_at(place)
        draws = range(span.start - place + draw, span.stop - place + draw)
        return Window(draws, shards, again=number < pool.copies - 1)

    def lane_draws(self, pool: Pool, lane: int) -> int:
        return len(range((lane - pool.offset) % self.lanes, pool.count, self.lanes))

    def _block(self, lane: int, width: int, number: int) -> Ints:
        """The samples of `width` neighbouring lanes over a run of steps, step after step."""
        key = (self.identity, lane, width, number)
        if (block := self._cache.blocks.get(key)) is None:
            height = _BLOCK // width
            steps = np.arange(number * height, (number + 1) * height)
            positions = (steps[:, None] * self.lanes + np.arange(lane, lane + width)).ravel()
            block = self._compute(positions[positions < self.count])
            self._cache.blocks.put(key, block)
        return block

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
                reached = _dealt_before(later, copies, start, length) <= draws
                numbers = np.where(reached, later, numbers)
            before = _dealt_before(numbers, copies, start, length)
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
        return _dealt_before(lanes, self.lanes, pool.offset, pool.count - pool.extra)

    def _extra_cuts(self, pool: Pool, lanes: Ints) -> Ints:
        return _dealt_before(lanes, self.lanes, pool.offset + pool.count - pool.extra, pool.extra)

    def _pass(self, pool: Pool, number: int) -> Pass:
        key, plan = (self.identity, pool.source, number), self.plan
        if (cached := self._cache.passes.get(key)) is not None:
            return cached
        lanes = np.arange(self.lanes + 1)
        if number < pool.copies:
            runs = [pool.samples]
            cuts = _copy_cuts(self._whole_cuts(pool, lanes), pool.copies, number)
        else:
            start = plan.epoch * pool.extra % len(pool.samples)
            head = pool.samples[start : start + pool.extra]
            runs = [run for run in (head, pool.samples[: pool.extra - len(head)]) if run]
            cuts = self._extra_cuts(pool, lanes)
        keys = PassKeys(
            deal=derive_key("deal", plan.seed),
            order=derive_key("order", plan.seed, plan.epoch, pool.source, number),
            mix=derive_key("mix", plan.seed, plan.epoch, pool.source, number),
        )
        made = make_pass(self._firsts, runs, cuts, plan.window, keys)
        self._cache.passes.put(key, made)
        return made


def _dealt_before(bins: Ints, num_bins: int, first: int | Ints, items: int | Ints) -> Ints:
    """Deal items round-robin, starting at bin `first`. Count those in the bins below `bins`."""
    first, rounds, rest = first % num_bins, items // num_bins, items % num_bins
    wrapped = np.minimum(bins, np.maximum(first + rest - num_bins, 0))
    total: Ints = bins * rounds + np.minimum(np.maximum(bins - first, 0), rest) + wrapped
    return total


def _copy_cuts(cuts: Ints, copies: int, copy: int | Ints) -> Ints:
    """For each cut, count the samples whose copy number `copy` comes before it."""
    samples: Ints = (cuts - copy + copies - 1) // copies
    return samples


def _pools(plan: Plan, firsts: Ints, groups: Sequence[range]) -> list[Pool]:
    """The pools that have any positions."""
    total = int(firsts[-1])
    start, stop = plan.span[0], total if plan.span[1] is None else plan.span[1]
    if not start <= stop <= total:
        raise BadNameError(f"range {start}:{stop} is not a run within the {total} samples")
    factors = plan.repeat
    if factors is None:
        factors, groups = (Fraction(1),), [range(len(firsts) - 1)]
    elif len(factors) != len(groups):
        raise BadNameError(
            f"repeat needs one factor for each source as mounted: {len(groups)}, not {len(factors)}"
        )
    pools: list[Pool] = []
    offset = 0
    for source, (factor, group) in enumerate(zip(factors, groups, strict=True)):
        samples = range(max(start, int(firsts[group.start])), min(stop, int(firsts[group.stop])))
        if count := int(factor * len(samples)):
            pools.append(Pool(source, samples, *divmod(count, len(samples)), offset))
            offset += count
    return pools
