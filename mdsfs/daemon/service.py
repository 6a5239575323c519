"""Being a systemd service: readiness, the watchdog, and the version that outlives a crash."""

import json
import logging
import os
import socket
from collections.abc import Mapping
from pathlib import Path

from mdsfs.errors import UsageError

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
        self._pin = Path(folder, "mdsfs-version") if address and folder else None

    def notify(self, *assignments: str) -> None:
        if not self._address:
            return
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as channel:
            try:
                channel.sendto("\n".join(assignments).encode(), self._address)
            except OSError as error:
                log.warning("cannot notify systemd: %s", error.strerror)

    def pin(self, fingerprint: str, moments: list[int]) -> list[int]:
        """Record the version that is about to be served, unless a crashed run served another.

        `moments` are the stores' times, after which a shard counts as changed. Gives those of the
        first run, because shards can be replaced under an index that is left alone.
        """
        if self._pin is None:
            return moments
        if not self._pin.exists():
            draft = self._pin.with_suffix(".new")
            draft.write_text(json.dumps({"fingerprint": fingerprint, "moments": moments}))
            draft.replace(self._pin)
        pinned = json.loads(self._pin.read_text())
        if pinned["fingerprint"] != fingerprint:
            # Exit status 2, after which the unit does not restart: trying again cannot help.
            raise UsageError(
                f"the dataset has changed: before the crash this service served fingerprint "
                f"{pinned['fingerprint']}, and the store now has {fingerprint}. Once no job needs "
                "the old version, stop and start the service to accept the new one"
            )
        return list(pinned["moments"])

    def unpin(self) -> None:
        if self._pin:
            self._pin.unlink(missing_ok=True)
