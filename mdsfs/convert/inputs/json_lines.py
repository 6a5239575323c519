"""Cuts JSON Lines into blocks, and parses them."""

import json
import re
from codecs import BOM_UTF8
from collections.abc import Iterator
from functools import partial

import msgspec
import numpy as np

from mdsfs.convert.inputs.model import Block, Mended, Record, RecordError

MAX_RECORD_BYTES = 64 << 20

_REMEDY = "Each record must be one JSON object, in UTF-8"
_SURROGATE = re.compile("[\ud800-\udfff]")


def too_long() -> RecordError:
    return RecordError(
        f"it is over the limit of {MAX_RECORD_BYTES >> 20} MiB. If it holds all the records, "
        "take them out, as with `jq -c '.data[]'`"
    )


def not_json(problem: object) -> RecordError:
    return RecordError(f"it is not valid JSON ({problem}). {_REMEDY}")


def not_an_object() -> RecordError:
    return RecordError(f"it is not a JSON object. {_REMEDY}")


def whole_lines(chunks: Iterator[bytes], size: int) -> Iterator[bytes]:
    """Yields runs of lines, each of about `size` bytes at most, that end in a newline."""
    begun = bytearray()
    for chunk in chunks:
        for start in range(0, len(chunk), size):
            piece = chunk[start : start + size]
            end = piece.rfind(b"\n") + 1
            if len(begun) + (piece.find(b"\n") if end else len(piece)) > MAX_RECORD_BYTES:
                raise too_long()
            if end:
                yield b"".join((begun, memoryview(piece)[:end]))
                begun.clear()
            begun += piece[end:]
    if begun:
        yield bytes(begun + b"\n")


def block_of_lines(lines: bytes) -> Block:
    # numpy counts several times as fast as `bytes.count`.
    count = np.count_nonzero(np.frombuffer(lines, np.uint8) == ord("\n"))
    return Block(int(count), partial(_records, lines), is_small=True)


def parse(text: bytes) -> object:
    """Python's `json` is slower than msgspec, but reads the NaN and Infinity that it writes."""
    try:
        return json.loads(text.decode("utf-8-sig"))
    except json.JSONDecodeError as error:
        raise not_json(f"{error.msg.removesuffix(' at')} at character {error.pos + 1}") from None
    except (ValueError, RecursionError) as error:
        raise not_json(error) from None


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
    """A byte-order mark can begin any line, since people join files with `cat`."""
    if not (line := line.removeprefix(BOM_UTF8).strip()):
        return None
    if not isinstance(record := parse(line), dict):
        raise not_an_object()
    # A program that counts in UTF-16 leaves half of a pair when it cuts a text within an emoji.
    mended, count = _SURROGATE.subn("\ufffd", json.dumps(record, ensure_ascii=False))
    return Mended(json.loads(mended)) if count else record
