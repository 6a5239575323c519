"""What a scan learns from one shard."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mdsfs.formats.model import (
    MALFORMED,
    ColumnTable,
    Encoding,
    Read,
    Schema,
    ShardTable,
    bounds_of,
)
from mdsfs.scan.file_format import Notes, Tokens, encode_record
from mdsfs.scan.token_columns import Run, token_dtypes

# Small enough to stay in the processor's cache between the copy, the minimum and the maximum.
_PIECE = 1 << 19


def fixes_sizes(encoding: Encoding) -> bool:
    return encoding.value_size is not None and encoding.file_size is not None


def measure(
    shard: int, first: int, tag: str, schema: Schema, table: ShardTable, read: Read
) -> tuple[Notes, bytes]:
    """The notes and the whole record of a shard whose first sample is `first`."""
    tokens, token_bytes = {}, {}
    for name, dtype in token_dtypes(schema.columns).items():
        tokens[name], token_bytes[name] = _tokens(table.columns[name], dtype, first, read)
    sized = {
        column.name: table.columns[column.name]
        for column in schema.columns
        if not fixes_sizes(column.encoding) and len(table.columns[column.name].starts)
    }
    notes = Notes(shard, tag, list(sized), tokens, token_bytes)
    sizes = [np.concatenate((c.value_sizes, c.file_sizes), dtype="<u4") for c in sized.values()]
    return notes, encode_record(notes, [pair.tobytes() for pair in sizes])


def _tokens(
    column: ColumnTable, dtype: np.dtype[Any], first: int, read: Read
) -> tuple[Tokens, int]:
    bad = column.value_sizes == MALFORMED
    sizes = np.where(bad, 0, column.value_sizes)
    run = Run(bounds_of(sizes), column.starts)
    extremes: list[int] = []
    for offset in range(0, run.size, _PIECE):
        ids = np.frombuffer(run.read(read, offset, min(_PIECE, run.size - offset)), dtype)
        extremes += int(ids.min()), int(ids.max())
    found = Tokens(
        smallest=min(extremes, default=None),
        largest=max(extremes, default=None),
        longest=int(sizes.max(initial=0)) // dtype.itemsize,
        malformed=first + int(bad.argmax()) if bad.any() else None,
    )
    return found, run.size


def combine(shards: Mapping[int, Notes], name: str) -> Tokens:
    """One token column over all shards."""
    each = [notes.tokens[name] for notes in shards.values() if name in notes.tokens]
    return Tokens(
        smallest=min((t.smallest for t in each if t.smallest is not None), default=None),
        largest=max((t.largest for t in each if t.largest is not None), default=None),
        longest=max((t.longest for t in each), default=0),
        malformed=min((t.malformed for t in each if t.malformed is not None), default=None),
    )
