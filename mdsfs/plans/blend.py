"""Interleaves a plan's pools, so that each lane draws on them evenly and in proportion."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from mdsfs.formats.model import Ints
from mdsfs.plans.hashing import splitmix


@dataclass(frozen=True, slots=True)
class Pace:
    """Picks `part` of `total` steps, evenly spaced, as Bresenham's line algorithm does."""

    part: int
    total: int
    phase: int

    def taken_before(self, step: int) -> int:
        return (step * self.part + self.phase) // self.total

    def step_of(self, index: int) -> int:
        return ((index + 1) * self.total - self.phase - 1) // self.part


class Blend:
    """Splits the pools in half recursively, and interleaves the two halves at each level.

    Each half stays within one sample of its proportion. Each lane has its own phase, so that the
    lanes do not all draw on a small pool at the same step.
    """

    def __init__(self, counts: Sequence[int], lanes: int, key: np.uint64) -> None:
        self._bounds = [0, *accumulate(counts)]
        self._lanes = lanes
        self._key = key

    def split(self, lanes: Ints, steps: Ints) -> Iterator[tuple[int, Ints, Ints]]:
        """Yield each pool, the indexes of the steps that draw on it, and those draws' numbers."""
        pending = [(0, len(self._bounds) - 1, np.arange(len(steps)), steps)]
        while pending:
            low, high, chosen, steps = pending.pop()
            if not len(chosen):
                continue
            if high - low == 1:
                yield low, chosen, steps
                continue
            part, total, phase = self._halve(low, high, lanes[chosen])
            # steps * part can overflow int64, so the high and low bits are divided separately.
            upper, carry = np.divmod((steps >> 20) * part, total)
            lower, rest = np.divmod((carry << 20) + (steps & 0xFFFFF) * part + phase, total)
            taken, left = (upper << 20) + lower, rest + part >= total
            middle = (low + high) // 2
            pending.append((low, middle, chosen[left], taken[left]))
            pending.append((middle, high, chosen[~left], (steps - taken)[~left]))

    def paces(self, lane: int) -> dict[int, list[Pace]]:
        """For each pool that the lane draws on, the paces that map its steps to those draws."""
        found: dict[int, list[Pace]] = {}
        pending: list[tuple[int, int, list[Pace]]] = [(0, len(self._bounds) - 1, [])]
        while pending:
            low, high, path = pending.pop()
            if high - low == 1:
                found[low] = path
                continue
            part, total, phase = (each.item() for each in self._halve(low, high, np.array([lane])))
            middle = (low + high) // 2
            if part < total:
                pending.append(
                    (middle, high, [*path, Pace(total - part, total, total - 1 - phase)])
                )
            if part:
                pending.append((low, middle, [*path, Pace(part, total, phase)]))
        return found

    def _halve(self, low: int, high: int, lanes: Ints) -> tuple[Ints, Ints, Ints]:
        middle = (low + high) // 2
        start, between, stop = (
            (self._bounds[pool] + self._lanes - 1 - lanes) // self._lanes
            for pool in (low, middle, high)
        )
        total = stop - start
        phase = splitmix(self._key, lanes + (middle << 32)) % total.view(np.uint64)
        return between - start, total, phase.view(np.int64)
