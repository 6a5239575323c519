"""Decides whether a read continues a reader that goes in order, and which reader that is.

Reads carry no reader's name, so readers are told apart by their place. A sequence is anything that
is read from front to back, such as a lane's steps or a dataset's rows. A reader is a whole job: a
data loader's workers read near each other, and count as one.
"""

import time
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

MAX_FOLLOWED = 1024
"""The number of sequences. The one that was read longest ago makes room for a new one."""
IDLE_SECONDS = 30.0
"""A reader that reads nothing for this long is forgotten, and its claim ends."""
LATE_SECONDS = 2.0
"""The relay's report of a read may arrive this long after reads that came later."""

_MAX_READERS = 32
_MAX_EXPECTED = 128


@dataclass(eq=False, slots=True)
class Reader:
    sequence: Hashable
    is_first: bool
    """Whether nothing else had read its sequence when it began."""
    moved_turn: int
    """The turn in which it last called `move`. Each read of the mount is one turn."""
    turn: int = 0
    read_at: float = 0.0
    last: range = range(0)
    near: range = range(0)
    """A read that begins here is this reader's."""
    quiet: range = range(0)
    """A read that begins here leaves its prefetcher nothing to do."""
    trail: deque[tuple[float, int]] = field(default_factory=deque)
    """Where `near` began before each recent move, with the time of that move."""
    on_forget: Callable[["Reader"], object] = lambda reader: None


@dataclass(slots=True)
class _Sequence:
    readers: list[Reader] = field(default_factory=list)
    last: range = range(0)
    """The latest read that belonged to no reader."""
    expected: dict[int, tuple[int, int]] = field(default_factory=dict)
    """Where a read would continue such reads: their length so far, and the turn of the first."""

    def expect(self, start: int, length: int, turn: int) -> None:
        self.expected[start] = max(self.expected.pop(start, (0, 0)), (length, turn))
        if len(self.expected) > _MAX_EXPECTED:
            del self.expected[next(iter(self.expected))]


class Readers:
    """A mount has one, on its serving loop."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.clock = clock
        self._sequences = OrderedDict[Hashable, _Sequence]()
        self._turn = 0
        self._idle_checked_at = clock()

    def follow(self, key: Hashable, span: range, *, proof: int, trust_first: bool) -> Reader | None:
        """Records a read of a sequence. Returns its reader, or None if it seems to be a jump.

        A new reader is recognised once it has read `proof` places in order after its first read,
        with no gaps or with equal ones. With `trust_first`, a sequence's first read is enough.
        The caller must `move` a reader whose `quiet` range does not have the read.
        """
        now, self._turn = self.clock(), self._turn + 1
        sequence = self._sequence(key)
        reader = None
        for other in sequence.readers:
            if span.start in other.near and (
                reader is None or _distance(other, span) < _distance(reader, span)
            ):
                reader = other
        if reader is None and not any(_has_just_left(r, span, now) for r in sequence.readers):
            reader = self._recognise(key, span, proof, trust_first)
        if reader is not None:
            reader.last, reader.read_at, reader.turn = span, now, self._turn
            if len(sequence.readers) > 1:
                reader = self._merge(reader)
        if now - self._idle_checked_at >= 1:
            self._forget_idle(now)
        return reader

    def move(self, reader: Reader, near: range, quiet: range) -> None:
        now, trail = self.clock(), reader.trail
        while trail and now - trail[0][0] > LATE_SECONDS:
            trail.popleft()
        if reader.near:
            trail.append((now, reader.near.start))
        reader.near, reader.quiet, reader.moved_turn = near, quiet, self._turn

    def await_first(self, key: Hashable) -> Reader | None:
        """Adds the reader of a sequence that is about to be read, unless it has one already."""
        if (sequence := self._sequence(key)).readers:
            return None
        reader = Reader(key, True, self._turn, self._turn, self.clock(), near=range(1 << 62))
        sequence.readers.append(reader)
        return reader

    def overtaken_by(self, reader: Reader) -> list[Reader]:
        """The other readers of its sequence that may be gone, for when room in the cache is short.

        They have read nothing since this reader last moved. A job that resumes at another place
        leaves such a reader behind. One that is further on gets a moment's grace, since this reader
        may be nothing but a late report of its reads.
        """
        return [
            other
            for other in self._sequences[reader.sequence].readers
            if other.turn < reader.moved_turn
            and (
                other.last.start < reader.last.start
                or reader.read_at - other.read_at > LATE_SECONDS
            )
        ]

    def forget(self, reader: Reader) -> None:
        """If the reader is not gone after all, it is recognised again by its next read."""
        if (sequence := self._sequences.get(reader.sequence)) is not None:
            sequence.readers.remove(reader)
            if reader.last:
                sequence.expect(reader.last.stop, 1 << 62, reader.turn)
        reader.on_forget(reader)

    def abandon(self, key: Hashable, start: int) -> None:
        """Forgets the reader of a read that was cancelled, since its process has been killed."""
        sequence = self._sequences.get(key, _Sequence())
        for reader in [reader for reader in sequence.readers if start in reader.near]:
            self.forget(reader)

    def _sequence(self, key: Hashable) -> _Sequence:
        if (sequence := self._sequences.get(key)) is None:
            sequence = self._sequences[key] = _Sequence()
            if len(self._sequences) > MAX_FOLLOWED:
                for reader in self._sequences.popitem(last=False)[1].readers:
                    self.forget(reader)
        self._sequences.move_to_end(key)
        return sequence

    def _recognise(
        self, key: Hashable, span: range, proof: int, trust_first: bool
    ) -> Reader | None:
        sequence = self._sequences[key]
        is_first = not (sequence.readers or sequence.expected)
        length, turn = sequence.expected.pop(span.start, (-len(span), self._turn))
        length += len(span)
        if length >= proof or (is_first and trust_first):
            if len(sequence.readers) == _MAX_READERS:
                self.forget(min(sequence.readers, key=lambda reader: reader.turn))
            sequence.readers.append(Reader(key, is_first, turn))
            return sequence.readers[-1]
        sequence.expect(span.stop, length, turn)
        if sequence.last and span.start > sequence.last.start:
            sequence.expect(2 * span.start - sequence.last.start, length, turn)
        sequence.last = span
        return None

    def _merge(self, reader: Reader) -> Reader:
        """Two readers that have come near each other are one from now on: the one in front."""
        for other in self._sequences[reader.sequence].readers:
            if other is not reader:
                behind, front = sorted((reader, other), key=lambda each: each.last.start)
                if behind.last.start in front.near:
                    front.read_at, front.turn = reader.read_at, reader.turn
                    self.forget(behind)
                    return front
        return reader

    def _forget_idle(self, now: float) -> None:
        self._idle_checked_at = now
        readers = [reader for sequence in self._sequences.values() for reader in sequence.readers]
        for reader in readers:
            if now - reader.read_at > IDLE_SECONDS:
                self.forget(reader)


def _distance(reader: Reader, span: range) -> int:
    return abs(span.start - reader.last.start)


def _has_just_left(reader: Reader, span: range, now: float) -> bool:
    """Whether the reader was at this place so recently that the read is probably its own."""
    return span.start < reader.near.start and any(
        start <= span.start and now - left <= LATE_SECONDS for left, start in reader.trail
    )
