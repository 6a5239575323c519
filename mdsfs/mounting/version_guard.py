"""Keeps a job from finding other samples at the same paths after the relay itself has died."""

import hashlib
import json
import math
import time
from pathlib import Path
from typing import Any

from mdsfs.errors import MdsfsError, UsageError
from mdsfs.mounting import mountpoint
from mdsfs.mounting.lock import Pin, mount_pin
from mdsfs.mounting.table import Mount

_JOB_SECONDS, _PAUSE_SECONDS = 120, 30
"""Reading is taken for a job once it has gone on this long, with no pause this long."""


class VersionGuard:
    """Pins the dataset's version, and refuses to mount another version after a crash.

    Under systemd the pin lasts until the unit stops. Elsewhere it lasts while the dead mount stays
    on the mount point, so the dead mount is cleared only once the version is known to be the same.
    """

    def __init__(self, path: Path, names: list[str], service_pin: Path | None) -> None:
        self._path = path
        self._sources = hashlib.sha256(json.dumps(names).encode()).hexdigest()
        self._mount_pin = mount_pin(path)
        self._service_pin = service_pin and Pin(service_pin)
        self._first_read = self._last_read = -math.inf
        self.pinned: dict[str, Any] = {}
        if self._service_pin:
            self.pinned = self._service_pin.read()
        elif dead := mountpoint.dead_mount_on(path):
            # A restarted container has a new mount namespace, and so another name for its pin.
            for file in (self._mount_pin.path, *self._mount_pin.path.parent.glob("*.version")):
                left = Pin(file).read()
                if (left.get("device"), left.get("sources")) == (dead.device, self._sources):
                    self.pinned = left
                    return
        mountpoint.clear_dead_mounts(path)

    def admit(self, fingerprint: str) -> None:
        before = self.pinned.get("fingerprint", fingerprint)
        if before != fingerprint:
            change = (
                f"the dataset has changed: before the crash this mount served fingerprint "
                f"{before}, and the store now has {fingerprint}. Once no job needs the old version,"
            )
            if self._service_pin:
                # Exit status 2, after which the unit does not restart: trying again cannot help.
                raise UsageError(f"{change} stop and start the service to accept the new one")
            raise MdsfsError(f"{change} run `mdsfs unmount` on {self._path} to accept the new one")
        mountpoint.clear_dead_mounts(self._path)

    def record(self, fingerprint: str, moments: list[int], mount: Mount) -> None:
        version = {"fingerprint": fingerprint, "moments": moments}
        self._mount_pin.write(**version, device=mount.device, sources=self._sources)
        self._mount_pin.hold()
        if self._service_pin:
            self._service_pin.write(**version)

    def note_reading(self) -> None:
        """Lets `mdsfs unmount` warn of a job, which holds no file open between its reads."""
        now = time.monotonic()
        if now - self._last_read > _PAUSE_SECONDS:
            self._first_read = now
        self._last_read = now
        if now - self._first_read >= _JOB_SECONDS:
            self._mount_pin.note_reading()

    def release(self, mount: Mount) -> None:
        if self._service_pin:
            self._service_pin.remove()
        if self._mount_pin.read().get("device") == mount.device:  # Else a later relay wrote it.
            self._mount_pin.remove()
