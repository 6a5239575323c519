"""A sample's values as text for a terminal, and as JSON."""

import io
import json
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, Protocol

import msgspec
import numpy as np
from numpy.typing import NDArray

from mdsfs.dataset.joined import Dataset
from mdsfs.dataset.origins import Origins, SampleOrigin
from mdsfs.errors import MalformedError, UsageError
from mdsfs.formats.encodings.arrays import BFLOAT16, dtype_named
from mdsfs.formats.encodings.optional import NULL, PRESENT, Optional
from mdsfs.formats.facts import TokenizerFacts
from mdsfs.formats.model import Encoding
from mdsfs.shards.shard import OpenShard
from mdsfs.watch.wording import counted

log = logging.getLogger(__name__)

_SHOWN_ELEMENTS = 200
_SHOWN_BYTES = 48
_WIDTH = 96


Decode = Callable[[list[int]], str]


class Shown(Protocol):
    """A value, from a shard or from a mount's files."""

    @property
    def column(self) -> str: ...

    def as_text(self) -> tuple[str, str]:
        """Returns a description and the content. Only arrays and raw bytes are shortened."""

    def as_json(self) -> object:
        """The value as it is in `rows/`."""

    def token_ids(self) -> NDArray[Any] | None: ...


def array_in(file: bytes) -> NDArray[Any]:
    array: NDArray[Any] = np.load(io.BytesIO(file))
    # A .npy file cannot name bfloat16, so np.load gives items of two bytes with no type.
    return array.view(dtype_named(BFLOAT16)) if array.dtype.kind == "V" else array


def token_ids_in(array: NDArray[Any]) -> NDArray[Any] | None:
    """One sequence or a table of them. An array with more axes is an image, not text."""
    return array if array.dtype.kind in "iu" and array.ndim in (1, 2) else None


def describe_file(encoding: str, extension: str, file: bytes) -> tuple[str, str]:
    """Returns a description of a file in `samples/`, and its content."""
    if extension == "npy":
        array = array_in(file)
        text = np.array2string(array, _WIDTH, threshold=_SHOWN_ELEMENTS, edgeitems=8)
        return f"{array.dtype} array of shape {list(array.shape)}", text
    if extension == "json":
        try:
            return encoding, json.dumps(json.loads(file), indent=2, ensure_ascii=False)
        except ValueError as error:
            raise MalformedError(str(error)) from None
    description = f"{encoding}, {counted(len(file), 'byte')}"
    if extension == "txt":
        return description, file.decode(errors="backslashreplace")
    return description, repr(file[:_SHOWN_BYTES]) + " ..." * (len(file) > _SHOWN_BYTES)


@dataclass(frozen=True, slots=True)
class Value:
    column: str
    encoding: Encoding
    stored: bytes

    def as_text(self) -> tuple[str, str]:
        if isinstance(self.encoding, Optional):
            if self.stored == NULL:
                return self.encoding.name, "null"
            if self.stored.startswith(PRESENT):
                return Value(self.column, self.encoding.present, self.stored[1:]).as_text()
        encoding, file = self.encoding, self.stored
        try:
            # For an `Optional`, this raises, and says why there is no value.
            if isinstance(encoding, Optional) or encoding.extension == "npy":
                file = encoding.render(self.stored)
            elif encoding.extension == "json":
                file = encoding.to_json(self.stored)
            return describe_file(encoding.name, encoding.extension, file)
        except MalformedError as error:
            description, text = describe_file(encoding.name, "bin", self.stored)
            return f"{description}, malformed: {error}", text

    def as_json(self) -> object:
        try:
            return json.loads(self.encoding.to_json(self.stored))
        except ValueError as error:  # Python refuses an integer of thousands of digits.
            raise MalformedError(str(error)) from None

    def token_ids(self) -> NDArray[Any] | None:
        with suppress(MalformedError):
            if self.encoding.is_array:
                return token_ids_in(array_in(self.encoding.render(self.stored)))
        return None


@dataclass(frozen=True, slots=True)
class Document:
    """The part of a document that lies in a packed row."""

    origin: SampleOrigin
    length: int


@dataclass(frozen=True, slots=True)
class Sample:
    number: int
    values: Sequence[Shown]
    origin: SampleOrigin | None
    """None for a packed row, which has `documents`."""
    tokenizer: TokenizerFacts | None
    """What made its tokens, if the dataset records that."""
    documents: Sequence[Document] = ()

    def decoded(self, decode: Decode) -> dict[str, str | list[str]]:
        """A packed row's token column, which is its first, gives a text for each document."""
        texts: dict[str, str | list[str]] = {}
        for value in self.values[:1] if self.documents else self.values:
            if (ids := value.token_ids()) is None:
                continue
            if self.documents:
                bounds = pairwise([0, *accumulate(each.length for each in self.documents)])
                texts[value.column] = [decode(ids[start:stop].tolist()) for start, stop in bounds]
            else:
                rows = [decode(row) for row in np.atleast_2d(ids).tolist()]
                texts[value.column] = rows if ids.ndim == 2 else rows[0]
        if not texts:
            log.warning(
                "the sample has no array of integers to decode. For tokens that are stored as "
                "bytes, give --column-dtype."
            )
        return texts

    def as_json(self) -> dict[str, object]:
        values = {}
        for value in self.values:
            try:
                values[value.column] = value.as_json()
            except MalformedError as error:
                problem = f"column {value.column!r} of sample {self.number} is malformed: {error}"
                raise MalformedError(problem) from None
        if self.origin:
            return {**msgspec.to_builtins(self.origin), "values": values}
        documents = [
            {**msgspec.to_builtins(each.origin), "length": each.length} for each in self.documents
        ]
        return {"sample": self.number, "documents": documents, "values": values}


def check_number(number: int, count: int, noun: str) -> None:
    if number >= count:
        raise UsageError(
            f"there is no {noun} {number}: the dataset has {counted(count, noun)}, numbered from 0"
        )


def read_sample(dataset: Dataset, number: int, shard: OpenShard) -> Sample:
    (shard_number, row), schema = dataset.locate(number), shard.entry.schema
    values = [
        Value(column.name, column.encoding, shard.read(*span))
        for column, span in zip(schema.columns, schema.locate(shard.read, row), strict=True)
    ]
    tokenizer = dataset.source_of(shard_number).index.tokenizer
    return Sample(number, values, Origins(dataset).of(number), tokenizer)
