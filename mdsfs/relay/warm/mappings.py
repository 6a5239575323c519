"""Maps shards into memory, so that the kernel can copy from them with no buffer in between.

Touching a mapped file that has shrunk, or whose disk fails, kills a process with SIGBUS. A system
call that is given such an address merely fails. So a mapping here is only a number for `writev`:
it is made without the `mmap` module, and no Python object can reach its bytes.
"""

import ctypes
import mmap
import os
import threading
import weakref

from mdsfs.memory import cgroup_memory_limit
from mdsfs.relay.warm.piece_map import LentShard

MAX_MAPPED_BYTES = 8 << 30
"""Mapped pages belong to the page cache, but they cost the relay 2 MiB of page tables a GiB."""
_SHARE_OF_MEMORY_LIMIT = 1 / 10
"""The OOM killer counts mapped pages against the relay, and cannot first free those that another
cgroup has read. They must weigh less than the fifth of the limit that the daemon adds to its own
score, or the relay would be killed in the daemon's place."""

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_MAP_FAILED = ctypes.c_void_p(-1).value


class Mapping:
    """A file stays mapped for as long as this object lives. It needs no open descriptor."""

    def __init__(self, fd: int, size: int) -> None:
        self.size = size
        self.address: int = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, fd, 0)
        if self.address == _MAP_FAILED:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        weakref.finalize(self, _libc.munmap, self.address, size)


class Mappings:
    """Keeps the shards mapped that are in use, since a page's first use costs a fault."""

    def __init__(self) -> None:
        self.mapped_bytes = 0
        self._share = cgroup_memory_limit() * _SHARE_OF_MEMORY_LIMIT
        self._lock = threading.Lock()
        self._kept: set[Mapping] = set()
        self._used: set[Mapping] = set()

    def of(self, shard: LentShard) -> Mapping | None:
        """Gives None if the shard cannot be mapped, or if too much is mapped already.

        Making room instead would unmap and map a shard for each piece of a very wide shuffle.
        """
        with self._lock:
            mapping: Mapping | None = shard.mapping()
            if mapping is None:
                if self.mapped_bytes + shard.size > min(MAX_MAPPED_BYTES, self._share):
                    return None
                try:
                    mapping = Mapping(shard.fd, shard.size)
                except OSError:  # Under `ulimit -v`, or on a filesystem that cannot map.
                    return None
                shard.mapping = weakref.ref(mapping)
                self.mapped_bytes += shard.size
                self._kept.add(mapping)
            self._used.add(mapping)
            return mapping

    def drop_unused(self) -> None:
        """Unmaps the shards that no push has used since the last call. That may take a while."""
        with self._lock:
            dropped, self._kept, self._used = self._kept, self._used, set()
            self.mapped_bytes = sum(mapping.size for mapping in self._kept)
        dropped.clear()
