"""Each sample's length in tokens and its start in `all.bin`, from the scan."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mdsfs.dataset.joined import Dataset
from mdsfs.formats.model import Ints, bounds_of
from mdsfs.scan.reader import Scan
from mdsfs.scan.token_columns import touched


@dataclass(frozen=True, slots=True)
class ScannedTokens:
    """One token column. A sample whose shard lacks the column has no tokens."""

    dataset: Dataset
    scan: Scan
    column: str
    dtype: np.dtype[Any]

    def lengths(self, start: int, stop: int) -> NDArray[Any]:
        parts = [sizes[rows] for _, sizes, rows in self._shards(start, stop)]
        return np.concatenate(parts) // self.dtype.itemsize

    def starts(self, start: int, stop: int) -> Ints:
        parts = [
            base + int(sizes[: rows.start].sum(dtype=np.int64)) + bounds_of(sizes[rows])[:-1]
            for base, sizes, rows in self._shards(start, stop)
        ]
        return np.concatenate(parts)

    def _shards(self, start: int, stop: int) -> Iterator[tuple[int, NDArray[np.uint32], slice]]:
        """Yields each shard's start in `all.bin`, its values' sizes, and the rows wanted."""
        firsts, bounds = self.dataset.firsts, self.scan.token_bounds[self.column]
        for shard in touched(firsts, start, stop - start):
            first, end = firsts[shard : shard + 2].tolist()
            has_tokens = bounds[shard] < bounds[shard + 1]
            found = self.scan.sizes(shard, self.column) if has_tokens else None
            sizes = found.value_sizes if found else np.zeros(end - first, np.uint32)
            yield int(bounds[shard]), sizes, slice(max(start - first, 0), stop - first)
