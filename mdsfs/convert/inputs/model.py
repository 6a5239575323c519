"""What every kind of input offers: blocks of records, which a worker process parses."""

import json
from collections.abc import Callable, Collection, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

import xxhash

from mdsfs.errors import MdsfsError

if TYPE_CHECKING:
    from mdsfs.convert.inputs.stored_file import InputFile

Record = dict[str, Any]

Advance = Callable[[int], None]
"""Reports how many more of an input's bytes have been read."""


class RecordError(MdsfsError):
    """A record cannot be converted. The message lacks the record's place, which the caller adds."""

    number = 0
    """The record's number in its block."""


class Mended(Record):
    """A record in which half of a surrogate pair, which UTF-8 cannot hold, was replaced."""


@dataclass(frozen=True)
class Hints:
    """What the command line says of inputs that do not describe themselves."""

    tokens: str | None = None
    """The dtype of flat tokens."""
    eos: int | None = None
    """The id that ends the documents of flat tokens, or of Megatron's files."""
    as_text: tuple[str, ...] = ()
    """The columns of a CSV file that are text, whatever they look like."""
    quotes: str | None = None


@dataclass(frozen=True)
class Reading:
    """How a conversion wants its inputs to be read."""

    block_bytes: int
    columns: Collection[str] | None
    """The only columns that are needed, if that is known. An input may still give others."""
    for_map: bool
    """Whether the user's function will see the records, and so needs lists to be Python's."""

    @property
    def plain_block_bytes(self) -> int:
        """For bytes that are copied and not parsed, where a call costs more than its block."""
        return self.block_bytes * (1 if self.for_map else 8)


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
    is_small: bool = False
    """Whether all its records may be held at once, and cost little to read a second time."""
    files: Sequence["InputFile"] = ()
    """The local files in which its extents lie."""
    leaving: Callable[[Container[str]], Iterator[Record]] | None = None
    """As `records`, but a value in one of these columns may be an `Extent`."""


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
    typed_by: int
    """How many of the first records it takes to tell the columns' types."""

    @property
    def can_split(self) -> bool:
        """Whether a span can be read without all that comes before it. It may cost a request."""

    def blocks(self, span: range, reading: Reading, advance: Advance) -> Iterator[Block]: ...

    def place(self, span: range, number: int) -> str:
        """Names the record that has this number within the span, for a message."""


def digest(content: object) -> str:
    """A short hash of strings and numbers, or of lists of them. It is part of the stored format."""
    return xxhash.xxh3_64_hexdigest(json.dumps(content).encode())
