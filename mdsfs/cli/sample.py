"""A sample's values as text for a terminal, and as JSON."""

import io
import json
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mdsfs.dataset.joined import Dataset
from mdsfs.errors import MalformedError
from mdsfs.formats.encodings.arrays import BFLOAT16, dtype_named
from mdsfs.formats.encodings.optional import NULL, PRESENT, Optional
from mdsfs.formats.model import Encoding
from mdsfs.shards.shard import OpenShard
from mdsfs.watch.wording import counted

log = logging.getLogger(__name__)

_SHOWN_ELEMENTS = 200
_SHOWN_BYTES = 48
_WIDTH = 96


@dataclass(frozen=True, slots=True)
class Value:
    column: str
    encoding: Encoding
    stored: bytes

    def array(self) -> NDArray[Any]:
        array: NDArray[Any] = np.load(io.BytesIO(self.encoding.render(self.stored)))
        # A .npy file cannot name bfloat16, so np.load gives items of two bytes with no type.
        return array.view(dtype_named(BFLOAT16)) if array.dtype.kind == "V" else array

    def as_text(self) -> tuple[str, str]:
        """Returns a description and the content. Only arrays and raw bytes are shortened."""
        if isinstance(self.encoding, Optional):
            if self.stored == NULL:
                return self.encoding.name, "null"
            if self.stored.startswith(PRESENT):
                return Value(self.column, self.encoding.present, self.stored[1:]).as_text()
        encoding, size = self.encoding, counted(len(self.stored), "byte")
        try:
            if isinstance(encoding, Optional):
                encoding.render(self.stored)  # It raises, and says why there is no value.
            if encoding.extension == "npy":
                array = self.array()
                text = np.array2string(array, _WIDTH, threshold=_SHOWN_ELEMENTS, edgeitems=8)
                return f"{array.dtype} array of shape {list(array.shape)}", text
            if encoding.extension == "txt":
                return f"{encoding.name}, {size}", self.stored.decode(errors="backslashreplace")
            if encoding.extension == "json":
                return encoding.name, json.dumps(self.as_json(), indent=2, ensure_ascii=False)
            description = f"{encoding.name}, {size}"
        except MalformedError as error:
            description = f"{encoding.name}, {size}, malformed: {error}"
        more = " ..." * (len(self.stored) > _SHOWN_BYTES)
        return description, repr(self.stored[:_SHOWN_BYTES]) + more

    def as_json(self) -> object:
        """The value as it is in `rows/`."""
        try:
            return json.loads(self.encoding.to_json(self.stored))
        except ValueError as error:  # Python refuses an integer of thousands of digits.
            raise MalformedError(str(error)) from None

    def token_ids(self) -> NDArray[Any] | None:
        """One sequence or a table of them. An array with more axes is an image, not text."""
        try:
            array = self.array() if self.encoding.is_array else None
        except MalformedError:
            return None
        return (
            array
            if array is not None and array.dtype.kind in "iu" and array.ndim in (1, 2)
            else None
        )


@dataclass(frozen=True, slots=True)
class Sample:
    number: int
    source: str
    number_in_source: int
    shard: int
    shard_file: str
    row: int
    values: Sequence[Value]

    def decoded(self, decode: Callable[[list[int]], str]) -> dict[str, str | list[str]]:
        texts: dict[str, str | list[str]] = {}
        for value in self.values:
            if (ids := value.token_ids()) is not None:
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
        return {
            "sample": self.number,
            "source": self.source,
            "sample_in_source": self.number_in_source,
            "shard": self.shard,
            "shard_file": self.shard_file,
            "row": self.row,
            "values": values,
        }


def read_sample(dataset: Dataset, number: int, shard: OpenShard) -> Sample:
    row, schema = dataset.locate(number)[1], shard.entry.schema
    values = [
        Value(column.name, column.encoding, shard.read(*span))
        for column, span in zip(schema.columns, schema.locate(shard.read, row), strict=True)
    ]
    source, shards_before = dataset.within_source(shard.number)
    in_source = number - int(dataset.firsts[shard.number - shards_before])
    return Sample(
        number, source.url, in_source, shard.number, shard.entry.forms[0].name, row, values
    )
