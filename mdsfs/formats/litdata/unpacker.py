"""Takes a chunk through the steps that its dataset needs in order to become a raw shard."""

import re
import struct
from dataclasses import dataclass
from functools import partial

from mdsfs.formats.byte_stream import ByteStream
from mdsfs.formats.conversion import build_sized_shard, collect, rows_of
from mdsfs.formats.encodings.numbers import parse_int
from mdsfs.formats.litdata.arrow_tables import RecordUnpacker
from mdsfs.formats.litdata.chunks import decompressed_stream, unpack_samples
from mdsfs.formats.litdata.encryption import Decryptor
from mdsfs.formats.litdata.lists import ARROW_MAGIC
from mdsfs.formats.model import Incoming, Schema, ShardEntry, Unpacked

_TEXT_INT = re.compile(rb"-?\d+|True|False")


@dataclass(frozen=True, slots=True)
class Unpacker:
    decryptor: Decryptor | None
    records: RecordUnpacker | None
    text_ints: bool

    def unpack(self, entry: ShardEntry, incoming: Incoming) -> Unpacked:
        samples, progress = entry.samples, incoming.progress
        stream = decompressed_stream(incoming.chunks)
        if self.decryptor and self.decryptor.level == "chunk":
            stream = ByteStream(iter([self.decryptor.decrypt(collect(stream.rest()))]))
        if self.records and self.records.may_hold_tables:
            # litdata does not encrypt the samples of a table, even when it is asked to.
            if (chunk := collect(stream.rest())).endswith(ARROW_MAGIC):
                return self.records.from_table(chunk, samples, progress)
            stream = ByteStream(iter([chunk]))
        if self.decryptor and self.decryptor.level == "sample":
            shard = self.decryptor.decrypt_samples(stream, samples, progress)
        else:
            shard = unpack_samples(stream, samples)
        if self.records:
            return self.records.from_pytrees(shard, samples, progress)
        return _with_binary_ints(shard, entry, incoming) if self.text_ints else shard


def may_have_text_ints(schema: Schema) -> bool:
    """The writers inside Lightning stored an `int` as decimal text, and their index looks the same.

    They had none of the other serializers that are named here.
    """
    names = {column.encoding.name for column in schema.columns}
    later = any(name in ("str", "float") or name.startswith(("file:", "video:")) for name in names)
    return "int" in names and not later


def _with_binary_ints(shard: Unpacked, entry: ShardEntry, incoming: Incoming) -> Unpacked:
    """An int64 has eight bytes. So has the text of some numbers, so the whole shard decides."""
    raw, schema = collect(shard[1]), entry.schema
    columns = [n for n, column in enumerate(schema.columns) if column.encoding.name == "int"]
    ints = (row[n] for row in rows_of(raw, entry.samples, schema, {}) if row for n in columns)
    if any(len(stored) == 8 and not _TEXT_INT.fullmatch(stored) for stored in ints):
        return len(raw), iter([raw])
    rows = partial(rows_of, raw, entry.samples, schema, dict.fromkeys(columns, _to_int64))
    return build_sized_shard(entry.samples, rows, incoming.progress)


def _to_int64(text: bytes) -> bytes:
    try:
        return struct.pack("<q", parse_int(text.decode()))
    except (ValueError, struct.error):
        return b""  # The `int` encoding finds this malformed.
