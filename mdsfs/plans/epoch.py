"""Applies a plan to a dataset, to find each position's sample. docs/orders.md specifies it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from mdsfs.formats.model import Ints
from mdsfs.plans.blend import Blend
from mdsfs.plans.caches import GrowingCache
from mdsfs.plans.hashing import derive_key
from mdsfs.plans.names import SEEDS
from mdsfs.plans.passes import Pass, PassKeys, make_pass, segments_of
from mdsfs.plans.plan import Plan
from mdsfs.plans.pools import Pool, make_pools, partial_pass

PASS_BYTES = 48 << 20
BLOCK_BYTES = 16 << 20

_BLOCK = 4096
"""Positions that are computed together, since numpy takes half as long for one as for 1,000."""
_BLOCK_LANES = 16


class OrderCache:
    """Recently computed passes and blocks of positions, shared by all plans of a mount."""

    def __init__(self) -> None:
        self.passes = GrowingCache[Pass](PASS_BYTES, entry_bytes=48 << 10)
        self.blocks = GrowingCache[Ints](BLOCK_BYTES, entry_bytes=16 << 10)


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
        self, plan: Plan, firsts: Ints, sources: Sequence[range], cache: OrderCache, scope: str = ""
    ) -> None:
        """`firsts` bounds each shard's samples, and `sources` has each source's shards.

        `scope` tells this dataset from the others that use the cache. Raises `BadNameError`.
        """
        self.plan = plan
        self.lanes = plan.lanes
        self.identity = f"{scope}/{plan}"
        """The same for each spelling of the plan, and quick to hash."""
        self.pools = make_pools(plan, firsts, sources)
        self.count = sum(pool.count for pool in self.pools)
        counts = [pool.count for pool in self.pools]
        self.blend = Blend(counts, plan.lanes, derive_key("blend", plan.seed, plan.epoch))
        self._firsts = firsts
        self._sources = sources
        self._cache = cache
        self._scope = scope

    def following(self) -> "Epoch":
        """The same plan's next epoch. After the last one comes epoch 0."""
        plan = replace(self.plan, epoch=(self.plan.epoch + 1) % SEEDS.stop)
        return Epoch(plan, self._firsts, self._sources, self._cache, self._scope)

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
                return np.array(self._block(lane, 1, block)[row : row + len(positions)])
        return self._compute(np.arange(positions.start, positions.stop, positions.step))

    def shards_at(self, positions: range) -> list[int]:
        """The shards that these positions need, each once, in the order of first need."""
        shards = self._firsts.searchsorted(self.samples(positions), "right") - 1
        return list(dict.fromkeys(shards.tolist()))

    def window(self, pool: Pool, lane: int, draw: int) -> Window | None:
        """The window of a lane's draw on a pool, or None if it makes no such draw."""
        if not 0 <= draw < self.lane_draws(pool, lane):
            return None
        numbers, places = self._place(pool, np.array([lane]), np.array([draw]))
        number, place = numbers.item(), places.item()
        span, starts = self._pass(pool, number).window_at(place)
        shards = (self._firsts.searchsorted(starts, "right") - 1).tolist()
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
