"""A file of JSON: JSON Lines, an array of records, or objects that span lines."""

import json
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from itertools import chain

from mdsfs.convert.inputs import json_lines
from mdsfs.convert.inputs.json_lines import block_of_lines, parse, whole_lines
from mdsfs.convert.inputs.json_values import JsonValues
from mdsfs.convert.inputs.model import Advance, Block, Reading, RecordError
from mdsfs.convert.inputs.stored_file import OneFile
from mdsfs.convert.inputs.streams import Chunks, content, is_compressed, peek
from mdsfs.convert.inputs.unread import refuse_unread
from mdsfs.errors import DatasetError
from mdsfs.formats.facts import TOKEN_COLUMN

_BLANK = re.compile(rb"(?:\s|\xef\xbb\xbf)*")
_promises_lines = re.compile(r"\.(jsonl|ndjson|jsonlines)\b", re.IGNORECASE).search


class JsonFile(OneFile):
    _unit = "line"

    @cached_property
    def can_split(self) -> bool:
        if is_compressed(self._file):
            return False
        with suppress(RecordError):
            return _first_line(self._file.chunks())[0] is not None
        return False

    def blocks(self, span: range, reading: Reading, advance: Advance) -> Iterator[Block]:
        if span == range(self.size):
            runs = self._whole_file(content(self._file, advance), reading)
        else:
            lines = range(self._line_start(span.start), self._line_start(span.stop))
            runs = whole_lines(self._file.chunks(lines, advance), reading.block_bytes)
        return map(block_of_lines, filter(None, runs))

    def place(self, span: range, number: int) -> str:
        before = self._file.chunks(range(self._line_start(span.start))) if span.start else ()
        number += sum(chunk.count(b"\n") for chunk in before)
        return f"{self.name}, {self._unit} {number + 1}"

    def _whole_file(self, chunks: Chunks, reading: Reading) -> Iterator[bytes]:
        head, chunks = peek(chunks)
        refuse_unread(self.name, head)
        # Whoever maps a document, or names its fields, knows what it holds.
        may_be_wrapper = not reading.for_map and reading.columns is None
        first, is_alone, chunks = _first_line(chunks)
        if first is not None:
            if is_alone and may_be_wrapper and not _promises_lines(self._file.name):
                self._refuse_wrapper(first)
            return whole_lines(chunks, reading.block_bytes)
        self._unit = "record"
        values = JsonValues(chunks)
        lines = values.lines()
        if may_be_wrapper and not values.is_array:
            lines = self._unless_wrapper(lines)
        return _gathered(lines, reading.block_bytes)

    def _unless_wrapper(self, lines: Iterator[bytes]) -> Iterator[bytes]:
        yield (first := next(lines))
        if (second := next(lines, None)) is None:
            return self._refuse_wrapper(first)
        yield from chain([second], lines)

    def _refuse_wrapper(self, text: bytes) -> None:
        if remedy := _wrapper_remedy(parse(text)):
            raise DatasetError(
                f"{self.name} is one JSON object that seems to hold all the records. {remedy}, "
                "or yield them from --map. If it is one record, name its fields with --columns"
            )

    def _line_start(self, offset: int) -> int:
        """Where the first line begins that does not begin before `offset`."""
        if 0 < offset < self.size:
            for chunk in self._file.chunks(range(offset - 1, self.size)):
                if (end := chunk.find(b"\n")) >= 0:
                    return offset + end
                offset += len(chunk)
        return min(offset, self.size)


def _first_line(chunks: Chunks) -> tuple[bytes | None, bool, Chunks]:
    """Returns the first line of JSON Lines or else None, whether it is alone, and all chunks."""
    head, start, end, is_alone = bytearray(), 0, 0, True
    for chunk in chunks:
        head += chunk
        start = _after_blanks(head, start)
        end = end or head.find(b"\n", max(start, len(head) - len(chunk))) + 1
        is_followed = end and _after_blanks(head, end) < len(head)
        if is_followed or head.startswith(b"[", start) or len(head) > json_lines.MAX_RECORD_BYTES:
            is_alone = False
            break
    line, chunks = bytes(head[start : end or None]), chain([bytes(head)], chunks)
    if not line.startswith((b"{", b"[")):
        return line, False, chunks
    with suppress(RecordError):
        if line.startswith(b"{") and parse(line) is not None:
            return line, is_alone, chunks
    return None, is_alone, chunks


def _after_blanks(text: bytearray, start: int) -> int:
    return found.end() if (found := _BLANK.match(text, start)) else start


def _gathered(lines: Iterator[bytes], size: int) -> Iterator[bytes]:
    run = bytearray()
    try:
        for line in lines:
            run += line
            if len(run) >= size:
                yield bytes(run)
                run.clear()
    except RecordError:
        # The caller counts the records that it got, to name the one at fault.
        yield bytes(run)
        raise
    yield bytes(run)


def _wrapper_remedy(document: object) -> str | None:
    """Tells how to get the records, if a file's only object seems to hold them all."""
    assert isinstance(document, dict)
    if path := _path_of_records(document):
        return f"To get them, run `jq -c {shlex.quote(f'.{path}[]')}` on it"
    values = document.values()
    if values and all(isinstance(value, dict | list) for value in values):
        is_one_record = any(map(_is_conversation, values)) or TOKEN_COLUMN in document
        return None if is_one_record else "Save them as JSON Lines, or as an array of objects"
    return None


def _path_of_records(value: object) -> str | None:
    """The way, as jq spells it, to the first list of objects that is not a conversation."""
    if isinstance(value, list):
        return "" if value and isinstance(value[0], dict) and not _is_conversation(value) else None
    for name, inner in value.items() if isinstance(value, dict) else ():
        if (rest := _path_of_records(inner)) is not None:
            return (name if name.isidentifier() else json.dumps(name)) + f".{rest}" * bool(rest)
    return None


def _is_conversation(value: object) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and ("role" in first or first.keys() >= {"from", "value"})
