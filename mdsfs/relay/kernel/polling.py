"""Waits briefly for the kernel's next request without going to sleep, for as long as that pays.

Waking a thread on an idle core takes longer than answering a request, so polling helps a lone
reader that asks again at once. It is a loss if the reader is slow, or if other programs want the
core. In both cases the request comes late, and then polling pauses. It also pauses among several
readers, which keep the relay awake anyway.
"""

import select
from collections.abc import Callable
from time import perf_counter

_POLL_SECONDS = 200e-6
_PAUSE_FOR_ANOTHER_READER, _LONGEST_PAUSE = 16, 1024
"""A pause is a number of requests."""
_AFTER_A_MISS, _AFTER_A_HIT = 4, 0.9
"""These multiply the next pause. So pauses grow if more than about one poll in 14 is a miss."""


class Poller:
    def __init__(self, fd: int, clock: Callable[[], float] = perf_counter) -> None:
        poller = select.poll()
        poller.register(fd, select.POLLIN)
        self._poll, self._clock = poller.poll, clock
        self._pid = 0
        self._pause = self._left = 0.0

    def wait(self, pid: int) -> None:
        """Call this after handling a request of the thread `pid`."""
        if pid != self._pid:
            self._pid, self._left = pid, max(self._left, _PAUSE_FOR_ANOTHER_READER)
        if self._left >= 1:
            self._left -= 1
            return
        until = self._clock() + _POLL_SECONDS
        while not self._poll(0) and self._clock() < until:
            pass
        if self._clock() < until:
            self._pause *= _AFTER_A_HIT
        else:
            self._left = self._pause = min(_AFTER_A_MISS * max(self._pause, 1), _LONGEST_PAUSE)
