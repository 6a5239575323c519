"""What a worker does to each record: --map, --columns and --tokenizer, and then the encoding."""

import struct
import traceback
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np

from mdsfs.convert import columns, irregular
from mdsfs.convert.at_once import encode_documents, encode_records
from mdsfs.convert.inputs.extents import Extent
from mdsfs.convert.inputs.model import Block, Mended, Record, RecordError
from mdsfs.convert.inputs.tokens import Documents
from mdsfs.convert.recipe import Columns, Guess, Loaded, Recipe, is_wanted
from mdsfs.convert.samples import CHANGED, LACKING, LARGE, MENDED, READ, SPELT, UNEVEN, Samples
from mdsfs.convert.settings import Settings
from mdsfs.convert.tokenizing import Chats, Texts
from mdsfs.convert.user_function import load_function
from mdsfs.formats.facts import TOKEN_COLUMN
from mdsfs.formats.model import bounds_of

MAX_SAMPLE_BYTES = (1 << 30) + (1 << 20)
"""The largest file that --files takes, and room for its path."""

_REPLY_BYTES = 16 << 20
_DROP = "leave it out with --columns"


class Converter:
    """Lives in a worker. Its methods raise `RecordError`."""

    def __init__(self, recipe: Recipe, send: Callable[[Samples], None]) -> None:
        """`send` takes the first parts of a result that is too large to hold."""
        self._recipe, self._needed, self._send = recipe, recipe.needed, send
        self._tokenizer: Texts | None = None
        if recipe.tokenizer:
            self._tokenizer = (Chats if recipe.chat else Texts)(
                recipe.tokenizer, recipe.text_column
            )
        self._map: Callable[[Record], Any] | None
        self._map, self._map_version = load_function(recipe.map) if recipe.map else (None, "")
        self._number = 0
        """The record that is being worked on."""
        self._noted: dict[str, list[int]] = defaultdict(list)
        self._last_noted: dict[str, int] = {}

    def loaded(self) -> Loaded:
        if not (tokenizer := self._tokenizer):
            return Loaded(self._map_version, None, {})
        facts = tokenizer.facts(self._recipe.tokenizer_name)
        return Loaded(self._map_version + tokenizer.version, facts, tokenizer.own_ends())

    def call(self, method: str, *arguments: Any) -> Any:
        self._noted.clear()
        self._last_noted.clear()
        try:
            return getattr(self, method)(*arguments)
        except RecordError as error:
            error.number = self._number
            raise

    def guesses(self, block: Block, limit: int, whole: Container[str]) -> list[Guess]:
        """A struct whose name is in `whole` stays one column."""
        found = []
        samples = self._samples(block.records(), block.structs, range(block.count), whole)
        for record, _, sample in islice(samples, limit):
            guessed, spelt, flat = {}, None, _flattened(record, block.structs, whole)
            if self._tokenizer:
                guessed, spelt = dict(self._tokenizer.encodings), self._tokenizer.look_at(sample)
            for name, value in sample.items():
                guessed[name] = _guess(block, flat, name, value)
            found.append(Guess(guessed, spelt))
        return found

    def encode(self, block: Block, numbers: range, usual: Columns, settings: Settings) -> Samples:
        """Converts the records with these numbers."""
        tokenizer, encodings = self._tokenizer, usual.encodings
        if not self._map:
            self._check_declared(block, encodings)
        is_plain = not (self._map or tokenizer)
        if (
            is_plain
            and encodings == block.encodings
            and isinstance(block.records, Documents)
            and (encoded := encode_documents(block.records, numbers))
        ):
            return encoded
        if is_plain and block.is_small and not self._needed:
            with suppress(RecordError):  # It comes again below, where its record is known.
                read_ahead = [*islice(block.records(), numbers.start, numbers.stop)]
                if encoded := encode_records(read_ahead, numbers, encodings):
                    return encoded
        encoders = {name: self._encoder(name, encoding) for name, encoding in encodings.items()}
        leaving = block.leaving if is_plain else None
        left = {name for name in encoders if encoders[name] is columns.as_bytes and leaving}
        encoders |= dict.fromkeys(left, _bytes_or_extent)
        if tokenizer:
            encoders[TOKEN_COLUMN] = columns.shaped
        fields = [(n, encoders[n], columns.fixed_size(encodings[n]) is None) for n in encodings]
        head = struct.Struct(f"<{sum(is_sized for _, _, is_sized in fields)}I")
        names, pieces, total, is_regular = encodings.keys(), list[Any](), 0, True
        sizes, records, ordinals = list[int](), list[int](), list[int]()

        def take() -> Samples:
            bounds, *numbers = (np.array(values, np.int64) for values in (sizes, records, ordinals))
            data, extents = _joined(pieces) if left else (b"".join(pieces), [])
            rows, noted = np.array(extents, np.int64).reshape(-1, 4), dict(self._noted)
            for values in pieces, sizes, records, ordinals, self._noted:
                values.clear()
            return Samples(data, rows, bounds_of(bounds), numbers[0], numbers[1], noted, is_regular)

        read = leaving(left) if leaving else block.records()
        for record, ordinal, sample in self._samples(read, block.structs, numbers, names):
            if tokenizer and tokenizer.tokenize(sample, settings):
                self._note(SPELT)
            values, value_sizes = [], []
            differences: dict[str, irregular.Value] = {}
            for name, encode, is_sized in fields:
                try:
                    values.append(stored := encode(value := sample.get(name)))
                except columns.MISFITS as error:
                    differences[name] = self._difference(name, value, usual, error)
                    values.append(stored := bytes(columns.fixed_size(encodings[name]) or 0))
                if is_sized:
                    value_sizes.append(len(stored))
            if not sample.keys() <= names:
                record = _flattened(record, block.structs, names)
                for name in sample:
                    if name not in names and (value := sample[name]) is not None:
                        guessed = columns.settle([_guess(block, record, name, value)])
                        differences[name] = self._new_field(name, value, guessed)
            if differences:
                values.append(irregular.pack_differences(differences))
                is_regular = False
            if (size := head.size + sum(map(len, values))) > MAX_SAMPLE_BYTES:
                raise RecordError("its sample is over the limit of 1 GiB. Split it with --map")
            pieces.append(head.pack(*value_sizes))
            pieces += values
            sizes.append(size)
            records.append(self._number)
            ordinals.append(ordinal)
            if (total := total + size) > _REPLY_BYTES:
                self._send(take())
                total = 0
        return take()

    def _encoder(self, name: str, encoding: str) -> columns.Encoder:
        encode, limit = columns.encoder(encoding), irregular.MAX_EXACT

        def encode_int(value: Any) -> bytes:
            if type(value) is int and -limit <= value <= limit:
                return value.to_bytes(8, "little", signed=True)
            stored = encode(value)
            if not -limit <= value <= limit:
                self._note(LARGE + name)
            return stored

        return encode_int if encoding == "int" else encode

    def _difference(
        self, name: str, value: Any, usual: Columns, error: Exception
    ) -> irregular.Value:
        encoding = usual.encodings[name]
        if value is None:
            self._note(LACKING)
            return None
        if usual.may_widen and encoding == "int" and isinstance(value, float):
            return self._new_field(name, value, "float64")
        raise _misfit(name, value, encoding, error) from None

    def _new_field(self, name: str, value: Any, encoding: str) -> irregular.Value:
        try:
            return encoding, self._encoder(name, encoding)(value)
        except columns.MISFITS as error:
            if type(value) is int or (isinstance(value, list) and encoding != "json"):
                return self._new_field(name, value, "json")
            raise _misfit(name, value, encoding, error) from None

    def _note(self, kind: str) -> None:
        if self._last_noted.get(kind) != self._number:
            self._last_noted[kind] = self._number
            self._noted[kind].append(self._number)

    def _check_declared(self, block: Block, encodings: Mapping[str, str]) -> None:
        """Images of two formats are both bytes, so their values would not show the difference."""
        self._number = 0
        for name in block.encodings.keys() & encodings.keys() - {TOKEN_COLUMN}:
            ours, theirs = (columns.family(e[name]) for e in (block.encodings, encodings))
            if ours != theirs and (ours, theirs) != ("arrays", "json"):
                raise RecordError(
                    f"the column {name!r} is {block.encodings[name]} here, and {encodings[name]} "
                    f"in the first input: {_DROP}"
                )

    def _samples(
        self,
        records: Iterator[Record | None],
        structs: Container[tuple[str, ...]],
        numbers: range,
        whole: Container[str],
    ) -> Iterator[tuple[Record, int, Record]]:
        """Yields each sample after its record and its ordinal. It is not tokenized yet."""
        needed, self._number = self._needed, 0
        for record in islice(records, numbers.stop):
            if record is not None and self._number >= numbers.start:
                self._noted[READ].append(self._number)
                if isinstance(record, Mended):
                    self._note(MENDED)
                ordinal = -1
                samples = enumerate(self._mapped(record)) if self._map else ((0, record),)
                for ordinal, sample in samples:
                    if structs:
                        sample = _flattened(sample, structs, whole)
                    if needed:
                        sample = {n: v for n, v in sample.items() if is_wanted(n, needed)}
                    yield record, ordinal, sample
                if ordinal:
                    self._note(UNEVEN)
            self._number += 1

    def _mapped(self, record: Record) -> Iterator[Record]:
        assert self._map
        tokens = (
            record[TOKEN_COLUMN].copy()
            if isinstance(record.get(TOKEN_COLUMN), np.ndarray)
            else None
        )
        try:
            result = self._map(dict(record))
            is_many = isinstance(result, Iterable) and not isinstance(result, Mapping | str | bytes)
            for sample in result if is_many else (result,):
                if isinstance(sample, Mapping):
                    if TOKEN_COLUMN in sample and not (
                        tokens is not None and np.array_equal(tokens, sample[TOKEN_COLUMN])
                    ):
                        self._note(CHANGED)
                    yield dict(sample)
                elif sample is not None:
                    raise RecordError(
                        f"--map gave {columns.shown(sample)}. It must give dictionaries"
                    )
        except RecordError:
            raise
        except (Exception, SystemExit) as error:
            frames = traceback.extract_tb(error.__traceback__)[1:]
            where = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
            raise RecordError(f"--map raised {error!r:.500}{where}") from None


def _bytes_or_extent(value: Any) -> Any:
    return value if type(value) is Extent else columns.as_bytes(value)


def _joined(pieces: Iterable[bytes | Extent]) -> tuple[bytes, list[tuple[int, ...]]]:
    """Returns the `data` and the `extents` of `Samples`."""
    data, extents, place = [], list[tuple[int, ...]](), 0
    for piece in pieces:
        if isinstance(piece, Extent):
            extents.append((piece.file, piece.offset, piece.size, place))
        else:
            data.append(piece)
        place += len(piece)
    return b"".join(data), extents


def _misfit(name: str, value: object, encoding: str, error: Exception) -> RecordError:
    cause = f"the first records made that column {encoding}"
    if isinstance(error, UnicodeError):
        cause = "that is not valid Unicode"
    elif encoding == "json":
        cause = f"that has no form in JSON ({error})"
    return RecordError(
        f"the field {name!r} is {columns.shown(value)}, but {cause}. "
        f"Give it one type with --map, or {_DROP}"
    )


def _guess(block: Block, record: Record, name: str, value: object) -> str:
    if not isinstance(name, str):
        raise RecordError(f"--map gave a field the name {name!r}, which is not text")
    is_untouched = name in block.encodings and name in record and record[name] is value
    # A list with a null in it is no array, whatever its column's type is.
    if is_untouched and not (isinstance(value, list) and None in value):
        return block.encodings[name]
    return columns.guess(value)


def _flattened(
    record: Record,
    structs: Container[tuple[str, ...]],
    whole: Container[str],
    above: tuple[str, ...] = (),
) -> Record:
    flat: Record = {}
    for key, value in record.items():
        path = *above, key
        name = ".".join(map(str, path)) if above else key
        if path not in structs or name in whole:
            flat[name] = value
        elif isinstance(value, dict):
            flat |= _flattened(value, structs, whole, path)
        elif value is not None:
            flat[name] = value
    return flat
