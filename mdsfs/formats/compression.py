"""Decompresses a shard as it arrives, and never past the size that the index declares."""

import zlib
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import IO, cast

import zstandard

from mdsfs.errors import DamagedError
from mdsfs.formats.model import UNCOMPRESSED

_OUTPUT_BYTES = 1 << 20

# The densest snappy element is a three-byte copy of 64 bytes.
_SNAPPY_MAX_RATIO = 22


def decompress(name: str | None, chunks: Iterator[bytes], raw_size: int) -> Iterator[bytes]:
    """Consumes every chunk and yields exactly `raw_size` bytes, or raises `DamagedError`.

    `name` is the codec as the index gives it, such as `zstd:7`. Errors from `chunks` pass through.
    """
    nonempty = filter(None, chunks)
    size = 0
    for output in CODECS[name.partition(":")[0]](nonempty, raw_size) if name else nonempty:
        size += len(output)
        if size > raw_size:
            raise DamagedError(f"it holds more than the {raw_size} bytes that the index declares")
        if output:
            yield output
    if size < raw_size:
        raise DamagedError(f"it holds {size} bytes, but the index declares {raw_size}")


def codec_of(stated: str | None, file_name: str) -> str | None:
    """Returns the compression that an index states. If that is blank, the file's name may tell."""
    if stated is None:
        return None
    if name := stated.strip().lower():
        return None if name in (UNCOMPRESSED, "null") else name
    suffix = file_name.removesuffix(".bin").rpartition(".")[2]
    return suffix if suffix.partition(":")[0] in CODECS else None


def _invalid(codec: str, cause: object) -> DamagedError:
    return DamagedError(f"it is not valid {codec} data: {cause}")


def _zstd(chunks: Iterator[bytes], raw_size: int) -> Iterator[bytes]:
    # A decompressobj would be simpler, but it puts no limit on the output for one chunk.
    # zstandard accepts any length from `read`, so the chunks reach it without a copy.
    source = cast(IO[bytes], SimpleNamespace(read=lambda size: next(chunks, b"")))
    reader = zstandard.ZstdDecompressor().stream_reader(source, read_across_frames=True)
    try:
        while output := reader.read(_OUTPUT_BYTES):
            yield output
    except zstandard.ZstdError as error:
        raise _invalid("zstd", error) from None


def _gzip(chunks: Iterator[bytes], raw_size: int) -> Iterator[bytes]:
    decoder = zlib.decompressobj(wbits=31)
    try:
        for chunk in chunks:
            while chunk:
                if decoder.eof:  # Parallel compressors write many members.
                    decoder = zlib.decompressobj(wbits=31)
                yield decoder.decompress(chunk, _OUTPUT_BYTES)
                chunk = decoder.unused_data if decoder.eof else decoder.unconsumed_tail
    except zlib.error as error:
        raise _invalid("gzip", error) from None
    if not decoder.eof:
        raise _invalid("gzip", "it is cut short")


def _bzip2(chunks: Iterator[bytes], raw_size: int) -> Iterator[bytes]:
    import bz2

    decoder = bz2.BZ2Decompressor()
    for chunk in chunks:
        while chunk or not (decoder.needs_input or decoder.eof):
            if decoder.eof:
                decoder = bz2.BZ2Decompressor()
            try:
                output = decoder.decompress(chunk, _OUTPUT_BYTES)
            except OSError as error:
                raise _invalid("bzip2", error) from None
            yield output
            chunk = decoder.unused_data
    if not decoder.eof:
        raise _invalid("bzip2", "it is cut short")


def _brotli(chunks: Iterator[bytes], raw_size: int) -> Iterator[bytes]:
    import brotli  # type: ignore[import-untyped]

    decoder = brotli.Decompressor()
    try:
        for chunk in chunks:
            output = decoder.process(chunk, output_buffer_limit=_OUTPUT_BYTES)
            while output or not decoder.can_accept_more_data():
                yield output
                output = decoder.process(b"", output_buffer_limit=_OUTPUT_BYTES)
    except brotli.error as error:
        raise _invalid("brotli", error) from None
    if not decoder.is_finished():
        raise _invalid("brotli", "it is cut short")


def _snappy(chunks: Iterator[bytes], raw_size: int) -> Iterator[bytes]:
    """A raw snappy block cannot be streamed, so this holds the whole shard in memory."""
    import cramjam

    block = bytearray()
    for chunk in chunks:
        block += chunk
        if len(block) > 32 + raw_size + raw_size // 6:
            raise _invalid("snappy", f"it is too long to be a block of {raw_size} bytes")
    try:
        claimed = cramjam.snappy.decompress_raw_len(block)
        if claimed != raw_size:
            raise DamagedError(f"it holds {claimed} bytes, but the index declares {raw_size}")
        if claimed > _SNAPPY_MAX_RATIO * len(block):
            raise _invalid("snappy", "it is cut short")
        raw = bytearray(claimed)
        cramjam.snappy.decompress_raw_into(block, raw)
    except cramjam.DecompressionError as error:
        raise _invalid("snappy", error) from None
    del block
    for start in range(0, claimed, _OUTPUT_BYTES):
        yield bytes(memoryview(raw)[start : start + _OUTPUT_BYTES])


CODECS: Mapping[str, Callable[[Iterator[bytes], int], Iterator[bytes]]] = {
    UNCOMPRESSED: lambda chunks, raw_size: chunks,
    "zstd": _zstd,
    "gz": _gzip,
    "bz2": _bzip2,
    "br": _brotli,
    "snappy": _snappy,
}
