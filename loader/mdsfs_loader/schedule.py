"""Works out which samples each rank takes at each step. It is arithmetic, and reads nothing.

A lane is always read from front to back, so a run's whole progress is how many samples each lane
has given. The schedule depends on those counts and not on how they came about. That is why a
resumed run has the batches of an unbroken one.
"""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, pairwise

Span = tuple[int, int, int]
"""Consecutive samples of one lane: the lane, the first step in it, and their count."""

Spans = tuple[Span, ...]
"""The samples of one batch."""


class Schedule:
    """The rest of an iteration, for all ranks, after each lane has given `given[lane]` samples.

    If `world_size` divides the lanes, each rank has a queue of batches from lanes of its own.
    Otherwise the ranks take turns at one queue. The short ends of a queue's lanes are joined into
    full batches, unless the plan has a `group`: lanes end on different sources.
    """

    def __init__(
        self,
        samples: int,
        given: Sequence[int],
        batch_size: int,
        world_size: int,
        *,
        group: int,
        drop_last: bool,
    ) -> None:
        lanes = len(given)
        self._given = given
        self._batch_size = batch_size
        self._lengths = [len(range(lane, samples, lanes)) for lane in range(lanes)]
        count = 1 if lanes % world_size else world_size
        self._ranks_per_queue = world_size // count
        # A lane can be between two multiples of the batch size, as when a finished run is made
        # longer. Without one short batch to catch up, its batches would straddle its groups.
        align = group > 1 and group % batch_size == 0 and not drop_last
        self._queues = [
            _Queue(range(first, lanes, count), given, self._lengths, batch_size, group == 1, align)
            for first in range(count)
        ]
        if drop_last:
            self.steps = min(queue.full for queue in self._queues) // self._ranks_per_queue
        else:
            self.steps = -(-max(queue.count for queue in self._queues) // self._ranks_per_queue)

    def real_steps(self, rank: int) -> int:
        """Returns the step from which the rank has only stand-in batches."""
        turn, number = divmod(rank, len(self._queues))
        return len(range(turn, self._queues[number].count, self._ranks_per_queue))

    def spans(self, rank: int, step: int) -> Spans:
        """Returns the rank's batch, or the samples that its stand-in is made of."""
        turn, number = divmod(rank, len(self._queues))
        queue, place = self._queues[number], step * self._ranks_per_queue + turn
        return queue.batch(place) if place < queue.count else self._stand_in(queue.lanes)

    def given_after(self, steps: int) -> list[int]:
        """Returns how many samples each lane has given once all ranks have taken so many steps."""
        given = list(self._given)
        for queue in self._queues:
            queue.add_given(steps * self._ranks_per_queue, given)
        return given

    def _stand_in(self, lanes: range) -> Spans:
        """Repeats the last full batch of the rank's last lane, whose shards it has just read."""
        lane = next((lane for lane in reversed(lanes) if self._lengths[lane]), 0)
        size = min(self._batch_size, self._lengths[lane])
        return ((lane, (self._lengths[lane] // size - 1) * size, size),)


class _Queue:
    """The batches that some lanes have left.

    With `align`, it begins with the short batches that bring each lane to a multiple of `size`.
    Then come the full batches of single lanes, in the order of their first positions. Round `t`
    has the batch that each lane begins between its steps `t * size` and `(t + 1) * size`. All the
    rounds of a stretch draw on the same lanes. Last come the batches made of the lanes' ends.
    """

    def __init__(
        self,
        lanes: range,
        given: Sequence[int],
        lengths: Sequence[int],
        size: int,
        mix_lanes: bool,
        align: bool,
    ) -> None:
        self.lanes = lanes
        self._size = size
        begins = {n: min(given[n] + align * (-given[n] % size), lengths[n]) for n in lanes}
        self._first: list[Spans] = [
            ((n, given[n], begin - given[n]),) for n, begin in begins.items() if begin > given[n]
        ]

        stops = {lane: lengths[lane] - (lengths[lane] - begins[lane]) % size for lane in lanes}
        in_turn = sorted((begins[lane] % size, lane) for lane in lanes)
        rounds = sorted({step // size for lane in lanes for step in (begins[lane], stops[lane])})
        self._stretches: list[list[tuple[int, int]]] = []
        """The lanes of each stretch, each with the step at which its first batch there begins."""
        counts = []
        for first, stop in pairwise(rounds):
            starts = ((lane, first * size + offset) for offset, lane in in_turn)
            members = [(lane, step) for lane, step in starts if begins[lane] <= step < stops[lane]]
            if members:
                self._stretches.append(members)
                counts.append(len(members) * (stop - first))
        self._bounds = list(accumulate(counts, initial=len(self._first)))

        ends = [(n, stop, lengths[n] - stop) for n, stop in stops.items() if stop < lengths[n]]
        self._last = _joined(ends, size) if mix_lanes else [(end,) for end in ends]
        self.count = self._bounds[-1] + len(self._last)
        self.full = self._bounds[-1] + (sum(end[2] for end in ends) // size if mix_lanes else 0)

    def batch(self, place: int) -> Spans:
        bounds = self._bounds
        if place < bounds[0]:
            return self._first[place]
        if place >= bounds[-1]:
            return self._last[place - bounds[-1]]
        stretch = bisect_right(bounds, place) - 1
        members = self._stretches[stretch]
        rounds, turn = divmod(place - bounds[stretch], len(members))
        lane, step = members[turn]
        return ((lane, step + rounds * self._size, self._size),)

    def add_given(self, batches: int, given: list[int]) -> None:
        for members, (first, stop) in zip(self._stretches, pairwise(self._bounds), strict=True):
            rounds, ahead = divmod(max(min(batches, stop) - first, 0), len(members))
            for turn, (lane, _) in enumerate(members):
                given[lane] += (rounds + (turn < ahead)) * self._size
        for spans in self._first[:batches] + self._last[: max(batches - self._bounds[-1], 0)]:
            for lane, _, count in spans:
                given[lane] += count


def _joined(spans: Sequence[Span], size: int) -> list[Spans]:
    """Lays the spans end to end, and cuts them into batches."""
    batches: list[list[Span]] = []
    room = 0
    for lane, step, count in spans:
        while count:
            if not room:
                batches.append([])
                room = size
            taken = min(count, room)
            batches[-1].append((lane, step, taken))
            step, count, room = step + taken, count - taken, room - taken
    return list(map(tuple, batches))
