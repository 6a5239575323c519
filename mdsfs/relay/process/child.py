"""One daemon process, as the relay sees it."""

import logging
import os
import re
import select
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from mdsfs.relay import protocol
from mdsfs.relay.kernel import wire
from mdsfs.relay.process.background import inherited_descriptors
from mdsfs.relay.process.spawning import spawn

log = logging.getLogger(__name__)

# This is used in place of `python -m`, so that a daemon that fails to import can still say why.
_BOOTSTRAP = f"""import os, sys  # mdsfs daemon
sys.path = [*filter(None, sys.path), {str(Path(__file__).parents[3])!r}]
try:
    from mdsfs.daemon.main import main
except Exception as error:
    os.write(int(sys.argv[1]), {wire.REPLY.pack(0, protocol.FAILURE, 0)!r} + ascii(error).encode())
    os._exit(1)
main(*map(int, sys.argv[1:4]))
"""
_MESSAGES_AT_ONCE = 256


class Child:
    def __init__(self, poller: select.epoll, mount_point: Path, shared_fds: Sequence[int]) -> None:
        self.is_serving = False
        self.has_closed = False
        self.failure = ""
        """The daemon's own words on why it cannot start."""
        self.silent_seconds = 0.0
        self._poller = poller
        self._is_full = False
        self._oom_kills = _oom_kills()
        self._requests, their_requests = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._messages, their_messages = socket.socketpair(type=socket.SOCK_SEQPACKET)
        theirs = [their_requests.fileno(), their_messages.fileno()]
        their_requests.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 * protocol.MAX_DATAGRAM)
        with their_requests, their_messages:
            self._process = spawn(
                [sys.executable, "-c", _BOOTSTRAP, *map(str, [*theirs, os.getpid(), mount_point])],
                pass_fds=[*theirs, *shared_fds, *inherited_descriptors()],
                # Only the relay speaks to systemd.
                env={name: text for name, text in os.environ.items() if name != "NOTIFY_SOCKET"},
            )
        self.pid = self._process.pid
        self._requests.setblocking(False)
        self._messages.setblocking(False)
        poller.register(self._requests, select.EPOLLIN)

    def send_request(self, data: bytes) -> bool:
        """Gives False if the socket is full. The poller then wakes when there is room."""
        try:
            self._requests.send(data)
        except OSError:
            if not self._is_full:
                self._is_full = True
                self._poller.modify(self._requests, select.EPOLLIN | select.EPOLLOUT)
            return False
        return True

    def was_full(self) -> bool:
        was_full, self._is_full = self._is_full, False
        if was_full:
            self._poller.modify(self._requests, select.EPOLLIN)
        return was_full

    def send(
        self, kind: str, fields: dict[str, Any], payload: bytes = b"", files: Sequence[int] = ()
    ) -> None:
        """Never waits. A daemon that does not read its messages will soon be replaced."""
        try:
            protocol.send(self._messages, kind, fields, payload, files)
        except (BlockingIOError, ConnectionError):
            pass
        except OSError as error:
            log.error("A %r message for the daemon was lost: %s", kind, error.strerror)

    def received(self) -> Iterator[protocol.Message | bytes]:
        with suppress(BlockingIOError):
            for _ in range(_MESSAGES_AT_ONCE):
                if not (item := protocol.receive(self._requests)):
                    self.has_closed = True
                    return
                self.silent_seconds = 0
                yield item

    def has_ended(self) -> bool:
        return self.has_closed or self._process.poll() is not None

    def has_seen_an_oom_kill(self) -> bool:
        """Whether the OOM killer has ended any process of this node since the daemon started."""
        return _oom_kills() != self._oom_kills

    def is_suspended(self) -> bool:
        with suppress(OSError):
            return Path(f"/proc/{self.pid}/stat").read_text().rpartition(") ")[2][0] in "Tt"
        return False

    def end(self, signum: int | None, grace: float) -> int:
        """Gives the exit status, as `subprocess` does. Kills the daemon after `grace` seconds."""
        if signum:
            self._process.send_signal(signum)
        for _ in range(2):
            with suppress(subprocess.TimeoutExpired):
                return self._process.wait(grace)
            self._process.kill()
        return -signal.SIGKILL  # The daemon is stuck in the kernel, and will never run again.

    def close(self) -> None:
        self._poller.unregister(self._requests)
        self._requests.close()
        self._messages.close()


def _oom_kills() -> list[bytes]:
    with suppress(OSError):
        return re.findall(rb"oom_kill (\d+)", Path("/proc/vmstat").read_bytes())
    return []
