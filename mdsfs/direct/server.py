"""Accepts direct readers, and answers their requests.

A batch that it does not describe is read as a file, which is how the loader learns of an error. So
after an error, or whenever a client is in doubt, the connection is just closed.
"""

import array
import fcntl
import json
import logging
import resource
import socket
import termios
from collections import deque
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from io import BufferedWriter
from typing import BinaryIO

import trio

from mdsfs.direct.lending import Peer, ReadOnlyMount, open_for
from mdsfs.direct.protocol import (
    COUNT,
    MAX_REQUEST_BYTES,
    Request,
    parse_request,
    positions_of,
    spans_in,
)
from mdsfs.direct.replies import Reply, describe, fetch_first_batch
from mdsfs.direct.rows import joined_spans
from mdsfs.errors import MdsfsError
from mdsfs.formats.model import Ints
from mdsfs.relay.protocol import memory_file
from mdsfs.views.batches.access import BatchSource
from mdsfs.views.context import Context

log = logging.getLogger(__name__)

HANDSHAKE_SECONDS = 5.0
MAX_CONNECTIONS_PER_USER = 256
_REQUESTS_AT_ONCE_PER_USER = 2
_MAX_UNREACHED_SPANS = 16_384
_SPANS_A_TURN = 64
_REPORTS_A_SHARD = 16
"""Prefetch is told of small batches together, but at least this often for each shard's rows."""


@dataclass(eq=False, slots=True)
class _User:
    unread: dict[socket.socket, int] = field(default_factory=dict)
    """Each of the user's connections, and the descriptors that may still be waiting in it."""
    turns: trio.CapacityLimiter = field(
        default_factory=lambda: trio.CapacityLimiter(_REQUESTS_AT_ONCE_PER_USER)
    )

    def descriptors(self) -> int:
        for connection, count in self.unread.items():
            if count and not _has_unread(connection):
                self.unread[connection] = 0
        return len(self.unread) + sum(self.unread.values())


@dataclass(slots=True)
class _Unreached:
    """The batches of one reply that the loader has not come to yet."""

    spans: Ints
    batches: int
    shards: list[int]
    row_bytes: int


class DirectServer:
    def __init__(self, context: Context, read_only: ReadOnlyMount | None) -> None:
        self._context = context
        self._read_only = read_only
        self._users: dict[int, _User] = {}
        # Sockets count against this limit, and so do descriptors that are sent and not yet read.
        self._max_descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4

    async def serve(self) -> None:
        try:
            listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
            listener.bind(f"\0{self._context.batches.access.socket_name}")
            listener.listen(MAX_CONNECTIONS_PER_USER)
        except OSError as error:
            log.warning("Loaders will read batch files, since there is no socket: %s", error)
            return
        with listener:
            async with trio.open_nursery() as nursery:
                while True:
                    await trio.lowlevel.wait_readable(listener)
                    try:
                        self._admit(listener.accept()[0], nursery)
                    except OSError:  # We have run out of descriptors.
                        await trio.sleep(0.1)

    def _admit(self, connection: socket.socket, nursery: trio.Nursery) -> None:
        peer = Peer.of(connection)
        user = self._users.get(peer.uid) or _User()
        if len(user.unread) >= MAX_CONNECTIONS_PER_USER or not self._has_room(user, 1):
            connection.close()
            return
        connection.setblocking(False)
        self._users[peer.uid], user.unread[connection] = user, 0
        nursery.start_soon(self._attend, connection, peer, user)

    def _has_room(self, user: _User, more: int) -> bool:
        """One user may take half of what is left by the others."""
        taken = {each: each.descriptors() for each in self._users.values()}
        own = taken.pop(user, 0)
        return 2 * (own + more) <= self._max_descriptors - sum(taken.values())

    async def _attend(self, connection: socket.socket, peer: Peer, user: _User) -> None:
        try:
            if source := await self._shake_hands(connection, peer):
                await self._answer_requests(connection, peer, user, source)
        except (OSError, ValueError, MdsfsError) as error:
            log.debug("A direct reader of user %d is dropped: %s", peer.uid, error)
        except Exception:
            log.exception("Serving a direct reader failed unforeseen.")
        with connection:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
            while user.unread[connection] and _has_unread(connection):
                await trio.sleep(1)
        del user.unread[connection]
        if not user.unread:
            del self._users[peer.uid]

    async def _shake_hands(self, connection: socket.socket, peer: Peer) -> BatchSource | None:
        granted = None
        with trio.move_on_after(HANDSHAKE_SECONDS):
            granted = self._context.batches.access.redeem(peer.uid, await _receive(connection))
        if granted is None or not (peer.sees_our_files or self._read_only):
            return None
        connection.send(granted[1], socket.MSG_NOSIGNAL)
        return granted[0]

    async def _answer_requests(
        self, connection: socket.socket, peer: Peer, user: _User, source: BatchSource
    ) -> None:
        unreached: deque[_Unreached] = deque()
        while message := await _receive(connection):
            async with user.turns:
                request = parse_request(message, source)
                await self._follow(source, unreached, request.reached)
            if not len(request.spans):
                continue
            spans = sum(len(each.spans) for each in unreached)
            if _has_unread(connection) or spans > _MAX_UNREACHED_SPANS:
                raise ValueError("it asks for more, and has not read what it was given")
            user.unread[connection] = 0
            reply = await self._lend(connection, peer, user, source, request)
            if reply is None and request.waits:
                # This takes no turn, since it would hold up the user's other ranks.
                await fetch_first_batch(self._context, source, request)
                reply = await self._lend(connection, peer, user, source, request)
            if reply is None:
                connection.send(b'{"batches": 0}', socket.MSG_NOSIGNAL)
            elif count := reply.batches:
                given = request.spans[: spans_in(request.spans, count)].copy()
                unreached.append(_Unreached(given, count, reply.shards, reply.row_bytes))

    async def _lend(
        self,
        connection: socket.socket,
        peer: Peer,
        user: _User,
        source: BatchSource,
        request: Request,
    ) -> Reply | None:
        """Returns the reply that it has sent, if it had one."""
        async with user.turns:
            with BufferedWriter(memory_file("tables")) as file:
                reply = await describe(self._context, source, request, file)
                return reply if reply and self._send(connection, peer, user, reply, file) else None

    async def _follow(self, source: BatchSource, unreached: deque[_Unreached], count: int) -> None:
        """Does for prefetch, eviction and the counters what reading so many batch files would."""
        if count > sum(each.batches for each in unreached):
            raise ValueError("it has reached batches that it was not given")
        view, order = source.view, source.order
        while count:
            first = unreached[0]
            batches = min(count, first.batches)
            cut = spans_in(first.spans, batches)
            spans, first.spans = first.spans[:cut], first.spans[cut:]
            count, first.batches = count - batches, first.batches - batches
            if not first.batches:
                unreached.popleft()
            self._context.shards.mark_read(first.shards)
            self._context.counters.served_bytes += int(spans[:, COUNT].sum()) * first.row_bytes
            longest = max(view.count // (len(view.firsts) * _REPORTS_A_SHARD), 1)
            for number, (lane, step, rows) in enumerate(joined_spans(spans, longest), 1):
                order.reading(positions_of(lane, step, rows, order.lanes))
                if not number % _SPANS_A_TURN:
                    await trio.lowlevel.checkpoint()

    def _send(
        self, connection: socket.socket, peer: Peer, user: _User, reply: Reply, arrays: BinaryIO
    ) -> bool:
        if not self._has_room(user, len(reply.lent) + 1):
            return False
        with ExitStack() as opened:
            descriptors, shards = [arrays.fileno()], []
            for shard, table in reply.lent.items():
                lent = self._context.shards.lend(shard)
                if not lent or not (file := open_for(peer, lent.fd, self._read_only)):
                    return False
                descriptors.append(opened.enter_context(file).fileno())
                shards.append((shard, lent.size, lent.mtime_ns, *table))
            fields = {"batches": reply.batches, "wanted": reply.wanted, "rows": reply.rows}
            text = json.dumps(fields | {"lent": shards}, separators=(",", ":"))
            socket.send_fds(connection, [text.encode()], descriptors)
        user.unread[connection] = len(descriptors)
        return True


async def _receive(connection: socket.socket) -> bytes:
    await trio.lowlevel.wait_readable(connection)
    return connection.recv(MAX_REQUEST_BYTES + 1)


def _has_unread(connection: socket.socket) -> bool:
    fcntl.ioctl(connection, termios.TIOCOUTQ, queued := array.array("i", [0]))
    return queued[0] > 0
