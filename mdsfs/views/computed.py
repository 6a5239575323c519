"""Files of numbers that are computed as they are read, since they can be gigabytes long."""

import io
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import trio
from numpy.typing import NDArray

from mdsfs.views.nodes import SizedFile

Numbers = Callable[[int, int], NDArray[Any]]
"""Returns the numbers `[start:stop]` of an array. It is called in a thread."""


class Section(NamedTuple):
    dtype: np.dtype[Any]
    length: int
    numbers: Numbers


class ComputedFile(SizedFile):
    """A header, and then arrays end to end."""

    def __init__(self, header: bytes, sections: Sequence[Section]) -> None:
        head = np.frombuffer(header, np.uint8)
        self._sections = [Section(head.dtype, len(head), lambda a, b: head[a:b]), *sections]
        # The kernel sends reads in parallel, and each would take megabytes of memory.
        self._one_at_a_time = trio.CapacityLimiter(1)

    def size_now(self) -> int:
        return sum(dtype.itemsize * length for dtype, length, _ in self._sections)

    async def read(self, offset: int, size: int) -> bytes:
        return await trio.to_thread.run_sync(
            self._make, offset, offset + size, limiter=self._one_at_a_time
        )

    def _make(self, start: int, stop: int) -> bytes:
        parts = []
        for dtype, length, numbers in self._sections:
            width = dtype.itemsize
            low, high = max(start, 0), min(stop, width * length)
            if low < high:
                made = numbers(low // width, -(-high // width)).astype(dtype).tobytes()
                parts.append(made[low % width :][: high - low])
            start, stop = start - width * length, stop - width * length
        return b"".join(parts)


def int64_npy(length: int, numbers: Numbers) -> ComputedFile:
    header, dtype = io.BytesIO(), np.dtype("<i8")
    np.lib.format.write_array_header_1_0(
        header, {"descr": dtype.str, "fortran_order": False, "shape": (length,)}
    )
    return ComputedFile(header.getvalue(), [Section(dtype, length, numbers)])
