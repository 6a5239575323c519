"""How the rest of mdsfs sees an index, a shard and a value, whatever the format.

A *raw shard* is a shard as the cache holds it: decompressed, and laid out as in `framing`.
A *stored value* is the bytes that one column of one sample has in it.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from mdsfs.formats.facts import Facts, TokenizerFacts

Ints = NDArray[np.int64]

Read = Callable[[int, int], bytes]
"""`read(offset, size)` returns exactly `size` bytes of a raw shard."""

Unpacked = tuple[int, Iterator[bytes]]
"""The size of a raw shard, and its bytes in order."""

Shapes = tuple[Ints, Ints]
"""The rows of some arrays that have one number of axes, and their shapes: `[N]`, `[N, axes]`."""

JoinedRows = Callable[[int, int, range], tuple[bytes, NDArray[np.uint32]]]
"""`joined_rows(join, shard, rows)` fetches samples of a joined dataset, with their N+1 bounds."""

UNCOMPRESSED = "none"

MALFORMED = 0xFFFF_FFFF
"""The size that a `ColumnTable` gives to a file that cannot be made from its stored value.

An absent value has it as the size in `values/`, and 0 as the size in `samples/`.
"""


@dataclass(frozen=True, slots=True)
class Outline:
    """How a stored value maps to its files.

    The file in `values/` is `stored[skip:]`. The file in `samples/` is `header + stored[skip:]`,
    unless `header` is None: then `Encoding.render` must make it from the whole value.
    """

    skip: int
    header: bytes | None


class Encoding(Protocol):
    """Turns the stored values of one column into files. Its methods raise `MalformedError`."""

    name: str
    """The encoding's name in the index."""
    extension: str
    """The extension of the file in `samples/`, without the dot."""
    is_array: bool
    is_nullable: bool
    """Whether single values may be absent."""
    dtype: np.dtype[Any] | None
    """The dtype of a number or of an array's elements, if the index fixes it."""
    shape: tuple[int, ...] | None
    """The shape of every value, if the index fixes it. A number has the shape `()`."""
    value_size: int | None
    """The size of every file in `values/`, if the index fixes it."""
    file_size: int | None
    """The size of every file in `samples/`, if the index fixes it."""
    max_growth: int | None
    """How much longer than its stored value a file in `samples/` can be, if there is a bound."""

    def outline(self, read: Read, start: int, size: int) -> Outline:
        """Checks the value that is stored at `start`, and reads only its header to do so."""

    def render(self, stored: bytes) -> bytes:
        """Returns the whole file in `samples/`."""

    def to_json(self, stored: bytes) -> bytes:
        """Returns the value as it appears in a file in `rows/`."""


@dataclass(frozen=True, slots=True)
class Column:
    name: str
    encoding: Encoding


@dataclass(frozen=True, slots=True)
class ColumnTable:
    """Where one column's values lie in one shard. Each array has an element for each sample."""

    starts: NDArray[np.uint32]
    """The offset in the raw shard of the bytes of the file in `values/`."""
    value_sizes: NDArray[np.uint32]
    """The size of the file in `values/`, or `MALFORMED`."""
    file_sizes: NDArray[np.uint32]
    """The size of the file in `samples/`, or `MALFORMED`."""
    dtypes: NDArray[np.uint8] | None = None
    """`ord(dtype.char)` of each array, if the index does not fix the column's dtype."""
    flat_dtype: np.dtype[Any] | None = None
    """Set if the values store their shapes, and all have one axis and this dtype."""
    shapes: Sequence[Shapes] = ()
    """The stored shapes, in order of row. An array of one axis is left out: its size tells it."""
    fixed_shape: tuple[int, ...] | None = None
    """The shape of every value, if this shard's entry in the index fixes it."""

    def absent(self, rows: Ints | slice) -> NDArray[np.bool_]:
        return is_absent(self.value_sizes[rows], self.file_sizes[rows])


@dataclass(frozen=True, slots=True)
class ShardTable:
    """Where every value of a shard lies, for work on many samples at once."""

    columns: Mapping[str, ColumnTable]

    @property
    def nbytes(self) -> int:
        """An array that is shared counts once."""
        arrays = (a for c in self.columns.values() for a in (c.starts, c.value_sizes, c.file_sizes))
        shapes = sum(a.nbytes for c in self.columns.values() for group in c.shapes for a in group)
        return sum({id(array): array.nbytes for array in arrays}.values()) + shapes


class Schema(Protocol):
    """Finds the values in the shards that have these columns. Its methods raise `DamagedError`."""

    columns: Sequence[Column]

    def offsets(self, read: Read, shard: "ShardEntry") -> NDArray[np.uint32]:
        """Checks the shard's header, and returns the N+1 offsets that bound its N samples."""

    def locate(self, read: Read, row: int) -> Sequence[tuple[int, int]]:
        """Returns the start and size of each stored value of one sample, in column order.

        The shard must have been checked by `offsets`. This runs for every sample file that is read.
        """

    def table(self, read: Read, shard: "ShardEntry") -> ShardTable:
        """Checks the whole shard's structure, reading forward a few megabytes at a time."""


@dataclass(frozen=True, slots=True)
class StoredFile:
    """One form of a shard, compressed or raw, as a file in the store."""

    name: str
    """A path relative to the source, which never leads outside it."""
    size: int | None
    hashes: Mapping[str, str]
    compression: str | None
    """None only if the file is the raw shard itself. `UNCOMPRESSED` is for a file to convert."""
    other_size: int | None = None
    """A size that the file may have instead. Older LitData left the header out of its count."""


@dataclass(frozen=True, slots=True)
class Incoming:
    """A stored file as it arrives."""

    form: StoredFile
    chunks: Iterator[bytes]
    progress: Callable[[], None] = lambda: None
    """To be called often during long work that neither takes chunks nor gives any bytes."""
    joined_rows: JoinedRows | None = None


@dataclass(frozen=True, slots=True)
class ShardEntry:
    """What an index says about one shard."""

    samples: int
    raw_size: int
    raw_hashes: Mapping[str, str]
    forms: Sequence[StoredFile]
    """The files that hold the shard, the compressed one first. Any one of them is enough."""
    schema: Schema
    unpack: Callable[[Incoming], Unpacked] | None = None
    """Makes the raw shard from a stored file, where decompressing it is not enough.

    `raw_size` is then only an estimate, so give the schema an entry with the size that this finds.
    """


@dataclass(frozen=True, slots=True)
class Settings:
    """What a format's parser needs besides the index."""

    json_columns: frozenset[str]
    """The columns that --column-dtype asks for as JSON."""
    named_columns: frozenset[str]
    """All the columns that --column-dtype names."""
    secrets: Callable[[], tuple[bytes, str]]
    """Returns the content of the key file and the password. Only an encrypted dataset calls it."""


@dataclass(frozen=True, slots=True)
class Index:
    """A parsed index. Each array has an element for each shard."""

    format: str
    samples: Ints
    raw_sizes: Ints
    stored_sizes: Ints
    """The size of each shard's first form, or -1 if the index does not give it."""
    schemas: Sequence[Schema]
    schema_numbers: Ints
    entry: Callable[[int], ShardEntry]
    names: Callable[[], list[str]]
    """Lists each shard's file name. For a shard with two forms, it is the raw form's."""
    stated_sizes: Ints
    """Each shard's size exactly as the index states it, whatever that size counts."""
    token_counts: Ints | None = None
    """The tokens in each shard, if the dataset is one token column and the index counts them."""
    is_encrypted: bool = False
    exact_raw_sizes: bool = True
    """False if `raw_sizes` are estimates, which may be far too low: see `ShardEntry.unpack`.

    Where it is true, a LitData shard may still be larger by the size of its header.
    """
    conversions: Mapping[str, str] = field(default_factory=dict)
    """The type of each column whose bytes in a raw shard depend on more than the index itself.

    Two mounts can share a cached shard or a scan only if they agree on these.
    """
    variant: str = ""
    """A dash and a hash of `conversions`, if there are any, to end the name of a cached shard."""
    content_hash: str | None = None
    """A hash of the shards' own hashes, which is the same for a copy. None if one has no hash."""
    facts: Facts = field(default_factory=Facts)
    paths: Callable[[], Iterator[str]] | None = None
    """With --files, it lists each sample's `path`."""

    @property
    def tokenizer(self) -> TokenizerFacts | None:
        return self.facts.tokenizer


def is_absent(value_sizes: NDArray[np.uint32], file_sizes: NDArray[np.uint32]) -> NDArray[np.bool_]:
    absent: NDArray[np.bool_] = (value_sizes == MALFORMED) & (file_sizes == 0)
    return absent


def bounds_of(sizes: NDArray[np.integer[Any]]) -> Ints:
    """Returns the N+1 offsets that bound N items of these sizes when they lie end to end."""
    bounds = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, dtype=np.int64, out=bounds[1:])
    return bounds
