"""Reads the kernel's requests, and sends each where it is answered."""

import errno
import json
import os
import resource
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

from mdsfs.options import Options
from mdsfs.relay.fill.filler import LISTER_FLAG
from mdsfs.relay.fill.fills import FIRST_NODE, FIRST_OFFSET, Fillers, Fills
from mdsfs.relay.fill.streams import MAX_BYTES_AHEAD, Streams
from mdsfs.relay.kernel import wire
from mdsfs.relay.kernel.forwarding import Forwarder
from mdsfs.relay.kernel.polling import Poller
from mdsfs.relay.kernel.unchecked import CheckingForwarder, Handler, ModeChecks
from mdsfs.relay.protocol import COPYING_NS, FILE_KIND, KIND_MASK, LARGE, NAMED, OPENS, Message
from mdsfs.relay.warm.answers import WarmReads
from mdsfs.relay.warm.piece_maps import PieceMaps
from mdsfs.relay.warm.workers import Workers
from mdsfs.runtime.memory import cgroup_memory_limit, trim_heap

_COPYING_THREADS = 8
_DISK_THREADS = 16
_AHEAD_SHARE_OF_MEMORY = 1 / 8
_REPORT_SECONDS = 0.01
_ACTIVE_SECONDS = 0.2
TICK_SECONDS = 0.05
_IDLE_TICK_SECONDS = 0.25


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
        fillers: Fillers | None,
        options: Options,
        on_command: Callable[[int, int, int], None],
        wake: Callable[[], None],
        *,
        kernel_checks: bool,
        skips_opens: bool,
    ) -> None:
        """`kernel_checks` tells that the mount has the options `default_permissions` and `ro`."""
        self._device = device
        self._lock = lock
        self._counts = counts
        self._fillers = fillers
        # The relay's loop and the daemon need a core each.
        spare_cores = min(max(len(os.sched_getaffinity(0)) - 2, 1), _COPYING_THREADS)
        self._copiers = Workers(lock, _COPYING_THREADS, spare_cores)
        self._disk = Workers(lock, _DISK_THREADS, _DISK_THREADS)
        file = appearance.fixed_attributes(folder=False)
        self._fills = fills = Fills(device, counts, fillers, file)
        forwarding = Forwarder if kernel_checks else CheckingForwarder
        self._forwarder = forwarding(device, fills.has_files_in, counts, options.fetch_timeout)
        self._maps = maps = PieceMaps(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2)
        bytes_ahead = int(min(MAX_BYTES_AHEAD, cgroup_memory_limit() * _AHEAD_SHARE_OF_MEMORY))
        self._streams = Streams(maps, fills, counts, bytes_ahead)
        self._warm = WarmReads(device, counts, maps, self._workers_for, file, self._forwarder)
        self._daemon: Daemon | None = None
        self._report_at = self._active_until = 0.0
        self._is_idle = False
        self._trimmed_at = 0.0
        self._wake = wake
        self._on_command = on_command
        folder = appearance.fixed_attributes(folder=True)
        self._root = wire.ATTRIBUTES.pack(wire.FOR_EVER, wire.ROOT, 0, 0, folder)
        statfs = appearance.statfs()
        self._handlers: dict[int, Handler] = {
            wire.LOOKUP: self._warm.lookup,
            wire.OPEN: self._decline if skips_opens else self._open,
            wire.READ: self._read,
            wire.READDIRPLUS: self._readdir,
            wire.GETATTR: self._getattr,
            wire.OPENDIR: self._opendir,
            wire.FORGET: self._forget,
            wire.BATCH_FORGET: self._forget_many,
            wire.INTERRUPT: self._interrupt,
            wire.IOCTL: self._ioctl,
            wire.STATFS: lambda _, unique, __: device.reply(unique, statfs),
            **dict.fromkeys([wire.RELEASE, wire.RELEASEDIR, wire.DESTROY], self._succeed),
            **dict.fromkeys([wire.FLUSH, wire.GETXATTR], self._decline),
        }
        if isinstance(self._forwarder, CheckingForwarder):
            self._handlers = ModeChecks(device, appearance, self._forwarder).around(self._handlers)

    def connect(self, daemon: Daemon) -> None:
        # Drop the old daemon's maps, since an upgrade may have fixed a bug in them.
        self._maps.clear()
        self._daemon = daemon
        self._forwarder.connect(
            daemon.send_request, lambda name: daemon.send("abandoned", {"request": name}, b"")
        )

    def disconnect(self, *, crashed: bool) -> None:
        self._daemon = None
        self._forwarder.disconnect(crashed=crashed)

    def flush(self) -> None:
        self._forwarder.flush()

    def tick(self) -> float:
        """Does the timed work. Returns the seconds until the next tick, unless `wake` is called."""
        self._forwarder.tick()
        self._copiers.dispatch()
        self._fills.tick()
        if (now := time.monotonic()) >= self._report_at and self._report():
            self._report_at, self._active_until = now + _REPORT_SECONDS, now + _ACTIVE_SECONDS
        self._is_idle = False
        if now < self._active_until or self._fills.under_way:
            return _REPORT_SECONDS
        self._is_idle = not self._forwarder.has_requests()
        return _IDLE_TICK_SECONDS if self._is_idle else TICK_SECONDS

    def each_second(self) -> None:
        """Updates the time spent on copying, and gives memory back that is no longer used."""
        filling = self._fillers.busy_seconds() if self._fillers else 0
        self._counts[COPYING_NS] = int((self._copiers.busy_seconds() + filling) * 1e9)
        self._streams.each_second()
        if self._trimmed_at < self._active_until < (now := time.monotonic()):
            self._trimmed_at = now
            trim_heap()

    def on_message(self, item: Message | bytes) -> None:
        if isinstance(item, bytes):
            self._forwarder.on_reply(item)
        elif item.kind == "data":
            self._forwarder.on_data(item)
        elif item.kind == "lend":
            self._maps.lend(item)
        elif item.kind == "table":
            if piece_map := self._maps.add(item):
                self._streams.on_new_map(piece_map)
        elif item.kind == "drop":
            self._maps.drop(item)
        elif item.kind == "alive":
            self._forwarder.on_alive()

    def serve(self) -> None:
        """Returns after the unmount, and raises if /dev/fuse fails for good.

        This loop has a thread to itself, so that it can block in `read`. That saves a system call
        for each request.
        """
        read, handlers, forward = self._device.read, self._handlers, self._forward
        unpack, lock, answer_by = wire.REQUEST.unpack_from, self._lock, self._device.answer_by
        poll = Poller(self._device.fd).wait
        while data := read():
            _, opcode, unique, inode, _, _, pid = unpack(data)
            if opcode == wire.IOCTL and inode != wire.ROOT:
                # Python's `open` asks each file whether it is a terminal.
                self._device.write(wire.REPLY.pack(wire.REPLY.size, -errno.ENOTTY, unique))
            else:
                with lock:
                    if self._is_idle:
                        self._is_idle = False
                        self._active_until = time.monotonic() + _ACTIVE_SECONDS
                        self._wake()
                    answer_by(handlers.get(opcode, forward), unique, data, unique, inode)
            poll(pid)

    def _report(self) -> bool:
        """Tells the daemon what was served, in a line of JSON and then the files reached."""
        (maps, reads), (streams, reached) = self._warm.take_report(), self._streams.take_report()
        if (is_news := bool(maps or streams or reached)) and self._daemon:
            head = json.dumps({"tables": maps, "reads": reads, "streams": streams}).encode()
            self._daemon.send("served", {}, b"%b\n%b" % (head, reached))
        return is_news

    def _workers_for(self, size: int) -> Workers:
        """A small copy needs a thread only to wait for the disk, so many may run at once."""
        return self._copiers if size > LARGE else self._disk

    def _forward(self, data: bytes, unique: int, inode: int) -> None:
        self._forwarder.forward(data)

    def _succeed(self, data: bytes, unique: int, inode: int) -> None:
        self._device.reply(unique)

    def _decline(self, data: bytes, unique: int, inode: int) -> None:
        """After ENOSYS, the kernel never sends this kind of request again."""
        self._device.fail(unique, errno.ENOSYS)

    def _open(self, data: bytes, unique: int, inode: int) -> None:
        self._device.write(
            wire.OPEN_REPLY.pack(wire.OPEN_REPLY.size, 0, unique, inode, wire.KEEP_CACHE)
        )

    def _read(self, data: bytes, unique: int, inode: int) -> None:
        _, offset, size = wire.READ_IN.unpack_from(data, wire.BODY)
        fills, fill = self._fills, None
        if inode >= FIRST_NODE:
            fill, inode = fills.find_node(inode)
            data = wire.with_inode(data, inode)
        if offset or (kind := inode & KIND_MASK) not in (FILE_KIND, NAMED):
            return self._warm.read(data, unique, inode, offset, size)
        if kind == NAMED:
            self._counts[OPENS] += 1
            return self._warm.read(data, unique, inode, offset, size)
        if not fill and fills.under_way and (fill := fills.find_under_way(inode)):
            answer = partial(self._warm.read, data, unique, inode, offset, size)
            fills.after(fill, partial(self._device.answer_by, answer, unique))
        else:
            self._warm.read(data, unique, inode, offset, size)
        return self._streams.on_first_read(inode, fill)

    def _getattr(self, data: bytes, unique: int, inode: int) -> None:
        if inode == wire.ROOT:
            self._device.reply(unique, self._root)
            return
        if inode >= FIRST_NODE:
            data = wire.with_inode(data, inode := self._fills.find_node(inode)[1])
        self._warm.getattr(data, unique, inode)

    def _opendir(self, data: bytes, unique: int, inode: int) -> None:
        if inode == wire.ROOT or wire.FLAGS.unpack_from(data, wire.BODY)[0] & LISTER_FLAG:
            self._device.write(wire.OPEN_REPLY.pack(wire.OPEN_REPLY.size, 0, unique, inode, 0))
        else:
            self._forwarder.forward(data)

    def _readdir(self, data: bytes, unique: int, inode: int) -> None:
        _, offset, room = wire.READ_IN.unpack_from(data, wire.BODY)
        if offset >= FIRST_OFFSET:
            self._fills.list_names(unique, inode, offset, room)
        else:
            self._forwarder.forward(data)

    def _forget(self, data: bytes, unique: int, inode: int) -> None:
        self._forget_one(inode, wire.NUMBER.unpack_from(data, wire.BODY)[0])

    def _forget_many(self, data: bytes, unique: int, inode: int) -> None:
        for forgotten, lookups in wire.FORGET_ONE.iter_unpack(data[wire.BODY + 8 :]):
            self._forget_one(forgotten, lookups)

    def _forget_one(self, inode: int, lookups: int) -> None:
        (self._fills if inode >= FIRST_NODE else self._forwarder).forget(inode, lookups)

    def _interrupt(self, data: bytes, unique: int, inode: int) -> None:
        self._forwarder.interrupt(wire.NUMBER.unpack_from(data, wire.BODY)[0])

    def _ioctl(self, data: bytes, unique: int, inode: int) -> None:
        uid = wire.REQUEST.unpack_from(data)[4]
        self._on_command(unique, wire.IOCTL_IN.unpack_from(data, wire.BODY)[0], uid)
