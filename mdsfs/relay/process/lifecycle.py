"""Runs the relay: starts the first daemon, mounts, serves, and unmounts at the end."""

import errno
import json
import logging
import mmap
import os
import resource
import select
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from mdsfs.errors import MdsfsError
from mdsfs.mounting import commands, mountpoint
from mdsfs.mounting.mount import mount, raise_read_ahead
from mdsfs.mounting.read_only import read_only_mount
from mdsfs.mounting.table import Mount, mount_on
from mdsfs.mounting.version_guard import VersionGuard
from mdsfs.options import Options
from mdsfs.relay import protocol
from mdsfs.relay.kernel import handshake, wire
from mdsfs.relay.process.child import Child
from mdsfs.relay.process.fillers import Fillers
from mdsfs.relay.process.service import Service
from mdsfs.relay.process.signals import stop_signals
from mdsfs.relay.process.supervisor import Supervisor
from mdsfs.relay.protocol import Message
from mdsfs.relay.router import TICK_SECONDS, Router
from mdsfs.runtime.memory import use_one_heap
from mdsfs.watch.log import Log
from mdsfs.watch.totals import busy_seconds

log = logging.getLogger(__name__)

_SWITCH_SECONDS = 0.0003
"""The longest that a worker may keep the GIL from the thread that answers small reads."""
_LARGEST_REUSED_BUFFER = 2 << 20


@dataclass(frozen=True)
class MountRequest:
    sources: Sequence[str]
    names: list[str]
    """The sources, without credentials."""
    path: Path
    options: Options
    in_background: bool
    device: int | None
    """A descriptor of /dev/fuse that another program has mounted, on a path that we do not know."""
    for_job: bool


class Relay:
    """One thread reads the kernel's requests, and the main thread does all else. One lock guards
    what they share."""

    def __init__(
        self,
        request: MountRequest,
        own_log: Log,
        service: Service,
        versions: VersionGuard,
        on_mounted: Callable[[], None],
    ) -> None:
        self._request = request
        self._log = own_log
        self._service = service
        self._versions = versions
        self._on_mounted = on_mounted
        self._began = time.monotonic()
        self._folder = os.path.realpath("/proc/self/cwd")
        self._lock = threading.Lock()
        self._poller = select.epoll()
        self._wake_up = os.eventfd(0)
        self._poller.register(self._wake_up, select.EPOLLIN | select.EPOLLET)
        self._counts_file = protocol.memory_file("counts")
        self._counts_file.truncate(protocol.COUNTS_BYTES)
        self._counts = memoryview(mmap.mmap(self._counts_file.fileno(), 0)).cast("Q")
        self._read_only = read_only_mount(request.options.cache_dir)
        shared = [self._read_only[1]] if self._read_only else []
        self._supervisor = Supervisor(
            self, self._lock, self._poller, request.path, self._counts_file.fileno(), shared
        )
        self._mount: Mount | None = None
        self._router: Router | None = None
        self._kernel_thread = threading.Thread(target=self._serve_kernel, daemon=True)
        self._verdict = "keeping up"
        self._stop_reason = ""
        self._has_failed = False
        self._next_report = 0.0
        self._served_by_daemon = 0
        self._reading_noted = 0, 0, 0

    def run(self) -> None:
        """Returns after an unmount or a signal to stop. Raises if the mount fails."""
        for signum in stop_signals():
            signal.signal(signum, self._on_signal)
        for signum in protocol.IGNORED_SIGNALS:  # Child processes inherit this.
            signal.signal(signum, signal.SIG_IGN)
        use_one_heap(_LARGEST_REUSED_BUFFER)
        sys.setswitchinterval(_SWITCH_SECONDS)
        # The relay holds a descriptor for each shard that it reads.
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 1 << 16), most))
        try:
            while not self._stop_reason:
                self._poller.poll(self._step())
            self._service.notify("STOPPING=1")
            log.info("stopping, because %s", self._stop_reason)
        except Exception:
            # A signal to stop also ends a daemon that is starting, and that is no error.
            if not self._stop_reason:
                raise
        finally:
            self._stop()
        if self._has_failed:
            raise MdsfsError(f"the mount is dead, because {self._stop_reason}; mount it again")

    def start_fields(self) -> dict[str, Any]:
        request = self._request
        return {
            "sources": list(request.sources),
            "options": vars(request.options),
            "mount_point": request.path,
            "folder": self._folder,
            "in_background": request.in_background,
            "for_job": request.for_job,
            "log_file": self._log.path,
            "relay_pid": os.getpid(),
            "read_only": self._read_only,
            "began": self._began,
            "pinned": self._versions.pinned,
            "problems": [asdict(problem) for problem in self._log.problems()],
        }

    def on_ready(self, daemon: Child, message: Message) -> None:
        if self._router is None:
            self._router = self._mount_now(json.loads(message.payload()))
            self._kernel_thread.start()
        self._router.connect(daemon)

    def on_message(self, item: Message | bytes) -> None:
        assert self._router is not None
        if isinstance(item, Message) and item.kind == "alive":
            self._verdict = item.fields["verdict"]
            self._served_by_daemon = item.fields["served_bytes"]
        self._router.on_message(item)

    def on_room(self) -> None:
        assert self._router is not None
        self._router.flush()

    def on_end(self, *, crashed: bool) -> None:
        assert self._router is not None
        self._router.disconnect(crashed=crashed)

    def _mount_now(self, facts: dict[str, Any]) -> Router:
        path, options = self._request.path, self._request.options
        self._versions.admit(facts["fingerprint"])
        source = " ".join(self._request.names)
        if (fd := self._request.device) is None:
            fd = mount(path, source, allow_other=options.allow_other)
            self._mount = mount_on(path)
        device = wire.Device(fd)
        # A stand-in for fusermount3 may have chosen other options than we asked for.
        kernel_checks = bool(self._mount and self._mount.options >= {"default_permissions", "ro"})
        skips_opens = handshake.answer_init(device, may_skip_opens=kernel_checks)
        if self._mount:
            self._versions.record(facts["fingerprint"], facts["moments"], self._mount)
            if not options.range_reads:  # Reading far ahead would defeat that option.
                raise_read_ahead(self._mount)
        self._log.use_daemon_format()
        log.info("%s", facts["greeting"])
        self._service.notify("READY=1")
        self._on_mounted()

        def on_command(unique: int, command: int, uid: int) -> None:
            def answer(text: str) -> None:
                device.reply(unique, commands.reply_body(text))

            if command == commands.PROBLEM:
                answer(self._supervisor.problem)
            elif command != commands.RESTART:
                device.fail(unique, errno.ENOTTY)
            elif uid in (0, os.geteuid()):
                self._supervisor.restart(answer)
            else:
                answer("only the mount's owner or root can restart it")

        appearance = wire.Appearance(*facts["appearance"])
        return Router(
            device,
            self._lock,
            self._counts,
            appearance,
            Fillers(path, fd, self._lock) if self._mount else None,
            options,
            on_command,
            self._wake,
            kernel_checks=kernel_checks,
            skips_opens=skips_opens,
        )

    def _serve_kernel(self) -> None:
        assert self._router is not None
        try:
            self._router.serve()
        except OSError as error:
            self._has_failed = True
            self._stop_reason = f"/dev/fuse cannot be read: {error.strerror}"
        finally:
            self._stop_reason = self._stop_reason or "it was unmounted"
            self._wake()

    def _wake(self) -> None:
        os.eventfd_write(self._wake_up, 1)

    def _step(self) -> float:
        """Returns the longest pause before the next step."""
        pause = TICK_SECONDS
        try:
            self._supervisor.step()
            if self._router:
                with self._lock:
                    pause = self._router.tick()
                self._report(self._router)
        except Exception:
            if self._router is None:
                raise
            log.exception("The relay met an unforeseen error, and goes on.")
        return pause

    def _report(self, router: Router) -> None:
        now, watchdog = time.monotonic(), self._service.watchdog_seconds
        counts = self._counts
        reading = counts[protocol.OPENS], counts[protocol.SERVED_BYTES], self._served_by_daemon
        if reading != self._reading_noted:
            self._reading_noted = reading
            self._versions.note_reading()
        if now < self._next_report:
            return
        self._next_report = now + (min(1, watchdog / 4) or 1)
        self._counts[protocol.BUSY_NS] = int(busy_seconds(self._kernel_thread.native_id) * 1e9)
        with self._lock:
            router.each_second()
        self._log.summarise()
        status = " ".join((self._supervisor.problem or self._verdict).split())
        self._service.notify(f"STATUS={status}", *(["WATCHDOG=1"] if watchdog else []))

    def _on_signal(self, signum: int, frame: object) -> None:
        self._stop_reason = self._stop_reason or f"it got signal {signum}"
        self._wake()

    def _stop(self) -> None:
        """Readers that still wait get an error when this process ends."""
        try:
            # A relay that fails, or is stopped before it serves, keeps the version pinned, so that
            # the next relay cannot serve other data to the same job.
            if self._mount and not self._has_failed:
                self._versions.release(self._mount)
                # After a lazy unmount, a later relay may already have mounted on the path.
                if mount_on(self._request.path) == self._mount:
                    mountpoint.unmount(self._request.path, lazy=True)
        finally:
            self._supervisor.stop()
