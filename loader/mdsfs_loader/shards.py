"""A shard that the daemon has lent, with its table. `mdsfs/direct/tables.py` describes that."""

import mmap
import os
import weakref
from collections.abc import Sequence
from io import FileIO
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mdsfs_loader.memory import map_file, unmap

FIRST, COUNT, SIZE, PRESENT, DTYPE = range(5)
_SPARSE = 32
"""A reader that needs under one part in so many of a shard gains nothing by reading ahead."""


class LentShard:
    """It is unmapped and closed as soon as nothing refers to it."""

    def __init__(
        self, number: int, file: FileIO, version: tuple[int, int], table: Sequence[NDArray[Any]]
    ) -> None:
        self.fd, self._version = file.fileno(), version
        self.indexes, self.values, self.shapes, pieces, self._literal = table
        self.size = size = version[0]
        sources, starts, lengths = pieces.T.astype(np.int64, order="C")
        is_stored = sources == number
        # A faulty table must not have the kernel copy from anywhere else in this process.
        lengths *= starts + lengths <= np.where(is_stored, size, len(self._literal))
        bounds = np.concatenate([[0], lengths.cumsum()])
        firsts = self.values[..., FIRST].astype(np.int64)
        if (stops := firsts + self.values[..., COUNT]).max(initial=0) > len(pieces):
            raise ValueError("a table names pieces that it lacks")
        is_unsound = bounds.take(stops) - bounds.take(firsts) != self.values[..., SIZE]
        self.is_unsound = is_unsound.any(axis=1) if is_unsound.any() else None
        """The rows that have a malformed value, if there are any."""

        is_sparse = bounds[-1] < min(size // _SPARSE, len(pieces) * mmap.PAGESIZE)
        self.address = map_file(self.fd, size, is_sparse)
        weakref.finalize(self, _release, file, self.address, size).atexit = False
        self.vectors = np.empty((len(pieces), 2), np.int64)
        self.vectors[:, 0] = starts + np.where(is_stored, self.address, self._literal.ctypes.data)
        self.vectors[:, 1] = lengths
        self.vectors_address: int = self.vectors.ctypes.data
        kept = self.indexes, self.values, self.shapes, self.vectors, self._literal
        self.table_bytes = sum(array.nbytes for array in kept)

    def confirm(self) -> None:
        """Call this after reading. It raises if the shard changed before or during the read."""
        found = os.fstat(self.fd)
        if (found.st_size, found.st_mtime_ns) != self._version or not found.st_nlink:
            raise OSError("a shard has been evicted or altered")


def _release(file: FileIO, address: int, size: int) -> None:
    unmap(address, size)
    file.close()
