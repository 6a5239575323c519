"""The requests that are unanswered, and the search for one that crashes daemons.

After a crash, nobody knows which request caused it, if any did. Those that were in flight during
two crashes are sent again one at a time, and one that crashes three daemons alone is given up.
"""

from collections import deque
from dataclasses import dataclass

from mdsfs.relay.kernel import wire

_CRASHES_TO_SUSPECT = 2
_CRASHES_TO_GIVE_UP = 3
_REFUSE_SECONDS = 60.0
"""For this long, a repeat of the given-up request fails at once, and crashes no more daemons."""


@dataclass(eq=False, slots=True)
class Request:
    unique: int
    opcode: int
    inode: int
    pid: int
    data: bytes
    arrived: float
    sent: bool = False
    crashes: int = 0
    crashes_alone: int = 0

    @property
    def name(self) -> list[int]:
        """How the daemon knows this request, since pyfuse3 does not show it the id."""
        if self.opcode == wire.READ:
            return list(wire.READ_IN.unpack_from(self.data, wire.BODY))
        return [self.pid]

    @property
    def subject(self) -> tuple[int, int, bytes]:
        """What stays the same when a reader asks again."""
        detail = {wire.LOOKUP: self.data[wire.BODY :], wire.READ: self.data[wire.BODY :][:16]}
        return self.opcode, self.inode, detail.get(self.opcode, b"")


class Pending:
    def __init__(self) -> None:
        self.requests: dict[int, Request] = {}
        self._unsent = deque[Request]()
        self._suspect: Request | None = None
        self._suspect_until = 0.0
        self._refused: dict[tuple[int, int, bytes], float] = {}

    def add(self, request: Request) -> bool:
        """Gives False for the repeat of a request that was given up a moment ago."""
        if self._refused and request.arrived < self._refused.get(request.subject, 0):
            return False
        self.requests[request.unique] = request
        self._unsent.append(request)
        return True

    def next_to_send(self) -> Request | None:
        while self._unsent and self._unsent[0].unique not in self.requests:
            self._unsent.popleft()
        if not self._unsent or (self._suspect and self._suspect.unique in self.requests):
            return None
        return self._unsent[0]

    def mark_sent(self, now: float) -> None:
        request = self._unsent.popleft()
        request.sent = True
        if request.crashes >= _CRASHES_TO_SUSPECT:
            # An innocent request may wait long for the store, so the others are held back only for
            # a while. That time doubles with each crash.
            self._suspect = request
            self._suspect_until = now + 2 ** min(request.crashes - _CRASHES_TO_SUSPECT, 8)

    def daemon_is_alive(self, now: float) -> None:
        if now >= self._suspect_until:
            self._suspect = None

    def daemon_ended(self, now: float, *, crashed: bool) -> Request | None:
        """Queues all requests again, and gives the one to answer with EIO, if there is one."""
        in_flight = [request for request in self.requests.values() if request.sent]
        culprit = None
        for request in in_flight:
            request.sent = False
            request.crashes += crashed
        if crashed and len(in_flight) == 1:
            in_flight[0].crashes_alone += 1
            if in_flight[0].crashes_alone >= _CRASHES_TO_GIVE_UP:
                culprit = self.requests.pop(in_flight[0].unique)
                self._refused = {key: end for key, end in self._refused.items() if end > now}
                self._refused[culprit.subject] = now + _REFUSE_SECONDS
        self._unsent = deque(
            sorted(self.requests.values(), key=lambda r: (r is not self._suspect, -r.crashes))
        )
        self._suspect = None
        return culprit
