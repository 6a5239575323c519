"""The layout of a chunk in which a sample is one array, as `TokensLoader` writes it."""

from collections.abc import Sequence

from mdsfs.formats.block import Block
from mdsfs.formats.encodings.plain import RawBytes
from mdsfs.formats.framing import BOUNDS, Framing
from mdsfs.formats.model import Ints, Read


class TokenFraming(Framing):
    """A sample is one array, with no size before it."""

    has_preamble = False

    def __init__(self, name: str, encoding: RawBytes) -> None:
        super().__init__([name], [encoding], [0])

    def locate(self, read: Read, row: int) -> Sequence[tuple[int, int]]:
        start, stop = BOUNDS.unpack(read(4 + 4 * row, 8))
        return [(start, stop - start)]

    def value_sizes(self, block: Block, starts: Ints, lengths: Ints) -> Ints:
        return lengths[None, :]
