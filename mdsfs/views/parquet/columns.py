"""The columns that all Parquet files of a mount have, and the job of converting one shard."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from mdsfs.formats.model import Column, ColumnTable, Schema, ShardTable

INDEX = "__index__"


@dataclass(frozen=True, slots=True)
class ParquetColumn:
    name: str
    """The name in the Parquet file. It differs from `source` only if that is `__index__`."""
    source: str
    kind: Literal["number", "list", "text", "json", "binary"]
    dtype: np.dtype[Any] | None = None
    """The dtype of a number or of a list's elements, if the index fixes it."""
    shape: tuple[int, ...] | None = None


@dataclass(frozen=True, slots=True)
class StoredColumn:
    """How one shard stores a column."""

    table: ColumnTable
    dtype: np.dtype[Any] | None
    render: Callable[[bytes], bytes] | None
    """Makes the text of a value that is not stored as text."""


@dataclass(frozen=True, slots=True)
class Job:
    """All that a worker needs to know besides the raw shard's bytes."""

    columns: Sequence[ParquetColumn]
    stored: Mapping[str, StoredColumn]
    samples: range


def parquet_columns(columns: Mapping[str, Column]) -> list[ParquetColumn]:
    found = []
    for source, column in columns.items():
        name, encoding = source, column.encoding
        while name == INDEX or (name != source and name in columns):
            name += "_"
        if encoding.is_array:
            shape = encoding.shape if all(encoding.shape or ()) else None
            found.append(ParquetColumn(name, source, "list", encoding.dtype, shape))
        elif encoding.dtype is not None:
            found.append(ParquetColumn(name, source, "number", encoding.dtype))
        elif encoding.extension in ("txt", "json"):
            kind: Literal["text", "json"] = "text" if encoding.extension == "txt" else "json"
            found.append(ParquetColumn(name, source, kind))
        else:
            found.append(ParquetColumn(name, source, "binary"))
    return found


def stored_columns(schema: Schema, table: ShardTable) -> dict[str, StoredColumn]:
    stored = {}
    for column in schema.columns:
        encoding = column.encoding
        packed = encoding.extension == "json" and encoding.max_growth is None
        render = encoding.render if packed else None
        stored[column.name] = StoredColumn(table.columns[column.name], encoding.dtype, render)
    return stored
