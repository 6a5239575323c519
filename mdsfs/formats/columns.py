"""The rules for columns in every format: their names, --column-dtype, and unknown encodings."""

import logging
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache

import numpy as np

from mdsfs.errors import DatasetError, UsageError
from mdsfs.formats.encodings.arrays import BareArray
from mdsfs.formats.encodings.numbers import NUMBER_DTYPES
from mdsfs.formats.encodings.plain import RawBytes
from mdsfs.formats.limits import MAX_COLUMN_NAME_BYTES, MAX_COLUMNS

log = logging.getLogger(__name__)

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


def choose_encoding(
    column: str,
    encoding_name: str,
    known: RawBytes | None,
    size: int | None,
    dtypes: Mapping[str, str],
) -> RawBytes:
    """Returns the array that `dtypes` declares, or else the `known` encoding, or else raw bytes."""
    if column not in dtypes:
        return known or _unknown_encoding(encoding_name, size)
    declared = dtypes[column].strip().lower()
    if declared not in NUMBER_DTYPES:
        raise UsageError(
            f"--column-dtype: {dtypes[column]!r} is not one of {', '.join(NUMBER_DTYPES)}"
        )
    dtype = np.dtype(declared).newbyteorder("<")
    if known is not None and known.extension != "bin":
        # The option applies to all sources, and only some of them may store tokens as bytes.
        if known.dtype is not None and known.dtype == dtype:
            return known
        raise UsageError(f"--column-dtype is for bytes, and {column!r} is {encoding_name!r:.80}")
    if size is None:
        return BareArray(encoding_name, dtype)
    if size % dtype.itemsize:
        raise UsageError(f"--column-dtype: the {size} bytes of {column!r} are not whole {dtype}s")
    return BareArray(encoding_name, dtype, (size // dtype.itemsize,))


@lru_cache(maxsize=1024)
def _unknown_encoding(encoding_name: str, size: int | None) -> RawBytes:
    """This is cached so that a dataset of many folders logs the warning only once."""
    log.warning("the encoding %.80r is unknown or redefined; it is served as bytes", encoding_name)
    return RawBytes(encoding_name, "bin", size)
