"""Reads the kernel's requests, and sends each where it is answered."""

import errno
import logging
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from mdsfs.options import Options
from mdsfs.relay.kernel import wire
from mdsfs.relay.kernel.forwarding import Forwarder
from mdsfs.relay.kernel.handshake import REQUEST_BYTES
from mdsfs.relay.protocol import KIND_MASK, NAMED, Message
from mdsfs.relay.warm.answers import WarmReads
from mdsfs.relay.warm.page_cache import PageCache
from mdsfs.relay.warm.piece_maps import PieceMaps
from mdsfs.relay.warm.read_ahead import ReadAhead
from mdsfs.relay.warm.workers import Workers

log = logging.getLogger(__name__)

_COPYING_THREADS = 8
_REPORT_SECONDS = 0.01
_ACTIVE_SECONDS = 0.2
TICK_SECONDS = 0.05
_IDLE_TICK_SECONDS = 0.25

Handler = Callable[[bytes, int, int], object]
"""Takes a request, with its id and its inode."""


class Daemon(Protocol):
    """The daemon that serves now. Neither method waits."""

    def send_request(self, data: bytes) -> bool: ...

    def send(self, kind: str, fields: dict[str, Any], payload: bytes) -> None: ...


class Router:
    """The root folder, `df` and commands are answered here, so that they work with no daemon."""

    def __init__(
        self,
        device: wire.Device,
        lock: threading.Lock,
        counts: memoryview,
        appearance: wire.Appearance,
        mount_point: Path,
        options: Options,
        on_command: Callable[[int, int, int], None],
        wake: Callable[[], None],
    ) -> None:
        self._device = device
        self._lock = lock
        # With cores to spare, one thread reads a file while another hands the last to the kernel.
        copiers = Workers(lock, _COPYING_THREADS, 2 if len(os.sched_getaffinity(0)) > 3 else 1)
        self._pages = PageCache(device, copiers, counts)
        self._forwarder = Forwarder(device, self._pages.open, counts, options.fetch_timeout)
        self._maps = PieceMaps()
        file = appearance.fixed_attributes(folder=False)
        self._ahead = ReadAhead(device, self._maps, self._pages, file, mount_point)
        self._warm = WarmReads(
            device,
            lock,
            counts,
            self._maps,
            self._pages,
            self._ahead,
            file,
            self._forwarder,
        )
        self._daemon: Daemon | None = None
        self._report_at = self._active_until = 0.0
        self._is_idle = False
        self._wake = wake
        self._on_command = on_command
        folder = appearance.fixed_attributes(folder=True)
        self._root = wire.ATTRIBUTES.pack(wire.FOR_EVER, wire.ROOT, 0, 0, folder)
        statfs = appearance.statfs()
        self._handlers: dict[int, Handler] = {
            wire.LOOKUP: self._warm.lookup,
            wire.OPEN: self._warm.open,
            wire.READ: self._warm.read,
            wire.READDIRPLUS: self._readdir,
            wire.GETATTR: self._getattr,
            wire.RELEASE: self._release,
            wire.OPENDIR: self._opendir,
            wire.FORGET: self._forget,
            wire.BATCH_FORGET: self._forget_many,
            wire.INTERRUPT: self._interrupt,
            wire.IOCTL: self._ioctl,
            wire.STATFS: lambda _, unique, __: device.reply(unique, statfs),
            **dict.fromkeys([wire.RELEASEDIR, wire.DESTROY], self._agree),
            **dict.fromkeys([wire.FLUSH, wire.GETXATTR], self._decline),
        }

    def connect(self, daemon: Daemon) -> None:
        # Drop the old daemon's maps, since an upgrade may have fixed a bug in them.
        self._maps.clear()
        self._daemon = daemon
        self._forwarder.connect(daemon.send_request)

    def disconnect(self, *, crashed: bool) -> None:
        self._daemon = None
        self._forwarder.disconnect(crashed=crashed)

    def flush(self) -> None:
        self._forwarder.flush()

    def tick(self) -> float:
        """Returns how soon it must be called again, unless `wake` is called first."""
        self._forwarder.tick()
        self._pages.workers.dispatch()
        if (now := time.monotonic()) >= self._report_at and (report := self._warm.take_report()):
            self._report_at, self._active_until = now + _REPORT_SECONDS, now + _ACTIVE_SECONDS
            if self._daemon:
                self._daemon.send("served", {}, report)
        self._is_idle = False
        if now < self._active_until or self._pages.busy:
            return _REPORT_SECONDS
        self._is_idle = not self._forwarder.has_requests()
        return _IDLE_TICK_SECONDS if self._is_idle else TICK_SECONDS

    def on_message(self, item: Message | bytes) -> None:
        if isinstance(item, bytes):
            self._forwarder.on_reply(item)
        elif item.kind == "push":
            self._pages.push(item.fields["inode"], item.fields["size"], lambda: [item.payload()])
        elif item.kind == "data":
            self._forwarder.on_data(item)
        elif item.kind == "lend":
            self._maps.lend(item)
        elif item.kind == "table":
            self._maps.add(item)
            self._ahead.start()
        elif item.kind == "drop":
            self._maps.drop(item)
        elif item.kind == "alive":
            self._forwarder.on_alive()

    def serve(self) -> None:
        """Returns after the unmount.

        It has a thread to itself, so it can block in `read`: that saves a system call for each
        request, and does no harm when a reader that is killed takes its request back.
        """
        fd, handlers, forward = self._device.fd, self._handlers, self._forward
        unpack, lock = wire.REQUEST.unpack_from, self._lock
        while True:
            try:
                data = os.read(fd, REQUEST_BYTES)
            except OSError as error:
                if error.errno in (errno.ENODEV, errno.ECONNABORTED):
                    return
                continue
            if not data:
                return
            _, opcode, unique, inode, _, _, _ = unpack(data)
            with lock:
                if self._is_idle:
                    self._is_idle, self._active_until = False, time.monotonic() + _ACTIVE_SECONDS
                    self._wake()
                try:
                    handlers.get(opcode, forward)(data, unique, inode)
                except Exception:
                    self._device.fail(unique, errno.EIO)
                    log.exception("A request failed unforeseen in the relay.")

    def _forward(self, data: bytes, unique: int, inode: int) -> None:
        self._forwarder.forward(data)

    def _agree(self, data: bytes, unique: int, inode: int) -> None:
        self._device.reply(unique)

    def _decline(self, data: bytes, unique: int, inode: int) -> None:
        """The kernel then never asks again."""
        self._device.fail(unique, errno.ENOSYS)

    def _getattr(self, data: bytes, unique: int, inode: int) -> None:
        if inode == wire.ROOT:
            self._device.reply(unique, self._root)
        else:
            self._warm.getattr(data, unique, inode)

    def _opendir(self, data: bytes, unique: int, inode: int) -> None:
        if inode == wire.ROOT or self._is_from_the_lister(data):
            self._device.write(wire.OPEN_REPLY.pack(wire.OPEN_REPLY.size, 0, unique, inode, 0))
        else:
            self._forwarder.forward(data)

    def _readdir(self, data: bytes, unique: int, inode: int) -> None:
        if self._is_from_the_lister(data):
            self._ahead.list_names(data, unique, inode)
        else:
            self._forwarder.forward(data)

    def _is_from_the_lister(self, data: bytes) -> bool:
        return bool(wire.REQUEST.unpack_from(data)[6] == self._ahead.lister_pid)

    def _release(self, data: bytes, unique: int, inode: int) -> None:
        """A handle is the file's inode, except for a snapshot, which the daemon must let go."""
        if wire.NUMBER.unpack_from(data, wire.BODY)[0] == inode:
            self._device.write(wire.REPLY.pack(wire.REPLY.size, 0, unique))
            self._pages.release(inode)
        else:
            self._forwarder.forward(data)

    def _forget(self, data: bytes, unique: int, inode: int) -> None:
        self._forget_one(inode, wire.NUMBER.unpack_from(data, wire.BODY)[0])

    def _forget_many(self, data: bytes, unique: int, inode: int) -> None:
        for forgotten, lookups in wire.FORGET_ONE.iter_unpack(data[wire.BODY + 8 :]):
            self._forget_one(forgotten, lookups)

    def _forget_one(self, inode: int, lookups: int) -> None:
        self._pages.forget(inode)
        if inode & KIND_MASK == NAMED:  # The daemon keeps nothing for the others.
            head = wire.REQUEST.pack(wire.BODY + 8, wire.FORGET, 1, inode, 0, 0, 0)
            self._forwarder.tell(head + wire.NUMBER.pack(lookups))

    def _interrupt(self, data: bytes, unique: int, inode: int) -> None:
        self._forwarder.interrupt(wire.NUMBER.unpack_from(data, wire.BODY)[0])

    def _ioctl(self, data: bytes, unique: int, inode: int) -> None:
        if inode == wire.ROOT:
            uid = wire.REQUEST.unpack_from(data)[4]
            self._on_command(unique, wire.IOCTL_IN.unpack_from(data, wire.BODY)[0], uid)
        else:
            self._device.fail(unique, errno.ENOTTY)
