"""Finds the records of a JSON array, or of objects that span lines, and gives each as a line.

The standard library's parser finds where a record ends. ijson is made for streams, but it refuses
NaN and large integers, and turns half of a surrogate pair into a question mark.
"""

import codecs
import json
import re
from collections.abc import Iterator

from mdsfs.convert.inputs import json_lines
from mdsfs.convert.inputs.json_lines import not_an_object, not_json, too_long
from mdsfs.convert.inputs.model import RecordError

_NOT_BLANK = re.compile("[^ \t\r\n\ufeff]")
_LONGEST_WORD = len("\\ud83d\\ude42")
"""An error that is this near to the end of what has been read may only mean that more follows."""
_decode = json.JSONDecoder().raw_decode


class JsonValues:
    def __init__(self, chunks: Iterator[bytes]) -> None:
        # Bytes that are not UTF-8 pass through, so that the worker can name their record.
        self._texts = codecs.iterdecode(chunks, "utf-8", "surrogateescape")
        self._text, self._start, self._lines_before = "", 0, 0
        self.is_array = self._take("[")

    def lines(self) -> Iterator[bytes]:
        if not self.is_array:
            while self._next_character():
                yield self._object()
            return
        if not self._take("]"):
            yield self._object()
            while self._take(","):
                yield self._object()
            if not self._take("]"):
                raise self._error("Expecting ',' or ']'", self._start)
        if self._next_character():
            raise RecordError(
                f"more follows the array, at {self._where(self._start)}. If each line is an "
                "array, make it an object, as with `jq -c '{messages: .}'`"
            )

    def _object(self) -> bytes:
        if self._next_character() not in ("{", "]", ""):
            raise not_an_object()
        while True:
            try:
                end = _decode(self._text, self._start)[1]
                break
            except json.JSONDecodeError as error:
                is_cut = error.pos > len(self._text) - _LONGEST_WORD or "Unterminated" in error.msg
                problem = self._error(error.msg.removesuffix(" at"), error.pos)
            except (ValueError, RecursionError) as error:
                raise not_json(error) from None
            if len(self._text) - self._start > json_lines.MAX_RECORD_BYTES:
                raise too_long()
            if not (is_cut and self._read_more()):
                raise problem
        text, self._start = self._text[self._start : end], end
        return text.replace("\n", " ").encode("utf-8", "surrogateescape") + b"\n"

    def _next_character(self) -> str:
        while not (found := _NOT_BLANK.search(self._text, self._start)):
            self._start = len(self._text)
            if not self._read_more():
                return ""
        self._start = found.start()
        return found[0]

    def _take(self, character: str) -> bool:
        is_next = self._next_character() == character
        self._start += is_next
        return is_next

    def _read_more(self) -> bool:
        """Doubles what is left, since each try parses a record from its start."""
        pieces = [rest := self._text[self._start :]]
        size = 0
        while size <= len(rest) and (text := next(self._texts, "")):
            pieces.append(text)
            size += len(text)
        self._lines_before += self._text.count("\n", 0, self._start)
        self._text, self._start = "".join(pieces), 0
        return bool(size)

    def _where(self, position: int) -> str:
        line = self._lines_before + self._text.count("\n", 0, position) + 1
        return f"line {line}"

    def _error(self, message: str, position: int) -> RecordError:
        if position == len(self._text):
            return not_json("the file ends too soon")
        return not_json(f"{message} at {self._where(position)}")
