"""The filler: a program that gives the kernel the names and the bytes of some files.

It is two processes. The pusher holds /dev/fuse and never uses the mount, and its child, the lister,
does the opposite. One process that did both could wait for a dead relay while it kept the mount
alive, and nothing could then end it or the readers.

The relay sends this text to a new Python, because an upgrade may have replaced the file. So it
imports only the standard library. An order is a dict from fills.py, and its answer is one byte.
"""

import ctypes
import marshal
import mmap
import os
import signal
import socket
import struct
import sys
from bisect import bisect_left, bisect_right
from contextlib import suppress
from itertools import pairwise
from typing import Any

LISTER_FLAG = os.O_SYNC
"""Means nothing for a folder, and so tells the relay that the lister is opening one."""

_STORE = struct.Struct("<IiQQQI4x")
"""length, notification code, 0, node, offset, size"""
_NOTIFY_STORE = 4
_MAX_PIECES = 1023
"""`writev` takes one more buffer than this."""
_MAX_MAPPED_BYTES = 8 << 30
"""Mapped pages belong to the page cache, but they cost 2 MiB of page tables a GiB."""
_MAX_MAPPED_SHARDS = 512
_UNMAP_SECONDS = 2.0
_ORDER_BYTES, _ORDER_DESCRIPTORS = 1 << 16, 253
_ENTRY_BYTES = 184
"""Room for one file in a listing."""
_INTACT, _IN_DOUBT = b"+", b"-"
_PR_SET_PDEATHSIG = 1

_libc = ctypes.CDLL(None)
_getdents = getattr(_libc, "getdirentries64", None) or _libc.getdents  # glibc's, or musl's.


class _Unmapped:
    """A shard that is sliced as a mapped one is."""

    def __init__(self, fd: int) -> None:
        self._fd = fd

    def __getitem__(self, part: slice) -> bytes:
        return os.pread(self._fd, part.stop - part.start, part.start)


class _Mappings:
    """Keeps the shards mapped that are in use, since a page's first use costs a fault.

    Touching a mapped file that has shrunk kills a process, but a system call that is given such an
    address merely fails. So these bytes are only ever sliced and handed to `writev`.
    """

    def __init__(self) -> None:
        self._views: dict[int, memoryview] = {}
        self._used: set[int] = set()
        self._bytes = 0

    def of(self, serial: int, fd: int, size: int) -> "memoryview | _Unmapped":
        """Making room would unmap and map a shard for each piece of a very wide shuffle."""
        fits = self._bytes + size <= _MAX_MAPPED_BYTES and len(self._views) < _MAX_MAPPED_SHARDS
        if serial not in self._views and fits:
            with suppress(OSError, ValueError):  # Under `ulimit -v`, or if the shard has shrunk.
                self._views[serial] = memoryview(mmap.mmap(fd, size, prot=mmap.PROT_READ))
                self._bytes += size
        self._used.add(serial)
        return self._views.get(serial) or _Unmapped(fd)

    def drop_unused(self) -> None:
        self._views = {serial: view for serial, view in self._views.items() if serial in self._used}
        self._bytes, self._used = sum(map(len, self._views.values())), set()


class Pusher:
    def __init__(self, device: int) -> None:
        self.mappings = _Mappings()
        self._device = device
        self._zeros = memoryview(b"")

    def push(self, order: dict[str, Any], fds: list[int]) -> bool:
        """Gives False if a shard was emptied or altered, so that some bytes may be wrong.

        `fds` are the piece map's, which warm/piece_map.py describes, and then its shards'.
        """
        payload = memoryview(mmap.mmap(fds[0], 0, prot=mmap.PROT_READ))
        arrays = {name: payload[a:b].cast(kind) for name, (kind, a, b) in order["arrays"].items()}
        firsts = arrays["firsts"][order["index"] : order["index"] + order["count"] + 1].tolist()
        low, high = firsts[0], firsts[-1]
        sources, starts = (arrays[name][low:high].tolist() for name in ("sources", "starts"))
        bounds = arrays["bounds"][low : high + 1].tolist()
        if len(self._zeros) < order["max_file_bytes"]:
            self._zeros = memoryview(bytes(order["max_file_bytes"]))
        shards = {n: (fds[1 + n], *order["shards"][n]) for n in set(sources) if n >= 0}
        # ZEROS and LITERAL are the sources -2 and -1.
        views: list[Any] = [None] * len(order["shards"]) + [self._zeros, arrays["literal"]]
        for number, (fd, serial, size, _) in shards.items():
            views[number] = self.mappings.of(serial, fd, size)
        pieces = [
            views[source][start : start + end - begin]
            for source, start, begin, end in zip(sources, starts, bounds, bounds[1:], strict=False)
        ]
        self._push_files(order, [first - low for first in firsts], bounds, pieces)
        return all(_is_intact(fd, size, mtime) for fd, _, size, mtime in shards.values())

    def _push_files(
        self, order: dict[str, Any], firsts: list[int], bounds: list[int], pieces: list[memoryview]
    ) -> None:
        """A push that fails leaves pages missing, and the kernel asks for those."""
        device, pack, writev, head_size = self._device, _STORE.pack, os.writev, _STORE.size
        first_node, spacing, limit = order["node"], order["spacing"], order["max_file_bytes"]
        for index, (first, stop) in enumerate(pairwise(firsts)):
            size, node = bounds[stop] - bounds[first], first_node + index
            if not 0 < size <= limit:
                continue
            try:
                if index % spacing and stop - first <= _MAX_PIECES:
                    head = pack(head_size + size, _NOTIFY_STORE, 0, node, 0, size)
                    writev(device, [head, *pieces[first:stop]])
                else:
                    skip = 0 if index % spacing else mmap.PAGESIZE
                    self._push_from(skip, node, bounds[first : stop + 1], pieces[first:stop])
            except OSError:
                continue

    def _push_from(
        self, offset: int, node: int, bounds: list[int], pieces: list[memoryview]
    ) -> None:
        """The kernel does not use a page that comes in two parts, so each part starts a page."""
        while bounds[0] + offset < bounds[-1]:
            start = bounds[0] + offset
            first = bisect_right(bounds, start) - 1
            stop = min(first + _MAX_PIECES, bisect_left(bounds, bounds[-1]))
            size = bounds[stop] - start
            head = _STORE.pack(_STORE.size + size, _NOTIFY_STORE, 0, node, offset, size)
            rest = pieces[first][start - bounds[first] :]
            os.writev(self._device, [head, rest, *pieces[first + 1 : stop]])
            if bounds[stop] == bounds[-1]:
                return
            offset += max(size - size % mmap.PAGESIZE, mmap.PAGESIZE)


def _is_intact(fd: int, size: int, mtime_ns: int) -> bool:
    found = os.fstat(fd)
    return found.st_mtime_ns == mtime_ns and found.st_size == size and found.st_nlink > 0


def _serve_as_lister(pusher: socket.socket) -> None:
    """Answers an order's first listing with a byte, and hears whether to make the second."""
    while message := pusher.recv(_ORDER_BYTES):
        order, folder = marshal.loads(message), None
        with suppress(OSError):
            folder = os.open(order["path"], os.O_RDONLY | os.O_DIRECTORY | LISTER_FLAG)
        if "drop" in order:
            for name in order["drop"] if folder is not None else ():
                _drop_pages(name, folder)
        else:
            _list(folder, order["hide"], order["count"])
            pusher.send(b".")
            if pusher.recv(1) == _INTACT:
                _list(folder, order["show"], order["count"])
        if folder is not None:
            os.close(folder)
        pusher.send(b".")


def _list(folder: int | None, offset: int, files: int) -> None:
    """`os.listdir` would take a request for each 32 KiB, and one more to find the end."""
    if folder is None:
        return
    room = ctypes.create_string_buffer(_ENTRY_BYTES * files)
    with suppress(OSError):
        os.lseek(folder, offset, os.SEEK_SET)
        while (
            _getdents(folder, room, ctypes.c_size_t(len(room)), ctypes.byref(ctypes.c_int64())) > 0
        ):
            if not offset < os.lseek(folder, 0, os.SEEK_CUR) < offset + files:
                return


def _drop_pages(name: bytes, folder: int | None) -> None:
    """Unlike a notification through /dev/fuse, this never waits for a page that is being read."""
    with suppress(OSError):
        file = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
        try:
            os.posix_fadvise(file, 0, 0, os.POSIX_FADV_DONTNEED)
        finally:
            os.close(file)


def _serve_as_pusher(relay: socket.socket, lister: socket.socket, device: int) -> None:
    def have_listed(message: bytes) -> None:
        lister.send(message)
        if not lister.recv(1):
            raise ConnectionResetError

    pusher, unmapped_at = Pusher(device), os.times().elapsed
    relay.settimeout(_UNMAP_SECONDS)
    while True:
        if (now := os.times().elapsed) >= unmapped_at + _UNMAP_SECONDS / 2:
            unmapped_at = now
            pusher.mappings.drop_unused()
        try:
            message, fds, flags, _ = socket.recv_fds(relay, _ORDER_BYTES, _ORDER_DESCRIPTORS)
        except TimeoutError:
            continue
        if not message or flags & socket.MSG_CTRUNC:
            return
        have_listed(message)
        if "drop" not in (order := marshal.loads(message)):
            have_listed(_INTACT if pusher.push(order, fds) else _IN_DOUBT)
        for fd in fds:
            os.close(fd)
        relay.send(b".")


def _die_with(parent: int) -> None:
    _libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:
        os._exit(1)


def _main(relay_pid: int, device: int) -> None:
    _die_with(relay_pid)  # Otherwise it would keep the mount alive with nobody to answer.
    with suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
        score.write("1000")  # When memory runs out, losing a filler costs the least.
    to_lister, to_pusher = socket.socketpair(type=socket.SOCK_SEQPACKET)
    relay, pusher_pid = socket.socket(fileno=0), os.getpid()
    if os.fork():
        to_pusher.close()
        with suppress(ConnectionError):
            _serve_as_pusher(relay, to_lister, device)
    else:
        os.close(device)
        relay.close()
        to_lister.close()
        _die_with(pusher_pid)
        with suppress(ConnectionError):
            _serve_as_lister(to_pusher)


if __name__ == "__main__":
    _main(*map(int, sys.argv[1:]))
