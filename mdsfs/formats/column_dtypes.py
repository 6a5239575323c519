"""Applies --column-dtype to a parsed index: bytes and JSON become arrays, and arrays are widened.

Formats that are converted from tables or text apply `NAME=json` themselves, before this.
"""

import json
import logging
from collections.abc import Mapping
from functools import lru_cache, partial
from typing import Any

import msgspec
import numpy as np

from mdsfs.errors import MalformedError, UsageError
from mdsfs.formats.conversion import Change, with_changes
from mdsfs.formats.encodings.arrays import (
    BFLOAT16,
    Array,
    BareArray,
    ShapedArray,
    Widened,
    can_widen,
    dtype_named,
    widen,
)
from mdsfs.formats.encodings.numbers import NUMBER_DTYPES
from mdsfs.formats.encodings.optional import NULL, PRESENT, Optional, unfit
from mdsfs.formats.encodings.plain import Json, RawBytes, Unknown
from mdsfs.formats.framing import Framing, SizedFraming
from mdsfs.formats.model import Index

log = logging.getLogger(__name__)

JSON = "json"
_CHOICES = (*NUMBER_DTYPES, BFLOAT16, "bool", "complex64", "complex128", JSON)

_JSON_TYPES: Mapping[str, set[type]] = {"i": {int}, "u": {int}, "f": {int, float}, "b": {bool}}
"""The elements of a JSON list that an array of each kind of dtype takes."""


def check_dtypes(column_dtypes: Mapping[str, str]) -> dict[str, str]:
    """Returns the option's values in their usual spelling."""
    dtypes = {column: dtype.strip().lower() for column, dtype in column_dtypes.items()}
    for dtype in dtypes.values():
        if dtype not in _CHOICES:
            raise UsageError(f"--column-dtype: {dtype!r} is not one of {', '.join(_CHOICES)}")
    return dtypes


def apply_dtypes(index: Index, dtypes: Mapping[str, str]) -> Index:
    return with_changes(index, [_apply_to_schema(s, dtypes) for s in index.schemas], dtypes)


def _apply_to_schema(schema: Any, dtypes: Mapping[str, str]) -> tuple[Framing, dict[int, Change]]:
    """Returns the new schema, and how to change the values of each column that needs it."""
    assert isinstance(schema, Framing)
    names = [column.name for column in schema.columns]
    encodings = list(schema.encodings)
    changes: dict[int, Change] = {}
    for number, (name, stored) in enumerate(zip(names, schema.encodings, strict=True)):
        if name in dtypes:
            encodings[number], change = _declare(name, stored, dtypes[name])
            if change:
                changes[number] = change
        elif isinstance(stored, Unknown):
            _warn_once(stored.name, stored.reason)
    if changes:
        return SizedFraming(names, encodings), changes
    return schema if encodings == list(schema.encodings) else schema.with_encodings(encodings), {}


def _declare(column: str, stored: RawBytes, declared: str) -> tuple[RawBytes, Change | None]:
    if isinstance(stored, Optional):
        present, change = _declare(column, stored.present, declared)
        return Optional(present, nullable=stored.is_nullable), change and partial(
            Optional.change, change
        )
    if declared == JSON:
        if stored.extension == "bin":
            return Json(stored.name, stored.value_size), None
        if stored.extension == "json" and stored.dtype is None:
            return stored, None
    else:
        dtype = dtype_named(declared)
        if stored.extension == "bin":
            return _bytes_as_array(column, stored, dtype), None
        if stored.extension == "json" and stored.dtype is None and dtype.kind in _JSON_TYPES:
            return Optional(BareArray(stored.name, dtype)), partial(_json_as_array, stored, dtype)
        # The option applies to all sources, and some may have this dtype already.
        if stored.dtype is not None and stored.dtype == dtype:
            return stored, None
        if isinstance(stored, Array) and (stored.dtype is None or can_widen(stored.dtype, dtype)):
            if isinstance(stored, ShapedArray):
                stored = stored.with_bfloat16() if declared == BFLOAT16 else stored
                return Widened(stored, dtype), partial(widen, stored, dtype)
            return BareArray(stored.name, dtype, stored.shape), partial(widen, stored, dtype)
    if declared != JSON and stored.is_array:
        why = f"{declared} cannot hold every {stored.dtype}, and arrays are never narrowed"
    elif stored.extension == "pkl":
        why = "mdsfs never loads a pickle"
    else:
        why = f"it cannot be read as {declared}"
    raise UsageError(f"--column-dtype: {column!r} is {stored.name!r:.80}: {why}")


def _bytes_as_array(column: str, stored: RawBytes, dtype: np.dtype[Any]) -> BareArray:
    if (size := stored.value_size) is None:
        return BareArray(stored.name, dtype)
    if size % dtype.itemsize:
        raise UsageError(f"--column-dtype: the {size} bytes of {column!r} are not whole {dtype}s")
    return BareArray(stored.name, dtype, (size // dtype.itemsize,))


def _json_as_array(encoding: RawBytes, dtype: np.dtype[Any], stored: bytes) -> bytes:
    """Returns what `Optional` stores for a JSON list, if `dtype` holds each element exactly."""
    try:
        values = _parse_json(encoding.render(stored))
    except (MalformedError, ValueError, RecursionError):
        return unfit("is not valid JSON")
    if values is None:
        return NULL
    types = _JSON_TYPES[dtype.kind]
    if not isinstance(values, list) or not types.issuperset(map(type, values)):
        return unfit(f"is not a flat list of {dtype}")
    misfit = unfit(f"has a number that {dtype} cannot hold exactly")
    if values and dtype.kind in "iu":
        limits = np.iinfo(dtype)
        if min(values) < limits.min or max(values) > limits.max:
            return misfit
    try:
        with np.errstate(over="ignore"):
            array = np.array(values, dtype)
    except OverflowError:
        return misfit
    # NaN is the one value that is not equal to itself.
    pairs = zip(values, array.tolist(), strict=True) if dtype.kind == "f" else ()
    if any(given != kept and given == given for given, kept in pairs):
        return misfit
    return PRESENT + array.tobytes()


def _parse_json(text: bytes) -> Any:
    """msgspec is several times as fast, but it refuses the NaN that Python's writers allow."""
    try:
        return msgspec.json.decode(text)
    except msgspec.DecodeError:
        return json.loads(text)


@lru_cache(maxsize=1024)
def _warn_once(encoding: str, reason: str) -> None:
    """The cache keeps a dataset of many folders from logging this for each of them."""
    log.warning("the encoding %.80r is served as bytes: it %s", encoding, reason)
