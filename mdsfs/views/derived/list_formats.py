"""Parses a list's file: `.npy`, `.txt`, `.csv` or `.parquet`.

Others may be able to write these files. So no size is trusted, and no message quotes a file, not
even through the text of an exception. A `BadNameError` here completes the words "the list NAME".
"""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from decimal import Decimal
from itertools import islice
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mdsfs.errors import BadNameError
from mdsfs.formats.model import Ints

MAX_NUMBERS = 100_000_000
"""In all the lists of a mount together."""
MAX_FILE_BYTES = 1 << 30

_INDEX = "__index__"
_STEP = 1 << 15
"""Text is parsed in short steps, because the serving loop cannot run during one."""
_PAST_THE_END = 1 << 62
_MAX_LINE = 1 << 24
_SNIFFED = 1024
_SPREADSHEET_ERROR = re.compile(r"#(N/A|[A-Z/0]+[!?])\W*")
"""Such as #REF!, which stands for a number that is missing, and is no comment."""
_QUOTES = "\"' \t"
_FINGERPRINT = re.compile(r"""[#\s]*fingerprint\b[\s:="']*(\w*)""", re.IGNORECASE)
_NOT_NUMBERS = "is not a flat array of integers or booleans: save sample numbers, or a mask"


class Content(NamedTuple):
    values: NDArray[Any]
    """Numbers as int64, or a mask as booleans."""
    fingerprints: Sequence[str] = ()
    """Those that its comments state."""
    header: str = _INDEX
    """The name of its column."""

    def is_named_after(self, columns: Iterable[str]) -> bool:
        header = self.header.strip().lower()
        return header != _INDEX and header in (name.lower() for name in columns)


class _RoundedError(Exception):
    """A number such as 1.23457e+06, which is what `%g` makes of 1234567."""


def check_count(count: int) -> None:
    if count > MAX_NUMBERS:
        raise BadNameError(f"has more than {MAX_NUMBERS:,} numbers, which is the limit")


def _parse_npy(file: IO[bytes]) -> Content:
    """`np.load` would allocate whatever the header asks for."""
    npy = np.lib.format
    try:
        head = io.BytesIO(file.read(1 << 14))
        is_first_version = npy.read_magic(head) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        shape, _, dtype = read_header(head)
    except Exception:  # The header is parsed as Python, which can fail in many ways.
        raise BadNameError("is not a .npy file: write it with np.save") from None
    if 0 in shape:
        return Content(np.empty(0, np.int64))
    if min(shape, default=1) < 0 or sum(n > 1 for n in shape) > 1:
        raise BadNameError(_NOT_NUMBERS)
    count = max(shape, default=1)
    _check_array(dtype, count)
    file.seek(head.tell())
    values = np.fromfile(file, dtype, count)
    if len(values) < count:
        raise BadNameError("ends before its last number: write it again")
    return Content(_numbers_or_mask(values))


def _parse_parquet(file: IO[bytes]) -> Content:
    try:
        import pyarrow.parquet  # type: ignore[import-not-found,import-untyped,unused-ignore]
    except ImportError:
        raise BadNameError("needs the extra mdsfs[arrow]: run `pip install pyarrow`") from None
    parts, count = [], 0
    try:
        parquet = pyarrow.parquet.ParquetFile(file)
        field = parquet.schema_arrow.field(_column_of(parquet.schema_arrow.names))
        if not parquet.metadata.num_rows:
            return Content(np.empty(0, np.int64))
        if not pyarrow.types.is_primitive(field.type):
            raise BadNameError(_NOT_NUMBERS)
        for batch in parquet.iter_batches(columns=[field.name], use_threads=False):
            if batch[0].null_count:
                raise BadNameError("has a null in place of a sample number: drop those rows")
            values, count = batch[0].to_numpy(zero_copy_only=False), count + len(batch)
            _check_array(values.dtype, max(count, parquet.metadata.num_rows))
            parts.append(_numbers_or_mask(values))
        return Content(np.concatenate(parts), header=field.name)
    except (pyarrow.ArrowException, OSError, ValueError):
        raise BadNameError("is not a complete Parquet file: write it again") from None


def _check_array(dtype: np.dtype[Any], count: int) -> None:
    # A narrower float has already rounded the larger sample numbers.
    if dtype.kind not in "iub" and (dtype.kind, dtype.itemsize) != ("f", 8):
        raise BadNameError(_NOT_NUMBERS)
    if dtype.kind != "b" or count > MAX_FILE_BYTES:
        check_count(count)


def _numbers_or_mask(values: NDArray[Any]) -> NDArray[Any]:
    if values.dtype.kind == "f":
        if (values != np.floor(values)).any():
            raise BadNameError("has a value that is not a whole number")
        values = values.clip(-1, _PAST_THE_END)
    return values if values.dtype.kind == "b" else values.astype("<i8", copy=False)


def _column_of(names: Sequence[str]) -> int:
    if len(names) == 1:
        return 0
    if (plain := [name.strip().lower() for name in names]).count(_INDEX) != 1:
        raise BadNameError(
            f"has several columns, and needs a header in which one of them is {_INDEX}; or save "
            "one column, with index=False in pandas"
        )
    return plain.index(_INDEX)


class _Text:
    """Comments and empty lines, then perhaps a header, and then a sample number on each line."""

    def __init__(self, file: IO[bytes]) -> None:
        self._text = io.TextIOWrapper(file, "utf-8-sig", errors="replace")
        self._line = 0
        """The number of the line that was read last."""
        self._fingerprints: list[str] = []
        self._header = _INDEX

    def parse(self, *, is_csv: bool) -> Content:
        parts, count = [np.empty(0, np.int64)], 0
        try:
            for numbers in self._parts(is_csv):
                parts.append(numbers)
                check_count(count := count + len(numbers))
        except _RoundedError:
            raise BadNameError(
                f"has a number on line {self._line} whose exponent hides its last digits, so it "
                "may have been rounded: write every digit"
            ) from None
        except (ValueError, ArithmeticError, IndexError, csv.Error):
            raise BadNameError(
                f"has no sample number on line {self._line}: write one whole number a line, in "
                "UTF-8, with at most one header line above them"
            ) from None
        finally:
            self._text.detach()
        return Content(np.concatenate(parts), self._fingerprints, self._header)

    def _parts(self, is_csv: bool) -> Iterator[Ints]:
        lines = self._lines(self._text)
        if (first := next(filter(None, map(self._without_comment, lines)), None)) is None:
            return
        comma = ","
        with suppress(csv.Error):  # The line has only one column.
            comma = csv.Sniffer().sniff(first[:_SNIFFED], ",;\t").delimiter
        if len(names := next(csv.reader([first], delimiter=comma, skipinitialspace=True))) > 1:
            column = _column_of(names)
            csv.field_size_limit(_MAX_LINE)  # Another column may hold a document's text.
            rows = csv.reader(lines, delimiter=comma, skipinitialspace=True, strict=True)
            # A comma too many may have moved another column's number into this one.
            in_column = (
                "" if any(row[len(names) :]) else row[column]
                for row in rows
                if any(map(str.strip, row))
            )
            numbers = map(_number, in_column)
            while len(part := np.fromiter(islice(numbers, _STEP), np.int64)):
                yield part
            return
        cell = first.strip(_QUOTES)
        if is_csv and cell == "0":
            raise BadNameError(
                "begins with 0, which may be sample 0 or the header that pandas gives a column "
                f"with no name: make the first line {_INDEX}"
            )
        if cell[:1].isalpha() or cell.startswith("_"):
            self._header = cell
        else:
            yield np.array([_number(cell)], np.int64)
        while some := self._text.read(_STEP) + (last := self._text.readline(_MAX_LINE)):
            if len(last) < _MAX_LINE and some.encode().replace(b"\n", b"").isdigit():
                # This is many times as fast. Too large a number becomes the largest one.
                yield np.fromstring(some, np.int64, sep="\n")
                self._line += some.count("\n")
            else:
                cells = filter(None, map(self._without_comment, self._lines(io.StringIO(some))))
                yield np.fromiter(map(_number, cells), np.int64)

    def _lines(self, text: IO[str]) -> Iterator[str]:
        while line := text.readline(_MAX_LINE):
            self._line += 1
            if len(line) == _MAX_LINE:
                raise ValueError("the line is too long")
            yield line

    def _without_comment(self, line: str) -> str:
        """A spreadsheet may have put quotes around a comment, or empty cells at a line's end."""
        if "#" in line and not _SPREADSHEET_ERROR.fullmatch(line):
            line, _, comment = line.partition("#")
            if stated := _FINGERPRINT.match(comment):
                self._fingerprints.append(stated[1].lower())
        line = line.strip().rstrip(", \t")
        return line if line.strip(_QUOTES) else ""


def _number(cell: str) -> int:
    try:
        return min(int(cell), _PAST_THE_END)
    except ValueError:
        number = Decimal(cell.strip(_QUOTES))
    if not number.is_finite() or number != number.to_integral_value():
        raise ValueError("it is not a whole number")
    if int(number.as_tuple().exponent) > 0:
        raise _RoundedError
    return min(int(number), _PAST_THE_END)


PARSERS: dict[str, Callable[[IO[bytes]], Content]] = {
    ".npy": _parse_npy,
    ".txt": lambda file: _Text(file).parse(is_csv=False),
    ".csv": lambda file: _Text(file).parse(is_csv=True),
    ".parquet": _parse_parquet,
}
