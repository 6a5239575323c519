"""Decides which source each step of a lane draws on, and counts the draws before it.

A turn is `group` steps of a lane, which all draw on one source. In each phase, the sources that
have a share are the leaves of a binary tree. A turn goes down from the root, and each node sends a
fixed fraction of its turns, evenly spaced, to its lower half:

    share=5+0+2+1            node 1: 5/8 go to the left
                            /      \\
                    source 0        node 3: 2/3 go to the left
                                   /      \\
                           source 2        source 3

The children of node `i` are `2i` and `2i + 1`. A node with one source sends every turn to the
right, so all leaves lie at one depth, and many positions can go down the trees together.
"""

from itertools import accumulate, count, pairwise
from math import gcd, isqrt

import numpy as np

from mdsfs.formats.model import Ints
from mdsfs.plans.blend import Pace
from mdsfs.plans.hashing import splitmix
from mdsfs.plans.phased.plan import PhasedPlan

_ONE = 1 << 58
"""Fractions are multiples of 1 / _ONE."""
_PRIMES = (2, 3, 5, 7, 11, 13, 17, 19, 23)
"""One for each level of a tree. A name has room for fewer than 2**9 figures."""
_TABLE_ENTRIES = 1 << 17


def lanes_per_mixture(plan: PhasedPlan) -> int:
    """How many lanes a `Mixture` may cover, so that it takes only a few megabytes."""
    figures = max(len(phase.weights()) for phase in plan.phases)
    return _TABLE_ENTRIES // (len(plan.phases) * figures)


class Mixture:
    """The mixture of some neighbouring lanes. The last axis of its arrays is for those lanes."""

    def __init__(self, plan: PhasedPlan, lanes: range) -> None:
        self._lanes, self._first_lane, self._group = plan.lanes, lanes.start, plan.group
        self._untils = np.array([phase.until for phase in plan.phases])
        weights = [phase.weights() for phase in plan.phases]
        self._depth = max(len(phase.sources()) - 1 for phase in plan.phases).bit_length()
        self._rates = np.zeros((len(weights), 1 << self._depth), np.int64)
        """For each phase and node, the fraction of turns that go to the left."""
        self._sources = np.zeros_like(self._rates)
        """For each phase and leaf, its source."""
        self._leaves = np.zeros((len(weights), max(map(len, weights))), np.int64)
        """For each phase and source, its leaf. A source with no share has one past the last."""
        for phase, each in enumerate(weights):
            self._plant(phase, each)
        numbers = np.arange(lanes.start, lanes.stop)
        self._shifts = _shifts(plan, self._depth, numbers)
        """For each node, the fraction that is added before rounding down."""

        steps = -((numbers - np.append(0, self._untils)[:, None]) // plan.lanes)
        self._lengths = steps[-1]
        self._starts = -(-steps // plan.group)
        """The first turn of each phase, and the end of the last."""
        phases = np.arange(len(weights))
        at_start, at_end = (
            self._taken(phases, turns, slice(None))
            for turns in (self._starts[:-1], self._starts[1:])
        )
        self._totals: Ints = (at_end - at_start).cumsum(axis=0)
        """For each phase and source, the turns that it has had by the end of that phase."""
        self._carried: Ints = self._totals - at_end
        """What must be added to a leaf's count, to number a source's turns through all phases."""

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in vars(self).values() if isinstance(each, np.ndarray))

    def draws(self, lanes: Ints, steps: Ints) -> tuple[Ints, Ints]:
        """The source of each step, and how many of the lane's earlier steps drew on it."""
        turns, within = np.divmod(steps, self._group)
        phases = self._untils.searchsorted((steps - within) * self._lanes + lanes, "right")
        columns, nodes = lanes - self._first_lane, np.ones_like(steps)
        rows, width = phases << self._depth, self._shifts.shape[1]
        for _ in range(self._depth):
            rates = self._rates.take(rows + nodes)
            shifts = self._shifts.take(nodes * width + columns)
            left = _taken_left(turns, rates, shifts)
            # The product may wrap around, which leaves the bits of the fraction as they should be.
            goes_right = ((turns * rates + shifts) & (_ONE - 1)) + rates < _ONE
            turns = np.where(goes_right, turns - left, left)
            nodes = 2 * nodes + goes_right
        sources = self._sources.take(rows + nodes - (1 << self._depth))
        return sources, (turns + self._carried[phases, sources, columns]) * self._group + within

    def source_counts(self) -> Ints:
        """How many positions of these lanes each source has."""
        counts: Ints = self._totals[-1].sum(axis=1) * self._group
        # The plan may end in the middle of a lane's last turn.
        missing = -self._lengths % self._group
        short = np.flatnonzero(missing)
        sources, _ = self.draws(short + self._first_lane, self._lengths[short] - 1)
        np.subtract.at(counts, sources, missing[short])
        return counts

    def phase_at(self, lane: int, step: int) -> tuple[int, range]:
        """The phase of a step, and all the steps of the lane that belong to it."""
        column = lane - self._first_lane
        phase = self._phase_of(column, step // self._group)
        return phase, range(*(self._starts[phase : phase + 2, column] * self._group).tolist())

    def draws_before(self, lane: int, step: int) -> Ints:
        """For each source, how many of the lane's steps before this one draw on it."""
        column, (turn, within) = lane - self._first_lane, divmod(step, self._group)
        phase = self._phase_of(column, turn)
        turns = np.array([[turn], [turn + 1]])
        before, after = self._taken(np.full(2, phase), turns, slice(column, column + 1))[:, :, 0]
        whole = before + self._carried[phase, :, column]
        draws: Ints = whole * self._group + (after - before) * within
        return draws

    def step_of(self, lane: int, source: int, draw: int) -> int:
        """The step at which a lane makes one of its draws on a source."""
        column, (turn, within) = lane - self._first_lane, divmod(draw, self._group)
        phase = int(self._totals[:, source, column].searchsorted(turn, "right"))
        turn -= self._carried.item(phase, source, column)
        node = self._leaves.item(phase, source) + (1 << self._depth)
        while node > 1:
            node, is_right = divmod(node, 2)
            rate, shift = self._rates.item(phase, node), self._shifts.item(node, column)
            if is_right:
                rate, shift = _ONE - rate, _ONE - 1 - shift
            turn = Pace(rate, _ONE, shift).step_of(turn)
        return turn * self._group + within

    def _phase_of(self, column: int, turn: int) -> int:
        """The lane's end counts as part of the last phase."""
        return int(self._starts[1:-1, column].searchsorted(turn, "right"))

    def _plant(self, phase: int, weights: list[int]) -> None:
        """Fills in one phase's tree."""
        sources = [source for source, weight in enumerate(weights) if weight]
        sums = [0, *accumulate(filter(None, weights))]
        bounds = [0, len(sources)]
        for level in range(self._depth):
            halved = [0]
            for node, (low, high) in enumerate(pairwise(bounds), 1 << level):
                middle = (low + high) // 2
                if middle > low:
                    left, total = sums[middle] - sums[low], sums[high] - sums[low]
                    self._rates[phase, node] = left * _ONE // total
                halved += middle, high
            bounds = halved
        leaves = np.flatnonzero(np.diff(bounds))
        self._sources[phase, leaves] = sources
        self._leaves[phase] = 1 << self._depth
        self._leaves[phase, sources] = leaves

    def _taken(self, phases: Ints, turns: Ints, columns: slice) -> Ints:
        """Sends the first so many turns of each lane down each phase's tree.

        It returns how many come to each source, by phase, source and lane.
        """
        counts = turns[:, None]
        for level in range(self._depth):
            nodes = slice(1 << level, 2 << level)
            left = _taken_left(
                counts, self._rates[phases, nodes, None], self._shifts[nodes, columns]
            )
            counts = np.stack([left, counts - left], axis=2).reshape(len(phases), 2 << level, -1)
        counts = np.concatenate([counts, np.zeros_like(turns)[:, None]], axis=1)
        return counts[np.arange(len(phases))[:, None], self._leaves[phases]]


def _taken_left(turns: Ints, rates: Ints, shifts: Ints) -> Ints:
    """`(turns * rates + shifts) // _ONE`, though the product may not fit an int64.

    The remainder is exact even if the product wraps around. Without it the quotient is a whole
    number below 2**37, from which a float64 is never as far as a half.
    """
    remainders = (turns * rates + shifts) & (_ONE - 1)
    taken: Ints = np.rint(turns * (rates / _ONE) + (shifts - remainders) / _ONE).astype(np.int64)
    return taken


def _shifts(plan: PhasedPlan, depth: int, lanes: Ints) -> Ints:
    """Spaces the lanes' shifts evenly at each node, so that their roundings cancel out.

    Each level visits the evenly spaced values with a stride of its own. With one stride for all,
    the lanes that round up at one level would be the same that round up at the next.
    """
    hashes = splitmix(plan.key("blend"), np.arange(1 << depth)) >> np.uint64(6)
    shifts: Ints = hashes.view(np.int64)[:, None].repeat(len(lanes), axis=1)
    for level, prime in enumerate(_PRIMES[:depth]):
        stride = next(n for n in count(isqrt(prime * plan.lanes**2)) if gcd(n, plan.lanes) == 1)
        shifts[1 << level : 2 << level] += lanes * stride % plan.lanes * (_ONE // plan.lanes)
    return shifts & (_ONE - 1)
