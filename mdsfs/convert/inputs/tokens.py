"""Inputs that are tokenized already: Megatron's pair of files, and flat tokens."""

import io
import logging
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mdsfs.convert.inputs.model import Advance, Block, Hints, Reading, Record, RecordError, digest
from mdsfs.convert.inputs.stored_file import InputFile, OneFile
from mdsfs.convert.inputs.streams import as_file
from mdsfs.errors import DatasetError, UsageError
from mdsfs.formats.facts import TOKEN_COLUMN, UNKNOWN_VOCABULARY, TokenizerFacts
from mdsfs.formats.file_listing import MAX_FILE_BYTES
from mdsfs.formats.model import Ints

log = logging.getLogger(__name__)

BLOCK_TOKENS = 1 << 20
"""Flat tokens with no eos are cut into documents of this length."""

# | "MMIDIDX\0\0" | version: u64 | dtype: u8 | sequences: u64 | documents + 1: u64 |
# | i32 for each sequence: its length | i64 for each: its offset in the .bin |
# | i64 for each document: its first sequence | i64: the number of sequences |
_INDEX_HEADER = struct.Struct("<9sQBQQ")
_INDEX_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_INDEX_STEP = 1 << 16
_LLMC_HEADER, _LLMC_DTYPES = struct.Struct("<3i1012x"), {20240520: "<u2", 20240801: "<u4"}
_MAX_ID = 1 << 24


@dataclass(frozen=True)
class Documents:
    """The records of a block of tokens. A worker can also encode them all at once."""

    read: Callable[[], bytes]
    dtype: np.dtype[Any]
    bounds: Ints
    """Where each document starts in the tokens that `read` gives, and where the last one stops."""
    eos: int | None = None
    """If it is set, each document must end with it."""
    offset: int | None = None
    """Where the tokens start in the block's file, if it has one."""

    def __call__(self) -> Iterator[Record]:
        tokens = np.frombuffer(self.read(), self.dtype)
        for start, stop in pairwise(self.bounds.tolist()):
            if self.eos is not None and tokens[start:stop][-1:].tolist() != [self.eos]:
                raise RecordError(f"it does not end with {self.eos}. Check --eos, or leave it out")
            yield {TOKEN_COLUMN: tokens[start:stop].copy()}


class Tokens(OneFile):
    can_split = True
    typed_by = 1

    def __init__(self, file: InputFile, hints: Hints) -> None:
        super().__init__(file)
        self.eos, self.tokenizer = hints.eos, None
        if hints.eos is not None:
            self.tokenizer = TokenizerFacts("unknown", 0, {}, UNKNOWN_VOCABULARY, None, hints.eos)

    def _block(
        self, start: int, data: bytes | None, dtype: np.dtype[Any], bounds: Ints, eos: int | None
    ) -> Block:
        """`data` is None if the tokens are left in the file, from the byte `start` on."""
        encodings = {TOKEN_COLUMN: f"ndarray:{dtype.name}"}
        if data is not None:
            documents = Documents(partial(bytes, data), dtype, bounds, eos)
            return Block(len(bounds) - 1, documents, encodings)
        read = partial(self._file.read, range(start, start + bounds[-1] * dtype.itemsize))
        documents = Documents(read, dtype, bounds, eos, start)
        return Block(len(bounds) - 1, documents, encodings, files=[self._file])


class Megatron(Tokens):
    def __init__(self, file: InputFile, index: InputFile, hints: Hints) -> None:
        super().__init__(file, hints)
        self._index = index
        self.members = [file, index]
        self.version = digest([file.version, index.version])

    def blocks(self, span: range, reading: Reading, advance: Advance) -> Iterator[Block]:
        dtype, documents = self._header[0], self._documents(span)
        if not documents:
            return
        first, last = (
            int(self._offsets(range(n, n))[0]) for n in (documents.start, documents.stop)
        )
        # A local file is left where it is. From a store, one long request is quicker.
        download = None if self._file.is_local else as_file(self._file.chunks(range(first, last)))
        for start in documents[::_INDEX_STEP]:
            offsets = self._offsets(range(start, min(start + _INDEX_STEP, documents.stop)))
            cuts = np.flatnonzero(np.diff(offsets[:-1] // reading.plain_block_bytes)) + 1
            for some in pairwise([0, *cuts.tolist(), len(offsets) - 1]):
                bounds = offsets[some[0] : some[1] + 1]
                advance(size := int(bounds[-1] - bounds[0]))
                data = download.read(size) if download else None
                in_tokens = (bounds - bounds[0]) // dtype.itemsize
                yield self._block(int(bounds[0]), data, dtype, in_tokens, self.eos)
        if download:
            download.read()

    def place(self, span: range, number: int) -> str:
        return f"{self.name}, document {self._documents(span).start + number}"

    @cached_property
    def _header(self) -> tuple[np.dtype[Any], int, int]:
        """The dtype, the number of sequences, and the number of documents."""
        head = self._index.read(range(_INDEX_HEADER.size)).ljust(_INDEX_HEADER.size)
        magic, version, code, sequences, marks = _INDEX_HEADER.unpack(head)
        if (magic, version) != (b"MMIDIDX\0\0", 1) or code not in _INDEX_DTYPES:
            raise DatasetError(f"{self._index.url} is not Megatron's index of integer tokens")
        if self._index.size != _INDEX_HEADER.size + 12 * sequences + 8 * marks:
            raise DatasetError(f"{self._index.url} is cut short, or is a multimodal index")
        return np.dtype(_INDEX_DTYPES[code]), sequences, marks - 1

    def _documents(self, span: range) -> range:
        """A span has the same share of the documents as of the bytes."""
        _, sequences, documents = self._header
        # Some writers mark no documents, and Megatron then trains on each sequence as one.
        count = documents if documents > 0 else sequences
        if bool(count) != bool(self.size):
            raise self._mismatch()
        return range(span.start * count // (self.size or 1), span.stop * count // (self.size or 1))

    def _offsets(self, numbers: range) -> Ints:
        """Where these documents start in the .bin, and where the last one stops."""
        dtype, sequences, documents = self._header
        marks = np.arange(numbers.start, numbers.stop + 1)
        if documents > 0:
            marks = self._entries(12 * sequences, "<i8", range(numbers.start, numbers.stop + 1))
        first, last = int(marks[0]), int(marks[-1])
        is_last = numbers.stop == (documents if documents > 0 else sequences)
        if first < 0 or last > sequences or (np.diff(marks) < 0).any():
            raise self._mismatch()
        lengths = self._entries(0, "<i4", range(first, last))
        offsets = self._entries(4 * sequences, "<i8", range(first, min(last + 1, sequences)))
        offsets = np.append(offsets, self.size) if last == sequences else offsets
        if (
            not np.array_equal(np.diff(offsets), lengths * dtype.itemsize)
            or (lengths < 0).any()
            or offsets[-1] > self.size
            or (not numbers.start and offsets[0])
            or (is_last and last != sequences)
        ):
            raise self._mismatch()
        return offsets[marks - first]

    def _entries(self, offset: int, dtype: str, numbers: range) -> Ints:
        start, width = _INDEX_HEADER.size + offset, np.dtype(dtype).itemsize
        span = range(start + width * numbers.start, start + width * numbers.stop)
        return np.frombuffer(self._index.read(span), dtype).astype(np.int64)

    def _mismatch(self) -> DatasetError:
        return DatasetError(f"{self._index.url} does not describe {self.name}: is one cut short?")


class FlatTokens(Tokens):
    """A span has the documents that begin in it."""

    def __init__(self, file: InputFile, hints: Hints) -> None:
        super().__init__(file, hints)
        self._dtype: np.dtype[Any] = np.dtype(hints.tokens).newbyteorder("<")

    def blocks(self, span: range, reading: Reading, advance: Advance) -> Iterator[Block]:
        width, part = self._dtype.itemsize, range(*map(self._next_start, (span.start, span.stop)))
        skipped = 0 if span.start else self._header_bytes
        stream = as_file(self._file.chunks(range(part.start - skipped, part.stop), advance))
        stream.read(skipped)
        step = BLOCK_TOKENS if self.eos is None else max(reading.plain_block_bytes // width, 1)
        start, begun = part.start, list[bytes]()
        while data := stream.read(step * width):
            if self.eos is None:
                ends = np.array([len(data) // width])
            else:
                ends = np.flatnonzero(np.frombuffer(data, self._dtype) == self.eos) + 1
            before = sum(map(len, begun))
            if len(ends):
                cut, bounds = int(ends[-1]) * width, np.append(0, ends + before // width)
                whole = None if self._file.is_local else b"".join([*begun, data[:cut]])
                yield self._block(start, whole, self._dtype, bounds, None)
                start, begun = start + before + cut, [data[cut:]]
            elif before > MAX_FILE_BYTES:
                raise self._has_no_eos()
            else:
                begun.append(data)
        if len(rest := b"".join(begun)) == self.size - self._header_bytes > 0:
            raise self._has_no_eos()
        if rest:
            # The dataset states that each document ends with the eos, and packings rely on that.
            _warn_of_unended(self.eos)
            rest += np.array(self.eos, self._dtype).tobytes()
            yield self._block(start, rest, self._dtype, np.array([0, len(rest) // width]), None)

    def place(self, span: range, number: int) -> str:
        where = f" from byte {self._next_start(span.start)} on" * bool(span.start)
        return f"{self.name}, document {number}{where}"

    def _next_start(self, offset: int) -> int:
        """Where the first document begins that does not begin before `offset`."""
        header, width = self._header_bytes, self._dtype.itemsize
        step = width * (BLOCK_TOKENS if self.eos is None else 1)
        offset = header + -(-max(offset - header, 0) // step) * step
        if self.eos is not None and header < offset < self.size:
            stream = as_file(self._file.chunks(range(offset - width, self.size)))
            while data := stream.read(1 << 16):
                if len(ends := np.flatnonzero(np.frombuffer(data, self._dtype) == self.eos)):
                    return offset + int(ends[0]) * width
                offset += len(data)
        return min(offset, self.size)

    @cached_property
    def _header_bytes(self) -> int:
        """Also refuses a dtype that the header, or the first tokens, show to be wrong."""
        head, dtype = self._file.read(range(1 << 16)), self._dtype
        size, stated, count = _stated_header(self.name, head)
        if stated not in (None, dtype):
            raise UsageError(f"{self.name} holds {stated}, not {dtype}: check --tokens")
        if (self.size - size) % dtype.itemsize or count not in (
            None,
            (self.size - size) // dtype.itemsize,
        ):
            raise DatasetError(f"{self.name} is cut short, or does not hold {dtype}")
        tokens = np.frombuffer(head, dtype, (len(head) - size) // dtype.itemsize, size)
        if stated is None and _is_another_dtype(tokens):
            raise UsageError(f"{self.name} does not look like tokens of {dtype}: check --tokens")
        return size

    def _has_no_eos(self) -> UsageError:
        return UsageError(
            f"{self.name} has no token {self.eos}, or none within 1 GiB: check --eos and --tokens"
        )


@cache
def _warn_of_unended(eos: int) -> None:
    log.warning("a file does not end with %d: it is added to the last document", eos)


def _stated_header(url: str, head: bytes) -> tuple[int, np.dtype[Any] | None, int | None]:
    """Returns the size of numpy's or llm.c's header, and its dtype and count of tokens.

    A name does not tell: the .npy files of OLMo have no header.
    """
    if head.startswith(np.lib.format.MAGIC_PREFIX):
        try:
            is_first = np.lib.format.read_magic(file := io.BytesIO(head)) == (1, 0)
            read = np.lib.format.read_array_header_1_0
            shape, by_columns, dtype = (read if is_first else np.lib.format.read_array_header_2_0)(
                file
            )
        except ValueError as error:
            raise DatasetError(f"{url} is not a valid .npy file: {error}") from None
        if by_columns:
            raise DatasetError(f"{url} is in Fortran order: save np.ascontiguousarray of it")
        return file.tell(), dtype, int(np.prod(shape))
    magic, _, count = _LLMC_HEADER.unpack_from(head.ljust(_LLMC_HEADER.size))
    if magic in _LLMC_DTYPES and len(head) >= _LLMC_HEADER.size:
        return _LLMC_HEADER.size, np.dtype(_LLMC_DTYPES[magic]), count
    return 0, None, None


def _is_another_dtype(tokens: NDArray[Any]) -> bool:
    """Too wide a dtype gives huge ids, and too narrow a one makes every other id tiny."""
    if len(tokens) < 64:
        return False
    is_halved = tokens[1::2].max() < 4 and tokens[::2].max() >= 128
    return bool(is_halved or tokens.min() < 0 or int(tokens.max()) >= _MAX_ID)
