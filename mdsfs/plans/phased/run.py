"""Applies a phased plan to a dataset: the mixture picks a stream, and the stream gives a sample."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mdsfs.formats.model import Ints
from mdsfs.plans.lanes import LanePlan, Nearby, OrderCache, Window
from mdsfs.plans.names import SEEDS
from mdsfs.plans.phased.mixture import Mixture, lanes_per_mixture
from mdsfs.plans.phased.plan import PhasedPlan
from mdsfs.plans.phased.streams import Drawn, Streams

_AT_A_TIME = 1 << 14
"""Positions that are computed together, which bounds the memory that is needed."""
_MAX_UPCOMING = 4


class Run(LanePlan):
    def __init__(
        self,
        plan: PhasedPlan,
        firsts: Ints,
        sources: Sequence[range],
        cache: OrderCache,
        scope: str = "",
    ) -> None:
        """`firsts` bounds each shard's samples, and `sources` has each source's shards.

        `scope` tells this dataset from the others that use the cache. Raises `BadNameError`.
        """
        super().__init__(f"{scope}/{plan}", plan.seed, plan.lanes, plan.window, firsts, cache)
        self.plan = plan
        self.count = plan.phases[-1].until
        self._streams = Streams(plan, firsts, sources, cache, scope)
        plan.check_sources(self._streams.sizes.tolist())
        self.num_streams = max(len(phase.sources()) for phase in plan.phases)
        self._width = lanes_per_mixture(plan)
        self._sources = sources
        self._scope = scope

    def following(self) -> "Run | None":
        if not self.plan.counts_epochs:
            return None
        plan = replace(self.plan, epoch=(self.plan.epoch + 1) % SEEDS.stop)
        return Run(plan, self._firsts, self._sources, self._cache, self._scope)

    def source_counts(self) -> list[int]:
        counts = np.zeros_like(self._streams.sizes)
        for lane in range(0, self.lanes, self._width):
            # These are not cached, since the mixtures of all lanes would push out those in use.
            some = Mixture(self.plan, range(lane, self.lanes)[: self._width]).source_counts()
            counts[: len(some)] += some
        listed: list[int] = counts.tolist()
        return listed

    def windows_at(self, lane: int, step: int) -> list[Nearby]:
        mixture, length = self._mixture(lane), self.lane_length(lane)
        if step >= length:
            return []
        made, totals = (mixture.draws_before(lane, each).tolist() for each in (step, length))
        number, phase = mixture.phase_at(lane, step)
        weights = dict(enumerate(self.plan.phases[number].weights()))

        def window(source: int, drawn: Drawn, first: int = 0) -> Window:
            draws = range(max(drawn.draws.start, first), min(drawn.draws.stop, totals[source]))
            start, last = (mixture.step_of(lane, source, draws[end]) for end in (0, -1))
            return Window(range(start, last + 1), drawn.shards, drawn.pass_end < totals[source])

        found, around = [], self._drawn_around(lane, made, totals)
        for source in sorted(around, key=lambda source: -weights.get(source, 0)):
            behind, ahead = around[source]
            current = None
            if ahead and weights.get(source):
                # In another phase the source has another pace, so those steps are left out.
                whole, ahead = window(source, ahead[0]), ahead[1:]
                start = whole.steps.start if whole.steps.start in phase else phase.start
                current = replace(whole, steps=range(start, min(whole.steps.stop, phase.stop)))
            upcoming = [window(source, each, made[source]) for each in ahead]
            found.append(Nearby(behind and window(source, behind), current, upcoming))
        return found

    def _drawn_around(
        self, lane: int, made: Sequence[int], totals: Sequence[int]
    ) -> dict[int, tuple[Drawn | None, list[Drawn]]]:
        """For each source, the last window that has ended, and the next few.

        `made` has the lane's draws on each source so far, and `totals` those of the whole run.
        """
        streams, used = self._streams, np.flatnonzero(totals)
        found: dict[int, tuple[Drawn | None, list[Drawn]]] = {}
        for source, shards in streams.resident(lane, used).items():
            only = Drawn(range(totals[source]), shards, totals[source])
            found[source] = (None, [only]) if made[source] < totals[source] else (only, [])
        moving = [source for source in used.tolist() if source not in found]
        now = streams.windows(lane, {s: made[s] for s in moving if made[s] < totals[s]})
        starts = {s: now[s].draws.start if s in now else made[s] for s in moving}
        behind = streams.windows(lane, {s: start - 1 for s, start in starts.items() if start})
        found |= {s: (behind.get(s), [now[s]] if s in now else []) for s in moving}

        # A lane's first or last window can be a sliver of a shard, which is over too soon for the
        # window after it to be fetched meanwhile. So enough windows are added to give that time.
        enough = {s: each.draws.stop + streams.usual_window(s) // 2 + 1 for s, each in now.items()}
        for _ in range(_MAX_UPCOMING):
            stops = {s: each.draws.stop for s, each in now.items()}
            now = streams.windows(
                lane, {s: stop for s, stop in stops.items() if stop < min(enough[s], totals[s])}
            )
            for source, drawn in now.items():
                found[source][1].append(drawn)
        return found

    def _compute(self, positions: Ints) -> Ints:
        samples = np.empty_like(positions)
        for start in range(0, len(positions), _AT_A_TIME):
            some = slice(start, start + _AT_A_TIME)
            steps, lanes = np.divmod(positions[some], self.lanes)
            sources, draws = np.empty_like(steps), np.empty_like(steps)
            blocks = lanes // self._width
            for block in np.flatnonzero(np.bincount(blocks)).tolist():
                chosen = np.flatnonzero(blocks == block)
                mixture = self._mixture(block * self._width)
                sources[chosen], draws[chosen] = mixture.draws(lanes[chosen], steps[chosen])
            samples[some] = self._streams.samples(sources, lanes, draws)
        return samples

    def _mixture(self, lane: int) -> Mixture:
        first = lane - lane % self._width
        if (mixture := self._cache.mixtures.get((self.identity, first))) is None:
            mixture = Mixture(self.plan, range(first, self.lanes)[: self._width])
            self._cache.mixtures.put((self.identity, first), mixture)
        return mixture
