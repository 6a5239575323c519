"""A large file in `rows/`, any range of which is converted when it is read."""

import time
from array import array
from collections.abc import AsyncIterator, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import trio

from mdsfs.formats.encodings.json_parts import JsonPart
from mdsfs.formats.model import Ints, bounds_of
from mdsfs.scan.token_columns import touched
from mdsfs.views.pieces import Pieces
from mdsfs.views.reader import PieceReader

_READ_BYTES = 512 << 10
_KEPT_BYTES = 8 << 20
_TURN_SECONDS = 0.0002
_BYTES_PER_PART = 200


class Converter:
    """Converts the parts of large rows on the serving loop, a moment at a time.

    In threads, the loop would have to win Python's lock back after each of its system calls.
    """

    def __init__(self, reader: PieceReader) -> None:
        self._reader = reader
        self._turn = trio.StrictFIFOLock()

    async def convert(
        self, shard: int, stored: Pieces, parts: Iterable[JsonPart | bytes]
    ) -> AsyncIterator[list[bytes]]:
        """Yields the parts' bytes in order, a few at a time."""
        for group in _groups(parts):
            spans = [(p.start, p.start + p.size) for p in group if isinstance(p, JsonPart)]
            base, end = (spans[0][0], spans[-1][1]) if spans else (0, 0)
            block = await self._reader.read_shard(shard, stored.cut(base, end))
            made: list[bytes] = []
            while len(made) < len(group):
                async with self._turn:  # Taking it lets the other requests go first.
                    turn_ends = time.monotonic() + _TURN_SECONDS
                    while len(made) < len(group) and time.monotonic() < turn_ends:
                        part = group[len(made)]
                        if isinstance(part, JsonPart):
                            part = part.convert(block[part.start - base :][: part.size])
                        made.append(part)
            yield made


@dataclass(frozen=True, slots=True)
class LargeRow:
    converter: Converter
    shard: int
    stored: Pieces
    """The row's stored values, end to end."""
    parts: Sequence[JsonPart | bytes]
    bounds: Ints
    nbytes: int

    @property
    def size(self) -> int:
        return int(self.bounds[-1])

    async def read(self, offset: int, size: int) -> bytes:
        numbers = touched(self.bounds, offset, size)
        parts = self.parts[numbers.start : numbers.stop]
        skip = offset - int(self.bounds[numbers.start])
        made = [
            b"".join(some) async for some in self.converter.convert(self.shard, self.stored, parts)
        ]
        return b"".join(made)[skip : skip + size]


async def measure_row(
    converter: Converter, shard: int, stored: Pieces, parts: Sequence[JsonPart | bytes]
) -> LargeRow:
    """Converts the parts whose sizes are unknown. If they are small together, it keeps them."""
    unknown = [n for n, p in enumerate(parts) if isinstance(p, JsonPart) and p.json_size is None]
    sizes = np.array([len(p) if isinstance(p, bytes) else p.json_size or 0 for p in parts])
    found, kept, total = array("q"), list[bytes](), 0
    async for made in converter.convert(shard, stored, map(parts.__getitem__, unknown)):
        found.extend(map(len, made))
        total += sum(map(len, made))
        kept = kept + made if total <= _KEPT_BYTES else []
    sizes[unknown] = found
    parts = list(parts)
    for number, content in zip(unknown, kept, strict=False):
        parts[number] = content
    nbytes = _BYTES_PER_PART * len(parts) + sum(len(p) for p in parts if isinstance(p, bytes))
    return LargeRow(converter, shard, stored, parts, bounds_of(sizes), nbytes + stored.nbytes)


def _groups(parts: Iterable[JsonPart | bytes]) -> Iterable[list[JsonPart | bytes]]:
    """Groups the parts so that one read of a bounded size serves each group."""
    group: list[JsonPart | bytes] = []
    base = None
    for part in parts:
        if isinstance(part, JsonPart):
            if base is not None and part.start + part.size - base > _READ_BYTES:
                yield group
                group, base = [], None
            base = part.start if base is None else base
        group.append(part)
    yield group
