"""The dataset's own order, with prefetch for readers that follow it."""

from collections import deque
from itertools import islice

import numpy as np

from mdsfs.formats.model import Ints
from mdsfs.shards.provider import Shards

_CONVINCING = 3
"""So many steps in order start a prefetch. A random reader must not pay for any."""


class InOrder:
    lanes = 1

    def __init__(self, shards: Shards) -> None:
        self._shards = shards
        self._dataset = shards.dataset
        self.count = shards.dataset.num_samples
        self._filled = np.flatnonzero(shards.dataset.samples)
        # A data loader's workers each follow the order, but their reads arrive shuffled together.
        self._recent_samples: deque[int] = deque([-2], maxlen=16)
        self._recent_places: deque[int] = deque([-1], maxlen=8)
        self._stride = 0
        self._steps = 0
        self._led_from = -1
        self._last_shard = -1

    def sample(self, position: int) -> int:
        return position

    def samples(self, positions: range) -> Ints:
        return np.arange(positions.start, positions.stop, positions.step)

    def reading(self, positions: range) -> None:
        if not positions or positions[-1] == self._recent_samples[-1]:
            return
        stride = positions[0] - self._recent_samples[-1]
        if positions[0] - 1 in self._recent_samples or 0 < stride == self._stride:
            self._steps = min(self._steps + len(positions), 4 * _CONVINCING)
        else:
            self._steps //= 2
        self._stride = stride
        self._recent_samples.append(positions[-1])
        if self._steps >= _CONVINCING:
            self._lead(self._dataset.locate(positions[-1])[0])

    def at_shard(self, shard: int) -> None:
        """A reader of a view that goes by shards has come to this one."""
        if shard == self._last_shard:
            return
        self._last_shard = shard
        place = int(self._filled.searchsorted(shard))
        if place == 0 or place - 1 in self._recent_places:
            self._lead(shard)
        if place not in self._recent_places:
            self._recent_places.append(place)

    def _lead(self, shard: int) -> None:
        """Prefetch as many of the next shards as fit beside this one, and let go of the last."""
        if shard == self._led_from:
            return
        self._led_from = shard
        place = int(self._filled.searchsorted(shard))
        for behind in self._filled[max(0, place - 2) : place].tolist():
            self._shards.release(behind)
        room = self._shards.budget - self._shards.room(shard)
        ahead = []
        for number in islice(map(int, self._filled[place + 1 :]), self._depth):
            room -= self._shards.room(number)
            if room < 0:
                break
            ahead.append(number)
        # Workers that lag still need the shard behind. Only a cache of two must do without it.
        if len(ahead) > 1 and room < self._shards.room(shard):
            ahead.pop()
        self._shards.prefetch(ahead)

    @property
    def _depth(self) -> int:
        return self._shards.options.prefetch_shards
