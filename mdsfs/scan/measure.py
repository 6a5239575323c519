"""What a scan learns from one shard."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xxhash
from msgspec.structs import replace

from mdsfs.formats.facts import Tokens
from mdsfs.formats.model import (
    MALFORMED,
    ColumnTable,
    Encoding,
    Read,
    Schema,
    ShardTable,
    bounds_of,
)
from mdsfs.scan.file_format import Notes, frame
from mdsfs.scan.token_columns import Run, token_dtypes
from mdsfs.shards.shard import OpenShard

# Small enough to stay in the processor's cache between the copy, the minimum and the maximum.
_PIECE = 1 << 19


def fixes_sizes(encoding: Encoding) -> bool:
    return encoding.value_size is not None and encoding.file_size is not None


def sized_columns(schema: Schema) -> list[str]:
    """The columns whose sizes a scan records, because the index does not fix them."""
    return [column.name for column in schema.columns if not fixes_sizes(column.encoding)]


def measure(shard: OpenShard, first: int) -> tuple[Notes, bytes]:
    """Returns the notes on a shard whose first sample is `first`, and the frames of its sizes."""
    notes, frames = measure_table(shard.entry.schema, shard.table(), shard.read, first)
    return replace(notes, shard=shard.number, tag=shard.tag), frames


def measure_table(schema: Schema, table: ShardTable, read: Read, first: int) -> tuple[Notes, bytes]:
    """As `measure`, for a shard that has no number and no tag yet."""
    columns, tokens, token_bytes = table.columns, {}, {}
    for name, dtype in token_dtypes(schema.columns).items():
        tokens[name], token_bytes[name] = _tokens(columns[name], dtype, first, read)
    notes = Notes(0, "", sized_columns(schema), tokens, token_bytes, first=first)
    pairs = ((columns[name].value_sizes, columns[name].file_sizes) for name in notes.sized)
    return notes, b"".join(frame(np.concatenate(pair, dtype="<u4").tobytes()) for pair in pairs)


def content_hash(read: Read, size: int) -> str:
    digest = xxhash.xxh3_128()
    for offset in range(0, size, _PIECE):
        digest.update(read(offset, min(_PIECE, size - offset)))
    return digest.hexdigest()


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


def shifted(found: Tokens, samples: int) -> Tokens:
    """The same, for shards that now lie this many samples further on."""
    return found if found.malformed is None else replace(found, malformed=found.malformed + samples)


def combine(each: Sequence[Tokens]) -> Tokens:
    """One token column over several shards."""
    return Tokens(
        smallest=min((t.smallest for t in each if t.smallest is not None), default=None),
        largest=max((t.largest for t in each if t.largest is not None), default=None),
        longest=max((t.longest for t in each), default=0),
        malformed=min((t.malformed for t in each if t.malformed is not None), default=None),
    )
