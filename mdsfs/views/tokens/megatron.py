"""`all.idx`: the index by which Megatron reads `all.bin`, computed for any offset.

    "MMIDIDX\\0\\0" | u64 1 | u8 dtype code | u64 N | u64 N+1
    i32 lengths[N], in tokens | i64 starts[N], in bytes | i64 documents[N+1]

Each sample is one sequence and one document.
"""

import struct
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import trio
from numpy.typing import NDArray

from mdsfs.dataset.joined import Dataset
from mdsfs.errors import DamagedError
from mdsfs.formats.model import Ints, bounds_of
from mdsfs.scan.file_format import Tokens
from mdsfs.scan.reader import Scan
from mdsfs.scan.token_columns import touched
from mdsfs.views.nodes import SizedFile

_HEADER = struct.Struct("<9sQBQQ")
_CODES = {"uint8": 1, "int8": 2, "int16": 3, "int32": 4, "int64": 5, "uint16": 8}


def declared_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Megatron has no uint32 or uint64. Ids that fit the signed type have the same bytes in it."""
    return dtype if dtype.name in _CODES else np.dtype(f"<i{dtype.itemsize}")


def why_no_index(dtype: np.dtype[Any], tokens: Tokens) -> str | None:
    declared = declared_dtype(dtype)
    if (tokens.largest or 0) > np.iinfo(declared).max:
        return f"Megatron has no {dtype}, and the largest id, {tokens.largest}, exceeds {declared}"
    if tokens.longest > np.iinfo(np.int32).max:
        return f"Megatron's lengths are int32, and one sample has {tokens.longest} tokens"
    return None


class MegatronIndex(SizedFile):
    def __init__(self, dataset: Dataset, scan: Scan, column: str, dtype: np.dtype[Any]) -> None:
        self._dataset = dataset
        self._scan = scan
        self._column = column
        self._itemsize = dtype.itemsize
        # The kernel sends reads in parallel, and each would take megabytes of memory.
        self._one_at_a_time = trio.CapacityLimiter(1)
        count = dataset.num_samples
        code = _CODES[declared_dtype(dtype).name]
        header = np.frombuffer(_HEADER.pack(b"MMIDIDX", 1, code, count, count + 1), np.uint8)
        self._sections: list[tuple[np.dtype[Any], int, Callable[[int, int], NDArray[Any]]]] = [
            (np.dtype("u1"), len(header), lambda start, stop: header[start:stop]),
            (np.dtype("<i4"), count, self._lengths),
            (np.dtype("<i8"), count, self._starts),
            (np.dtype("<i8"), count + 1, np.arange),
        ]

    def size_now(self) -> int:
        return sum(dtype.itemsize * count for dtype, count, _ in self._sections)

    async def read(self, offset: int, size: int) -> bytes:
        return await trio.to_thread.run_sync(
            self._make, offset, offset + size, limiter=self._one_at_a_time
        )

    def _make(self, start: int, stop: int) -> bytes:
        pieces = []
        for dtype, count, numbers in self._sections:
            width = dtype.itemsize
            low, high = max(start, 0), min(stop, width * count)
            if low < high:
                made = numbers(low // width, -(-high // width)).astype(dtype).tobytes()
                pieces.append(made[low % width :][: high - low])
            start, stop = start - width * count, stop - width * count
        return b"".join(pieces)

    def _lengths(self, start: int, stop: int) -> NDArray[Any]:
        parts = [sizes[rows] for _, sizes, rows in self._shards(start, stop)]
        return np.concatenate(parts) // self._itemsize

    def _starts(self, start: int, stop: int) -> Ints:
        parts = [
            base + int(sizes[: rows.start].sum(dtype=np.int64)) + bounds_of(sizes[rows])[:-1]
            for base, sizes, rows in self._shards(start, stop)
        ]
        return np.concatenate(parts)

    def _shards(self, start: int, stop: int) -> Iterator[tuple[int, NDArray[np.uint32], slice]]:
        """Yields each shard's start in `all.bin`, its values' sizes, and the rows wanted."""
        firsts, bounds = self._dataset.firsts, self._scan.token_bounds[self._column]
        for shard in touched(firsts, start, stop - start):
            first, end = firsts[shard : shard + 2].tolist()
            if bounds[shard] == bounds[shard + 1]:
                sizes = np.zeros(end - first, np.uint32)
            elif found := self._scan.sizes(shard, self._column):
                sizes = found.value_sizes
            else:
                raise DamagedError(f"the scan of shard {shard} is damaged: run `mdsfs scan` again")
            yield int(bounds[shard]), sizes, slice(max(start - first, 0), stop - first)
