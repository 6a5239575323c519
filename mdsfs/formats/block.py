"""A range of a shard in memory, from which numpy reads a field of many samples at once."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from mdsfs.formats.model import Ints, Read

# Above this mean sample size, a few small reads for each cost less than reading them whole.
_LARGE_SAMPLE = 64 << 10


class Block:
    """The samples between these `bounds`. Offsets count from the start of the shard."""

    def __init__(self, read: Read, bounds: Ints) -> None:
        self._read = read
        self._start, self._size = int(bounds[0]), int(bounds[-1] - bounds[0])
        self._has_large_samples = self._size > _LARGE_SAMPLE * (len(bounds) - 1)
        self._content = b""

    def _load(self) -> bytes:
        self._content = self._content or self._read(self._start, self._size)
        return self._content

    def read(self, offset: int, size: int) -> bytes:
        if self._has_large_samples:
            return self._read(offset, size)
        return self._load()[offset - self._start : offset - self._start + size]

    def gather(self, offsets: Ints, dtype: str, count: int) -> NDArray[Any]:
        """Returns a row of `count` numbers for each offset. They must all lie within the block."""
        width = np.dtype(dtype).itemsize
        if not len(offsets) or not count:
            return np.empty((len(offsets), count), dtype)
        if self._has_large_samples:
            joined = b"".join(self._read(offset, width * count) for offset in offsets.tolist())
            return np.frombuffer(joined, dtype).reshape(-1, count)
        # Nothing in a shard is aligned, so this view has an overlapping row at every byte.
        shape = (self._size - width * count + 1, count)
        rows: NDArray[Any] = np.ndarray(shape, dtype, self._load(), strides=(1, width))
        return rows[offsets - self._start]
