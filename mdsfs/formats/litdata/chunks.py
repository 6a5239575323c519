"""Turns LitData's chunks into raw shards.

Since 0.2.72, an index gives only a chunk's stored size, and may not tell which of these it is:

    whole     zstd over a raw shard
    framed    LDFZ01 0 0 | u16 version | u16 flags | u32 N | u32 rows a frame | u32 F
              | N+1 u32 offsets, from the first sample | F entries of 24 bytes | F zstd frames
    sampled   a raw shard whose every sample is a zstd frame
    Arrow     anything | an Arrow IPC file of the rows | u32 its length | LDARW01 0
"""

import struct
from collections.abc import Iterator
from itertools import chain, pairwise

import numpy as np
import zstandard
from numpy.typing import NDArray

from mdsfs.errors import DamagedError
from mdsfs.formats.byte_stream import ByteStream
from mdsfs.formats.compression import CODECS, decompress
from mdsfs.formats.conversion import check_size, collect, with_header
from mdsfs.formats.framing import check_first_offset, header_size, parse_offsets
from mdsfs.formats.limits import MAX_SHARD_BYTES
from mdsfs.formats.model import UNCOMPRESSED, Incoming, Ints, Unpacked

_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_FRAMED_MAGIC = b"LDFZ01\0\0"
_FRAMED_PREFIX = struct.Struct("<8xHH4s4xI")
_FRAME_ENTRY_SIZE = 24


def decompressed_stream(chunks: Iterator[bytes]) -> ByteStream:
    """Removes the compression that covers the whole file, if there is any."""
    stream = ByteStream(chunks)
    if stream.peek(4) == _ZSTD_MAGIC:
        return ByteStream(CODECS["zstd"](filter(None, stream.rest()), MAX_SHARD_BYTES))
    return stream


def take_offsets(stream: ByteStream, samples: int) -> NDArray[np.uint32]:
    offsets = parse_offsets(stream.take(header_size(samples)), samples)
    check_first_offset(offsets, has_preamble=False)
    return offsets


def unpack_plain(samples: int, stated_size: int, incoming: Incoming) -> Unpacked:
    """Unpacks a chunk that is a raw shard, perhaps compressed as a whole.

    Before 0.2.40, the size in the index left out the header. The last offset tells which it is.
    """
    codec = CODECS[(incoming.form.compression or UNCOMPRESSED).partition(":")[0]]
    stream = ByteStream(codec(filter(None, incoming.chunks), stated_size))
    header = stream.take(header_size(samples))
    size = int(parse_offsets(header, samples)[-1])
    if size not in (stated_size, stated_size + len(header)):
        raise DamagedError(f"its samples end at byte {size}, but the index gives it {stated_size}")
    return check_size(size), decompress(None, chain([header], stream.rest()), size)


def unpack_samples(stream: ByteStream, samples: int) -> Unpacked:
    """Unpacks any chunk but an Arrow one. The schema checks the raw shard afterwards."""
    if stream.peek(len(_FRAMED_MAGIC)) == _FRAMED_MAGIC:
        version, flags, count, frames = _FRAMED_PREFIX.unpack(stream.take(_FRAMED_PREFIX.size))
        if (version, flags) != (1, 0):
            raise DamagedError(f"its frames are of version {version}.{flags}, and mdsfs reads 1.0")
        lengths = np.diff(parse_offsets(count + stream.take(4 * (samples + 1)), samples))
        if frames > samples:
            raise DamagedError(f"it has {frames} frames for {samples} samples")
        stream.take(frames * _FRAME_ENTRY_SIZE)
        return with_header(lengths, "zstd", stream.rest())
    offsets = take_offsets(stream, samples)
    # A raw sample cannot begin with zstd's magic, which would give its first leaf almost 4 GiB.
    if stream.peek(4) != _ZSTD_MAGIC:
        return with_header(np.diff(offsets), None, stream.rest())
    body = collect(stream.rest())
    return with_header(_frame_sizes(body, offsets - offsets[0]), "zstd", iter([body]))


def _frame_sizes(body: bytes, offsets: NDArray[np.uint32]) -> Ints:
    if offsets[-1] != len(body):
        raise DamagedError(f"its samples take {len(body)} bytes, but its offsets {offsets[-1]}")
    view = memoryview(body)
    try:
        sizes = [zstandard.frame_content_size(view[a:b]) for a, b in pairwise(offsets.tolist())]
    except zstandard.ZstdError as error:
        raise DamagedError(f"a sample is not valid zstd data: {error}") from None
    if not all(0 <= size <= MAX_SHARD_BYTES for size in sizes):
        raise DamagedError("a sample's zstd frame does not give a possible size")
    return np.array(sizes, np.int64)
