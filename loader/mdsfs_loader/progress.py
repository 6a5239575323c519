"""Where a loader is: its epoch, and which of its iterators the state describes.

People take a look at a loader with `next(iter(loader))`, at any time and on one rank alone. Nothing
tells that from the start of a loop until a second batch is asked for. So only then does an
iteration use up its epoch, and it does not displace one that is further along and still open.
"""

import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from mdsfs_loader.schedule import Schedule
from mdsfs_loader.state import Place

_LOOKS_APART = 60.0
"""Looks that are further apart in seconds are taken to be for a log, and not for training."""


@dataclass(slots=True, eq=False)
class Iteration:
    start: Place
    schedule: Schedule
    loads: int
    """How many states had been loaded when it began."""
    steps: int = 0
    """The steps of the schedule that were given or skipped."""
    is_loop: bool = False
    """Whether it was asked for more than one batch."""
    is_open: bool = True
    repeats: int = 0
    """How many looks in quick succession have just been given its first batch."""


class Progress:
    def __init__(self, start: Place, schedule: Callable[[Sequence[int]], Schedule]) -> None:
        self._beginning = (0,) * len(start.given)
        self._schedule = schedule
        self.next = start
        """Where the next iteration starts."""
        self._last: Iteration | None = None
        """The iteration that the state describes. With none, it describes `next`."""
        self._loads = 0
        self._newest: tuple[Iteration, float] | None = None
        """The iteration that began last, and when, unless a loop has gone on since."""

    @property
    def epoch(self) -> int:
        return (running.start if (running := self._running()) else self.next).epoch

    @property
    def steps_left(self) -> int:
        if running := self._running():
            return running.schedule.steps - running.steps
        return self._schedule(self.next.given).steps

    def place(self) -> Place:
        if (last := self._last) is None:
            return self.next
        return Place(last.start.epoch, last.schedule.given_after(last.steps))

    def load(self, place: Place) -> None:
        self.next, self._last = place, None
        self._loads += 1

    def set_epoch(self, epoch: int) -> None:
        last, self._last = self._last, None
        if last is not None and last.start.epoch == epoch and not last.schedule.steps:
            self.next = last.start  # A look at a finished epoch must not make it begin again.
        elif epoch != self.next.epoch:
            self.next = Place(epoch, self._beginning)

    def skip(self, steps: int) -> None:
        running = self._running()
        if running is None or not running.is_loop:  # It may be a look, whose iterator was kept.
            schedule, before = self._schedule(self.next.given), self.next
            self.next = Place(before.epoch, schedule.given_after(min(steps, schedule.steps)))
            if running is not None and running.start is before:
                running.start = self.next
        if running is not None:
            running.steps = min(running.steps + steps, running.schedule.steps)
        self._last = running

    def begin(self) -> Iteration:
        iteration = Iteration(self.next, self._schedule(self.next.given), self._loads)
        now = time.monotonic()
        if self._newest is not None:
            before, began = self._newest
            if before.start is self.next and before.steps and now - began < _LOOKS_APART:
                iteration.repeats = before.repeats + 1
        self._newest = iteration, now
        if self._running() is None:
            self._last = iteration
        return iteration

    def go_on(self, iteration: Iteration) -> None:
        """Call this whenever the loop comes back for more, and when it finds nothing at all."""
        last = self._last
        if last is not iteration and iteration.loads == self._loads:
            if last is not None and last.is_open and last.is_loop and self.steps_left:
                if not iteration.is_loop:
                    warnings.warn(
                        "two loops read one Loader at once, and its state follows the first. If "
                        "that one is over, delete its iterator or call set_epoch.",
                        stacklevel=3,
                    )
            elif last is None or last.start.epoch <= iteration.start.epoch:
                self._last = iteration
        iteration.is_loop, self._newest = True, None
        if self._last is iteration and self.next is iteration.start:
            self.next = Place(iteration.start.epoch + 1, self._beginning)

    def _running(self) -> Iteration | None:
        return self._last if self._last is not None and self._last.is_open else None
