"""Reads, checks and slices a file's body as a stream of chunks."""

import time
from collections.abc import Callable, Iterator

from mdsfs.errors import StoreError, TryAgainError

CHUNK_BYTES = 1 << 20
_GATHER_SECONDS = 0.02


def clamp(span: range | None, size: int) -> range:
    """The part of `span` that lies within a file of this size. None stands for the whole file."""
    return range(size) if span is None else range(size)[span.start : span.stop]


def read_chunks(read: Callable[[int], bytes]) -> Iterator[bytes]:
    """Yields chunks from a `read` function that returns whatever has arrived so far.

    TLS delivers 16 KiB at a time, and such small chunks are slow to process, so we join those that
    arrive in quick succession. Waiting for a full chunk would hide the progress of a slow link.
    Python holds no GIL while it joins a megabyte or more, so a quick link's chunks are that large.
    """
    while True:
        pieces: list[bytes] = []
        size = 0
        due = time.monotonic() + _GATHER_SECONDS
        try:
            while piece := read(CHUNK_BYTES - size):
                pieces.append(piece)
                size += len(piece)
                if size >= CHUNK_BYTES or time.monotonic() >= due:
                    break
        except StoreError:
            if pieces:
                yield b"".join(pieces)
            raise
        if pieces:
            yield b"".join(pieces)
        if not piece:
            return


def check_length(
    chunks: Iterator[bytes], size: int | None, url: str, error: type[TryAgainError] = TryAgainError
) -> Iterator[bytes]:
    """Passes the chunks on, and raises unless they add up to the size that was announced."""
    got = 0
    for chunk in chunks:
        got += len(chunk)
        if size is not None and got > size:
            break
        yield chunk
    if size is not None and got != size:
        raise error(f"{url!r}: {got} bytes arrived in place of {size}")


def slice_chunks(span: range, chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Yields one span of a body that holds the whole file."""
    position = 0
    for chunk in chunks:
        if piece := chunk[max(span.start - position, 0) : span.stop - position]:
            yield piece
        position += len(chunk)
        if position >= span.stop:
            return
