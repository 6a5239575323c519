"""Passes requests to the daemon and its replies to the kernel, across any number of daemons."""

import errno
import logging
import math
import time
from collections import ChainMap
from collections.abc import Callable

from mdsfs.relay.kernel import wire
from mdsfs.relay.kernel.handshake import ASYNC_READ, READDIRPLUS
from mdsfs.relay.kernel.interrupts import has_ended, is_being_ended
from mdsfs.relay.kernel.pending import Pending, Request
from mdsfs.relay.protocol import (
    FAILED_REQUESTS,
    FILE_KIND,
    INLINE_BYTES,
    KIND_MASK,
    NAMED,
    SNAPSHOT_KIND,
    Message,
)

log = logging.getLogger(__name__)

# The daemon's libfuse is told that the kernel speaks 7.13. That version has the layouts that we
# forward, and from 7.14 on libfuse would use splice, which fails on the socket.
_INIT = wire.REQUEST.pack(wire.BODY + wire.INIT_IN.size, wire.INIT, 1, 0, 0, 0, 0)
_INIT += wire.INIT_IN.pack(7, 13, 0, ASYNC_READ | READDIRPLUS)
_LOOK_FOR_READERS_SECONDS = 0.25
_SECOND_TRY_SECONDS = 1.0


class Forwarder:
    def __init__(
        self,
        device: wire.Device,
        has_filled_files: Callable[[int], bool],
        counts: memoryview,
        fetch_timeout: float,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`has_filled_files` takes a folder's inode."""
        self._device = device
        self._has_filled_files = has_filled_files
        self._counts = counts
        self._fetch_timeout = fetch_timeout
        self._clock = clock
        self._pending = Pending()
        self._send: Callable[[bytes], bool] | None = None
        self._on_abandoned: Callable[[list[int]], None] = lambda _: None
        self._without_daemon_since = clock()
        self._held: dict[int, Request] = {}
        self._interrupted: list[Request] = []
        self._looked_for_readers_at = 0.0
        self._timed_out: dict[tuple[int, int], float] = {}
        """The inodes and readers of reads that have just failed after a long wait, and when."""

    def connect(
        self, send: Callable[[bytes], bool], on_abandoned: Callable[[list[int]], None]
    ) -> None:
        """`send` never waits. After it has given False, call `flush` once there is room.

        `on_abandoned` gets the daemon's name for a request whose reader has been killed.
        """
        self._send, self._on_abandoned = send, on_abandoned
        send(_INIT)
        self.flush()

    def disconnect(self, *, crashed: bool) -> None:
        self._send, self._without_daemon_since = None, self._clock()
        if culprit := self._pending.daemon_ended(self._clock(), crashed=crashed):
            self._fail(culprit)
            log.error(
                "A request of process %d (opcode %d, inode %#x) crashed three daemons: EIO.",
                *(culprit.pid, culprit.opcode, culprit.inode),
            )

    def forward(self, data: bytes) -> None:
        request = self._request(data)
        self._held.pop(request.unique, None)
        if request.opcode == wire.READDIRPLUS:  # Newer kernels ask for more than a datagram holds.
            handle, offset, room = wire.READ_IN.unpack_from(data, wire.BODY)
            asked = wire.READ_IN.pack(handle, offset, min(room, INLINE_BYTES))
            request.data = data[: wire.BODY] + asked + data[wire.BODY + len(asked) :]
        elif request.opcode == wire.READ:  # pyfuse3 shows only the handle, and there is none.
            request.data = (
                data[: wire.BODY] + wire.NUMBER.pack(request.inode) + data[wire.BODY + 8 :]
            )
        if self._timed_out and self._is_second_try(request):
            self._device.fail(request.unique, errno.EIO)
        elif self._pending.add(request):
            self.flush()
        else:
            self._fail(request)

    def hold(self, data: bytes) -> None:
        """Notes a request that waits in the relay, so that an interrupt can still end it."""
        request = self._request(data)
        self._held[request.unique] = request

    def end_hold(self, unique: int) -> None:
        self._held.pop(unique, None)

    def has_requests(self) -> bool:
        return bool(self._pending.requests or self._held)

    def _request(self, data: bytes) -> Request:
        _, opcode, unique, inode, _, _, pid = wire.REQUEST.unpack_from(data)
        return Request(unique, opcode, inode, pid, data, self._clock())

    def forget(self, inode: int, lookups: int) -> None:
        """This request has no reply. If it is lost, that costs only a little memory."""
        # The daemon keeps nothing for numbered files or buckets.
        if self._send and inode & KIND_MASK in (NAMED, SNAPSHOT_KIND):
            head = wire.REQUEST.pack(wire.BODY + 8, wire.FORGET, 1, inode, 0, 0, 0)
            self._send(head + wire.NUMBER.pack(lookups))

    def flush(self) -> None:
        while self._send and (request := self._pending.next_to_send()) and self._send(request.data):
            self._pending.mark_sent(self._clock())

    def on_reply(self, reply: bytes) -> None:
        unique = wire.REPLY.unpack_from(reply)[2]
        if request := self._pending.requests.pop(unique, None):
            self._device.answer_by(self._pass_on, unique, request, reply)
            self.flush()

    def _pass_on(self, request: Request, reply: bytes) -> None:
        if (error := -wire.REPLY.unpack_from(reply)[1]) == errno.EINTR:
            self.forward(request.data)  # The daemon has mistaken it for an abandoned request.
        elif error:
            self._note_failure(request)
            self._device.send(reply)
        elif request.opcode == wire.READDIRPLUS:
            # A listing that gave other inodes would make the kernel drop the filled files.
            names_only = self._has_filled_files(request.inode)
            self._device.send(_without_inodes(reply, names_only, self._may_list_placeholder))
        elif request.opcode == wire.LOOKUP:
            self._send_attributes(reply, wire.NUMBER.unpack_from(reply, wire.REPLY.size)[0], 40)
        elif request.opcode == wire.GETATTR:
            self._send_attributes(reply, request.inode, 16)
        else:
            self._device.send(reply)

    def _note_failure(self, request: Request) -> None:
        now, is_numbered = self._clock(), request.inode & KIND_MASK == FILE_KIND
        if (
            request.opcode == wire.READ
            and is_numbered
            and now - request.arrived > self._fetch_timeout / 2
        ):
            recent = now - _SECOND_TRY_SECONDS
            self._timed_out = {key: at for key, at in self._timed_out.items() if at > recent}
            self._timed_out[request.inode, request.pid] = now

    def _is_second_try(self, request: Request) -> bool:
        """After a read-ahead has failed the kernel asks again, which would double the wait."""
        failed_at = self._timed_out.pop((request.inode, request.pid), -math.inf)
        return request.opcode == wire.READ and request.arrived < failed_at + _SECOND_TRY_SECONDS

    def _send_attributes(self, reply: bytes | bytearray, inode: int, at: int) -> None:
        """Shows one `st_ino` for all snapshots, or `cp` would refuse a file that was replaced."""
        if inode & KIND_MASK == SNAPSHOT_KIND:
            wire.NUMBER.pack_into(reply := bytearray(reply), wire.REPLY.size + at, SNAPSHOT_KIND)
        self._device.send(reply)

    def _may_list_placeholder(self, inode: int) -> bool:
        return inode & KIND_MASK == NAMED

    def on_data(self, message: Message) -> None:
        """The daemon does not know a request's id, so it names the read by what it asks for."""
        asked = wire.READ_IN.pack(*message.fields["read"])
        payload = message.payload()
        for request in list(self._pending.requests.values()):
            if request.opcode == wire.READ and request.data.startswith(asked, wire.BODY):
                del self._pending.requests[request.unique]
                self._device.reply(request.unique, payload)
        self.flush()

    def on_alive(self) -> None:
        self._pending.daemon_is_alive(self._clock())
        self.flush()

    def interrupt(self, unique: int) -> None:
        if request := self._pending.requests.get(unique) or self._held.get(unique):
            self._interrupted.append(request)
            self._release_killed_readers()

    def tick(self) -> None:
        self._release_killed_readers()
        self._end_reads_of_the_dead()
        limit = self._clock() - self._fetch_timeout
        if self._send or self._without_daemon_since > limit:
            return
        for request in [r for r in self._pending.requests.values() if r.arrived <= limit]:
            self._fail(self._pending.requests.pop(request.unique))
            log.error("A read fails: no daemon has started in %g s.", self._fetch_timeout)
        self._pending.next_to_send()  # This also takes the failed requests out of the queue.

    def _release_killed_readers(self) -> None:
        if not self._interrupted:
            return
        waiting = ChainMap(self._pending.requests, self._held)
        for request in self._interrupted:
            # Ctrl-C does not end a read, which may be a page fault: EINTR would become SIGBUS.
            not_a_read = request.opcode != wire.READ
            if request.unique in waiting and is_being_ended(request.pid, ctrl_c_counts=not_a_read):
                self._abandon(request)
        self._interrupted = [request for request in self._interrupted if request.unique in waiting]

    def _end_reads_of_the_dead(self) -> None:
        """The kernel does not interrupt a read-ahead. Another reader of its pages asks again."""
        if (now := self._clock()) < self._looked_for_readers_at + _LOOK_FOR_READERS_SECONDS:
            return
        self._looked_for_readers_at, old = now, now - _LOOK_FOR_READERS_SECONDS
        reads = [
            r for r in self._pending.requests.values() if r.opcode == wire.READ and r.arrived < old
        ]
        dead = set(filter(has_ended, {read.pid for read in reads}))
        for read in reads:
            if read.pid in dead:
                self._abandon(read)

    def _abandon(self, request: Request) -> None:
        self._held.pop(request.unique, None)
        request = self._pending.requests.pop(request.unique, request)
        self._device.fail(request.unique, errno.EINTR)
        if request.sent:
            self._on_abandoned(request.name)

    def _fail(self, request: Request) -> None:
        self._counts[FAILED_REQUESTS] += 1
        self._device.fail(request.unique, errno.EIO)


def _without_inodes(
    listing: bytes, names_only: bool, may_list: Callable[[int], bool]
) -> memoryview:
    """Gives only the name of each numbered file whose size is unknown, which pyfuse3 cannot do.

    A made-up size could overtake the true one on its way to an open file, and drop cached pages.
    """
    edited, at = memoryview(bytearray(listing)), wire.REPLY.size
    while at < len(listing):
        inode, _, attributes_valid, *_ = wire.ENTRY.unpack_from(listing, at)
        if names_only or not (attributes_valid or may_list(inode)):
            wire.NUMBER.pack_into(edited, at, 0)
        at += wire.ENTRY.size
        at += wire.DIRECTORY_ENTRY.size + (
            wire.DIRECTORY_ENTRY.unpack_from(listing, at)[2] + 7 & ~7
        )
    return edited
