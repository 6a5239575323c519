"""Writes pieces in the form of the relay's piece maps, which relay/warm/piece_map.py describes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mdsfs.formats.model import Ints, bounds_of
from mdsfs.relay.protocol import LARGE, LITERAL, MAX_GAP, ZEROS
from mdsfs.views.pieces import FileTable

_RECORD = np.dtype("<u4,<u4,<u2,<u2,<u8")


@dataclass(frozen=True)
class EncodedMap:
    shards: list[int]
    arrays: list[tuple[str, str, int]]
    """The name, the type and the length of each."""
    payload: bytes


def encode(files: FileTable, *, whole_files: bool) -> EncodedMap:
    pieces = files.pieces
    sources, starts, lengths = pieces.table.T
    shards = pieces.shards()
    places = np.where(sources < 0, sources, np.searchsorted(shards, sources))
    starts = starts * (sources != ZEROS)
    numbers = {"firsts": files.firsts, "bounds": pieces.bounds, "sources": places, "starts": starts}
    arrays = {"literal": np.frombuffer(pieces.literal, np.uint8)}
    if whole_files and len(sources):
        if (records := _records(files, places)) is not None:
            arrays["records"] = records.view(np.uint8)
        if files.sizes.max() > LARGE and ZEROS not in sources:
            numbers |= _blocks(files.firsts, places, starts, lengths)
    arrays |= {name: _narrowed(values) for name, values in numbers.items()}
    payload = b"".join(array.tobytes() + bytes(-array.nbytes % 8) for array in arrays.values())
    return EncodedMap(shards, [(n, a.dtype.char, len(a)) for n, a in arrays.items()], payload)


def _narrowed(values: Ints) -> NDArray[Any]:
    high = int(values.max(initial=0))
    return values.astype(np.min_scalar_type(-high - 2 if values.min(initial=0) < 0 else high))


def _records(files: FileTable, places: Ints) -> NDArray[Any] | None:
    counts = np.diff(files.firsts)
    first, last = (
        np.clip(at, 0, len(places) - 1) for at in (files.firsts[:-1], files.firsts[1:] - 1)
    )
    _, starts, lengths = files.pieces.table.T
    has_header = (counts == 2) & (places[first] == LITERAL)
    fits = (has_header | (counts == 1)) & (places[last] >= 0) & (files.sizes <= LARGE)
    if not fits.any():
        return None
    header = starts[first] * has_header, lengths[first] * has_header
    fields = [files.sizes, *header, places[last], starts[last]]
    return np.rec.fromarrays([field * fits for field in fields], dtype=_RECORD)


def _blocks(firsts: Ints, places: Ints, starts: Ints, lengths: Ints) -> dict[str, Ints]:
    """In a shuffled batch, a sample's values lie far apart in the file and close in the shard."""
    count = len(firsts) - 1
    stored = (places >= 0).nonzero()[0]
    owners = np.arange(count).repeat(np.diff(firsts))[stored]
    # The bytes of each file's shards are numbered along one line, so that one sort groups them.
    room = int((starts + lengths).max()) + 2 * MAX_GAP
    addresses = (owners * (int(places.max()) + 1) + places[stored]) * room + starts[stored]
    order = addresses.argsort()
    stored, owners, addresses = stored[order], owners[order], addresses[order]
    ends = np.maximum.accumulate(addresses + lengths[stored])
    is_head = np.ones(len(stored), np.bool_)
    is_head[1:] = addresses[1:] - ends[:-1] > MAX_GAP
    heads, numbers = is_head.nonzero()[0], is_head.cumsum() - 1
    block_firsts = bounds_of(np.bincount(owners[heads], minlength=count))
    blocks, offsets = np.full(len(places), -1), starts.copy()
    blocks[stored] = numbers - block_firsts[owners]
    offsets[stored] = addresses - addresses[heads][numbers]
    return {
        "block_firsts": block_firsts,
        "block_sources": places[stored[heads]],
        "block_starts": starts[stored[heads]],
        "block_sizes": ends[np.append(heads[1:], len(stored))[: len(heads)] - 1] - addresses[heads],
        "blocks": blocks,
        "block_offsets": offsets,
    }
