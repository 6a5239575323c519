"""What the rest of mdsfs knows of an index, a shard and a value, whatever the format."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]

Read = Callable[[int, int], bytes]
"""Gives exactly `size` bytes at `offset` of a raw shard: `read(offset, size)`."""

Unpack = Callable[[Iterator[bytes]], tuple[int, Iterator[bytes]]]
"""From a stored file's chunks, the raw shard's size and then its bytes, as `decompress` gives."""

MALFORMED = 0xFFFF_FFFF
"""Stands for a size in a `ColumnTable` where the file cannot be made."""


@dataclass(frozen=True, slots=True)
class Outline:
    """A value's files, as far as the start of its stored bytes tells.

    The file in `values/` is `stored[skip:]`. The file in `samples/` is `header + stored[skip:]`,
    unless `header` is None: then `Encoding.render` must make it from the whole value.
    """

    skip: int
    header: bytes | None


class Encoding(Protocol):
    """How one column's stored bytes become files. Methods raise `MalformedError`."""

    @property
    def name(self) -> str:
        """As the index spells it."""

    @property
    def extension(self) -> str:
        """Of the file in `samples/`, without the dot."""

    @property
    def is_array(self) -> bool: ...

    @property
    def dtype(self) -> np.dtype[Any] | None:
        """Of an array's elements or of a number, where the index fixes it."""

    @property
    def shape(self) -> tuple[int, ...] | None:
        """Where the index fixes it; `()` for a number."""

    @property
    def value_size(self) -> int | None:
        """The size of every file in `values/`, where the index fixes it."""

    @property
    def file_size(self) -> int | None:
        """The size of every file in `samples/`, where the index fixes it."""

    @property
    def max_growth(self) -> int | None:
        """At most how many bytes longer a `samples/` file is than its stored value, if bounded."""

    def outline(self, read: Read, start: int, size: int) -> Outline:
        """Check the value stored at `start`, reading no more of it than its own header."""

    def render(self, stored: bytes) -> bytes:
        """The whole file in `samples/`."""

    def to_json(self, stored: bytes) -> bytes:
        """The value as it stands in a file in `rows/`."""


@dataclass(frozen=True, slots=True)
class Column:
    name: str
    encoding: Encoding


@dataclass(frozen=True, slots=True)
class ColumnTable:
    """One column of one shard, with an element for each sample."""

    starts: NDArray[np.uint32]
    """Where in the raw shard the bytes of the `values/` file begin."""
    value_sizes: NDArray[np.uint32]
    """Of the file in `values/`, or `MALFORMED`."""
    file_sizes: NDArray[np.uint32]
    """Of the file in `samples/`, or `MALFORMED`."""
    dtypes: NDArray[np.uint8] | None = None
    """`ord(dtype.char)` of each array, where the index does not fix the column's dtype."""


@dataclass(frozen=True, slots=True)
class ShardTable:
    """Where every value of a shard lies, for work on many samples at once."""

    columns: Mapping[str, ColumnTable]

    @property
    def nbytes(self) -> int:
        return sum(3 * column.starts.nbytes for column in self.columns.values())


class Schema(Protocol):
    """A shard's columns and framing. Shards that agree share one. Methods raise `DamagedError`."""

    @property
    def columns(self) -> Sequence[Column]: ...

    def offsets(self, read: Read, shard: "ShardEntry") -> NDArray[np.uint32]:
        """Check all that precedes the samples, and give the N+1 bounds of the N samples."""

    def locate(self, read: Read, row: int) -> Sequence[tuple[int, int]]:
        """The start and size of each stored value of one sample, in column order.

        The shard has passed `offsets`. This is the hot path of a file a sample.
        """

    def table(self, read: Read, shard: "ShardEntry") -> ShardTable:
        """Check the whole structure, reading forward a few megabytes at a time."""


@dataclass(frozen=True, slots=True)
class StoredFile:
    """One form in which a store may hold a shard."""

    name: str
    """Relative to the source, and never outside it."""
    size: int | None
    hashes: Mapping[str, str]
    compression: str | None


@dataclass(frozen=True, slots=True)
class ShardEntry:
    """What an index says of one shard."""

    samples: int
    raw_size: int
    raw_hashes: Mapping[str, str]
    forms: Sequence[StoredFile]
    """The compressed form first. Any one is enough."""
    schema: Schema
    unpack: Unpack | None = None
    """Set where the index does not give the raw size, so that `raw_size` is only an estimate.

    It stands in for `decompress`. The schema must be given an entry with the size that it found.
    """


@dataclass(frozen=True, slots=True)
class Index:
    """A parsed index. The arrays have an element for each shard."""

    format: str
    samples: Ints
    raw_sizes: Ints
    stored_sizes: Ints
    """Of each shard's first form, or -1 where the index does not say."""
    schemas: Sequence[Schema]
    schema_numbers: Ints
    entry: Callable[[int], ShardEntry]
    exact_raw_sizes: bool = True
    """False if `raw_sizes` are only estimates, and no bound: see `ShardEntry.unpack`."""


def bounds_of(sizes: NDArray[np.integer[Any]]) -> Ints:
    """Where each of some pieces starts when they are laid end to end, and where the last ends."""
    bounds = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, dtype=np.int64, out=bounds[1:])
    return bounds
