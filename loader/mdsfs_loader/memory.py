"""Maps shards, and has the kernel copy pieces of them.

A shard can be emptied at any time, and touching its mapping would then kill the process with
SIGBUS. So only the kernel touches it, in `process_vm_writev`, which merely copies less. That call
also takes 1,024 pieces at once, and holds no GIL. `process_vm_readv` would be half as fast, since
it pins the pages of each piece, and this way round only the target's are pinned.
"""

import ctypes
import mmap
import os
import weakref
from contextlib import suppress
from ctypes import c_int, c_long, c_size_t, c_ssize_t, c_void_p
from functools import cache

import numpy as np
from numpy.typing import NDArray

VECTOR_BYTES = 16
"""A vector is a `struct iovec`: an address and a length, which are two int64s."""
_MAX_VECTORS = 1024
_MAP_FAILED = c_void_p(-1).value
_Vector = c_size_t * 2
_SMALLEST_IN_BUFFER, _BUFFER_BYTES, _BUFFERS = 256 << 10, 4 << 20, 8
_HUGE_PAGE = 2 << 20

# Python's own mmap would use up a second descriptor, and does not tell its address.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = c_void_p, c_size_t, c_int, c_int, c_int, c_long
_libc.mmap.restype = c_void_p
_libc.munmap.argtypes = c_void_p, c_size_t
_libc.madvise.argtypes = c_void_p, c_size_t, c_int
_writev = _libc.process_vm_writev
_writev.argtypes = c_int, c_void_p, c_size_t, c_void_p, c_size_t, c_size_t
_writev.restype = c_ssize_t


def map_file(fd: int, size: int, is_sparse: bool) -> int:
    """Returns its address. With `is_sparse`, the disk reads only the pages that are copied.

    MADV_HUGEPAGE would make mapping cheaper, but it reads 2 MiB at each miss even when memory is
    short, and so could stall a job.
    """
    address: int = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, fd, 0)
    if address == _MAP_FAILED:
        raise OSError(ctypes.get_errno(), "a shard cannot be mapped")
    if is_sparse:
        _libc.madvise(address, size, mmap.MADV_RANDOM)
    return address


def unmap(address: int, size: int) -> None:
    _libc.munmap(address, size)


def gather(vectors: int, count: int, size: int) -> NDArray[np.uint8]:
    """Returns the bytes of the `count` vectors at that address, whose lengths add up to `size`."""
    content, done = _empty(size), 0
    if size:
        target, pid = ctypes.addressof(ctypes.c_char.from_buffer(content.data)), os.getpid()
        for first in range(0, count, _MAX_VECTORS):
            part, rest = min(count - first, _MAX_VECTORS), _Vector(target + done, size - done)
            if (copied := _writev(pid, vectors + first * VECTOR_BYTES, part, rest, 1, 0)) < 0:
                raise OSError(ctypes.get_errno(), "a shard cannot be copied")
            done += copied
    if done != size:
        raise OSError("a shard cannot be read, or is shorter than it was")
    return content


def _empty(size: int) -> NDArray[np.uint8]:
    """Lends one of a few buffers of huge pages, until nothing refers to the array or a view of it.

    Pinning small pages makes the copy take 40% longer.
    """
    if _SMALLEST_IN_BUFFER <= size <= _BUFFER_BYTES:
        with suppress(IndexError):  # The loop has kept them all.
            buffer = _free_buffers().pop()
            content = np.frombuffer(buffer, np.uint8, size)
            weakref.finalize(content, _free_buffers().append, buffer).atexit = False
            return content
    return np.empty(size, np.uint8)


@cache
def _free_buffers() -> list[memoryview]:
    memory = np.empty(_BUFFERS * _BUFFER_BYTES + _HUGE_PAGE, np.uint8)  # numpy asks for huge pages.
    aligned = memory[-memory.ctypes.data % _HUGE_PAGE :].data
    return [aligned[n * _BUFFER_BYTES :][:_BUFFER_BYTES] for n in range(_BUFFERS)]


def check_allowed() -> None:
    """Raises OSError if a sandbox forbids the copying."""
    vector = _Vector()
    vector[:] = [ctypes.addressof(vector), 1]
    gather(vector[0], 1, 1)
