"""What a worker does to each record: --map, --columns and --tokenizer, and then the encoding."""

import importlib
import os
import struct
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from mdsfs.convert import columns
from mdsfs.convert.inputs.model import Block, Record, RecordError
from mdsfs.errors import UsageError
from mdsfs.formats.model import Ints, bounds_of
from mdsfs.tokenizer import TextEncoder

TOKENS = "input_ids"
MAX_SAMPLE_BYTES = (1 << 30) + (1 << 20)
"""The largest file that --files takes, and room for its path."""

_DROP = "leave it out with --columns"


@dataclass(frozen=True)
class Recipe:
    map: str | None
    columns: tuple[str, ...] | None
    tokenizer: Path | None
    text_column: str

    @property
    def kept(self) -> set[str] | None:
        """The fields that go on to the tokenizer and the shards, or None for all."""
        if self.columns is None:
            return None
        names = set(self.columns)
        return names - {TOKENS} | {self.text_column} if self.tokenizer else names


@dataclass(frozen=True)
class Loaded:
    """What only a process that has loaded the recipe can tell."""

    map_version: str
    eos: int | None


@dataclass(frozen=True)
class Samples:
    """Encoded samples, end to end."""

    data: bytes
    bounds: Ints
    records: NDArray[np.int64]
    """For each sample, the number in its block of the record that gave it."""


class Converter:
    """Lives in a worker. Its methods raise `RecordError`."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self._kept = recipe, recipe.kept
        self._tokenizer = TextEncoder(recipe.tokenizer) if recipe.tokenizer else None
        self._map: Callable[[Record], Any] | None
        self._map, self._map_version = _load_function(recipe.map) if recipe.map else (None, "")
        self._number = 0
        """The record that is being worked on."""

    def loaded(self) -> Loaded:
        return Loaded(self._map_version, self._tokenizer.eos() if self._tokenizer else None)

    def call(self, method: str, *arguments: Any) -> Any:
        try:
            return getattr(self, method)(*arguments)
        except RecordError as error:
            error.number = self._number
            raise

    def guesses(self, block: Block, limit: int) -> list[dict[str, str]]:
        """The encoding that suits each value of the block's first samples."""
        found: list[dict[str, str]] = []
        for record, sample in self._samples(block, 0):
            guessed = {}
            for name, value in sample.items():
                if not isinstance(name, str):
                    raise RecordError(f"--map gave a field the name {name!r}, which is not text")
                is_untouched = name in block.encodings and name in record and record[name] is value
                guessed[name] = block.encodings[name] if is_untouched else columns.guess(value)
            if self._tokenizer:
                guessed[TOKENS] = f"ndarray:{self._tokenizer.dtype.name}"
            found.append(guessed)
            if len(found) == limit:
                break
        return found

    def encode(self, block: Block, encodings: Mapping[str, str], skip: int) -> Samples:
        """Leaves out the first `skip` records. `encodings` is in the order of the shards."""
        if not self._map:
            self._check_declared(block, encodings)
        fields = [
            (name, columns.encoder(encoding), columns.fixed_size(encoding) is None)
            for name, encoding in encodings.items()
        ]
        if self._tokenizer:
            fields[list(encodings).index(TOKENS)] = TOKENS, self._tokens, True
        head = struct.Struct(f"<{sum(is_sized for _, _, is_sized in fields)}I")
        names, pieces, sizes, numbers = encodings.keys(), [], [], []
        for _, sample in self._samples(block, skip):
            if sample.keys() != names:
                raise _other_fields(sample, names)
            values, value_sizes = [], []
            for name, encode, is_sized in fields:
                try:
                    values.append(stored := encode(sample[name]))
                except columns.MISFITS as error:
                    raise self._misfit(name, sample[name], encodings[name], error) from None
                if is_sized:
                    value_sizes.append(len(stored))
            if (size := head.size + sum(map(len, values))) > MAX_SAMPLE_BYTES:
                raise RecordError("its sample is over the limit of 1 GiB. Split it with --map")
            pieces.append(head.pack(*value_sizes))
            pieces += values
            sizes.append(size)
            numbers.append(self._number)
        bounds = bounds_of(np.array(sizes, np.int64))
        return Samples(b"".join(pieces), bounds, np.array(numbers, np.int64))

    def _check_declared(self, block: Block, encodings: Mapping[str, str]) -> None:
        """Images of two formats are both bytes, so their values would not show the difference."""
        self._number = 0
        for name in block.encodings.keys() & encodings.keys() - {TOKENS}:
            if columns.family(block.encodings[name]) != columns.family(encodings[name]):
                raise RecordError(
                    f"the column {name!r} is {block.encodings[name]} here, and {encodings[name]} "
                    f"in the first input: {_DROP}"
                )

    def _samples(self, block: Block, skip: int) -> Iterator[tuple[Record, Record]]:
        """Yields each sample after its record. The text is under `TOKENS`, but is still text."""
        kept, self._number = self._kept, 0
        text = self._recipe.text_column if self._tokenizer else None
        for record in block.records():
            if record is not None and self._number >= skip:
                for sample in self._mapped(record) if self._map else (record,):
                    if kept is not None:
                        if missing := kept - sample.keys():
                            raise _lacks(min(missing), sample, "Check --columns")
                        sample = {name: sample[name] for name in kept}
                    if text is not None:
                        if text not in sample:
                            raise _lacks(text, sample, "Name the text's field with --text-column")
                        if TOKENS in sample and text != TOKENS:
                            raise RecordError(
                                f"it has a field {TOKENS!r} already. Drop --tokenizer, or {_DROP}"
                            )
                        sample[TOKENS] = sample.pop(text)
                    yield record, sample
            self._number += 1

    def _mapped(self, record: Record) -> Iterator[Record]:
        assert self._map
        try:
            result = self._map(dict(record))
            is_many = isinstance(result, Iterable) and not isinstance(result, Mapping | str | bytes)
            for sample in result if is_many else (result,):
                if isinstance(sample, Mapping):
                    yield dict(sample)
                elif sample is not None:
                    raise RecordError(
                        f"--map gave {columns.shown(sample)}. It must give dictionaries"
                    )
        except RecordError:
            raise
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)[1:]
            where = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
            raise RecordError(f"--map raised {error!r:.500}{where}") from None

    def _tokens(self, text: Any) -> bytes:
        assert self._tokenizer
        if isinstance(text, bytes):
            text = text.decode("utf-8-sig")
        if not isinstance(text, str):
            raise TypeError
        try:
            return columns.shaped(self._tokenizer.encode(text))
        except columns.MISFITS:
            raise
        except Exception as error:  # The library raises no more specific type.
            raise RecordError(f"the tokenizer failed ({error!s:.200})") from None

    def _misfit(self, name: str, value: object, encoding: str, error: Exception) -> RecordError:
        if self._tokenizer and name == TOKENS:
            problem = f"the text, {self._recipe.text_column!r}, is {columns.shown(value)}"
            return RecordError(
                f"{problem}, which is not valid Unicode text. Mend or drop the record with --map"
            )
        cause = f"the first records made that column {encoding}"
        if isinstance(error, UnicodeError):
            cause = "that is not valid Unicode"
        elif encoding == "json":
            cause = f"that has no form in JSON ({error})"
        return RecordError(
            f"the field {name!r} is {columns.shown(value)}, but {cause}. "
            f"Give it one type with --map, or {_DROP}"
        )


def _lacks(name: str, sample: Record, remedy: str) -> RecordError:
    fields = columns.shown(list(sample))
    return RecordError(f"it has no field {name!r}, only {fields}. {remedy}, or add it with --map")


def _other_fields(sample: Record, names: Iterable[str]) -> RecordError:
    if missing := set(names) - sample.keys():
        return RecordError(
            f"it lacks the field {min(missing)!r}, which the first record has. "
            f"Fill it in with --map, or {_DROP}"
        )
    extra = next(name for name in sample if name not in names)
    return RecordError(f"it has a field {extra!r} that the first record lacks: {_DROP}")


def _load_function(name: str) -> tuple[Callable[[Record], Any], str]:
    """Returns the function that --map names, and a hash of its module's file."""
    module_name, _, function_name = (part.strip() for part in name.rpartition(":"))
    if not (module_name and function_name):
        raise UsageError(f"--map takes MODULE:FUNCTION, such as clean:keep_english, not {name!r}")
    folder = ""
    if module_name.endswith(".py"):
        folder, module_name = os.path.split(os.path.expanduser(module_name.removesuffix(".py")))
    sys.path.insert(0, os.path.abspath(folder))
    try:
        module = importlib.import_module(module_name)
    except Exception as error:
        raise UsageError(f"--map cannot import {module_name!r}: {error!r:.500}") from None
    function = getattr(module, function_name, None)
    source = getattr(module, "__file__", None)
    if not callable(function):
        raise UsageError(f"--map: {source or module_name} has no function {function_name!r}")
    has_file = source and os.path.isfile(source)
    return function, xxhash.xxh3_64_hexdigest(Path(str(source)).read_bytes()) if has_file else ""
