"""Chooses a column's MDS encoding from its first values, and encodes values without any loss."""

import json
import reprlib
import struct
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from mdsfs.convert.inputs.model import Record, RecordError
from mdsfs.formats.encodings.numbers import NUMBER_DTYPES
from mdsfs.formats.mds.encodings import array_head, encoding_named, shape_head

Encoder = Callable[[Any], bytes]
"""Raises one of `MISFITS` for a value that the encoding cannot hold exactly."""

MISFITS = (TypeError, ValueError, OverflowError, RecursionError, struct.error)

ABSENT = "null"
"""The guess for a value that is None."""
_EMPTY_LIST = "[]"
_MASK = "ndarray:uint8"
"""MDS has no arrays of booleans."""
_WIDER = {
    "int": ("float64", "uint64"),
    "ndarray:int64": ("ndarray:float64",),
}
"""JSON writes 1.0 as 1, so a later one of the first values may show that a column has floats."""
_MAX_RANK = 63


def guess(value: object) -> str:
    """The encoding that suits one value."""
    if value is None:
        return ABSENT
    if isinstance(value, str):
        return "str"
    if isinstance(value, bytes | bytearray):
        return "bytes"
    if isinstance(value, np.ndarray | np.generic) and value.dtype.name in NUMBER_DTYPES:
        return f"ndarray:{value.dtype.name}" if value.ndim else value.dtype.name
    if isinstance(value, np.ndarray) and value.dtype == bool and value.ndim:
        return _MASK
    if type(value) is int:
        return "uint64" if 1 << 63 <= value < 1 << 64 else "int"
    if type(value) is float:
        return "float64"
    if isinstance(value, list | tuple):
        if not value:
            return _EMPTY_LIST
        if (kinds := _number_kinds(value)) is not None:
            return _MASK if "b" in kinds else "ndarray:float64" if "f" in kinds else "ndarray:int64"
    return "json"


def settle(guesses: Sequence[str]) -> str:
    """The first value decides what a column holds. The others can only widen its numbers.

    A column that begins with a null or an empty list may hold any mixture, as JSON.
    """
    if not (typed := [one for one in guesses if one not in (ABSENT, _EMPTY_LIST)]):
        return "json"
    first = typed[0]
    if guesses[0] == ABSENT and len(set(map(family, typed))) > 1:
        return "json"
    if next(one for one in guesses if one != ABSENT) == _EMPTY_LIST and family(first) != "arrays":
        return "json"
    return next((wider for wider in _WIDER.get(first, ()) if wider in guesses), first)


def family(encoding: str) -> str:
    """What an encoding holds. Those that we cannot parse, such as images, are each a family."""
    if encoding == "int" or encoding in NUMBER_DTYPES:
        return "numbers"
    return "arrays" if encoding.startswith("ndarray") else encoding


def fixed_size(encoding: str) -> int | None:
    return encoding_named(encoding).value_size


def encoder(encoding: str) -> Encoder:
    if family(encoding) == "numbers":
        dtype = np.dtype("int64" if encoding == "int" else encoding)
        code = f"<{dtype.char}".replace("l", "q").replace("L", "Q")
        return partial(_number, struct.Struct(code))
    if family(encoding) == "arrays":
        return partial(_array, *_array_type(encoding))
    if encoding == "json":
        return _json
    return str.encode if encoding == "str" or encoding.startswith("str_") else as_bytes


def as_bytes(value: Any) -> bytes:
    if not isinstance(value, bytes | bytearray):
        raise TypeError
    return bytes(value)


def shaped(array: NDArray[Any]) -> bytes:
    return shape_head(array.shape) + array.tobytes()


def shown(value: object) -> str:
    return "null" if value is None else reprlib.repr(value)


def lacks(name: str, sample: Record, remedy: str) -> RecordError:
    fields = shown(list(sample))
    return RecordError(f"it has no field {name!r}, only {fields}. {remedy}, or add it with --map")


def _array_type(encoding: str) -> tuple[np.dtype[Any] | None, tuple[int, ...] | None]:
    _, dtype, shape, *_ = f"{encoding}::".split(":")
    return (
        np.dtype(dtype).newbyteorder("<") if dtype else None,
        tuple(map(int, shape.split(","))) if shape else None,
    )


def _number_kinds(values: Sequence[object]) -> set[str] | None:
    """numpy's letter for each kind of number in a list, or None if it has anything else.

    Booleans count only if all are.
    """
    if (types := set(map(type, values))) and types <= {bool, np.bool_}:
        return {"b"}
    if all(one in (int, float) or issubclass(one, np.integer | np.floating) for one in types):
        return {np.dtype(one).kind for one in types}
    return None


def _number(layout: struct.Struct, value: Any) -> bytes:
    if isinstance(value, np.generic | np.ndarray) and not value.ndim:
        value = value.item()
    if type(value) not in (int, float):
        raise TypeError
    stored = layout.pack(value)
    if layout.unpack(stored)[0] != value and value == value:
        raise ValueError
    return stored


def _array(dtype: np.dtype[Any] | None, shape: tuple[int, ...] | None, value: Any) -> bytes:
    if isinstance(value, list | tuple):
        value = _list_as_array(value)
    elif isinstance(value, np.ndarray) and value.dtype == bool:
        value = value.astype(np.uint8)
    if not isinstance(value, np.ndarray) or value.dtype.name not in NUMBER_DTYPES:
        raise TypeError
    if not 0 < value.ndim <= _MAX_RANK or shape not in (None, value.shape):
        raise ValueError
    array = value
    if value.dtype != (wanted := dtype or value.dtype.newbyteorder("<")):
        with np.errstate(all="ignore"):
            array = value.astype(wanted)
            # Going there and back would miss a change of sign, and comparing them a rounding.
            if not all(np.array_equal(a, value, True) for a in (array, array.astype(value.dtype))):
                raise ValueError
    if dtype is None:
        return array_head(encoding_named("ndarray"), array) + array.tobytes()
    return array.tobytes() if shape else shaped(array)


def _list_as_array(values: Sequence[Any]) -> NDArray[Any]:
    if (kinds := _number_kinds(values)) is None:
        raise TypeError
    if "f" not in kinds:
        return np.array(list(map(int, values)) if "u" in kinds else values, np.int64)
    array = np.array(values, np.float64)
    if kinds != {"f"} and any(a != b == b for a, b in zip(array.tolist(), values, strict=True)):
        raise ValueError
    return array


def _builtin(value: object) -> object:
    """Bytes become base64, and times and decimals text, as they do in a mount's `rows/`."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return msgspec.to_builtins(value)


# msgspec would write NaN as null. Keys keep their order, since a chat template renders it.
_dumps = json.JSONEncoder(separators=(",", ":"), default=_builtin).encode


def _json(value: object) -> bytes:
    return _dumps(value).encode()
