"""A CSV or TSV file with a header.

The standard library reads it. pyarrow is faster, but takes a quote that is never closed for the
start of one long cell.
"""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import chain, islice
from shlex import quote

from mdsfs.convert.inputs.cells import (
    Parser,
    is_number,
    may_be_thousands,
    parse_number,
    parse_text,
    parser_for,
)
from mdsfs.convert.inputs.json_lines import MAX_RECORD_BYTES
from mdsfs.convert.inputs.model import Advance, Block, Hints, Reading, Record, RecordError
from mdsfs.convert.inputs.stored_file import InputFile, OneFile
from mdsfs.convert.inputs.streams import as_file, content, peek
from mdsfs.convert.inputs.unread import refuse_unread
from mdsfs.errors import DatasetError

Row = list[str]

_TYPED_BY_ROWS, _TYPED_BY_BYTES = 100_000, 16 << 20
_DELIMITERS, _DELIMITER_LINES = ",;\t|", 100
_HEADER = "The first row must name each column"
_is_link = re.compile(r"://|\.(jpe?g|png|wav|flac|mp[34])$", re.IGNORECASE).search
_NOT_UTF8 = re.compile("[\udc80-\udcff]")


class Delimited(OneFile):
    can_split = False

    def __init__(self, file: InputFile, hints: Hints, first: "Delimited | None") -> None:
        """`first` is the command's first such file, whose columns' types hold for all."""
        super().__init__(file)
        self._hints, self._first = hints, first or self
        self._is_tsv = ".tsv" in file.name.lower()
        self._delimiter = ""
        """It is known once the file has been opened."""

    def blocks(self, span: range, reading: Reading, advance: Advance) -> Iterator[Block]:
        rows = self._rows(advance)
        before, names = _header(rows)
        parsers = self._first._parsers
        if not parsers.keys() >= set(names):
            parsers = self._parsers | parsers
        if reading.columns:
            parsers = {n: parsers[n] if n in reading.columns else parse_text for n in names}
        block = partial(_records, names, parsers)
        # Rows are numbered as in a spreadsheet, so the header counts, as a blank one.
        some, size = [Row()] * (before + 1), 0
        try:
            for row in rows:
                some.append(row)
                if (size := size + len(row) + sum(map(len, row)) + 1) >= reading.block_bytes:
                    yield Block(len(some), partial(block, some))
                    some, size = [], 0
        except RecordError:
            # The caller counts the rows that it got, to name the one at fault.
            yield Block(len(some), partial(block, some))
            raise
        yield Block(len(some), partial(block, some))

    def place(self, span: range, number: int) -> str:
        return f"{self.name}, row {number + 1}"

    @cached_property
    def _parsers(self) -> dict[str, Parser]:
        header, sample, size = Row(), list[Row](), 0
        with suppress(RecordError):
            _, header = _header(rows := self._rows(None))
            for row in islice(rows, _TYPED_BY_ROWS):
                sample += [row] * (len(row) == len(header) and not _is_header(row, header))
                if (size := size + sum(map(len, row))) > _TYPED_BY_BYTES:
                    break
        if self is self._first and header and (odd := set(self._hints.as_text) - set(header)):
            raise DatasetError(f"--as-text names {min(odd)!r}, but {self.name} has only {header}")
        parsers: dict[str, Parser] = {}
        for place, name in enumerate(header):
            cells = [row[place] for row in sample]
            parsers[name] = parse_text if name in self._hints.as_text else parser_for(cells)
            if parsers[name] is parse_number and self._delimiter == ";" and may_be_thousands(cells):
                raise DatasetError(
                    f"{self.name} has semicolons, so the points in {name!r} may mark thousands. "
                    f"Save it with commas between the cells, or give --as-text {quote(name)}"
                )
            # pandas numbers the columns that have no names.
            is_numbered = header == list(map(str, range(len(header)))) and len(header) > 1
            is_value = parsers[name] is parse_number and is_number(name) and not is_numbered
            if is_value or (_is_link(name) and name not in self._hints.as_text):
                raise DatasetError(
                    f"{self.name} seems to have no header, as its first row has {name!r:.100}. "
                    f"{_HEADER}. If that is a name, give --as-text {quote(name)}"
                )
        return parsers

    def _rows(self, advance: Advance | None) -> Iterator[Row]:
        head, chunks = peek(content(self._file, advance))
        refuse_unread(self.name, head)
        file = io.TextIOWrapper(as_file(chunks), "utf-8-sig", "surrogateescape", newline="")
        csv.field_size_limit(MAX_RECORD_BYTES)
        lines: Iterator[str] = iter(partial(file.readline, MAX_RECORD_BYTES + 1), "")
        first = list(islice(lines, _DELIMITER_LINES))
        # Excel takes the delimiter from such a line.
        if stated := re.fullmatch(r"sep=(.)[\r\n]+", "".join(first[:1])):
            first[0] = "\n"
        quoting = csv.QUOTE_NONE if self._hints.quotes == "text" else csv.QUOTE_MINIMAL
        read = partial(csv.reader, strict=True, quoting=quoting)  # type: ignore[arg-type]
        delimiter = stated[1] if stated else "\t" if self._is_tsv else _delimiter(first, read)
        self._delimiter, header = delimiter, next(filter(str.strip, first), "")
        is_spaced = header.count(delimiter) == header.count(f"{delimiter} ") > 0
        reader, line = read(chain(first, lines), delimiter=delimiter, skipinitialspace=is_spaced), 0
        try:
            for row in reader:
                if reader.line_num > line + 1 and delimiter == "\t" and not self._hints.quotes:
                    _refuse_joined_rows(row)
                line = reader.line_num
                yield row
        except csv.Error as error:
            raise RecordError(
                f"it is not valid CSV ({error}). If a quote is an ordinary character in this "
                "file, give --quotes text"
            ) from None


def _delimiter(lines: Sequence[str], read: Callable[..., Iterator[Row]]) -> str:
    """Of the delimiters in the header, the one that gives the first rows as many cells."""
    fits = {}
    for delimiter in _DELIMITERS:
        widths = list[int]()
        with suppress(csv.Error):
            for row in read(lines, delimiter=delimiter):
                widths += [len(row)] * any(map(str.strip, row))
        if widths and widths[0] > 1:
            fits[delimiter] = widths.count(widths[0])
    best = [delimiter for delimiter in fits if fits[delimiter] == max(fits.values())]
    if len(best) > 1:
        raise RecordError(
            f"its delimiter could be {best[0]!r} or {best[1]!r}. Put quotes around the names in "
            "its header, or add a first line such as sep=;"
        )
    if not best:
        # A title has no delimiter, and must not pass for the header of a single column.
        below = [line for line in lines if line.strip()][1:]
        best = [d for d in _DELIMITERS if len(below) > 1 and all(d in line for line in below)]
    return best[0] if best else ","


def _refuse_joined_rows(row: Row) -> None:
    """Many TSV files have no quoting. Two stray quotes would then join the rows between them."""
    if len(row) > 1 and {line.count("\t") for line in "\t".join(row).split("\n")} == {len(row) - 1}:
        raise RecordError(
            "its quotes enclose lines that each look like a row. If they are rows, give "
            "--quotes text. If they are one cell, give --quotes parse"
        )


def _header(rows: Iterator[Row]) -> tuple[int, Row]:
    """Returns how many blank rows come first, and the names. A column with no name is left out."""
    for before, row in enumerate(rows):
        if any(names := [cell.strip() for cell in row]):
            _refuse_other_encodings(names)
            if twice := [name for name, count in Counter(names).items() if name and count > 1]:
                raise RecordError(f"it has two columns named {twice[0]!r}. {_HEADER}")
            return before, names
    return -1, []


def _is_header(row: Row, names: Row) -> bool:
    """People join files with `cat`, which repeats the header."""
    return len(row) > 1 and row[-1] == names[-1] and [row[0].lstrip("\ufeff"), *row[1:]] == names


def _records(
    names: Row, parsers: Mapping[str, Parser], rows: Sequence[Row]
) -> Iterator[Record | None]:
    unnamed = [place for place, name in enumerate(names) if not name]
    named = [(name, parsers[name], place) for place, name in enumerate(names) if name]
    for row in rows:
        if not any(map(str.strip, row)) or _is_header(row, names):
            yield None
            continue
        if len(row) != len(names):
            raise RecordError(
                f"it has {len(row)} cells, and the header has {len(names)}. {_HEADER}, and a "
                "cell that holds the delimiter needs quotes"
            )
        _refuse_other_encodings(row)
        for place in unnamed:
            # pandas writes the rows' numbers first, under no name.
            if row[place].strip() and not (place == 0 and row[0].isdecimal()):
                raise RecordError(f"its column {place + 1} has a value and no name. {_HEADER}")
        record = {}
        for name, parser, place in named:
            try:
                record[name] = parser(row[place])
            except ValueError as error:
                raise RecordError(
                    f"its {name!r} is {row[place]!r:.100}, in a column of {error}. Mend the "
                    f"cell, or give --as-text {quote(name)}"
                ) from None
        yield record


def _refuse_other_encodings(row: Row) -> None:
    if not (joined := "".join(row)).isascii() and _NOT_UTF8.search(joined):
        raise RecordError("it is not UTF-8. Save the file as UTF-8, or convert it with `iconv`")
