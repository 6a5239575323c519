"""What every kind of input offers: blocks of records, which a worker process parses."""

import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import xxhash

from mdsfs.errors import MdsfsError

Record = dict[str, Any]

Advance = Callable[[int], None]
"""Reports how many more of an input's bytes have been read."""


class RecordError(MdsfsError):
    """A record cannot be converted. The message lacks the record's place, which the caller adds."""

    number = 0
    """The record's number in its block."""


@dataclass(frozen=True)
class Reading:
    """How a conversion wants its inputs to be read."""

    block_bytes: int
    columns: Collection[str] | None
    """The only columns that are needed, if that is known. An input may still give others."""
    for_map: bool
    """Whether the user's function will see the records, and so needs lists to be Python's."""


@dataclass
class Block:
    """Consecutive records. A block is sent to a worker, so it must be cheap to pickle."""

    count: int
    records: Callable[[], Iterator[Record | None]]
    """Yields `count` items, of which None stands for a blank line."""
    encodings: Mapping[str, str] = field(default_factory=dict)
    """The MDS encoding of each column, if the input declares them."""
    structs: Collection[tuple[str, ...]] = ()
    """The paths of the dictionaries whose fields are columns, such as `image.bytes`."""


class Member(Protocol):
    """A file or a folder of a mount, which a dataset may have only once."""

    @property
    def url(self) -> str: ...

    @property
    def identity(self) -> str:
        """The same under every name that we can tell to mean it. Datasets store its hash."""

    @property
    def version(self) -> str: ...


class Input(Protocol):
    name: str
    members: Sequence[Member]
    version: str
    """Changes when the content does."""
    size: int
    """In bytes, as stored. A span is a range of these, and has the records that begin in it."""
    can_split: bool
    """Whether a span can be read without reading all that comes before it."""
    typed_by: int
    """How many of the first records it takes to tell the columns' types."""

    def blocks(self, span: range, reading: Reading, advance: Advance) -> Iterator[Block]: ...

    def place(self, span: range, number: int) -> str:
        """Names the record that has this number within the span, for a message."""


def digest(content: object) -> str:
    """A short hash of strings and numbers, or of lists of them. It is part of the stored format."""
    return xxhash.xxh3_64_hexdigest(json.dumps(content).encode())
