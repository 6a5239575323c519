"""How the samples of LitData's two loaders differ from the layout of MDS."""

from collections.abc import Sequence

from mdsfs.formats.block import Block
from mdsfs.formats.encodings.plain import RawBytes
from mdsfs.formats.framing import BOUNDS, Framing
from mdsfs.formats.model import Ints, Read


class PytreeFraming(Framing):
    """Every leaf has a stored size. The writer checks only its first sample against the tree."""

    has_preamble = False
    allows_mismatched_samples = True

    def __init__(self, names: Sequence[str], encodings: Sequence[RawBytes]) -> None:
        super().__init__(names, encodings, [None] * len(names))


class TokenFraming(Framing):
    """A sample is one array of tokens, with no size before it."""

    has_preamble = False

    def __init__(self, name: str, encoding: RawBytes) -> None:
        super().__init__([name], [encoding], [0])

    def locate(self, read: Read, row: int) -> Sequence[tuple[int, int]]:
        start, stop = BOUNDS.unpack(read(4 + 4 * row, 8))
        return [(start, stop - start)]

    def value_sizes(self, block: Block, starts: Ints, lengths: Ints) -> Ints:
        return lengths[None, :]
