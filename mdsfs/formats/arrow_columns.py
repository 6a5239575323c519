"""What Arrow data, and so a Parquet file, holds as columns. A mount and convert both ask here.

Each leaf of a struct is a column, and has one of these kinds:

    bool, int8 … float64    a number
    string, binary          text or bytes; dates, times, durations and decimals are text too
    list<D>, list<D>[N]     an array of the dtype D, of any length or of N elements
    list<D>[N,M,…]          a tensor of a fixed shape
    json                    anything else
"""

import json
import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from decimal import Decimal
from itertools import pairwise
from typing import Any, NamedTuple
from urllib.parse import unquote

from numpy.typing import NDArray

from mdsfs.errors import DatasetError
from mdsfs.formats.encodings.numbers import NUMBER_DTYPES
from mdsfs.formats.model import bounds_of

DTYPES = ("bool", *NUMBER_DTYPES)
LIST = re.compile(rf"list<({'|'.join(DTYPES)})>(?:\[(\d{{1,9}}(?:,\d{{1,9}})*)\])?")
is_pandas_index = re.compile(r"__index_level_\d+__").fullmatch

_FIRST_ROWS = 8
_DIGITS = {"s": 0, "ms": 3, "us": 6, "ns": 9}
_HUGGING_FACE_ARRAY = re.compile(rb"datasets\.features\.features\.Array\dDExtensionType")


class Leaf(NamedTuple):
    path: tuple[str, ...]
    kind: str
    values: Any
    """An Arrow array."""

    @property
    def name(self) -> str:
        return ".".join(self.path)


def import_arrow() -> Any:
    try:
        import pyarrow.ipc  # type: ignore[import-not-found,import-untyped,unused-ignore]
    except ImportError:
        raise DatasetError(
            "this dataset needs the extra mdsfs[arrow]: run `pip install pyarrow`"
        ) from None
    return pyarrow


def leaves(batch: Any) -> Iterator[Leaf]:
    for field, values in zip(batch.schema, batch.columns, strict=True):
        yield from _leaves((field.name,), values, _declared_shape(field))


def partition_values(path: str) -> dict[str, str | None]:
    """The columns that Hive keeps in the names of a file's folders, as in `label=en/0.parquet`."""
    pairs = (folder.split("=", 1) for folder in path.split("/")[:-1] if "=" in folder[1:])
    return {unquote(k): None if v == "__HIVE_DEFAULT_PARTITION__" else unquote(v) for k, v in pairs}


def parquet_batches(
    open_file: Callable[..., Any],
    groups: range | None,
    names: Sequence[str] | None,
    limits: tuple[int, int],
) -> Iterator[Any]:
    """Reads row groups in batches of at most so many rows, and about so many bytes.

    `open_file` gives a `ParquetFile`, and passes its keywords on.
    """
    file = open_file()
    # In nanoseconds, Spark's times wrap around outside the years 1677 to 2262.
    old_times = [c.path for c in file.schema if c.physical_type == "INT96"]
    exact = open_file(coerce_int96_timestamp_unit="us") if old_times else file
    most_rows, most_bytes = limits
    for count, group in enumerate(range(file.num_row_groups) if groups is None else groups):
        facts = file.metadata.row_group(group)
        if not count:
            # A row group's size counts a repeated value once, so only a batch shows the true size.
            for first in exact.iter_batches(_FIRST_ROWS, [group], names, use_threads=False):
                most_rows = min(limits[0], most_bytes * len(first) // max(first.nbytes, 1))
                break
        fitting = most_bytes * facts.num_rows // max(facts.total_byte_size, 1)
        arguments = max(min(fitting, most_rows), 1), [group], names
        batches = exact.iter_batches(*arguments, use_threads=False)
        if old_times:
            wrapped = file.iter_batches(*arguments, use_threads=False)
            batches = (
                _with_nanoseconds(*pair, old_times) for pair in zip(batches, wrapped, strict=True)
            )
        yield from batches


def python_values(leaf: Leaf, *, arrays: bool) -> list[Any]:
    """A null is None. With `arrays`, a list of numbers is numpy's, unless it has a null."""
    values = leaf.values
    if arrays and (match := LIST.fullmatch(leaf.kind)):
        shape = shape_of(match[2]) if match[2] else (-1,)
        if (found := flat_arrays(values.drop_null(), shape)) is None:
            if len(values) == 1:
                return python_values(leaf, arrays=False)
            rows = (leaf._replace(values=values.slice(n, 1)) for n in range(len(values)))
            return [python_values(row, arrays=True)[0] for row in rows]
        elements, bounds = found
        present = (elements[a:b].reshape(shape) for a, b in pairwise(bounds))
        return [next(present) if valid else None for valid in values.is_valid().to_pylist()]
    if values.type != (plain := _json_type(values.type)):
        values = values.cast(plain)
    mend = _duration_mender(leaf.values.type)
    return list(map(mend, values.to_pylist())) if mend else values.to_pylist()


def flat_arrays(lists: Any, shape: tuple[int, ...]) -> tuple[NDArray[Any], list[int]] | None:
    """Returns the elements of lists and each list's bounds, or None if a null is among them."""
    lengths, elements = lists.value_lengths().to_numpy(), lists.flatten()
    is_regular = True
    for axis in shape[1:] if _is_list(elements.type) else ():
        is_regular &= (
            not elements.null_count and (elements.value_lengths().to_numpy() == axis).all()
        )
        lengths, elements = lengths * axis, elements.flatten()
    if (
        elements.null_count
        or not is_regular
        or (shape[0] > 0 and (lengths != math.prod(shape)).any())
    ):
        return None
    return elements.to_numpy(zero_copy_only=False), bounds_of(lengths).tolist()


def shape_of(text: str) -> tuple[int, ...]:
    return tuple(map(int, text.split(",")))


def _leaves(path: tuple[str, ...], values: Any, shape: Sequence[int] | None) -> Iterator[Leaf]:
    arrow, type = import_arrow(), values.type
    if isinstance(type, arrow.BaseExtensionType):
        yield from _leaves(path, values.storage, shape or _tensor_shape(type))
    elif arrow.types.is_dictionary(type):
        yield from _leaves(path, values.dictionary_decode(), None)
    elif arrow.types.is_struct(type):
        for field, child in zip(type, values.flatten(), strict=True):
            yield from _leaves((*path, field.name), child, _declared_shape(field))
    else:
        yield Leaf(path, _kind(type, shape), values)


def _declared_shape(field: Any) -> Sequence[int] | None:
    """The shape of an Array2D and the like of Hugging Face's `datasets`, if it is fixed."""
    metadata = field.metadata or {}
    if _HUGGING_FACE_ARRAY.fullmatch(metadata.get(b"ARROW:extension:name", b"")):
        with suppress(KeyError, ValueError, TypeError, IndexError):
            return list(map(int, json.loads(metadata[b"ARROW:extension:metadata"])[0]))
    return None


def _tensor_shape(type: Any) -> Sequence[int] | None:
    """A tensor has a shape only if its elements are stored in the usual order."""
    shape: Sequence[int] = getattr(type, "shape", ())
    in_order = getattr(type, "permutation", None) in (None, list(range(len(shape))))
    return shape if in_order else None


def _kind(type: Any, shape: Sequence[int] | None) -> str:
    types = import_arrow().types
    if dtype := _dtype(type):
        return dtype
    if str(type).endswith(("string", "string_view")) or _is_written_as_text(type):
        return "string"
    if str(type).endswith(("binary", "binary_view")) or types.is_fixed_size_binary(type):
        return "binary"
    element, depth = type, 0
    while _is_list(element):
        element, depth = element.value_type, depth + 1
    if dtype := _dtype(element):
        if shape and all(shape) and depth in (1, len(shape)):
            return f"list<{dtype}>[{','.join(map(str, shape))}]"
        if depth == 1:
            fixed = types.is_fixed_size_list(type) and type.list_size
            return f"list<{dtype}>[{fixed}]" if fixed else f"list<{dtype}>"
    return "json"


def _dtype(type: Any) -> str | None:
    names = {"halffloat": "float16", "float": "float32", "double": "float64"}
    return name if (name := names.get(str(type), str(type))) in DTYPES else None


def _is_list(type: Any) -> bool:
    types = import_arrow().types
    return bool(types.is_list(type) or types.is_large_list(type) or types.is_fixed_size_list(type))


def _is_written_as_text(type: Any) -> bool:
    types = import_arrow().types
    return bool(types.is_temporal(type) or types.is_decimal(type))


def _json_type(type: Any) -> Any:
    """Returns the type with text in place of each type within it that JSON lacks."""
    arrow = import_arrow()
    if isinstance(type, arrow.BaseExtensionType):
        return _json_type(type.storage_type)
    if arrow.types.is_map(type):
        return arrow.map_(_json_type(type.key_type), _json_type(type.item_type))
    if arrow.types.is_struct(type):
        return arrow.struct([field.with_type(_json_type(field.type)) for field in type])
    if _is_list(type):
        return arrow.large_list(_json_type(type.value_type))
    return arrow.string() if _is_written_as_text(type) else type


def _duration_mender(type: Any) -> Callable[[Any], Any] | None:
    """Arrow writes a duration as a bare count. Returns what makes it ISO 8601's, as in PT90.5S."""
    types = import_arrow().types
    if "duration[" not in str(type):
        return None
    if types.is_duration(type):

        def in_seconds(count: str) -> str:
            seconds = Decimal(count).scaleb(-_DIGITS[type.unit]).normalize()
            return f"{'-' * (seconds < 0)}PT{abs(seconds):f}S"

        return lambda count: count and in_seconds(count)
    if _is_list(type) and not types.is_map(type):
        item = _duration_mender(type.value_type) or _same
        return lambda items: items and list(map(item, items))
    if types.is_map(type):
        key, item = (_duration_mender(t) or _same for t in (type.key_type, type.item_type))
        return lambda pairs: pairs and [(key(k), item(v)) for k, v in pairs]
    menders = (
        {f.name: _duration_mender(f.type) or _same for f in type} if types.is_struct(type) else {}
    )
    return lambda fields: fields and {k: menders.get(k, _same)(v) for k, v in fields.items()}


def _same(value: Any) -> Any:
    return value


def _with_nanoseconds(batch: Any, wrapped: Any, names: Sequence[str]) -> Any:
    """Writes times that were read in microseconds as text, with the three digits that follow."""
    arrow, columns = import_arrow(), batch.columns
    for number, name in enumerate(batch.schema.names):
        if name in names:
            micro, nano = (b[name].cast("int64").fill_null(0).to_numpy() for b in (batch, wrapped))
            texts = zip(batch[name].cast("string").to_pylist(), nano - micro * 1000, strict=True)
            exact = [text and f"{text}{rest:03d}" for text, rest in texts]
            columns[number] = arrow.array(exact, "string")
    fields = [f.with_type(c.type) for f, c in zip(batch.schema, columns, strict=True)]
    return arrow.RecordBatch.from_arrays(columns, schema=arrow.schema(fields))
