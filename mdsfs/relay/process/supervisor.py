"""Keeps one daemon running: replaces it after a crash or a hang, and on request."""

import json
import logging
import select
import signal
import threading
import time
from collections.abc import Callable, Sequence
from io import FileIO
from pathlib import Path
from typing import Any, Protocol

from mdsfs.errors import MdsfsError, UsageError
from mdsfs.relay import protocol
from mdsfs.relay.process.child import Child
from mdsfs.relay.process.signals import GRACE_SECONDS
from mdsfs.relay.protocol import Message

log = logging.getLogger(__name__)

SILENCE_SECONDS = 15.0
_MAX_BACKOFF_SECONDS = 10.0
_STABLE_SECONDS = 10.0
_BLAMELESS_OOM_KILLS = 3


class Listener(Protocol):
    """What the supervisor tells the relay. The `on_` methods are called with the lock held."""

    def start_fields(self) -> dict[str, Any]: ...

    def on_ready(self, daemon: Child, message: Message) -> None: ...

    def on_message(self, item: Message | bytes) -> None: ...

    def on_room(self) -> None: ...

    def on_end(self, *, crashed: bool) -> None: ...


class Supervisor:
    """Only the main thread calls these methods, except for `restart`."""

    def __init__(
        self,
        listener: Listener,
        lock: threading.Lock,
        poller: select.epoll,
        mount_point: Path,
        counts_fd: int,
        shared_fds: Sequence[int],
    ) -> None:
        """Each daemon inherits `shared_fds`."""
        self.restarts = 0
        self.problem = ""
        """Why the last daemon could not start. It is empty again once a daemon serves."""
        self._listener = listener
        self._lock = lock
        self._poller = poller
        self._mount_point = mount_point
        self._counts_fd = counts_fd
        self._shared_fds = shared_fds
        self._kept: dict[str, FileIO] = {}
        self._daemon: Child | None = None
        self._candidate: Child | None = None
        """A daemon that is trying whether it can start, before it replaces the serving one."""
        self._new_requests: list[Callable[[str], None]] = []
        """The requests for a restart that no candidate has been started for yet."""
        self._restart_requests: list[Callable[[str], None]] = []
        """The requests for a restart that wait for the current candidate."""
        self._failures = self._oom_kills_in_a_row = 0
        self._began = self._last_step = self._start_at = self._ready_at = time.monotonic()
        self._first_start_seconds: float | None = None

    def restart(self, answer: Callable[[str], None]) -> None:
        """`answer` gets an empty string, or what went wrong. Call it with the lock held."""
        self._new_requests.append(answer)

    def step(self) -> None:
        """Raises if the very first daemon cannot start."""
        now = time.monotonic()
        # If the whole node or job was suspended, the daemon is not to blame for the time.
        elapsed, self._last_step = min(now - self._last_step, 1.0), now
        for child in filter(None, (self._daemon, self._candidate)):
            child.silent_seconds += elapsed
            if child in (self._daemon, self._candidate):
                self._listen(child)
                self._check(child)
        if self._new_requests and not self._restart_requests:
            with self._lock:
                self._restart_requests, self._new_requests = self._new_requests, []
            self._candidate = self._spawn(trial=True)
        if self._daemon is None and now >= self._start_at:
            self._daemon = self._spawn(trial=False)

    def stop(self) -> None:
        for child in filter(None, (self._candidate, self._daemon)):
            child.end(protocol.STOP_SIGNAL, GRACE_SECONDS)
        for file in self._kept.values():  # This frees their locks.
            file.close()

    def _spawn(self, *, trial: bool) -> Child | None:
        try:
            child = Child(self._poller, self._mount_point, self._shared_fds)
        except OSError as error:
            if trial:
                self._refuse_restart(str(error))
            else:
                self._failed_to_start(str(error), 1)
            return None
        self._send_start(child, trial=trial)
        return child

    def _send_start(self, child: Child, *, trial: bool) -> None:
        is_first = self._first_start_seconds is None
        restarts = 0 if is_first else self.restarts + 1
        own = {"trial": trial, "restarts": restarts, "kept": list(self._kept)}
        payload = json.dumps(self._listener.start_fields() | own, default=str).encode()
        files = [self._counts_fd, *(file.fileno() for file in self._kept.values())]
        child.send("start", {"protocol": protocol.VERSION}, payload, files)

    def _listen(self, child: Child) -> bool:
        """Handles what the daemon has sent, and returns whether there was anything."""
        item = None
        for item in child.received():
            if isinstance(item, Message) and self._handle_own(child, item):
                continue
            if child.is_serving:
                with self._lock:
                    self._listener.on_message(item)
        with self._lock:
            if child.was_full():
                self._listener.on_room()
        return item is not None

    def _handle_own(self, child: Child, message: Message) -> bool:
        """Returns False for a message that is not for the supervisor."""
        if message.kind == "keep":
            self._kept[message.fields["key"]] = message.files[0]
        elif message.kind == "failure":
            child.failure = message.fields["text"]
        elif message.kind == "ready" and child is self._daemon:
            self._on_ready(child, message)
        elif message.kind == "checked" and child is self._candidate:
            self._promote(child)
        else:
            return False
        return True

    def _on_ready(self, child: Child, message: Message) -> None:
        self._ready_at, self.problem, child.is_serving = time.monotonic(), "", True
        with self._lock:
            self._listener.on_ready(child, message)
        if self._first_start_seconds is None:
            self._first_start_seconds = self._ready_at - self._began
        else:
            self.restarts += 1
            log.info("A new daemon serves, as process %d.", child.pid)
        if not self._candidate:
            self._answer("")

    def _promote(self, candidate: Child) -> None:
        log.info("Replacing the daemon, as asked.")
        if old := self._daemon:
            self._daemon = None
            self._disconnect(old, crashed=False)
            old.end(protocol.STOP_SIGNAL, GRACE_SECONDS / 4)
            self._close(old)
        self._daemon, self._candidate = candidate, None
        self._send_start(candidate, trial=False)

    def _check(self, child: Child) -> None:
        if child.has_ended():
            status = child.end(None, GRACE_SECONDS)
            while child.is_serving and self._listen(child):  # Pass on the daemon's last replies.
                pass
            crashed = status not in (0, -signal.SIGKILL, -signal.SIGTERM)
            # No request is blamed for a kill, unless daemon after daemon runs out of memory.
            is_young = time.monotonic() - self._ready_at < _STABLE_SECONDS
            was_oom_killed = status == -signal.SIGKILL and child.has_seen_an_oom_kill() and is_young
            self._oom_kills_in_a_row = self._oom_kills_in_a_row + 1 if was_oom_killed else 0
            crashed |= self._oom_kills_in_a_row > _BLAMELESS_OOM_KILLS
            how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            self._on_end(child, f"it ended: {how}", status, crashed=crashed)
        elif child.silent_seconds > self._allowed_silence(child):
            crashed = not child.is_suspended()
            child.end(protocol.STACKS_SIGNAL, 0.3)
            self._on_end(
                child, f"it was silent for {child.silent_seconds:.0f} s", 1, crashed=crashed
            )

    def _allowed_silence(self, child: Child) -> float:
        """A daemon sends nothing while it starts, so it gets longer then.

        The first daemon may have to wait for the store, and keeps to a deadline of its own.
        """
        if self._first_start_seconds is None:
            return float("inf")
        if child.is_serving or child.is_suspended():
            return SILENCE_SECONDS
        return (SILENCE_SECONDS + self._first_start_seconds) * (1 + min(self._failures, 8))

    def _on_end(self, child: Child, how: str, status: int, *, crashed: bool) -> None:
        was_serving, was_candidate = child.is_serving, child is self._candidate
        if was_candidate:
            self._candidate = None
        else:
            self._daemon = None
        self._disconnect(child, crashed=crashed)
        self._close(child)
        if was_candidate:
            self._refuse_restart(child.failure or how)
        elif was_serving:
            log.warning("Replacing the daemon, process %d, because %s.", child.pid, how)
            is_flapping = crashed and time.monotonic() - self._ready_at < _STABLE_SECONDS
            self._back_off(is_flapping)
        else:
            self._failed_to_start(child.failure or how, status, own_words=bool(child.failure))

    def _failed_to_start(self, why: str, status: int, *, own_words: bool = False) -> None:
        if self._first_start_seconds is None:
            message = why if own_words else f"the daemon did not start, because {why}"
            raise UsageError(message) if status == 2 else MdsfsError(message)
        self.problem = f"no daemon can start: {why}"
        log.error("Readers wait, as %s", self.problem)
        self._back_off(True)
        if not self._candidate:
            self._answer(self.problem)

    def _refuse_restart(self, why: str) -> None:
        outcome = "so the old one goes on serving" if self._daemon else "and none is serving"
        log.error("The new daemon cannot start, %s: %s", outcome, why)
        self._answer(f"the new daemon cannot start, {outcome}: {why}")

    def _back_off(self, failed: bool) -> None:
        self._failures = self._failures + 1 if failed else 0
        delay = min(_MAX_BACKOFF_SECONDS, 0.05 * 2 ** min(self._failures, 10)) if failed else 0
        self._start_at = time.monotonic() + delay if failed else 0

    def _disconnect(self, child: Child, *, crashed: bool) -> None:
        if child.is_serving:
            child.is_serving = False
            with self._lock:
                self._listener.on_end(crashed=crashed)

    def _close(self, child: Child) -> None:
        """A daemon's last messages may hold its journal, or the reason why it failed."""
        while self._listen(child):
            pass
        child.close()

    def _answer(self, problem: str) -> None:
        while self._restart_requests:
            self._restart_requests.pop()(problem)
