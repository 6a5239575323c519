"""Opens shards for a direct reader, in such a way that the descriptor gives no more than reading.

Whoever has a descriptor can open its file again through /proc, with the rights of their own user.
So a plain descriptor goes only to a process that gains nothing by that. Any other gets one that was
opened through a read-only mount.
"""

import os
import socket
import stat
import struct
from contextlib import suppress
from dataclasses import dataclass
from io import FileIO
from pathlib import Path

_CREDENTIALS = struct.Struct("iII")


@dataclass(frozen=True, slots=True)
class Peer:
    uid: int
    sees_our_files: bool
    """False in a container or a chroot, whose root may be kept from files that it owns."""

    @staticmethod
    def of(connection: socket.socket) -> "Peer":
        found = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        pid, uid, _ = _CREDENTIALS.unpack(found)
        # A mount's id belongs to one namespace, and the table shows only what lies below the root.
        with suppress(OSError):
            return Peer(uid, _first_mount(pid) == _first_mount("self"))
        return Peer(uid, False)


def _first_mount(pid: int | str) -> bytes:
    with open(f"/proc/{pid}/mountinfo", "rb") as table:
        return table.readline()


@dataclass(frozen=True, slots=True)
class ReadOnlyMount:
    """What `mounting/read_only.py` has made in the relay."""

    folder: Path
    fd: int

    @staticmethod
    def inherit(folder: str, fd: int) -> "ReadOnlyMount":
        os.set_inheritable(fd, False)
        return ReadOnlyMount(Path(folder), fd)


def open_for(peer: Peer, fd: int, read_only: ReadOnlyMount | None) -> FileIO | None:
    """Opens our file afresh, so that the peer shares neither our locks nor another reader's."""
    path, found = f"/proc/self/fd/{fd}", os.fstat(fd)
    if _gains_nothing(peer, found):
        return FileIO(path)
    name = Path(os.readlink(path))
    if read_only is None or not name.is_relative_to(read_only.folder):
        return None
    below = name.relative_to(read_only.folder)
    file = FileIO(os.open(below, os.O_RDONLY | os.O_NONBLOCK, dir_fd=read_only.fd))
    if os.path.samestat(os.fstat(file.fileno()), found):
        return file
    file.close()
    return None


def _gains_nothing(peer: Peer, file: os.stat_result) -> bool:
    may_write = file.st_uid == peer.uid or file.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return peer.sees_our_files and (peer.uid in (0, os.geteuid()) or not may_write)
