"""Agrees with the kernel on how a new mount works."""

import errno

from mdsfs.errors import MdsfsError
from mdsfs.relay.kernel import wire

ASYNC_READ, READDIRPLUS, PARALLEL_DIROPS, MAX_PAGES, CACHE_SYMLINKS = (
    1 << bit for bit in (0, 13, 18, 22, 23)
)
# ASYNC_DIO is left out: the kernel never interrupts such a read, so its reader could not be killed.
_WANTED = ASYNC_READ | READDIRPLUS | PARALLEL_DIROPS | MAX_PAGES | CACHE_SYMLINKS
_MINOR = 31
_BACKGROUND_REQUESTS = 4096
"""By default, twelve reads that wait for a cold shard would hold up the reads of every file."""
_READ_PAGES = 256


def answer_init(device: wire.Device) -> None:
    request = device.read()
    if not request or wire.REQUEST.unpack_from(request)[1] != wire.INIT:
        if request:  # Its reader would otherwise wait for ever.
            device.fail(wire.REQUEST.unpack_from(request)[2], errno.ENOTCONN)
        raise MdsfsError("the mount is gone, or has been served before; mdsfs needs a new mount")
    major, minor, read_ahead, offered = wire.INIT_IN.unpack_from(request, wire.BODY)
    limits = _BACKGROUND_REQUESTS, _BACKGROUND_REQUESTS, 4096, 1, _READ_PAGES
    terms = wire.INIT_OUT.pack(major, min(minor, _MINOR), read_ahead, offered & _WANTED, *limits)
    device.reply(wire.REQUEST.unpack_from(request)[2], terms)
