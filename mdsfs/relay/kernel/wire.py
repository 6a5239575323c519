"""The parts of the kernel's FUSE protocol that the relay reads or writes (linux/fuse.h)."""

import errno
import logging
import mmap
import os
import stat
import time
from collections.abc import Callable
from struct import Struct
from typing import Any, NamedTuple

log = logging.getLogger(__name__)

LOOKUP, FORGET, GETATTR, OPEN, READ, STATFS, RELEASE = 1, 2, 3, 14, 15, 17, 18
GETXATTR, FLUSH, INIT, OPENDIR, RELEASEDIR, INTERRUPT, DESTROY = 22, 25, 26, 27, 29, 36, 38
IOCTL, BATCH_FORGET, READDIRPLUS = 39, 42, 44

ROOT = 1
PAGE = mmap.PAGESIZE
KEEP_CACHE = 2
FOR_EVER = 365 * 86400
MAX_BUFFERS = 1024
"""The most buffers that one `writev` takes."""
_REQUEST_BYTES = 16 << 10
"""Room for any request to a read-only filesystem."""
_READ_ATTEMPTS, _READ_PAUSE_SECONDS = 1000, 0.01

REQUEST = Struct("<IIQQIII4x")
"""length, opcode, unique, inode, uid, gid, pid"""
BODY = REQUEST.size
REPLY = Struct("<IiQ")
"""length, negated errno, unique. A notification has its code in the middle, and unique 0."""

NUMBER = Struct("<Q")
FLAGS = Struct("<I")
"""The start of an OPEN, an OPENDIR or an ACCESS request."""
READ_IN = Struct("<QQI")
"""handle, offset, size"""
FORGET_ONE = Struct("<QQ")
"""inode, lookups"""
IOCTL_IN = Struct("<8x4xI")
"""command"""
INIT_IN = Struct("<IIII")
"""major, minor, max_readahead, flags"""
INIT_OUT = Struct("<IIIIHHIIH34x")
"""As INIT_IN, then max_background, congestion_threshold, max_write, time_gran, max_pages"""
OPEN_REPLY = Struct("<IiQQI4x")
"""REPLY, then handle, flags"""
STATFS_OUT = Struct("<Q16xQ8xIII28x")
"""blocks, files, block size, longest name, fragment size"""
ENTRY = Struct("<Q8xQQ8xQQQ64s")
"""inode, seconds for which the name and the attributes are valid, inode, size, blocks, the rest"""
ENTRY_REPLY = Struct(REPLY.format + ENTRY.format[1:])
ATTRIBUTES = Struct("<Q8xQQQ64s")
"""seconds for which they are valid, inode, size, blocks, the rest"""
DIRECTORY_ENTRY = Struct("<QQII")
"""inode, next offset, length of the name, type. The name follows, padded to 8 bytes."""
_REST = Struct("<3q3IIIII4xI4x")
"""three times in seconds and in nanoseconds, mode, links, uid, gid, block size"""

# An entry of a listing is ENTRY and then DIRECTORY_ENTRY. These are places in it, in 64-bit words.
NODE_WORD, NAME_VALID_WORD, INODE_WORD, SIZE_WORD, BLOCKS_WORD = 0, 2, 5, 6, 7
LISTED_INODE_WORD, NEXT_OFFSET_WORD, NAME_WORD = 16, 17, 19


def with_inode(request: bytes, inode: int) -> bytes:
    return request[:16] + NUMBER.pack(inode) + request[24:]


class Appearance(NamedTuple):
    """What `stat` and `df` show, apart from each file's size."""

    uid: int
    gid: int
    file_mode: int
    dir_mode: int
    modified_ns: int
    total_bytes: int
    total_files: int

    def fixed_attributes(self, *, folder: bool) -> bytes:
        seconds, nanoseconds = divmod(self.modified_ns, 10**9)
        mode = stat.S_IFDIR | self.dir_mode if folder else stat.S_IFREG | self.file_mode
        return _REST.pack(*[seconds] * 3, *[nanoseconds] * 3, mode, 1, self.uid, self.gid, 4096)

    def statfs(self) -> bytes:
        """`df` shows a full disk, of the size of the raw dataset."""
        blocks = max(1, -(-self.total_bytes // 4096))
        return STATFS_OUT.pack(blocks, self.total_files, 4096, 1024, 4096)


class Device:
    """/dev/fuse. Any thread may write to it."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        os.set_blocking(fd, True)

    def read(self) -> bytes:
        """Waits for a request. Gives empty bytes after the unmount, and raises a lasting error."""
        failures = 0
        while True:
            try:
                return os.read(self.fd, _REQUEST_BYTES)
            except OSError as error:
                if error.errno in (errno.ENODEV, errno.ECONNABORTED):
                    return b""
                if (failures := failures + 1) == _READ_ATTEMPTS:
                    raise
                time.sleep(_READ_PAUSE_SECONDS)

    def write(self, data: bytes | memoryview) -> bool:
        """Gives False if the kernel refuses the message, as it does after an unmount."""
        try:
            os.write(self.fd, data)
        except OSError:
            return False
        return True

    def send(self, *buffers: bytes | bytearray | memoryview) -> bool:
        if len(buffers) > MAX_BUFFERS:
            return self.write(b"".join(buffers))
        try:
            os.writev(self.fd, buffers)
        except OSError:
            return False
        return True

    def reply(self, unique: int, body: bytes | memoryview = b"") -> bool:
        return self.send(REPLY.pack(REPLY.size + len(body), 0, unique), body)

    def fail(self, unique: int, code: int) -> None:
        self.send(REPLY.pack(REPLY.size, -code, unique))

    def answer_by(self, answer: Callable[..., object], unique: int, *arguments: Any) -> None:
        """Calls `answer`, and fails the request if that raises. Its reader must not hang."""
        try:
            answer(*arguments)
        except Exception:
            if unique:
                self.fail(unique, errno.EIO)
            log.exception("A request failed unforeseen in the relay.")
