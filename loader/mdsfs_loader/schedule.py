"""Works out which samples each rank takes at each step. It is arithmetic, and reads nothing.

A lane is always read from front to back, so an epoch's whole progress is how many samples each lane
has given. The schedule depends on those counts and not on how they came about. That is why a
resumed run has the batches of an unbroken one.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from functools import partial
from heapq import heapify, heapreplace
from itertools import accumulate, chain, pairwise, repeat

Span = tuple[int, int, int]
"""Consecutive samples of one lane: the lane, the first step in it, and their count."""

Spans = tuple[Span, ...]
"""The samples of one batch."""


class Schedule:
    """The rest of an epoch, for all ranks, after each lane has given `given[lane]` samples.

    The ranks take whole batches for as long as that leaves a sample for every rank at every later
    step. The steps after that are worked out one at a time, with shorter batches.

    If there are too few samples for that, `is_too_short` is set, and ranks that run out get
    stand-ins. With `stand_ins` they do so in any case, and no batch is made shorter.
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
        stand_ins: bool,
    ) -> None:
        self._world_size = world_size
        self._queues_after = partial(_Queues, samples, batch_size, world_size, group, drop_last)
        self._queues = queues = self._queues_after(given)
        self.is_too_short = not drop_last and queues.samples < queues.even_steps * world_size
        if drop_last:
            self.steps = self._whole_steps = queues.full_steps
        elif stand_ins or self.is_too_short:
            self.steps = self._whole_steps = queues.longest_steps
        else:
            self.steps, self._whole_steps = queues.even_steps, queues.whole_steps()
        self._end: list[tuple[list[Spans], list[int]]] = []
        """For each step after the whole ones, the ranks' batches and the lanes' counts after it."""

    def spans(self, rank: int, step: int) -> Spans:
        """Returns the rank's batch, or the samples that its stand-in is made of."""
        if step < self._whole_steps:
            return self._queues.batch(rank, step) or self._queues.stand_in(rank)
        return self._step_of_the_end(step)[0][rank]

    def stand_in_steps(self, rank: int) -> range:
        return range(self._queues.steps_of(rank), self._whole_steps)

    def given_after(self, steps: int) -> list[int]:
        """Returns how many samples each lane has given once all ranks have taken so many steps."""
        if steps <= self._whole_steps:
            return self._queues.given_after(steps)
        return list(self._step_of_the_end(steps - 1)[1])

    def _step_of_the_end(self, step: int) -> tuple[list[Spans], list[int]]:
        while (known := self._whole_steps + len(self._end)) <= step:
            given = self.given_after(known)
            queues = self._queues_after(given)
            if queues.whole_steps():
                batches = [queues.batch(rank, 0) for rank in range(self._world_size)]
            elif queues.is_balanced():
                batches = queues.shortened_batches()
            else:  # A resume on another world size has left some ranks too little of their own.
                batches = self._queues_after(given, is_shared=True).shortened_batches()
            for lane, _, count in chain(*batches):
                given[lane] += count
            self._end.append((batches, given))
        return self._end[step - self._whole_steps]


class _Queues:
    """The batches that are left, each as large as it can be.

    If `world_size` divides the lanes, each rank has a queue of batches from lanes of its own.
    Otherwise the ranks take turns at one queue. The short ends of a queue's lanes are joined into
    full batches, unless the plan has a `group`: lanes end on different sources.
    """

    def __init__(
        self,
        samples: int,
        size: int,
        world_size: int,
        group: int,
        drop_last: bool,
        given: Sequence[int],
        is_shared: bool = False,
    ) -> None:
        lanes = len(given)
        self._given = given
        self._size = size
        self._world_size = world_size
        self._mix_lanes = group == 1
        self._lengths = [len(range(lane, samples, lanes)) for lane in range(lanes)]
        count = 1 if is_shared or lanes % world_size else world_size
        self._ranks_per_queue = ranks = world_size // count
        # A lane can be between two multiples of the batch size, as when a finished run is made
        # longer. Without one short batch to catch up, its batches would straddle its groups.
        align = group > 1 and group % size == 0 and not drop_last
        self._queues = queues = [
            _Queue(range(first, lanes, count), given, self._lengths, size, self._mix_lanes, align)
            for first in range(count)
        ]
        self.samples = samples - sum(given)
        self.full_steps = min(queue.full for queue in queues) // ranks
        self.longest_steps = _ceil(max(queue.count for queue in queues), ranks)
        batches = _ceil(self.samples, size) if self._mix_lanes else sum(q.count for q in queues)
        self.even_steps = _ceil(batches, world_size)
        """The steps that are left if the batches are dealt evenly to all ranks."""

    def batch(self, rank: int, step: int) -> Spans:
        """It is empty once the rank has run out."""
        turn, number = divmod(rank, len(self._queues))
        queue, place = self._queues[number], step * self._ranks_per_queue + turn
        return queue.batch(place) if place < queue.count else ()

    def steps_of(self, rank: int) -> int:
        turn, number = divmod(rank, len(self._queues))
        return _ceil(self._queues[number].count - turn, self._ranks_per_queue)

    def stand_in(self, rank: int) -> Spans:
        """Repeats the last full batch of the rank's last lane, whose shards it has just read."""
        lanes = self._queues[rank % len(self._queues)].lanes
        lane = next((lane for lane in reversed(lanes) if self._lengths[lane]), 0)
        size = min(self._size, self._lengths[lane])
        return ((lane, (self._lengths[lane] // size - 1) * size, size),)

    def given_after(self, steps: int) -> list[int]:
        given = list(self._given)
        for queue in self._queues:
            queue.add_given(steps * self._ranks_per_queue, given)
        return given

    def whole_steps(self) -> int:
        """Returns how many steps can be taken as they are, with enough left for the later ones."""

        def leaves_too_few(steps: int) -> bool:
            left = sum(self._lengths) - sum(self.given_after(steps))
            return left < (self.even_steps - steps) * self._world_size

        most = self.full_steps
        if not self._mix_lanes:  # Short batches cannot be filled up, so they count too.
            most = min(queue.count for queue in self._queues) // self._ranks_per_queue
        if not leaves_too_few(most):
            return most
        return bisect_left(range(1, most), True, key=leaves_too_few)

    def is_balanced(self) -> bool:
        """Whether each queue can give its ranks a batch at each of the `even_steps`."""
        batches = self.even_steps * self._ranks_per_queue
        return all(queue.count <= batches <= queue.samples for queue in self._queues)

    def shortened_batches(self) -> list[Spans]:
        """Returns each rank's next batch, leaving it a sample for each later step."""
        ranks, shortened = self._ranks_per_queue, []
        for queue in self._queues:
            batches = list(map(queue.batch, range(min(ranks, queue.count))))
            if self._mix_lanes:
                batches = [tuple(chain(*batches))]
            room, kept = queue.samples - (self.even_steps - 1) * ranks, []
            for batch in batches:
                if room > 0:
                    kept.append(_cut(batch, [room])[0])
                room -= _size(batch)
            shortened += _split(kept, ranks)
        return shortened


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
        self.samples = sum(lengths[lane] - given[lane] for lane in lanes)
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
        self._last = _cut(ends, repeat(size)) if mix_lanes else [(end,) for end in ends]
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


def _cut(spans: Iterable[Span], sizes: Iterable[int]) -> list[Spans]:
    """Lays the spans end to end, and cuts batches of these sizes until either runs out."""
    waiting, batches = list(spans)[::-1], []
    for room in sizes:
        if not waiting:
            break
        batch = []
        while room and waiting:
            lane, step, count = waiting.pop()
            if count > room:
                waiting.append((lane, step + room, count - room))
            batch.append((lane, step, min(count, room)))
            room -= min(count, room)
        batches.append(tuple(batch))
    return batches


def _split(batches: Sequence[Spans], count: int) -> list[Spans]:
    """Cuts the batches into `count` in all, as evenly as that can be done."""
    sizes, parts = list(map(_size, batches)), [1] * len(batches)
    largest = [(-float(size), number) for number, size in enumerate(sizes)]
    heapify(largest)
    for _ in range(count - len(batches)):
        number = largest[0][1]
        parts[number] += 1
        heapreplace(largest, (-sizes[number] / parts[number], number))
    return [
        part
        for batch, size, n in zip(batches, sizes, parts, strict=True)
        for part in _cut(batch, (len(range(first, size, n)) for first in range(n)))
    ]


def _size(batch: Spans) -> int:
    return sum(count for _, _, count in batch)


def _ceil(number: int, divisor: int) -> int:
    return -(-number // divisor)
