"""What every plan offers to the views and to prefetch, once it is applied to a dataset."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mdsfs.formats.model import Ints
from mdsfs.plans.caches import GrowingCache
from mdsfs.plans.passes import Pass
from mdsfs.plans.phased.mixture import Mixture

PASS_BYTES = 48 << 20
BLOCK_BYTES = 16 << 20
_TABLE_BYTES = 8 << 20

_BLOCK = 4096
"""Positions that are computed together, since numpy takes half as long for one as for 1,000."""
_BLOCK_LANES = 16


class OrderCache:
    """What was recently computed for the plans of a mount, which all share it."""

    def __init__(self) -> None:
        self.passes = GrowingCache[Pass](PASS_BYTES, entry_bytes=48 << 10)
        self.blocks = GrowingCache[Ints](BLOCK_BYTES, entry_bytes=16 << 10)
        self.lines = GrowingCache[Ints](_TABLE_BYTES, entry_bytes=16 << 10)
        self.mixtures = GrowingCache[Mixture](_TABLE_BYTES, entry_bytes=16 << 10)


@dataclass(frozen=True, slots=True)
class Window:
    """Shards of one source that a lane reads mixed together."""

    steps: range
    """The steps of the lane among which the window's samples come."""
    shards: Sequence[int]
    again: bool
    """Whether a later pass of the lane comes back to these shards."""


class Nearby(NamedTuple):
    """The windows of one source around a step of a lane."""

    previous: Window | None
    current: Window | None
    """None if the source has ended, or has no share in this phase."""
    upcoming: Sequence[Window]


class LanePlan(ABC):
    """Position `p` is step `p // lanes` of lane `p % lanes`.

    It is cheap to create and to keep. Its methods may be called from any thread.
    """

    count: int
    num_streams: int
    """The most windows, one for each source, that a lane reads at a time."""

    def __init__(
        self, identity: str, seed: int, lanes: int, window: int, firsts: Ints, cache: OrderCache
    ) -> None:
        """`firsts` bounds each shard's samples."""
        self.identity = identity
        """The same for each spelling of the plan, and quick to hash."""
        self.seed = seed
        self.lanes = lanes
        self.window = window
        self._firsts = firsts
        self._cache = cache

    @abstractmethod
    def windows_at(self, lane: int, step: int) -> list[Nearby]:
        """One entry for each source. Those with the largest shares at this step come first."""

    @abstractmethod
    def _compute(self, positions: Ints) -> Ints:
        """The samples at these positions."""

    def following(self) -> "LanePlan | None":
        """The plan that will be read after this one, if the name tells."""
        return None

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
