"""A file of JSON Lines, plain or compressed."""

import json
from codecs import BOM_UTF8
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

import msgspec
import numpy as np
import zstandard

from mdsfs.convert.inputs.model import Advance, Block, Member, Reading, Record, RecordError
from mdsfs.errors import DamagedError
from mdsfs.formats.compression import CODECS

if TYPE_CHECKING:
    from mdsfs.convert.inputs.stored_file import InputFile

MAX_LINE_BYTES = 64 << 20
COMPRESSED = (".gz", ".zst", ".zstd")

_REMEDY = "Each line must be one JSON object, in UTF-8; for a JSON array, use `jq -c '.[]'`"
# zstandard cannot limit the output of one call, so it is given little input at a time.
_ZSTD_INPUT_BYTES = 4 << 10
_ZSTD_OUTPUT_BYTES = 1 << 20


class JsonLines:
    typed_by = 1000

    def __init__(self, file: "InputFile") -> None:
        self._file = file
        self.members: Sequence[Member] = [file]
        self.name, self.version, self.size = file.url, file.version, file.size
        self._is_compressed = file.name.lower().endswith(COMPRESSED)
        self.can_split = not self._is_compressed

    def blocks(self, span: range, reading: Reading, advance: Advance) -> Iterator[Block]:
        def stored() -> Iterator[bytes]:
            lines = range(self._line_start(span.start), self._line_start(span.stop))
            for chunk in self._file.chunks(None if span == range(self.size) else lines):
                advance(len(chunk))
                yield chunk

        chunks = stored()
        if self._is_compressed:
            is_gzip = self._file.name.lower().endswith(".gz")
            chunks = CODECS["gz"](chunks, 0) if is_gzip else _unzstd(chunks)
        try:
            for lines in _whole_lines(chunks, reading.block_bytes):
                # numpy counts several times as fast as `bytes.count`.
                count = np.count_nonzero(np.frombuffer(lines, np.uint8) == ord("\n"))
                yield Block(int(count), partial(_records, lines))
        except DamagedError as error:
            raise RecordError(f"{error}. Get an undamaged copy of the file") from None

    def place(self, span: range, number: int) -> str:
        before = self._file.chunks(range(self._line_start(span.start))) if span.start else ()
        number += sum(chunk.count(b"\n") for chunk in before)
        return f"{self.name}, line {number + 1}"

    def _line_start(self, offset: int) -> int:
        """Where the first line begins that does not begin before `offset`."""
        if 0 < offset < self.size:
            for chunk in self._file.chunks(range(offset - 1, self.size)):
                if (end := chunk.find(b"\n")) >= 0:
                    return offset + end
                offset += len(chunk)
        return min(offset, self.size)


def _whole_lines(chunks: Iterator[bytes], size: int) -> Iterator[bytes]:
    """Yields runs of lines, each of about `size` bytes at most, that end in a newline."""
    begun = bytearray()
    for chunk in chunks:
        for start in range(0, len(chunk), size):
            piece = chunk[start : start + size]
            end = piece.rfind(b"\n") + 1
            if len(begun) + (piece.find(b"\n") if end else len(piece)) > MAX_LINE_BYTES:
                raise RecordError(f"it is over the limit of {MAX_LINE_BYTES >> 20} MiB. {_REMEDY}")
            if end:
                yield b"".join((begun, memoryview(piece)[:end]))
                begun.clear()
            begun += piece[end:]
    if begun:
        yield bytes(begun + b"\n")


def _unzstd(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """zstandard's stream reader is simpler, but takes a file that is cut short for a whole one."""
    decompressor = zstandard.ZstdDecompressor(max_window_size=1 << 31)
    frame, output = decompressor.decompressobj(), bytearray()
    try:
        for chunk in chunks:
            for start in range(0, len(chunk), _ZSTD_INPUT_BYTES):
                data = chunk[start : start + _ZSTD_INPUT_BYTES]
                while data:
                    if frame.eof:
                        frame = decompressor.decompressobj()
                    output += frame.decompress(data)
                    data = frame.unused_data if frame.eof else b""
                if len(output) >= _ZSTD_OUTPUT_BYTES:
                    yield bytes(output)
                    output.clear()
    except zstandard.ZstdError as error:
        raise DamagedError(f"it is not valid zstd data: {error}") from None
    yield bytes(output)
    if not frame.eof:
        raise DamagedError("it is not valid zstd data: it is cut short")


def _records(lines: bytes) -> Iterator[Record | None]:
    decode, view, start = msgspec.json.Decoder(dict).decode, memoryview(lines), 0
    while (end := lines.find(b"\n", start)) >= 0:
        try:
            record: Record | None = decode(view[start:end])
        except (ValueError, RecursionError, msgspec.DecodeError):
            record = _unusual_record(lines[start:end])
        yield record
        start = end + 1


def _unusual_record(line: bytes) -> Record | None:
    """Python's `json` is slower than msgspec, but reads the NaN and Infinity that it writes.

    A byte-order mark can begin any line, since people join files with `cat`.
    """
    if not (line := line.removeprefix(BOM_UTF8).strip()):
        return None
    try:
        record = json.loads(line.decode())
    except json.JSONDecodeError as error:
        problem = f"{error.msg.removesuffix(' at')} at character {error.pos + 1}"
        raise RecordError(f"it is not valid JSON ({problem}). {_REMEDY}") from None
    except (ValueError, RecursionError) as error:
        raise RecordError(f"it is not valid JSON ({error}). {_REMEDY}") from None
    if not isinstance(record, dict):
        raise RecordError(f"it is not a JSON object. {_REMEDY}")
    return record
