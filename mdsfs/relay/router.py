"""Reads the kernel's requests, and sends each where it is answered."""

import errno
import logging
import os
import threading
from collections.abc import Callable

from mdsfs.options import Options
from mdsfs.relay import wire
from mdsfs.relay.child import Child
from mdsfs.relay.forwarding import Forwarder
from mdsfs.relay.mounting import REQUEST_BYTES
from mdsfs.relay.page_cache import PageCache
from mdsfs.relay.protocol import KIND_MASK, NAMED, Message
from mdsfs.relay.workers import Workers

log = logging.getLogger(__name__)

Handler = Callable[[bytes, int, int], object]
"""Takes a request, with its id and its inode."""


class Router:
    """The root folder, `df` and commands are answered here, so that they work with no daemon."""

    def __init__(
        self,
        device: wire.Device,
        lock: threading.Lock,
        counts: memoryview,
        appearance: wire.Appearance,
        options: Options,
        on_command: Callable[[int, int, int], None],
    ) -> None:
        self._device = device
        self._lock = lock
        self._pages = PageCache(device, Workers(lock, 1), counts)
        self._forwarder = Forwarder(device, self._pages, counts, options.fetch_timeout)
        self._on_command = on_command
        folder = appearance.fixed_attributes(folder=True)
        self._root = wire.ATTRIBUTES.pack(wire.FOR_EVER, wire.ROOT, 0, 0, folder)
        statfs = appearance.statfs()
        self._handlers: dict[int, Handler] = {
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

    def connect(self, daemon: Child) -> None:
        self._forwarder.connect(daemon.send_request)

    def disconnect(self, *, crashed: bool) -> None:
        self._forwarder.disconnect(crashed=crashed)

    def flush(self) -> None:
        self._forwarder.flush()

    def tick(self) -> None:
        self._forwarder.tick()

    def on_message(self, item: Message | bytes) -> None:
        if isinstance(item, bytes):
            self._forwarder.on_reply(item)
        elif item.kind == "push":
            self._pages.push(item.fields["inode"], item.fields["size"], lambda: [item.payload()])
        elif item.kind == "data":
            self._forwarder.on_data(item)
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
            self._forwarder.forward(data)

    def _opendir(self, data: bytes, unique: int, inode: int) -> None:
        if inode == wire.ROOT:
            self._device.send(wire.OPEN_REPLY.pack(wire.OPEN_REPLY.size, 0, unique, inode, 0))
        else:
            self._forwarder.forward(data)

    def _release(self, data: bytes, unique: int, inode: int) -> None:
        """A handle is the file's inode, except for a snapshot, which the daemon must let go."""
        if wire.NUMBER.unpack_from(data, wire.BODY)[0] == inode:
            self._device.reply(unique)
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
