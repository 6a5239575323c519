"""Keeps a busy daemon's resident size from creeping up under glibc's allocator.

By default glibc gives threads up to eight heaps a core, and each keeps the holes that megabyte
buffers leave between small objects. Python allocates under one lock anyway, so one heap costs no
speed, and only the first heap can be trimmed whole.
"""

import ctypes

import trio

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_LARGEST_REUSED = 12 << 20
_TRIM_EVERY = 5.0

_libc = ctypes.CDLL(None)
_IS_GLIBC = hasattr(_libc, "malloc_trim")


def use_one_heap() -> None:
    """Call it before any thread starts."""
    if _IS_GLIBC:
        _libc.mallopt(_M_ARENA_MAX, 1)
        # Otherwise a buffer that is freed goes back to the kernel, and the next one faults it in.
        _libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_REUSED)
        _libc.mallopt(_M_TRIM_THRESHOLD, 4 * _LARGEST_REUSED)


async def trim_for_ever() -> None:
    while _IS_GLIBC:
        await trio.sleep(_TRIM_EVERY)
        await trio.to_thread.run_sync(_libc.malloc_trim, ctypes.c_size_t(0))
