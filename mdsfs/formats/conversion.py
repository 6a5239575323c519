"""Builds raw shards from files that have another layout, once, as they enter the cache.

Every view then reads such a shard by byte ranges, as it reads any other. A shard's offsets come
before its samples, so the stored file has to be held in memory until all their sizes are known.
"""

import io
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mdsfs.errors import DamagedError, MalformedError
from mdsfs.formats.compression import decompress
from mdsfs.formats.encodings.arrays import reader_of
from mdsfs.formats.framing import header_size
from mdsfs.formats.hashes import Digests
from mdsfs.formats.limits import MAX_SHARD_BYTES
from mdsfs.formats.model import (
    UNCOMPRESSED,
    Incoming,
    Index,
    Schema,
    ShardEntry,
    Unpacked,
    bounds_of,
)

Row = Sequence[bytes]
"""The stored values of one sample. A malformed sample has none."""

Change = Callable[[bytes], bytes]
"""Gives a stored value its form in the converted shard."""

_BLOCK_BYTES = 1 << 20

# A larger shard is converted twice: once for the sizes of its samples, and once for their bytes.
_MAX_HELD_BYTES = 128 << 20


def to_raw_shard(entry: ShardEntry, incoming: Incoming) -> Unpacked:
    if entry.unpack is not None:
        return entry.unpack(incoming)
    return entry.raw_size, decompress(incoming.form.compression, incoming.chunks, entry.raw_size)


def converted(entry: ShardEntry, unpack: Callable[[ShardEntry, Incoming], Unpacked]) -> ShardEntry:
    """Returns the entry of the shard that `unpack(entry, incoming)` makes from this one's files."""
    forms = [replace(form, compression=form.compression or UNCOMPRESSED) for form in entry.forms]
    return replace(entry, raw_hashes={}, forms=forms, unpack=partial(unpack, entry))


def with_changes(
    index: Index, changed: Sequence[tuple[Schema, Mapping[int, Change]]], types: Mapping[str, str]
) -> Index:
    """`changed` has, for each schema, its successor and how some columns' values become those.

    `types` names what those columns become.
    """
    if all(schema is old for (schema, _), old in zip(changed, index.schemas, strict=True)):
        return index
    names = {schema.columns[n].name for schema, changes in changed for n in changes}
    stored_entry, schema_numbers = index.entry, index.schema_numbers

    def entry(shard: int) -> ShardEntry:
        schema, changes = changed[schema_numbers[shard]]
        found = stored_entry(shard)
        if changes:
            found = converted(found, partial(_unpack_changed, changes))
        return replace(found, schema=schema)

    return replace(
        index,
        schemas=[schema for schema, _ in changed],
        entry=entry,
        exact_raw_sizes=index.exact_raw_sizes and not names,
        conversions={**index.conversions, **{column: types[column] for column in names}},
    )


def _unpack_changed(
    changes: Mapping[int, Change], entry: ShardEntry, incoming: Incoming
) -> Unpacked:
    rows = partial(rows_of, read_whole(entry, incoming), entry.samples, entry.schema, changes)
    return build_sized_shard(entry.samples, rows, incoming.progress)


def read_whole(entry: ShardEntry, incoming: Incoming) -> bytes:
    """Returns what `to_raw_shard` gives, checked against the index's hashes."""
    content = collect(to_raw_shard(entry, incoming)[1])
    digests = Digests(entry.raw_hashes)
    digests.update(content)
    digests.check()
    return content


def collect(chunks: Iterable[bytes]) -> bytes:
    """Joins chunks up to the size limit of a shard, without holding them twice."""
    content = io.BytesIO()
    for chunk in chunks:
        check_size(content.tell() + content.write(chunk))
    return content.getvalue()


def check_size(size: int) -> int:
    if size > MAX_SHARD_BYTES:
        raise DamagedError("it unpacks to more than the limit of 4 GiB")
    return size


def with_header(lengths: NDArray[Any], compression: str | None, body: Iterator[bytes]) -> Unpacked:
    """Puts a shard's header before `body`, which holds samples of these lengths end to end."""
    offsets = bounds_of(lengths) + header_size(len(lengths))
    size = check_size(int(offsets[-1]))
    header = len(lengths).to_bytes(4, "little") + offsets.astype("<u4").tobytes()
    return size, chain([header], decompress(compression, body, size - len(header)))


def build_shard(
    samples: int, make_samples: Callable[[], Iterable[bytes]], progress: Callable[[], None]
) -> Unpacked:
    """Returns a raw shard of the samples that `make_samples` gives. It may be called twice."""
    lengths: list[int] = []
    held: list[bytes] = []
    size = 0
    for block in _blocks(make_samples()):
        lengths += map(len, block)
        size = check_size(size + sum(map(len, block)))
        if len(lengths) > samples:
            break
        if size <= _MAX_HELD_BYTES:
            held.append(b"".join(block))
        progress()
    if len(lengths) != samples:
        raise DamagedError(f"it does not have the {samples} samples that the index gives it")

    def again() -> Iterator[bytes]:
        for block in _blocks(make_samples()):
            progress()
            yield b"".join(block)

    body = iter(held) if size <= _MAX_HELD_BYTES else again()
    return with_header(np.array(lengths, np.int64), None, body)


def build_sized_shard(
    samples: int, make_rows: Callable[[], Iterable[Row]], progress: Callable[[], None]
) -> Unpacked:
    """Like `build_shard`, in the layout that `SizedFraming` reads."""
    return build_shard(samples, lambda: map(_sized_sample, make_rows()), progress)


def rows_of(
    raw: bytes, samples: int, schema: Schema, changes: Mapping[int, Change]
) -> Iterator[Row]:
    """Yields the rows of a raw shard, with the values of some columns changed."""
    read = reader_of(raw)
    schema.offsets(read, ShardEntry(samples, len(raw), {}, (), schema))
    for row in range(samples):
        try:
            values = [raw[start : start + size] for start, size in schema.locate(read, row)]
            for column, change in changes.items():
                values[column] = change(values[column])
        except MalformedError:
            values = []
        yield values


def _sized_sample(values: Row) -> bytes:
    return b"".join([struct.pack(f"<{len(values)}I", *map(len, values)), *values])


def _blocks(samples: Iterable[bytes]) -> Iterator[list[bytes]]:
    block: list[bytes] = []
    size = 0
    for sample in samples:
        block.append(sample)
        size += len(sample) + 64  # So that empty samples also fill a block.
        if size >= _BLOCK_BYTES:
            yield block
            block, size = [], 0
    yield block
