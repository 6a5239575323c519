"""Token columns, and one shard's values of such a column as a single run of bytes."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mdsfs.formats.model import Column, Encoding, Ints, Read, Schema
from mdsfs.shards.spans import read_spans


def token_dtypes(columns: Iterable[Column]) -> dict[str, np.dtype[Any]]:
    """The columns that hold arrays of one integer type."""
    dtypes = {column.name: column.encoding.dtype for column in columns if column.encoding.is_array}
    return {name: d for name, d in dtypes.items() if d is not None and d.kind in "iu"}


def encoding_in(schema: Schema, name: str) -> Encoding | None:
    """None if the shard lacks the column. Sources may differ in whether they fix its size."""
    return next((column.encoding for column in schema.columns if column.name == name), None)


def touched(bounds: Ints, offset: int, size: int) -> range:
    """From the piece that holds the first of these bytes to the one that holds the last."""
    first, stop = bounds.searchsorted((offset, offset + size - 1), "right").tolist()
    return range(first - 1, stop)


@dataclass(frozen=True, slots=True)
class Run:
    bounds: Ints
    """Of the values in the run."""
    starts: NDArray[np.uint32]
    """Of the values in the raw shard."""

    @property
    def size(self) -> int:
        return int(self.bounds[-1])

    @property
    def nbytes(self) -> int:
        return self.bounds.nbytes + self.starts.nbytes

    def read(self, read: Read, offset: int, size: int) -> bytes:
        rows = touched(self.bounds, offset, size)
        bounds = self.bounds[rows.start : rows.stop + 1]
        wanted = bounds.clip(offset, offset + size)
        starts = self.starts[rows.start : rows.stop] + (wanted[:-1] - bounds[:-1])
        return read_spans(read, starts, wanted[1:] - wanted[:-1])
