"""Divides the inputs into sections, the units of work that --part shares out.

A section's samples fill shards one after another, and no shard has samples of two sections.
Sections depend only on the inputs' sizes and on --shard-size, so the shards' bytes are the same
however the work is shared. How they are cut is part of the format of an unfinished conversion.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import cast

from mdsfs.convert.inputs.model import Advance, Block, Input, Reading, Record, RecordError, digest
from mdsfs.convert.inputs.stored_file import InputFile
from mdsfs.errors import DatasetError
from mdsfs.formats.arrow_columns import partition_values

log = logging.getLogger(__name__)

SHARDS_PER_SECTION = 8
"""A section's last shard is short. More shards would hide that, and fewer would suit more parts."""

Unchecked = tuple[int, int, str]
"""A span's number, and the size and hash of the bytes that were read before its file's checksum."""


@dataclass(frozen=True)
class PlacedBlock:
    block: Block
    position: int
    """The number of its first record in the section. Blank lines count."""
    source: Input
    span: range
    span_number: int
    in_span: int
    unchecked: Unchecked | None

    def place(self, numbers: range | None = None) -> str:
        """Names these records of the block, or all of them."""
        numbers = numbers or range(self.block.count)
        ends = (self.source.place(self.span, self.in_span + n) for n in (numbers[0], numbers[-1]))
        return " to ".join(dict.fromkeys(ends)).replace(f" to {self.source.name}, ", " to ")

    @contextmanager
    def locating(self) -> Iterator[None]:
        """Adds its record's place to a worker's error."""
        try:
            yield
        except RecordError as error:
            place = self.source.place(self.span, self.in_span + error.number)
            raise DatasetError(f"{place}: {error}.") from None


@dataclass(frozen=True)
class Section:
    spans: Sequence[tuple[Input, range]]

    @property
    def size(self) -> int:
        return sum(len(span) for _, span in self.spans)

    @property
    def is_downloaded(self) -> bool:
        """Whether it has all of a file that is not on this machine."""
        return any(len(span) == i.size and not i.name.startswith("/") for i, span in self.spans)

    @property
    def version(self) -> str:
        return digest([(i.name, i.version, span.start, span.stop) for i, span in self.spans])

    def blocks(
        self, reading: Reading, advance: Advance = lambda size: None
    ) -> Iterator[PlacedBlock]:
        position = 0
        for number, (source, span) in enumerate(self.spans):
            in_span, partitions = 0, _partitions(source)
            try:
                for block in source.blocks(span, reading, advance):
                    if partitions:
                        block.records = partial(_with_fields, partitions, block.records)
                        block.leaving = None
                    place = position + in_span, source, span, number, in_span
                    yield PlacedBlock(block, *place, self._unchecked(number))
                    in_span += block.count
            except RecordError as error:
                raise DatasetError(f"{source.place(span, in_span)}: {error}.") from None
            position += in_span

    def confirms(self, unchecked: Unchecked) -> bool:
        """Whether an earlier run got the file's true bytes. It downloads the whole file."""
        number, size, hashed = unchecked
        file = cast("InputFile", self.spans[number][0].members[0])
        log.warning("downloading %r to check the shards that the last run made of it", file.url)
        return file.begins_with(size, hashed)

    def _unchecked(self, number: int) -> Unchecked | None:
        source, span = self.spans[number]
        if len(span) == source.size and isinstance(file := source.members[0], InputFile):
            found = file.access.unchecked.get(file.url)
            return found and (number, *found)
        return None


def _partitions(source: Input) -> Record:
    """The fields that the folders of a file of records name, as in `label=en/0.jsonl`."""
    file = source.members[0]
    if isinstance(file, InputFile) and file.url == source.name:
        return partition_values(file.path)
    return {}


def _with_fields(
    fields: Record, records: Callable[[], Iterator[Record | None]]
) -> Iterator[Record | None]:
    return (None if record is None else fields | record for record in records())


def cut_sections(inputs: Sequence[Input], shard_size: int) -> list[Section]:
    """Large inputs are cut evenly, and small ones are gathered until they fill a section."""
    full = SHARDS_PER_SECTION * shard_size
    sections, spans, size = [], list[tuple[Input, range]](), 0
    for source in inputs:
        pieces = source.size // full if source.size >= 2 * full and source.can_split else 1
        for start, stop in pairwise(source.size * n // pieces for n in range(pieces + 1)):
            spans.append((source, range(start, stop)))
            size += stop - start
            if size >= full:
                sections.append(Section(spans))
                spans, size = [], 0
    return [*sections, Section(spans)] if spans else sections
