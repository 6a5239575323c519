"""Each source as an endless stream of samples for each lane, pass after pass.

Draw `d` of lane `l` has the number `d * lanes + l`, and pass `k` over `n` samples is the numbers
from `k * n` up to `(k + 1) * n`. A part is what one lane reads in one pass over one source.

A small source has thousands of passes in a few thousand steps. So passes are not laid out whole and
one at a time, as an epoch's are. The parts that a request touches are laid out together.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mdsfs.formats.model import Ints, bounds_of
from mdsfs.plans.hashing import derive_key, seeded_order, splitmix
from mdsfs.plans.lanes import OrderCache
from mdsfs.plans.passes import Pass, Segments, dealt_before, into_windows
from mdsfs.plans.phased.plan import PhasedPlan

_CACHED_SHARDS = 1024
"""The parts of a source are laid out on their own, and cached, if they have more shards."""
_FEW_DRAWS = 32


class Drawn(NamedTuple):
    """A window, by its place among the draws that one lane makes on one source."""

    draws: range
    shards: Sequence[int]
    pass_end: int
    """The first draw of the lane's next pass."""


class Streams:
    def __init__(
        self, plan: PhasedPlan, firsts: Ints, groups: Sequence[range], cache: OrderCache, scope: str
    ) -> None:
        """`firsts` bounds each shard's samples, and `groups` has each source's shards."""
        self._lanes, self._window = plan.lanes, plan.window
        self._firsts, self._groups, self._cache = firsts, groups, cache
        # The deal ignores the epoch, so that each lane keeps its shards.
        self._keys = {"deal": derive_key("deal", plan.seed)}
        self._keys |= {name: plan.key(name) for name in ("order", "mix")}
        # Plans that differ only in their phases have the same streams.
        self._dealing = f"{scope}/seed={plan.seed}"
        self._identity = (self._dealing, plan.epoch, plan.lanes, plan.window)
        self.sizes = np.array([firsts[group.stop] - firsts[group.start] for group in groups])
        self._origins = bounds_of(self.sizes)
        self._num_shards = np.array([len(group) for group in groups])

    def samples(self, sources: Ints, lanes: Ints, draws: Ints) -> Ints:
        """It takes fewer than 65,536 draws at a time."""
        samples = np.empty_like(draws)
        for chosen, laid_out, places in self._locate(sources, lanes, draws):
            samples[chosen] = laid_out.samples(places)
        return samples

    def windows(self, lane: int, draws: dict[int, int]) -> dict[int, Drawn]:
        """For each source, the window of one draw of the lane."""
        if not draws:
            return {}
        sources, numbers = np.array([*draws]), np.array([*draws.values()])
        lanes = np.full_like(sources, lane)
        ends = self._first_draws(sources, self._passes(sources, lanes, numbers) + 1, lanes)
        found = {}
        for chosen, laid_out, places in self._locate(sources, lanes, numbers):
            windows = zip(
                chosen.tolist(), places.tolist(), laid_out.windows_at(places), strict=True
            )
            for index, place, (span, starts) in windows:
                shift = numbers.item(index) - place
                shards = (self._firsts.searchsorted(starts, "right") - 1).tolist()
                span = range(span.start + shift, span.stop + shift)
                found[sources.item(index)] = Drawn(span, shards, ends.item(index))
        return found

    def resident(self, lane: int, sources: Ints) -> dict[int, list[int]]:
        """The sources of which the lane only ever reads about one window, with its shards.

        Their passes can be a few draws long, which is too short for prefetch to follow.
        """
        shards, bounds = self._dealt()
        each, rest = np.divmod(self.sizes[sources], self._lanes)
        # `rest` lanes have one more sample in each pass, and they may be before or after this one.
        origins = self._origins[sources] + lane * each
        lows = bounds.searchsorted(origins + (rest - self._lanes + lane).clip(0), "right") - 1
        highs = bounds.searchsorted(origins + each + rest.clip(max=lane + 1))
        few = highs - lows <= self._window + 2 * (each < _FEW_DRAWS)
        found = zip(sources[few].tolist(), lows[few].tolist(), highs[few].tolist(), strict=True)
        return {source: shards[low:high].tolist() for source, low, high in found}

    def usual_window(self, source: int) -> int:
        """About how many draws a window has."""
        size = self.sizes.item(source)
        return int(min(size * self._window // len(self._groups[source]), size // self._lanes))

    def _passes(self, sources: Ints, lanes: Ints, draws: Ints) -> Ints:
        passes: Ints = (draws * self._lanes + lanes) // self.sizes.take(sources)
        return passes

    def _first_draws(self, sources: Ints, passes: Ints, lanes: Ints) -> Ints:
        draws: Ints = -((lanes - passes * self.sizes.take(sources)) // self._lanes)
        return draws

    def _locate(self, sources: Ints, lanes: Ints, draws: Ints) -> list[tuple[Ints, Pass, Ints]]:
        """Returns the indexes of some draws, a layout that holds them, and their places in it."""
        passes = self._passes(sources, lanes, draws)
        offsets = draws - self._first_draws(sources, passes, lanes)
        parts = (passes * len(self.sizes) + sources) * self._lanes + lanes
        is_large = self._num_shards * (np.ptp(lanes) + 1) > _CACHED_SHARDS * self._lanes
        layouts = np.where(is_large.take(sources), sources + 1, 0)
        found = []
        for layout in np.flatnonzero(np.bincount(layouts)).tolist():
            chosen = np.flatnonzero(layouts == layout)
            distinct, which = np.unique(parts[chosen], return_inverse=True)
            key = (self._identity, distinct.tobytes())
            if (laid_out := self._cache.passes.get(key)) is None:
                laid_out = self._lay_out(distinct)
                if layout:
                    self._cache.passes.put(key, laid_out)
            starts, stops = self._cuts(distinct)
            found.append((chosen, laid_out, bounds_of(stops - starts)[which] + offsets[chosen]))
        return found

    def _split(self, parts: Ints) -> tuple[Ints, Ints, Ints]:
        """The source, pass and lane of each part."""
        rest, lanes = np.divmod(parts, self._lanes)
        passes, sources = np.divmod(rest, len(self.sizes))
        return sources, passes, lanes

    def _cuts(self, parts: Ints) -> Ints:
        """Where each part starts and stops in the dealt line."""
        sources, passes, lanes = self._split(parts)
        sizes, ends = self.sizes[sources], np.stack([lanes, lanes + 1])
        return self._origins[sources] + dealt_before(ends, self._lanes, passes * sizes, sizes)

    def _lay_out(self, parts: Ints) -> Pass:
        """Lays the parts end to end, each in its own order."""
        shards, bounds = self._dealt()
        starts, stops = self._cuts(parts)
        lowest = bounds.searchsorted(starts, "right") - 1
        counts = bounds.searchsorted(stops) - lowest
        owners = np.arange(len(parts)).repeat(counts)
        dealt = np.arange(len(owners)) + (lowest - bounds_of(counts)[:-1]).repeat(counts)
        shards, low, high = shards[dealt], bounds[dealt], bounds[dealt + 1]
        begins, ends = np.maximum(low, starts[owners]), np.minimum(high, stops[owners])
        segments = Segments(shards, self._firsts[shards] + begins - low, ends - begins)

        _, passes, lanes = self._split(parts)
        times = splitmix(splitmix(self._keys["order"], passes)[owners], shards)
        is_whole = segments.sizes == high - low
        segments, heads = into_windows(segments, owners, is_whole, times, self._window)
        part_keys = splitmix(splitmix(self._keys["mix"], passes), lanes)
        return Pass.of(segments, heads, splitmix(part_keys[owners[heads]], segments.shards[heads]))

    def _dealt(self) -> tuple[Ints, Ints]:
        """The dealt line of each source, one after another: its shards, and their bounds."""
        if (line := self._cache.lines.get(self._dealing)) is None:
            sizes, dealt = np.diff(self._firsts), []
            for group in self._groups:
                filled = group.start + np.flatnonzero(sizes[group.start : group.stop])
                dealt.append(filled[seeded_order(self._keys["deal"], filled)])
            shards = np.concatenate(dealt)
            line = np.stack([np.append(shards, -1), bounds_of(sizes[shards])])
            self._cache.lines.put(self._dealing, line)
        return line[0], line[1]
