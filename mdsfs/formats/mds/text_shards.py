"""Converts the shards of streaming's JSONWriter, CSVWriter, TSVWriter and XSVWriter.

    json:  for each sample, a JSON object and a newline
    xsv:   a line of column names; then for each sample, its values between separators

Nothing is quoted: the writer refuses a value that holds the separator or the newline. The `.meta`
file beside each shard only repeats where the lines start, so it is never fetched.
"""

import json
import struct
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from mdsfs.errors import DamagedError
from mdsfs.formats.conversion import Row, build_sized_shard, read_whole
from mdsfs.formats.encodings.numbers import Number, parse_int
from mdsfs.formats.encodings.optional import PRESENT, Optional, store_int64
from mdsfs.formats.encodings.plain import Json, RawBytes, Text, dump_json
from mdsfs.formats.framing import SizedFraming
from mdsfs.formats.model import Incoming, ShardEntry, Unpacked

_ENCODINGS: Mapping[str, RawBytes] = {
    "str": Text("str"),
    "int": Optional(Number("int", "int64")),
    "float": Optional(Number("float", "float64")),
    "json": Json("json"),
}
_TYPES = {"str": str, "int": int, "float": float}
_PARSERS: Mapping[str, Callable[[str], Any]] = _TYPES | {"int": parse_int}


class TextShards:
    """The shards that have these columns. `separator` is None for JSON. Raises `ValueError`."""

    def __init__(
        self,
        columns: Mapping[str, str],
        newline: str,
        separator: str | None,
        as_json: Container[str],
    ) -> None:
        if unknown := set(columns.values()) - _PARSERS.keys():
            raise ValueError(f"its encoding {min(unknown)!r:.80} is not str, int or float")
        if separator is not None:
            _check_delimiters(newline, separator)
        self._columns, self._newline, self._separator = columns, newline, separator
        self._kinds = ["json" if name in as_json else kind for name, kind in columns.items()]
        self.schema = SizedFraming(list(columns), [_ENCODINGS[kind] for kind in self._kinds])

    def unpack(self, entry: ShardEntry, incoming: Incoming) -> Unpacked:
        try:
            text = read_whole(entry, incoming).decode()
        except UnicodeDecodeError as error:
            raise DamagedError(f"it is not UTF-8 at byte {error.start}") from None
        return build_sized_shard(entry.samples, partial(self._rows, text), incoming.progress)

    def _rows(self, text: str) -> Iterator[Row]:
        lines = self._xsv(text, self._separator) if self._separator else self._json(text)
        for values in lines:
            yield list(map(_store, self._kinds, values))

    def _json(self, text: str) -> Iterator[Sequence[Any]]:
        decode, position = json.JSONDecoder().raw_decode, 0
        while position < len(text):
            try:
                sample, position = decode(text, position)
            except (ValueError, RecursionError) as error:
                raise DamagedError(f"it is not valid JSON: {error!s:.200}") from None
            if not text.startswith(self._newline, position):
                raise DamagedError(f"it lacks a newline at character {position}")
            position += len(self._newline)
            try:
                yield [_checked(sample[name], kind) for name, kind in self._columns.items()]
            except (KeyError, TypeError):
                yield []

    def _xsv(self, text: str, separator: str) -> Iterator[Sequence[Any]]:
        header = separator.join(self._columns) + self._newline
        if not text.startswith(header) or not text.endswith(self._newline):
            raise DamagedError("it does not begin with the index's columns, and end with a newline")
        parsers = [_PARSERS[kind] for kind in self._columns.values()]
        position = len(header)
        while (end := text.find(self._newline, position)) >= 0:
            cells, position = text[position:end].split(separator), end + len(self._newline)
            try:
                yield [parse(cell) for parse, cell in zip(parsers, cells, strict=True)]
            except ValueError:
                yield []


def _check_delimiters(newline: str, separator: str) -> None:
    """A value could end in the first half of a newline such as two line feeds."""
    repeats = any(newline.startswith(newline[n:]) for n in range(1, min(len(newline), 100)))
    if not newline or not separator or repeats or len(newline) > 100 or {*newline} & {*separator}:
        raise ValueError(
            f"its newline, {newline!r:.40}, and separator, {separator!r:.40}, do not show "
            "where each value ends; write it again with others"
        )


def _checked(value: Any, kind: str) -> Any:
    if not isinstance(value, _TYPES[kind]):
        raise TypeError
    return value


def _store(kind: str, value: Any) -> bytes:
    if kind == "str":
        # JSON can hold half a surrogate pair. Python reads these bytes back with the same handler.
        return bytes(value.encode(errors="surrogatepass"))
    if kind == "int":
        return store_int64(value)
    return PRESENT + struct.pack("<d", value) if kind == "float" else dump_json(value)
