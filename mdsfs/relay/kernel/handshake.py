"""Agrees with the kernel on how a new mount works."""

import errno
import os
import re

from mdsfs.errors import MdsfsError
from mdsfs.relay.kernel import wire

ASYNC_READ, READDIRPLUS, NO_OPEN_SUPPORT, PARALLEL_DIROPS, MAX_PAGES, CACHE_SYMLINKS = (
    1 << bit for bit in (0, 13, 17, 18, 22, 23)
)
# ASYNC_DIO is left out: the kernel never interrupts such a read, so its reader could not be killed.
_WANTED = ASYNC_READ | READDIRPLUS | NO_OPEN_SUPPORT | PARALLEL_DIROPS | MAX_PAGES | CACHE_SYMLINKS
_MINOR = 31
_BACKGROUND_REQUESTS = 4096
"""By default, twelve reads that wait for a cold shard would hold up the reads of every file."""
_READ_PAGES = 256
_FIXED_IN = {(6, 6): 120, (6, 12): 64, (6, 18): 3}


def answer_init(device: wire.Device, *, may_skip_opens: bool) -> bool:
    """Gives True if the kernel is to send no opens."""
    request = device.read()
    if not request or wire.REQUEST.unpack_from(request)[1] != wire.INIT:
        if request:  # Its reader would otherwise wait for ever.
            device.fail(wire.REQUEST.unpack_from(request)[2], errno.ENOTCONN)
        raise MdsfsError("the mount is gone, or has been served before; mdsfs needs a new mount")
    major, minor, read_ahead, offered = wire.INIT_IN.unpack_from(request, wire.BODY)
    limits = _BACKGROUND_REQUESTS, _BACKGROUND_REQUESTS, 4096, 1, _READ_PAGES
    flags = offered & _WANTED
    skips_opens = may_skip_opens and bool(flags & NO_OPEN_SUPPORT)
    if skips_opens and not holds_inodes_while_reading(os.uname().release):
        flags &= ~ASYNC_READ
    terms = wire.INIT_OUT.pack(major, min(minor, _MINOR), read_ahead, flags, *limits)
    device.reply(wire.REQUEST.unpack_from(request)[2], terms)
    return skips_opens


def holds_inodes_while_reading(release: str) -> bool:
    """Whether this kernel surely has "fuse: fix readahead reclaim deadlock" (CVE-2025-68821).

    Without that and with no opens, a closed file can be evicted while a read of it is pending. The
    eviction waits for the read, so the relay would wait for itself if it ran short of memory. The
    fault came with 6.9, and was copied into older series. A synchronous read keeps its file open.
    """
    major, minor, patch = map(int, [*re.findall(r"\d+", release), 0, 0][:3])
    return (major, minor) >= (6, 19) or patch >= _FIXED_IN.get((major, minor), patch + 1)
