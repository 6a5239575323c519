"""Writes pieces in the form of the relay's piece maps, which relay/warm/piece_map.py describes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mdsfs.formats.model import Ints
from mdsfs.relay.protocol import ZEROS
from mdsfs.views.pieces import FilePieces


@dataclass(frozen=True)
class EncodedMap:
    shards: list[int]
    arrays: list[tuple[str, str, int]]
    """The name, the type and the length of each."""
    payload: bytes


def encode(files: FilePieces) -> EncodedMap:
    pieces = files.pieces
    sources, starts, _ = pieces.array.T
    shards = pieces.shards()
    places = np.where(sources < 0, sources, np.searchsorted(shards, sources))
    starts = starts * (sources != ZEROS)
    numbers = {"firsts": files.firsts, "bounds": pieces.bounds, "sources": places, "starts": starts}
    arrays = {"literal": np.frombuffer(pieces.literal, np.uint8)}
    arrays |= {name: _narrowed(values) for name, values in numbers.items()}
    payload = b"".join(array.tobytes() + bytes(-array.nbytes % 8) for array in arrays.values())
    return EncodedMap(shards, [(n, a.dtype.char, len(a)) for n, a in arrays.items()], payload)


def _narrowed(values: Ints) -> NDArray[Any]:
    high = int(values.max(initial=0))
    return values.astype(np.min_scalar_type(-high - 2 if values.min(initial=0) < 0 else high))
