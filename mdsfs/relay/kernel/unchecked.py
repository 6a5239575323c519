"""Stands in for the mount options `default_permissions` and `ro`, on a mount that may lack them.

Another program chose the options of a descriptor that we are given. Without `default_permissions`
the kernel checks no modes, and opens a file without first replacing a placeholder size, so that a
reader would find zeros after the file's end. Without `ro`, it sends us writes.
"""

import errno
import os
import re
import stat
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from struct import Struct

from mdsfs.relay.kernel import wire
from mdsfs.relay.kernel.forwarding import Forwarder
from mdsfs.relay.kernel.pending import Request

Handler = Callable[[bytes, int, int], object]
"""Takes a request, with its id and its inode."""

_READLINK, _ACCESS = 5, 34
_WRITES = (4, 6, 8, 9, 10, 11, 12, 13, 16, 21, 24, 35, 43, 45, 47, 51)
"""The opcodes that change a file or a folder, from SETATTR to TMPFILE."""
_MODE = Struct("<76xI")
"""The mode within wire.ATTRIBUTES."""
_GETATTR_BYTES = wire.BODY + 16
_ATTRIBUTES_AT = wire.REPLY.size + 40
"""Where the attributes begin in the reply to a lookup."""


class CheckingForwarder(Forwarder):
    """Lets no placeholder size reach the kernel.

    Where a request needs a file's attributes, it goes to the daemon as a GETATTR with the same id.
    What is needed to finish it follows that request's body, which the daemon ignores. So it
    survives a daemon's death like any request, and leaves nothing here if its reader is killed.
    """

    def ask_attributes(self, data: bytes, inode: int, opcode: int, rest: bytes) -> None:
        _, _, unique, _, *reader = wire.REQUEST.unpack_from(data)
        body = bytes(16) + bytes([opcode]) + rest
        head = wire.REQUEST.pack(wire.BODY + len(body), wire.GETATTR, unique, inode, *reader)
        self.forward(head + body)

    def _pass_on(self, request: Request, reply: bytes) -> None:
        body, asked_for = reply[wire.REPLY.size :], request.data[_GETATTR_BYTES:]
        if wire.REPLY.unpack_from(reply)[1]:
            super()._pass_on(request, reply)
        elif request.opcode == wire.LOOKUP and not wire.ENTRY.unpack_from(body)[2]:
            inode = wire.ENTRY.unpack_from(body)[0]
            self.ask_attributes(request.data, inode, wire.LOOKUP, reply[:_ATTRIBUTES_AT])
        elif request.opcode == wire.GETATTR and asked_for and asked_for[0] == wire.LOOKUP:
            entry = bytearray(asked_for[1:] + body[16:])
            entry[wire.REPLY.size + 24 : wire.REPLY.size + 32] = body[:8]  # How long they hold.
            self._send_attributes(entry, request.inode, _ATTRIBUTES_AT - wire.REPLY.size)
        elif request.opcode == wire.GETATTR and asked_for:
            as_file, as_folder = asked_for[1:]
            is_folder = stat.S_ISDIR(_MODE.unpack_from(body)[0])
            self._device.fail(request.unique, as_folder if is_folder else as_file)
        else:
            super()._pass_on(request, reply)

    def _may_list_placeholder(self, inode: int) -> bool:
        self.forget(inode, 1)  # The daemon has counted a lookup, which the kernel will not.
        return False


class ModeChecks:
    """All files have one mode and all folders another, so the request alone decides.

    The kernel looks a name up only once for all users, so an open checks the folders' mode too.
    """

    def __init__(
        self, device: wire.Device, appearance: wire.Appearance, forwarder: CheckingForwarder
    ) -> None:
        self._device = device
        self._appearance = appearance
        self._forwarder = forwarder

    def around(self, handlers: Mapping[int, Handler]) -> dict[int, Handler]:
        def guard(opcode: int, verdict: Callable[[bytes, int], int]) -> Handler:
            handler = handlers.get(opcode, lambda data, *_: self._forwarder.forward(data))

            def guarded(data: bytes, unique: int, inode: int) -> None:
                if code := verdict(data, inode):
                    self._device.fail(unique, code)
                else:
                    handler(data, unique, inode)

            return guarded

        def search(data: bytes, inode: int) -> int:
            return self._on_folder(data, wire.ROOT, os.X_OK)

        def open_file(data: bytes, inode: int) -> int:
            writes = wire.FLAGS.unpack_from(data, wire.BODY)[0] & os.O_ACCMODE
            return self._on_file(data, os.W_OK if writes else os.R_OK)

        verdicts: dict[int, Callable[[bytes, int], int]] = {
            wire.LOOKUP: search,
            _READLINK: search,
            wire.OPEN: open_file,
            wire.OPENDIR: lambda data, inode: self._on_folder(data, inode, os.R_OK),
            **dict.fromkeys(_WRITES, lambda *_: errno.EROFS),
        }
        guarded = {opcode: guard(opcode, verdict) for opcode, verdict in verdicts.items()}
        return {**handlers, **guarded, _ACCESS: self._access}

    def _access(self, data: bytes, unique: int, inode: int) -> None:
        wanted = wire.FLAGS.unpack_from(data, wire.BODY)[0]
        as_file, as_folder = self._on_file(data, wanted), self._on_folder(data, inode, wanted)
        if inode == wire.ROOT or as_file == as_folder:
            self._device.fail(unique, as_folder)
        else:  # Only the daemon knows which of the two this is.
            self._forwarder.ask_attributes(data, inode, _ACCESS, bytes([as_file, as_folder]))

    def _on_file(self, data: bytes, wanted: int) -> int:
        """Gives an errno, or 0."""
        mode = self._appearance.file_mode
        if wanted & os.X_OK and not mode & 0o111:  # This holds for root too.
            return errno.EACCES
        return self._on_folder(data, wire.ROOT, os.X_OK) or self._verdict(data, mode, wanted)

    def _on_folder(self, data: bytes, inode: int, wanted: int) -> int:
        on_the_way = 0 if inode == wire.ROOT else os.X_OK
        return self._verdict(data, self._appearance.dir_mode, wanted | on_the_way)

    def _verdict(self, data: bytes, mode: int, wanted: int) -> int:
        if wanted & os.W_OK:
            return errno.EROFS
        uid, gid, pid = wire.REQUEST.unpack_from(data)[4:]
        owner, group, others = (mode >> shift & wanted == wanted for shift in (6, 3, 0))
        if uid == 0:
            allowed = True
        elif uid == self._appearance.uid:
            allowed = owner
        elif group != others and _is_in_group(self._appearance.gid, uid, gid, pid):
            allowed = group
        else:
            allowed = others
        return 0 if allowed else errno.EACCES


def _is_in_group(group: int, uid: int, gid: int, pid: int) -> bool:
    """A request has only the reader's first group. In another PID namespace, no other counts."""
    if gid == group:
        return True
    with suppress(OSError):
        status = Path(f"/proc/{pid}/status").read_bytes()
        ids = {k: v.split() for k, v in re.findall(rb"(?m)^(Uid|Gid|Groups):(.*)", status)}
        is_the_reader = b"%d" % uid in ids[b"Uid"] and b"%d" % gid in ids[b"Gid"]
        return is_the_reader and b"%d" % group in ids[b"Groups"]
    return False
