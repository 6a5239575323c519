"""Takes exact numbers of bytes from a shard that arrives in chunks of any size."""

from collections.abc import Iterator
from itertools import chain

from mdsfs.errors import DamagedError


class ByteStream:
    """Reads from an iterator of bytes. Asking for more than it holds allocates nothing extra."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._held = memoryview(b"")

    def _pieces(self, size: int) -> list[memoryview]:
        """Removes up to `size` bytes, and copies none."""
        pieces = []
        while len(self._held) < size and (chunk := next(self._chunks, None)) is not None:
            pieces.append(self._held)
            size, self._held = size - len(self._held), memoryview(chunk)
        last, self._held = self._held[:size], self._held[size:]
        return [*pieces, last]

    def peek(self, size: int) -> bytes:
        start = b"".join(self._pieces(size))
        self._held = memoryview(start + self._held)
        return start

    def take(self, size: int) -> bytes:
        if len(taken := b"".join(self._pieces(size))) < size:
            raise DamagedError("it is cut short")
        return taken

    def rest(self) -> Iterator[bytes]:
        return chain([bytes(self._held)], self._chunks)
