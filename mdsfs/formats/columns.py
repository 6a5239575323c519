"""The rules for columns in every format: their names, and when two shards agree on one."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from mdsfs.errors import DatasetError
from mdsfs.formats.encodings.arrays import MixedArrays, can_widen
from mdsfs.formats.encodings.optional import Optional
from mdsfs.formats.limits import MAX_COLUMN_NAME_BYTES, MAX_COLUMNS
from mdsfs.formats.model import Encoding

_UNSAFE = re.compile(r"^\.|[/%\x00-\x1f\x7f-\x9f]")


def folder_name(column: str) -> str:
    """Percent-encodes slashes, control characters and a first dot, to make a safe folder name."""
    if not column:  # A table's first column is often unnamed. No other name encodes to "%".
        return "%"
    return _UNSAFE.sub(lambda match: "".join(f"%{byte:02X}" for byte in match[0].encode()), column)


def check_column_count(count: int) -> None:
    if count > MAX_COLUMNS:
        raise DatasetError(f"the index has more columns than the limit of {MAX_COLUMNS:,}")


def check_column_names(names: Sequence[str]) -> None:
    """Checks that each column can have a folder of its own."""
    check_column_count(len(names))
    seen = set()
    for name in names:
        if len(folder_name(name).encode()) > MAX_COLUMN_NAME_BYTES:
            raise DatasetError(
                f"the name of column {name[:40]!r}... is too long for a folder: the limit is "
                f"{MAX_COLUMN_NAME_BYTES} bytes; rename it"
            )
        if name in seen:
            raise DatasetError(f"two columns would both be named {name!r}; rename one")
        seen.add(name)


def common_encoding(first: Encoding, second: Encoding) -> Encoding | None:
    """Returns what describes a column that has both encodings, or None if they conflict."""
    if first.is_nullable or second.is_nullable:
        present: list[Any] = [getattr(e, "present", e) for e in (first, second)]
        common: Any = common_encoding(*present)
        if common is present[0] and first.is_nullable:
            return first
        return common and Optional(common, nullable=True)
    if first.is_array and second.is_array:
        if first.dtype is None or second.dtype is None:
            agree = first.dtype is second.dtype and first.name == second.name
            return first if agree else None
        if first.dtype != second.dtype:
            return None
        if (first.name, first.shape) != (second.name, second.shape):
            return MixedArrays(first, second)
    facts = [(e.name, e.extension, e.value_size) for e in (first, second)]
    return first if facts[0] == facts[1] else None


def conflict_remedy(column: str, first: Encoding, second: Encoding) -> str:
    """Returns the option that makes one column of two encodings, if there is one."""
    option = f"Mount them apart, or give --column-dtype {column!r:.80}="
    if all(e.is_array or e.extension == "bin" for e in (first, second)):
        # No dtype is suggested for bytes, since a wrong one would go unnoticed.
        if first.dtype is None or second.dtype is None:
            return option + "DTYPE, which for bytes must be the dtype that they are stored in."
        wider = np.result_type(first.dtype, second.dtype)
        if can_widen(first.dtype, wider) and can_widen(second.dtype, wider):
            return f"{option}{wider.name}."
    elif {"json", "pickle"} & {first.name, second.name}:
        return option + "json if they are Arrow tables, Parquet or text shards."
    return "Mount them apart."
