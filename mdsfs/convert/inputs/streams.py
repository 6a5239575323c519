"""Gives an input file's content from its start, decompressed, as chunks or as a file object."""

import io
import lzma
import re
import sys
from collections.abc import Callable, Iterator
from itertools import chain
from typing import TYPE_CHECKING, Any

from mdsfs.convert.inputs.model import Advance, RecordError
from mdsfs.errors import DamagedError
from mdsfs.formats.compression import CODECS
from mdsfs.stores.chunks import CHUNK_BYTES
from mdsfs.stores.file_names import COMPRESSED

if TYPE_CHECKING:
    from mdsfs.convert.inputs.stored_file import InputFile

Chunks = Iterator[bytes]

HEAD_BYTES = 512
_ENDING = re.compile(COMPRESSED + "$", re.IGNORECASE)
# pzstd begins with a frame that a reader skips.
_MAGIC = re.compile(
    rb"(?P<gz>\x1f\x8b\x08)|(?P<bz2>BZh[1-9]1AY&SY)|(?P<xz>\xfd7zXZ\x00)"
    rb"|(?P<zst>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)"
)


def codec_of(name: str, head: bytes) -> str | None:
    """Tells a file's compression by its first bytes, or else by its ending."""
    if found := _MAGIC.match(head):
        return found.lastgroup
    return ending[0].lower()[1:4] if (ending := _ENDING.search(name)) else None


def is_compressed(file: "InputFile") -> bool:
    return bool(codec_of(file.name, b"") or codec_of("", peek(file.chunks())[0]))


def content(file: "InputFile", advance: Advance | None = None) -> Chunks:
    """Read it to the end, where a cut file and a wrong checksum show."""
    head, chunks = peek(file.chunks(None, advance))
    codec = codec_of(file.name, head)
    try:
        yield from filter(None, _DECOMPRESSORS[codec](chunks) if codec else chunks)
    except DamagedError as error:
        raise RecordError(f"{error}. Get an undamaged copy of the file") from None


def peek(chunks: Chunks) -> tuple[bytes, Chunks]:
    """Returns the first `HEAD_BYTES`, and all the chunks."""
    head = b""
    while len(head) < HEAD_BYTES and (chunk := next(chunks, None)) is not None:
        head += chunk
    return head[:HEAD_BYTES], chain([head], chunks)


def as_file(chunks: Chunks) -> io.BufferedReader:
    return io.BufferedReader(_ChunkFile(chunks), 64 << 10)


class _ChunkFile(io.RawIOBase):
    def __init__(self, chunks: Chunks) -> None:
        self._chunks, self._rest, self._position = filter(None, chunks), memoryview(b""), 0

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: Any) -> int:
        rest = self._rest or memoryview(next(self._chunks, b""))
        size = min(len(buffer), len(rest))
        buffer[:size], self._rest = rest[:size], rest[size:]
        self._position += size
        return size


def _read_out(codec: str, file: io.BufferedIOBase, invalid: type[Exception]) -> Chunks:
    try:
        while chunk := file.read(CHUNK_BYTES):
            yield chunk
    except EOFError:
        raise DamagedError(f"it is not valid {codec} data: it is cut short") from None
    except invalid as error:
        raise DamagedError(f"it is not valid {codec} data: {error}") from None


def _xz(chunks: Chunks) -> Chunks:
    with lzma.LZMAFile(stored := as_file(chunks)) as file:
        yield from _read_out("xz", file, lzma.LZMAError)
    # LZMAFile takes a damaged stream that follows a whole one for the file's end.
    if stored.read(1):
        raise DamagedError("it is not valid xz data: one of its streams is damaged")


def _zstd(chunks: Chunks) -> Chunks:
    # The package zstandard takes a file that is cut short for a whole one.
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd

    long_window: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}
    return _read_out("zstd", zstd.ZstdFile(as_file(chunks), options=long_window), zstd.ZstdError)


_DECOMPRESSORS: dict[str, Callable[[Chunks], Chunks]] = {
    "gz": lambda chunks: CODECS["gz"](chunks, 0),
    "bz2": lambda chunks: CODECS["bz2"](chunks, 0),
    "xz": _xz,
    "zst": _zstd,
}
