"""Being a systemd service: readiness, the watchdog, and the folder that outlives a crash."""

import logging
import os
import socket
from collections.abc import Mapping
from pathlib import Path

log = logging.getLogger(__name__)


class Service:
    """Does nothing unless the environment is the one that systemd gives a notify service."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        address = environ.get("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        watched = environ.get("WATCHDOG_PID", str(os.getpid())) == str(os.getpid())
        self.watchdog_seconds = int(environ.get("WATCHDOG_USEC", 0)) / 1e6 if watched else 0
        # The unit keeps this folder across a restart, and removes it when it stops or fails.
        folder = environ.get("RUNTIME_DIRECTORY", "").partition(":")[0]
        self.pin_file = Path(folder, "mdsfs-version") if address and folder else None

    def notify(self, *assignments: str) -> None:
        if not self._address:
            return
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as channel:
            try:
                channel.sendto("\n".join(assignments).encode(), self._address)
            except OSError as error:
                log.warning("cannot notify systemd: %s", error.strerror)
