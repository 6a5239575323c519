"""What the relay and the daemon say to each other.

They share two SOCK_SEQPACKET pairs. The first carries FUSE requests and their replies, and also
the daemon's messages, which therefore keep their order with its replies. The second carries the
relay's messages, since libfuse reads all that arrives on the first.

A message is a FUSE notification header, a line of JSON and a payload. A payload that is not small
travels as a memfd: a large datagram needs contiguous kernel memory, which a busy node may lack.

    to the daemon   start      how to serve; with the relay's counts, and the files that it keeps
                    served     what the relay has served, and how far the readers are
                    abandoned  a request whose reader has been killed
    to the relay    checked    a trial start went well
                    ready      requests may come
                    alive      once a second, from the serving loop
                    keep       a file for later daemons, such as the journal
                    data       the answer to a large read
                    lend       a shard's file, for piece maps to use
                    table      a piece map: see warm/piece_map.py
                    drop       a piece map and shards that are no longer to be used

A relay runs for weeks, and may start the daemon of a later release. A daemon refuses to start under
a relay with another VERSION, so raise it for any change to these messages, to the fields of `start`
or to the journal. That check relies on the message header, the field `protocol` and FAILURE.
"""

import ctypes
import json
import logging
import os
import signal
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from io import BufferedWriter, FileIO
from struct import Struct
from typing import Any, BinaryIO

log = logging.getLogger(__name__)

VERSION = 3

STACKS_SIGNAL = signal.SIGRTMIN
"""Makes a daemon log its threads' stacks."""
STOP_SIGNAL = signal.SIGRTMIN + 1
"""Stops a daemon. So does SIGTERM, except in a job, where every process may get that."""
IGNORED_SIGNALS = signal.SIGUSR1, signal.SIGUSR2
"""A scheduler sends these to every process of a job, to make the trainer write a checkpoint."""

_HEAD = Struct("<IiQ")
"""length, code, request id: the header of a FUSE reply. A message has the request id 0."""
MESSAGE, FAILURE = 1000, 1001
"""Notification codes. The body of a FAILURE is plain text: why the daemon cannot start."""

INLINE_BYTES = 32 << 10
MAX_DATAGRAM = 256 << 10
_MAX_DESCRIPTORS = 253

OPENS, SERVED_BYTES, HITS, FAILED_REQUESTS, BUSY_NS, COPYING_NS = range(6)
"""Places in the array of 64-bit counts that the relay writes and the daemon reads."""
COUNTS_BYTES = 4096

# An inode number:   | slot: 24 bits | kind: 2 bits | number: 37 bits |
# A named file or folder has a slot. The buckets and files of its series are numbers below it. A
# snapshot has no slot, and uses all the other bits for its number.
SLOT_SHIFT = 39
MAX_SLOTS = 1 << 24
SLOT_MASK = -1 << SLOT_SHIFT
NAMED, BUCKET_KIND, FILE_KIND, SNAPSHOT_KIND = (kind << 37 for kind in range(4))
KIND_MASK = 3 << 37
NUMBER_MASK = (1 << 37) - 1
BUCKET = 10_000
"""How many numbered files share a subfolder."""

MAX_FILLED_BYTES = 8 << 20
"""The largest file that is put into the page cache ahead of its reader."""
LARGE = 64 << 10
"""For a file or a read of over this size, the bytes cost more than the request."""

LITERAL, ZEROS = -1, -2
"""The sources of pieces that are not in a shard: bytes that travel with the pieces, and zeros."""
MAX_GAP = 4096
"""Pieces this close in a shard are read together: copying the gap costs less than a second read."""

_MFD_CLOEXEC = 1
_libc = ctypes.CDLL(None, use_errno=True)


@dataclass(slots=True)
class Message:
    kind: str
    fields: dict[str, Any]
    files: list[FileIO]
    body: bytes | FileIO
    """The payload, or the memfd that holds it."""

    def payload(self) -> bytes:
        if isinstance(self.body, bytes):
            return self.body
        with self.body as file:
            file.seek(0)
            return file.readall()


def memory_file(name: str) -> FileIO:
    # Not os.memfd_create, which conda-forge's Python lacks: it is built for an older glibc.
    if (fd := _libc.memfd_create(f"mdsfs-{name}".encode(), _MFD_CLOEXEC)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return FileIO(fd, "r+")


def payload_file(payload: bytes | memoryview) -> BinaryIO:
    file = BufferedWriter(memory_file("payload"))
    file.write(payload)
    file.flush()
    return file


def send(
    channel: socket.socket,
    kind: str,
    fields: dict[str, Any] | None = None,
    payload: bytes | memoryview = b"",
    descriptors: Sequence[int] = (),
) -> None:
    is_large = len(payload) > INLINE_BYTES
    head = _HEAD.pack(0, MESSAGE, 0) + json.dumps([kind, fields or {}, is_large]).encode() + b"\n"
    if not is_large:
        socket.send_fds(channel, [head, payload], descriptors)
        return
    with payload_file(payload) as file:
        socket.send_fds(channel, [head], [*descriptors, file.fileno()])


def receive(channel: socket.socket) -> Message | bytes:
    """Gives a message or a FUSE reply, or empty bytes once the other side has gone."""
    try:
        data, descriptors, flags, _ = socket.recv_fds(channel, MAX_DATAGRAM, _MAX_DESCRIPTORS)
    except ConnectionResetError:  # The other side has gone, but what it sent can still be read.
        return receive(channel)
    if not data or _HEAD.unpack_from(data)[2]:
        return data
    if _HEAD.unpack_from(data)[1] == FAILURE:
        return Message("failure", {"text": data[_HEAD.size :].decode(errors="replace")}, [], b"")
    files = [FileIO(fd, "r+") for fd in descriptors]
    for fd in descriptors:
        os.set_inheritable(fd, False)
    line, _, payload = data[_HEAD.size :].partition(b"\n")
    kind, fields, is_large = json.loads(line)
    if flags & socket.MSG_CTRUNC:
        log.error("A %r message was lost for lack of descriptors; raise `ulimit -n`.", kind)
        return Message("lost", {}, [], b"")
    large = files.pop() if is_large else None
    return Message(kind, fields, files, large or payload)
