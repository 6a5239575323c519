"""What a scan would find, as `mdsfs convert` stores it beside a dataset's index.

This is a stored format: docs/convert.md describes it. It is a scan file under another magic, with
no summary. A record names its shard by the hash that the index gives, and by no URL, number or
ETag, so it holds wherever the dataset is copied.
"""

import re
from collections.abc import Iterable

from msgspec.structs import replace

from mdsfs.formats.model import Column, Read, Schema, ShardEntry
from mdsfs.scan.file_format import Header, encode_opening, json_frame
from mdsfs.scan.measure import measure_table

NAME = "index.mdsfs-scan"
"""The only such file of a dataset whose index names none."""
MAGIC = b"MDSFCONV"
HASH = "xxh3_64"
SHARD_NAME = re.compile(r"shard\.\d{5,}\.\d{5,}(\.[0-9a-f]{16})?\.mds(\.zstd)?")


def dtype_names(columns: Iterable[Column]) -> dict[str, str | None]:
    return {c.name: None if c.encoding.dtype is None else c.encoding.dtype.name for c in columns}


def opening(schema: Schema) -> bytes:
    return encode_opening(Header("", 0, dtype_names(schema.columns)), MAGIC)


def record_of(shard: ShardEntry, read: Read) -> bytes:
    notes, frames = measure_table(shard.schema, shard.schema.table(read, shard), read, first=0)
    return json_frame(replace(notes, entry=shard.raw_hashes[HASH])) + frames
