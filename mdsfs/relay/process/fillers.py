"""Starts fillers as they are needed, hands them orders, and replaces those that die or hang."""

import inspect
import logging
import marshal
import os
import socket
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mdsfs.relay.fill import filler
from mdsfs.relay.process.spawning import spawn
from mdsfs.runtime.memory import cgroup_memory_limit

log = logging.getLogger(__name__)

_PROGRAM = inspect.getsource(filler).encode()
_BOOTSTRAP = "import os; exec(os.read(0, 1 << 16))  # mdsfs filler"
_MAX_FILLERS = 8
_MEMORY_A_FILLER = 256 << 20
"""How much of a cgroup's limit allows one more filler. A filler itself takes about 10 MiB."""
_ORDERS_A_FILLER = 2
"""With a second order at hand, a filler need not wait for the relay after the first."""
_RESPAWN_SECONDS = 0.2
_HUNG_SECONDS = 10.0


@dataclass(eq=False, slots=True)
class _Filler:
    channel: socket.socket
    orders: deque[Callable[[bool], None]] = field(default_factory=deque)
    busy_since: float = 0.0


def most_fillers() -> int:
    cores = len(os.sched_getaffinity(0))
    by_cores = min(cores, 2 + cores // 4)
    return max(1, int(min(by_cores, cgroup_memory_limit() / _MEMORY_A_FILLER, _MAX_FILLERS)))


class Fillers:
    """Call every method with the lock held. Each filler has a thread that waits for its answers."""

    def __init__(self, mount_point: Path, device: int, lock: threading.Lock) -> None:
        self._mount_point = mount_point
        self._device = device
        self._lock = lock
        self._most = most_fillers()
        self._fillers: list[_Filler] = []
        self._spawn_at = 0.0
        self._busy_seconds = 0.0

    def send(self, order: dict[str, Any], fds: Sequence[int], done: Callable[[bool], None]) -> bool:
        if (
            all(len(each.orders) == _ORDERS_A_FILLER for each in self._fillers)
            and not self._start_one()
        ):
            return False
        chosen = min(self._fillers, key=lambda each: len(each.orders))
        message = marshal.dumps(order | {"path": bytes(self._mount_point / order["path"])})
        try:
            socket.send_fds(chosen.channel, [message], fds)
        except OSError:  # It has just died, or too many descriptors are on their way.
            return False
        if not chosen.orders:
            chosen.busy_since = time.monotonic()
        chosen.orders.append(done)
        return True

    def tick(self) -> None:
        for each in self._fillers:
            if each.orders and each.busy_since < time.monotonic() - _HUNG_SECONDS:
                with suppress(OSError):
                    each.channel.shutdown(socket.SHUT_RDWR)

    def busy_seconds(self) -> float:
        """Grows by one each second while as many fillers as there may be have orders."""
        return self._busy_seconds / self._most

    def _start_one(self) -> bool:
        if len(self._fillers) == self._most or time.monotonic() < self._spawn_at:
            return False
        try:
            ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            ours.send(_PROGRAM)
            new = _Filler(ours)
            threading.Thread(target=self._attend, args=(new, theirs), daemon=True).start()
        except (OSError, RuntimeError):  # There is no descriptor, or no thread, to be had.
            self._spawn_at = time.monotonic() + _RESPAWN_SECONDS
            return False
        self._fillers.append(new)
        return True

    def _attend(self, own: _Filler, theirs: socket.socket) -> None:
        process, arguments = None, [str(os.getpid()), str(self._device)]
        try:
            with theirs:
                process = spawn(
                    [sys.executable, "-I", "-S", "-c", _BOOTSTRAP, *arguments],
                    stdin=theirs,
                    stdout=subprocess.DEVNULL,
                    pass_fds=[self._device],
                    cwd="/",
                    start_new_session=True,
                )
            while own.channel.recv(1):
                with self._lock:
                    now = time.monotonic()
                    self._busy_seconds += now - own.busy_since
                    own.busy_since = now
                    own.orders.popleft()(True)
        except OSError as error:
            log.debug("A filler is lost: %s", error)
        except Exception:
            log.exception("Attending to a filler failed unforeseen.")
        if process:
            process.kill()
        with self._lock:
            self._fillers.remove(own)
            self._spawn_at = time.monotonic() + _RESPAWN_SECONDS
            own.channel.close()
            while own.orders:
                own.orders.popleft()(False)
        if process:
            process.wait()
